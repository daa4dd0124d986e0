"""The front end for a hand-written loop. It does not import Lightning."""

from expmgr.frontends.loop.loop import Loop, open_loop

__all__ = ["Loop", "open_loop"]
