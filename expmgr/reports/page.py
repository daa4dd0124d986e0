"""Draws the history page, which is one HTML file with nothing to fetch."""

import base64
import hashlib
from functools import cache

import jinja2

from expmgr.reports import timeline, wording
from expmgr.reports.family import Family, tree
from expmgr.runs.folder import RunFolder

_MOST_PRUNED = 200
# MLflow shows the page from a blob, against which no link resolves, and only the browser knows the UI's address.
_LINK_SCRIPT = (
    "if (location.protocol == 'blob:') for (const link of document.querySelectorAll('#family a')) "
    "link.href = new URL(link.dataset.page, document.referrer || new URL(location.pathname).origin)"
)


def history_page(run: RunFolder, family: Family | None = None) -> str:
    return _template().render(
        run=run,
        chart=timeline.lay_out(run.attempts, run.lineage),
        checkpoints=wording.lineage_rows(run, _MOST_PRUNED),
        family=tree(run, family or Family()),
        monitor=run.keep.monitor,
        script=_LINK_SCRIPT,
        script_digest=base64.b64encode(hashlib.sha256(_LINK_SCRIPT.encode()).digest()).decode(),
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
