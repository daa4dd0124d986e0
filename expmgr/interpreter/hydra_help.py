"""Lets Hydra 1.3 start on Python 3.14, whose argparse rejects the help of Hydra's ``--shell-completion``."""

import sys
from typing import Any


def accept() -> None:
    """Exempt that one help text, which is an object and not a string, from argparse's check."""
    if sys.version_info < (3, 14):
        return
    import argparse

    def check_help(parser: Any, action: argparse.Action) -> None:
        if not type(action.help).__module__.startswith("hydra."):
            check(parser, action)

    if check := getattr(argparse.ArgumentParser, "_check_help", None):
        argparse.ArgumentParser._check_help = check_help
