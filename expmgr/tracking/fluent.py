"""MLflow's plain functions, such as ``mlflow.log_artifact``, start a run of their own where none is active.

In a training that would be a stray one for each attempt. So for a while they are given the training's run instead.
"""

import logging
import posixpath
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import wrapt

log = logging.getLogger(__name__)

# The tracking URI and the run's id, or None if they cannot be had.
Locate = Callable[[], tuple[str, str] | None]
# Is told of each file that is logged at the top of the run's artifacts.
OnFile = Callable[[Path], None]

_open: list[tuple[Locate, OnFile, ExitStack]] = []
_ours: dict[str, OnFile] = {}  # by their ids, the runs that calls have been sent to


@contextmanager
def redirected_to(locate: Locate, on_file: OnFile) -> Iterator[None]:
    """MLflow is not imported for this, and ``locate`` is called only if the user's code does log."""
    _install()
    with ExitStack() as undo:
        _open.append((locate, on_file, undo))
        undo.callback(_open.pop)
        yield


@cache
def _install() -> None:
    wrapt.register_post_import_hook(_wrap, "mlflow.tracking.fluent")


def _wrap(fluent: Any) -> None:
    plain = fluent._get_or_start_run

    def get_or_start_run() -> Any:
        if not _open or fluent.active_run() or not (found := _open[-1][0]()):
            return plain()
        mlflow, (_, on_file, undo) = sys.modules["mlflow"], _open[-1]
        if mlflow.get_tracking_uri() != found[0]:
            previous = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
            undo.callback(mlflow.set_tracking_uri, previous)
            mlflow.set_tracking_uri(found[0])
        _ours[found[1]] = on_file
        # Never made the active run, which MLflow would mark as finished when the process ends.
        return mlflow.get_run(found[1])

    class Client(fluent.MlflowClient):  # type: ignore[misc]
        """Reports logged files. Skips a param that has changed, such as a host's name, or a resume would fail."""

        def log_artifact(self, run_id: str, local_path: Any, artifact_path: str | None = None) -> None:
            super().log_artifact(run_id, local_path, artifact_path)
            _tell_of_files(run_id, [Path(local_path)], artifact_path)

        def log_artifacts(self, run_id: str, local_dir: Any, artifact_path: str | None = None) -> None:
            super().log_artifacts(run_id, local_dir, artifact_path)
            _tell_of_files(run_id, Path(local_dir).glob("*"), artifact_path)

        def log_param(self, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
            return (
                value
                if _already_set(self, run_id, {key: value})
                else super().log_param(run_id, key, value, *args, **kwargs)
            )

        def log_batch(self, run_id: str, metrics: Any = (), params: Any = (), *args: Any, **kwargs: Any) -> Any:
            known = _already_set(self, run_id, {param.key: param.value for param in params})
            return super().log_batch(run_id, metrics, [p for p in params if p.key not in known], *args, **kwargs)

    fluent._get_or_start_run, fluent.MlflowClient = get_or_start_run, Client


def _tell_of_files(run_id: str, files: Iterable[Path], artifact_path: str | None) -> None:
    if run_id in _ours and posixpath.normpath(artifact_path or ".") == ".":
        for file in filter(Path.is_file, files):
            _ours[run_id](file)


def _already_set(client: Any, run_id: str, params: dict[str, Any]) -> set[str]:
    stored = client.get_run(run_id).data.params if params and run_id in _ours else {}
    if changed := [key for key, value in params.items() if stored.get(key, str(value)) != str(value)]:
        log.warning("MLflow keeps the first value of the params %s. Log what changes as a tag.", ", ".join(changed))
    return set(changed)
