"""The history page: one HTML file with no script, and nothing to fetch."""

from functools import cache

import jinja2

from expmgr.reports import timeline, wording
from expmgr.reports.family import Family, tree
from expmgr.runs.folder import RunFolder

_MOST_PRUNED = 200


def history_page(run: RunFolder, family: Family | None = None) -> str:
    return _template().render(
        run=run,
        chart=timeline.lay_out(run.attempts, run.lineage),
        checkpoints=wording.lineage_rows(run, _MOST_PRUNED),
        family=tree(run, family or Family()),
        monitor=run.keep.monitor,
        frame=timeline,
        say=wording,
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("expmgr.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("history.html.jinja")
