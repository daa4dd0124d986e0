"""Tracks what the training thread is doing, and since when. The watchdog judges progress by this alone."""

import math
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from expmgr.interpreter.frames import raise_in

_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch.utils.cpp_extension", "triton.")
_PATIENCE = 10  # times as long as a step is given
_LEAST_SAVE_SECONDS = 600.0


class Phase(Enum):
    """Names what the training thread is doing, which decides how long it may go without progress."""

    STARTING = auto()  # preparing data or loading, which may take any time
    STEP = auto()
    SLOW = auto()  # the first batch, a validation's, or the code between epochs
    SAVING = auto()
    WRITING = auto()  # the part of a save that waits for no other rank
    OVER = auto()


class Activity:
    """Records the training thread's phase and the time of its last progress. Make it on that thread."""

    def __init__(self) -> None:
        self.phase, self.since = Phase.STARTING, time.monotonic()
        self._thread = threading.get_ident()

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self.since

    @property
    def is_saving(self) -> bool:
        return self.phase in (Phase.SAVING, Phase.WRITING)

    def beat(self, phase: Phase | None = None) -> None:
        self.phase, self.since = phase or self.phase, time.monotonic()

    @contextmanager
    def doing(self, phase: Phase) -> Iterator[None]:
        outer = self.phase
        self.beat(phase)
        try:
            yield
        finally:
            self.beat(outer)

    def allowance(self, step_seconds: float, *, validating: bool = False) -> float:
        """Return how many seconds the current phase may go without progress, if a step is allowed ``step_seconds``."""
        if self.phase in (Phase.STARTING, Phase.OVER):
            return math.inf
        if self.is_saving:
            return max(_PATIENCE * step_seconds, _LEAST_SAVE_SECONDS)
        return step_seconds * (_PATIENCE if validating or self.phase is Phase.SLOW else 1)

    def is_compiling(self) -> bool:
        frames = traceback.walk_stack(sys._current_frames()[self._thread])
        return any(str(frame.f_globals.get("__name__")).startswith(_COMPILERS) for frame, _ in frames)

    def stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames()[self._thread]))

    def halt(self) -> None:
        """Keep the training thread from ever running Python again, so that another may read its state."""
        raise_in(self._thread, _Halt)


class _Halt(BaseException):
    """Parks the thread that it is raised in. Its constructor never returns, so no ``finally`` changes the state."""

    def __init__(self, *_: object) -> None:
        while True:
            time.sleep(3600)
