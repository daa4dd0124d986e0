"""MLflow's plain functions, such as ``mlflow.log_artifact``, start a run of their own where none is active.

In a training that would be a stray one for each attempt. So for a while they are given the training's run instead.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import wrapt

# The tracking URI and the run's id, or None if they cannot be had.
Locate = Callable[[], tuple[str, str] | None]

_open: list[tuple[Locate, ExitStack]] = []


@contextmanager
def redirected_to(locate: Locate) -> Iterator[None]:
    """MLflow is not imported for this, and ``locate`` is called only if the user's code does log."""
    _install()
    with ExitStack() as undo:
        _open.append((locate, undo))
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
        mlflow = sys.modules["mlflow"]

        if mlflow.get_tracking_uri() != found[0]:
            previous = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
            _open[-1][1].callback(mlflow.set_tracking_uri, previous)
            mlflow.set_tracking_uri(found[0])
        # Never made the active run, which MLflow would mark as finished when the process ends.
        return mlflow.get_run(found[1])

    fluent._get_or_start_run = get_or_start_run
