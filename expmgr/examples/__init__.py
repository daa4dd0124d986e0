"""Ordinary Lightning modules and data for the packaged experiments. None of them knows of expmgr."""
