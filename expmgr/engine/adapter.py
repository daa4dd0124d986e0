"""All that the engine asks of a front end."""

from typing import Any, NamedTuple, Protocol

import torch

from expmgr.runs.format.manifest import Position
from expmgr.state.rank_state import RankState

# Under this key a checkpoint holds what expmgr adds.
KEY = "expmgr"

Tree = dict[str, Any]


class CapturedState(NamedTuple):
    """The whole state at a boundary. Its large tensors are the live ones, so it is written or copied at once."""

    shared: Tree  # the same on every rank: weights, optimizers, schedules
    header: Tree  # likewise, and stored under KEY
    own: RankState
    finite: bool = True  # this rank's weights and buffers have not diverged


class TrainerAdapter(Protocol):
    """A training in progress. Calls that capture state may be collectives, and the engine makes them on all ranks."""

    @property
    def step(self) -> int:
        """Optimizer steps done."""

    @property
    def epoch(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def is_validating(self) -> bool: ...

    @property
    def is_sharded(self) -> bool:
        """Whether the weights or the optimizer's state are spread over the ranks."""

    def metrics(self, *, scored: bool = True) -> dict[str, float]:
        """The latest logged values. Unless ``scored``, without those that were measured on earlier weights."""

    def is_finite(self) -> bool:
        """Tell whether this rank's weights and buffers are free of new NaNs and infinities."""

    def capture(self) -> CapturedState: ...

    def keys_at_rest(self) -> list[str]:
        """Keys of the shared state that stay as they are until ``before_update``, and so can be copied late."""

    def split_shards(self, checkpoint: Tree) -> tuple[Tree, Tree] | None:
        """The parts that each rank writes for itself, and the rest. None where nothing is sharded."""

    @property
    def marked(self) -> Position | None:
        """The boundary that ``capture_marked`` would return."""

    @property
    def last_marked(self) -> Position | None:
        """As ``marked``, even if the weights have moved on since."""

    def mark(self, position: Position) -> None:
        """Copy what ``capture_marked`` needs to return this boundary later, if that can be done."""

    def unmark(self, why: str) -> None:
        """Declare the mark unusable. ``why`` completes the sentence "Nothing is saved, because..."."""

    def capture_marked(self, *, only_own: bool = False) -> CapturedState:
        """The state as at the mark. Raises ``CannotRollBackError`` if that can no longer be had.

        With ``only_own`` only the rank's own part is valid, and it is available even after the weights have moved.
        """
