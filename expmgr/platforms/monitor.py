"""Combines an attempt's sources of notices, and tells how much time is left once one has come."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext

from expmgr.config.checks import parse_signals
from expmgr.config.schema import PreemptionConfig
from expmgr.platforms.base import Platform
from expmgr.platforms.notices import Inbox, Notice, NoticeReceived
from expmgr.platforms.signals import SignalListener, WakeupPipe

log = logging.getLogger(__name__)

# For the journal, the requeue and the exit, and for a limit's own imprecision.
_MOST_SPARE_SECONDS = 10.0

_has_had_peers = False


def remember_peers() -> None:
    """Note that this process has other ranks. They stay for the next fit, though Lightning clears WORLD_SIZE."""
    global _has_had_peers
    _has_had_peers = True


def has_peers() -> bool:
    """Tell whether other ranks may be waiting for this process, so that it must not leave by itself."""
    sizes = (os.environ.get(name, "1") for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    return _has_had_peers or any(size not in ("", "1") for size in sizes)


def listener_for(config: PreemptionConfig, platform: Platform, inbox: Inbox) -> SignalListener:
    return SignalListener([*parse_signals(config.signals), *platform.signals], inbox, launcher_echoes=has_peers())


class PreemptionMonitor:
    """Runs an attempt's signal handlers, its deadline and its cloud poller."""

    def __init__(
        self, config: PreemptionConfig, platform: Platform, started: float, clock: Callable[[], float] = time.time
    ) -> None:
        self._clock = clock
        self.inbox = Inbox()
        self.grace_seconds = _grace_seconds(config, platform)
        self._config, self._platform, self._started = config, platform, started
        self._deadline: float | None = None
        self._listener: SignalListener | None = None
        self._wakeup: WakeupPipe | None = None
        if config.enabled:
            self._listener = listener_for(config, platform, self.inbox)

    @contextmanager
    def watching(self, *, first_on_machine: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if self._listener:
                stack.enter_context(self._listener)
                self._wakeup = stack.enter_context(closing(WakeupPipe()))
                if self._config.cloud and first_on_machine:
                    from expmgr.platforms import cloud

                    stack.enter_context(cloud.watching(self._config.cloud, self.inbox))
            yield

    @property
    def passes_notices_on(self) -> bool:
        """Tell whether an entry point, such as a sweep, listens around the attempt and acts on its notice."""
        return bool(self._listener and not self._listener.is_outermost)

    def poll(self) -> None:
        """Post notices for new signals or the end of torchrun. The watchdog calls it: the main thread may be stuck."""
        if self._listener and self._wakeup:
            for number in self._wakeup.drain():
                self._listener.take(number)
            if (torchrun := self._platform.torchrun) and torchrun.is_gone:
                self.inbox.post(Notice("the end of torchrun"))

    def warn_of_launcher(self) -> None:
        if self._config.enabled and (torchrun := self._platform.torchrun):
            for remark in torchrun.remarks(parse_signals(self._config.signals), self._config.grace_seconds):
                log.warning("%s", remark)

    def learn_deadline(self) -> None:
        """Set the deadline from ``max_seconds`` and the job's time limit. It may ask Slurm, so only rank 0 does."""
        if self._config.enabled:
            own = self._config.max_seconds and self._started + self._config.max_seconds
            self._deadline = min(filter(None, (own, self._platform.end_time())), default=None)

    def check_deadline(self, needed_seconds: float) -> None:
        """Post a notice once ``needed_seconds`` of work only just fit before the time limit."""
        if self._deadline is not None:
            spare = min(_MOST_SPARE_SECONDS, (self._deadline - self._started) / 10)
            if self._clock() + needed_seconds + spare >= self._deadline:
                self.inbox.post(Notice("time limit", kill_time=self._deadline))

    def kill_time(self, notice: Notice) -> float | None:
        """Return when the process will be killed, or None after Ctrl-C or a stop request, which no kill follows."""
        return None if notice.deliberate else notice.kill_time or notice.received + self.grace_seconds

    def seconds_left(self) -> float:
        """Return the seconds until the kill that a notice has announced, or infinity."""
        kill_time = self.inbox.notice and self.kill_time(self.inbox.notice)
        return kill_time - self._clock() if kill_time else math.inf

    def check(self) -> None:
        if self.inbox.notice:
            raise NoticeReceived

    def reacting(self, reaction: Callable[[], None] | None) -> AbstractContextManager[None]:
        return self._listener.reacting(reaction) if self._listener else nullcontext()

    def stop_reacting(self) -> None:
        if self._listener:
            self._listener.stop_reacting()


def _grace_seconds(config: PreemptionConfig, platform: Platform) -> float:
    if platform.torchrun is None or (limit := platform.torchrun.grace_seconds) is None:
        return config.grace_seconds or platform.grace_seconds
    # On a machine with no scheduler, torchrun's is the only kill that is known to come.
    return min(config.grace_seconds or (limit if platform.name == "local" else platform.grace_seconds), limit)
