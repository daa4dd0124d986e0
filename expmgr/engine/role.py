"""Defines the calls that the engine makes on every rank. Most do nothing except on rank 0, which is a ``Leader``."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from expmgr.checkpoints.snapshot import AtRest, Snapshot, StateMovedError
from expmgr.checkpoints.writer import Write
from expmgr.errors import ExpmgrError
from expmgr.platforms.notices import Notice
from expmgr.runs.format.manifest import Manifest, Position
from expmgr.runs.format.proofs import Proof


class Role:
    """Implements the calls for every rank but rank 0.

    Such a rank records and decides nothing, and writes only its own shards.
    """

    def __init__(self) -> None:
        self.has_ended, self.snapshot = False, Snapshot()
        self._writing: threading.Thread | None = None

    @property
    def save_seconds(self) -> float:
        """How many seconds the last save took."""
        return 0.0

    @property
    def is_exact(self) -> bool:
        return True

    def failure(self) -> ExpmgrError | None:
        """Return the error that must end the attempt on all ranks, if there is one."""

    def warn(self, message: str) -> None: ...

    def diverged(self, step: int) -> ExpmgrError | None:
        """Report that the weights are not finite. Return an error if they must not be saved."""

    def training_begins(self, step: int) -> None: ...

    def record_progress(self, step: int, trained: float) -> None: ...

    def record_metrics(self, values: Mapping[str, float], step: int | None) -> None: ...

    def record_notice(self, notice: Notice, kill_time: float | None) -> None: ...

    def record(self, event: str, **details: Any) -> None: ...

    def store(self, name: str, content: dict[str, Any]) -> None:
        """Write a small file into the attempt's folder, after any save that is under way."""

    def store_proof(self, step: int, proof: Proof) -> None: ...

    def hold_records(self) -> None:
        """Stop writing progress and metrics to the journal, since the step under way may be discarded."""

    def release_records(self) -> None: ...

    def training_ended(self) -> None:
        self.has_ended = True

    def must_look_at_weights(self) -> bool:
        """Tell whether a logged value has turned NaN or infinite since the last call."""
        return False

    def is_save_due(self, previous_step: int, step: int, pause: float | None) -> bool:
        """Tell whether a periodic save is due. ``pause`` is how long this attempt's last save held up training."""
        return False

    def is_among_best(self, candidate: Callable[[], Manifest]) -> bool:
        return False

    def needs(self, position: Position) -> bool:
        """Tell whether the position has no checkpoint yet. This waits for a save that is under way."""
        return False

    def make_way(self, position: Position, seconds_left: float) -> None:
        """Finish or cancel the save that is under way, so that a notice's save of ``position`` can begin."""

    def write(self, draft: Manifest, checkpoint: dict[str, Any], trained: float, at_rest: AtRest | None) -> None:
        """Write a checkpoint, in the background unless ``at_rest`` is None."""

    def write_together(
        self, draft: Manifest, rest: dict[str, Any], trained: float, write: Write, *, background: bool = False
    ) -> None:
        def write_own_part() -> None:
            with suppress(OSError, StateMovedError):  # rank 0 is told of it too
                write()

        if background:
            self._writing = threading.Thread(target=write_own_part, name="expmgr-save")
            self._writing.start()
        else:
            write_own_part()

    def wait_until_written(self) -> None:
        if self._writing:
            self._writing.join()
