"""The ``expmgr`` command."""

import sys

from expmgr.errors import EXIT_FAILED, ExpmgrError


def main() -> None:
    from expmgr.cli.commands import app
    from expmgr.cli.output import complain

    try:
        app(prog_name="expmgr")
    except (ExpmgrError, OSError) as error:
        complain(str(error))
        sys.exit(EXIT_FAILED)
