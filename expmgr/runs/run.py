"""The public view of a run."""

from pathlib import Path

from expmgr.runs.folder import Point, RunFolder, open_folder
from expmgr.runs.format.mlflow_link import read_link
from expmgr.runs.format.records import Origin
from expmgr.runs.history.history import Attempt, Checkpoint


class Run:
    """A run as it stood when first asked. Open it again to see what has happened since."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.path: str = folder.path
        self.name: str = folder.stored.name
        self.id: str = folder.stored.id
        self.origin: Origin | None = folder.origin

    def __repr__(self) -> str:
        return f"<Run {self.name}/{self.id}, {self.state} at step {self.step}>"

    @property
    def attempts(self) -> list[Attempt]:
        return self._folder.attempts

    @property
    def state(self) -> str:
        """The last attempt's outcome, or ``new`` before the first."""
        return self._folder.state

    @property
    def step(self) -> int:
        """The step that training has reached; for a run that has stopped, the one it would go on from."""
        return self._folder.step

    @property
    def preemptions(self) -> int:
        """Attempts that ended on a notice. Those killed without one have the outcome ``lost``."""
        return self._folder.preemptions

    @property
    def steps_lost(self) -> int:
        return self._folder.steps_lost

    @property
    def goodput(self) -> float:
        """The share of the attempts' time that went into steps that were kept."""
        return self._folder.goodput

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that are kept, oldest first."""
        return self._folder.checkpoints

    @property
    def lineage(self) -> list[Checkpoint]:
        """Every checkpoint ever committed, pruned ones too, oldest first."""
        return self._folder.lineage

    @property
    def latest_checkpoint(self) -> Checkpoint | None:
        return self._folder.latest_checkpoint

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """By ``checkpoint.keep.monitor``."""
        return self._folder.best_checkpoint

    @property
    def mlflow_run_id(self) -> str | None:
        """Of the store that it was last published to. None for the first seconds of its first attempt."""
        link = read_link(self._folder.storage)
        return link.run_id if link else None

    def metrics(self) -> dict[str, list[Point]]:
        """One curve for each metric, test results too. Of a step that was trained twice, the first value stands."""
        return self._folder.metrics()


def open_run(path: str | Path) -> Run:
    """Open ``<root>/<name>/<id>``, in a folder or a bucket."""
    return Run(open_folder(path))
