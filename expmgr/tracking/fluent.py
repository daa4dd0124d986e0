"""Redirects MLflow's plain functions, such as ``mlflow.log_artifact``, to the training's own run.

They start a run of their own where none is active, which would leave a stray one for each attempt.
"""

import logging
import posixpath
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import wrapt

log = logging.getLogger(__name__)

# The tracking URI and the run's id, or None if they cannot be had.
Locate = Callable[[], tuple[str, str] | None]
# Is told of each file that is logged at the top of the run's artifacts.
OnFile = Callable[[Path], None]

_FLUENT, _MODELS = "mlflow.tracking.fluent", "mlflow.models.model"


@dataclass
class _Redirection:
    """Sends MLflow's plain calls to one run. Its patches last as long as ``undo``."""

    locate: Locate
    on_file: OnFile
    undo: ExitStack | None
    run_id: str | None = None  # once a call has been sent there

    def patch(self, fluent: Any) -> None:
        if self.undo is None:  # MLflow was imported only after the block
            return
        run = partial(self._get_or_start_run, fluent, fluent._get_or_start_run)
        self.undo.enter_context(mock.patch.object(fluent, "_get_or_start_run", run))
        self.undo.enter_context(mock.patch.object(fluent, "MlflowClient", _client_class(fluent.MlflowClient, self)))
        creating = wrapt.FunctionWrapper(fluent._create_logged_model, self._call_as_active)
        self.undo.enter_context(mock.patch.object(fluent, "_create_logged_model", creating))

    def patch_models(self, models: Any) -> None:
        """Patch ``Model.log``, which every flavor's ``log_model`` calls and which looks only at the active run."""
        if self.undo is not None:
            logging_a_model = wrapt.FunctionWrapper(vars(models.Model)["log"], self._call_as_active)
            self.undo.enter_context(mock.patch.object(models.Model, "log", logging_a_model))

    def _get_or_start_run(self, fluent: Any, plain: Callable[[], Any]) -> Any:
        return self._our_run(fluent) or plain()

    def _call_as_active(self, plain: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        """Make the run active for this call only, since MLflow marks an active run as finished when a process ends."""
        fluent = sys.modules[_FLUENT]
        if (run := self._our_run(fluent)) is None:
            return plain(*args, **kwargs)
        stack, active = fluent._active_run_stack.get(), fluent.ActiveRun(run)
        stack.append(active)
        try:
            return plain(*args, **kwargs)
        finally:
            stack.remove(active)

    def _our_run(self, fluent: Any) -> Any:
        """Point MLflow at the run's store and return the run, unless the script has opened one of its own."""
        if self.undo is None or fluent.active_run() or not (found := self.locate()):
            return None
        mlflow, (uri, self.run_id) = sys.modules["mlflow"], found
        if mlflow.get_tracking_uri() != uri:
            previous = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
            self.undo.callback(mlflow.set_tracking_uri, previous)
            mlflow.set_tracking_uri(uri)
        return mlflow.get_run(self.run_id)

    def tell_of_files(self, run_id: str, files: Iterable[Path], artifact_path: str | None) -> None:
        if run_id == self.run_id and posixpath.normpath(artifact_path or ".") == ".":
            for file in filter(Path.is_file, files):
                self.on_file(file)

    def already_set(self, client: Any, run_id: str, params: dict[str, Any]) -> set[str]:
        stored = client.get_run(run_id).data.params if params and run_id == self.run_id else {}
        if changed := [key for key, value in params.items() if stored.get(key, str(value)) != str(value)]:
            names = ", ".join(changed)
            log.warning("MLflow keeps the first value of the params %s. Log what changes as a tag.", names)
        return set(changed)


@contextmanager
def redirected_to(locate: Locate, on_file: OnFile) -> Iterator[None]:
    """Redirect MLflow's fluent calls in this block, such as ``mlflow.log_metric``, to the run that ``locate`` finds.

    MLflow is not imported for this, and ``locate`` runs only once such a call is made.
    """
    with ExitStack() as undo:
        redirection = _Redirection(locate, on_file, undo)
        undo.callback(setattr, redirection, "undo", None)
        wrapt.register_post_import_hook(redirection.patch, _FLUENT)
        wrapt.register_post_import_hook(redirection.patch_models, _MODELS)
        yield


def _client_class(plain: Any, redirection: _Redirection) -> type:
    class Client(plain):  # type: ignore[misc]
        """Replaces ``MlflowClient``, to report the files that are logged and to skip params that are already set.

        A param such as a host's name may change on a resume, which MLflow would refuse.
        """

        def log_artifact(self, run_id: str, local_path: Any, artifact_path: str | None = None) -> None:
            super().log_artifact(run_id, local_path, artifact_path)
            redirection.tell_of_files(run_id, [Path(local_path)], artifact_path)

        def log_artifacts(self, run_id: str, local_dir: Any, artifact_path: str | None = None) -> None:
            super().log_artifacts(run_id, local_dir, artifact_path)
            redirection.tell_of_files(run_id, Path(local_dir).glob("*"), artifact_path)

        def log_param(self, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
            if redirection.already_set(self, run_id, {key: value}):
                return value
            return super().log_param(run_id, key, value, *args, **kwargs)

        def log_batch(self, run_id: str, metrics: Any = (), params: Any = (), *args: Any, **kwargs: Any) -> Any:
            known = redirection.already_set(self, run_id, {param.key: param.value for param in params})
            return super().log_batch(run_id, metrics, [p for p in params if p.key not in known], *args, **kwargs)

    return Client
