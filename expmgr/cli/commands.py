"""Registers the commands. Each imports MLflow, OmegaConf or torch only when it runs."""

import sys
from typing import Any

import click

from expmgr.cli.checking import verify
from expmgr.cli.exporting import export
from expmgr.cli.looking import diff, ls, show
from expmgr.cli.pruning import prune
from expmgr.cli.publishing import sync
from expmgr.cli.removal import rm
from expmgr.cli.training import drill, resume, stop
from expmgr.errors import EXIT_INTERRUPTED


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands in the order in which they were given, and not by name."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, which means a failure
            sys.exit(EXIT_INTERRUPTED)


app = _Commands(
    "expmgr",
    [ls, show, diff, verify, stop, resume, sync, export, prune, rm, drill],
    help="Look at and look after runs. Train with `python -m expmgr.train`.",
    context_settings={"help_option_names": ["-h", "--help"]},
)
