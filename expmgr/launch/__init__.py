"""The Hydra application behind ``python -m expmgr.train``."""
