"""The front end for a hand-written loop. It does not import Lightning.

``Variables`` copies the live variables of the script's frame into one more root of the audit, and writes restored ones
back. ``liveness.py`` reads from the bytecode which are live, and ``forms.py`` reads from the source which loops could
not go on. Three things have no public interface in CPython: locals are written back with ``PyFrame_LocalsToFast``
before 3.13, the count of an ``enumerate`` is set in its memory after a check of the layout, and a trace function waits
for the first line of a loop that uses no iterator of ours.
"""

from expmgr.frontends.loop.loop import Loop, open_loop

__all__ = ["Loop", "open_loop"]
