"""``expmgr drill``: put the user's own experiment through notices and kills, and compare it with itself."""

from expmgr.drill.report import command

__all__ = ["command"]
