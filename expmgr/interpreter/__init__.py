"""Holds all that expmgr does with the undocumented parts of CPython and of its standard library.

A release of Python may change any of them without an error, so ``selftest.py`` tries those that a launch needs before
the launch claims its run. Ruff's ``banned-api`` keeps them out of the other packages.
"""
