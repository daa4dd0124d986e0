"""Implements ``expmgr drill``, which checks that an experiment resumes exactly.

A *drill* trains a few steps in a scratch folder, with and without interruptions, and compares the results.
"""

from expmgr.drill.report import command

__all__ = ["command"]
