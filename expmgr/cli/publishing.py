"""The MLflow store that a command should act on for a run."""

import os
from collections.abc import Iterator

from expmgr.config.secrets import MASK
from expmgr.errors import ExpmgrError
from expmgr.runs.folder import RunFolder
from expmgr.runs.mlflow_link import MlflowLink, read_link

_DEFAULT_STORE = "mlflow.db"


def configured_uri(run: RunFolder) -> str | None:
    """None is ``MLFLOW_TRACKING_URI``, or else MLflow's default."""
    return _usable(run.owner.settings.get("mlflow.tracking_uri") if run.owner else None)


def published_uri(run: RunFolder) -> str | None:
    """The store that has the run, as far as can be told. None if there is none."""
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
