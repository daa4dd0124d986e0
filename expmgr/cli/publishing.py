"""Implements ``expmgr sync``, and finds the MLflow store that other commands should act on."""

import os
from collections.abc import Iterator
from typing import Any

import click

from expmgr.cli.options import exit_unless, readable_runs, runs_command
from expmgr.cli.output import complain, print_json, say, working
from expmgr.config.secret_forms import MASK
from expmgr.errors import ExpmgrError
from expmgr.runs import finding
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.mlflow_link import MlflowLink, read_link
from expmgr.storage import Storage
from expmgr.tracking.trouble import advised

_DEFAULT_STORE = "mlflow.db"


@runs_command
@click.argument("name", metavar="[RUN]", required=False)
@click.option("--tracking-uri", help="Where to publish, if not where the run did.")
@click.option("--restore", is_flag=True, help="First restore an experiment that was deleted.")
def sync(name: str | None, tracking_uri: str | None, restore: bool, root: Storage, as_json: bool) -> None:
    """Bring MLflow up to date, without doubling anything.

    Without RUN, it publishes all runs.
    """
    from expmgr.tracking.projection import Projection

    runs, ok = readable_runs(root, finding.all_runs) if name is None else ([finding.find(name, root)], True)
    results = []
    for run in runs:
        result: dict[str, Any] = {"name": run.name, "id": run.id, "tracking_uri": None, "mlflow_run_id": None}
        try:
            with working(f"Publishing {run.label}"):
                projection = Projection(run.path, tracking_uri or configured_uri(run))
                result["tracking_uri"] = projection.destination
                if restore:
                    projection.restore_experiment()
                result |= {"mlflow_run_id": projection.publish(), "error": None}
        except ExpmgrError as error:
            ok, result["error"] = False, str(error)
            complain(f"{run.label}: {advised(error, 'Run this again once that is put right, or pass --tracking-uri.')}")
        else:
            if not as_json:
                say(f"{run.label} is up to date in {result['tracking_uri']}, as run {result['mlflow_run_id']}.")
        results.append(result)
    if as_json:
        print_json(results)
    exit_unless(ok)


def refresh_mlflow(run: RunFolder) -> None:
    from expmgr.tracking.projection import Projection

    try:
        if uri := published_uri(run):
            with working("Updating MLflow"):
                Projection(run.path, uri, thorough=False).publish()
    except ExpmgrError as error:
        complain(f"MLflow is behind: {advised(error, f'`expmgr sync {run.id}` catches up.')}")


def configured_uri(run: RunFolder) -> str | None:
    """Return the tracking URI of the run's config. None stands for ``MLFLOW_TRACKING_URI`` or MLflow's default."""
    return _usable(run.owner.settings.get("mlflow.tracking_uri") if run.owner else None)


def published_uri(run: RunFolder) -> str | None:
    """Return the URI of the store that has the run, as far as can be told, or None if there is none."""
    from expmgr.tracking.store import database_file

    link, given = read_link(run.storage), os.environ.get("MLFLOW_TRACKING_URI")
    if not (link or (run.owner and run.owner.settings.get("mlflow.enabled", True))):
        return None
    # A project that was moved has taken its database along.
    for uri in _candidates(run, link, given):
        if uri and ((file := database_file(uri)) is None or file.exists()):
            return uri
    return f"sqlite:///{_DEFAULT_STORE}" if os.path.exists(_DEFAULT_STORE) else None


def _candidates(run: RunFolder, link: MlflowLink | None, given: str | None) -> Iterator[str | None]:
    if link:
        yield _usable(link.tracking_uri) or given
    yield configured_uri(run) or given


def _usable(uri: str | None) -> str | None:
    if uri is None or MASK not in uri:
        return uri
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        raise ExpmgrError(f"it published to {uri}, whose secret is not stored, and MLFLOW_TRACKING_URI is not set")
    return None
