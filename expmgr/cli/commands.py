"""Registers the commands, in the order of the help. Each imports MLflow, OmegaConf or torch only when it runs."""

import typer

from expmgr.cli.exporting import export
from expmgr.cli.looking import diff, ls, show, verify
from expmgr.cli.pruning import prune
from expmgr.cli.publishing import sync
from expmgr.cli.removal import rm
from expmgr.cli.resuming import resume
from expmgr.cli.training import drill, stop

app = typer.Typer(
    help="Look at and look after runs. Train with `python -m expmgr.train`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (ls, show, diff, verify, stop, resume, sync, export, prune, rm):
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True})(drill)
