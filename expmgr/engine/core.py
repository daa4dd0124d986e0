"""What a front end starts once its ranks can talk: the claim, and the parts that act on it."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from expmgr.console import count
from expmgr.data.checks import DataChecks
from expmgr.distributed.group import RankGroup
from expmgr.engine.adapter import TrainerAdapter
from expmgr.engine.checkpointer import Checkpointer
from expmgr.engine.coordinator import StepCoordinator
from expmgr.engine.last_boundary import LastBoundary
from expmgr.engine.leader import Leader
from expmgr.engine.probe import Probe
from expmgr.engine.role import Role
from expmgr.engine.step_timer import StepTimer
from expmgr.engine.watchdog import Watchdog
from expmgr.lifecycle.group import Group


class Engine:
    """Owns this rank's part in an attempt: its groups, start plan, role and timer. Making one is a collective."""

    def __init__(self, watchdog: Watchdog, *, world_size: int, device: torch.device, parts: Iterable[object]) -> None:
        """``parts`` are the objects whose source files the result depends on."""
        scope, self.watchdog = watchdog.scope, watchdog
        self.scope, self.spec, self.timer = scope, scope.spec, StepTimer(activity=watchdog.activity)
        self.group, self._writers = scope.hold(_joined(watchdog)) if world_size > 1 else (Group(), Group())
        self.plan = scope.acquire(self.group, parts=parts, hardware=_describe_hardware(device))
        self.role = Leader(scope.attempt, self.plan, self.spec.settings) if scope.attempt else Role(self.spec.settings)
        self.probe = scope.drill and Probe(scope.drill, scope, self.group, self.role, self.plan.attempt, device)

    @property
    def state_name(self) -> str:
        """What messages call the state that this attempt starts from."""
        return self.plan.checkpoint.name if self.plan.checkpoint else str(self.spec.settings.resume.checkpoint)

    @property
    def data_checks(self) -> DataChecks:
        return DataChecks(self.spec.settings.resume, self.role.inexact, self.role.mismatch, self.plan.forks)

    def checkpointer(self, adapter: TrainerAdapter) -> Checkpointer:
        config = self.spec.settings.checkpoint
        return Checkpointer(
            adapter, self.group, self.role, self.timer, self.plan, self.spec.storage, config, self._writers
        )

    def coordinator(self, adapter: TrainerAdapter) -> StepCoordinator:
        checkpointer, monitor = self.checkpointer(adapter), self.scope.monitor
        settings = self.spec.settings
        coordinator = StepCoordinator(adapter, checkpointer, self.group, self.role, monitor, self.timer, settings)
        self.watchdog.check.training = LastBoundary(adapter, checkpointer, self.role, self.timer, settings.checkpoint)
        return coordinator


@contextmanager
def _joined(watchdog: Watchdog) -> Iterator[tuple[RankGroup, RankGroup]]:
    """Make a group for each thread that makes collectives: training, the writing of shards, and the watchdog."""
    group, writers, its_group, host = RankGroup(), RankGroup(), RankGroup(), socket.gethostname()
    watchdog.scope.started_by_a_rank = (host, os.getppid()) in group.all_gather((host, os.getpid()))
    watchdog.group = its_group
    try:
        yield group, writers
    finally:
        watchdog.close()
        # A group in which a collective may still be waiting is left open, since closing it would wait too.
        if watchdog.parted_in_order:
            for each in (its_group, writers, group):
                each.close()
        elif watchdog.rescued_together:
            its_group.close()


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} CPU with {count(torch.get_num_threads(), 'thread')}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
