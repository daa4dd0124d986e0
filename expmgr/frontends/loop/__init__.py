"""The front end for a hand-written loop. It does not import Lightning.

``Variables`` copies the live variables of the script's frame into one more root of the audit, and writes restored ones
back. ``forms.py`` reads from the source which loops could not go on. ``expmgr.interpreter`` does what CPython has no
public interface for: it tells which variables are live, writes them, sets the count of an ``enumerate``, and waits for
the first line of a loop that uses no iterator of ours.
"""

from expmgr.frontends.loop.loop import Loop, open_loop

__all__ = ["Loop", "open_loop"]
