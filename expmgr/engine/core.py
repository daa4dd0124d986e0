"""What a front end starts once its ranks can talk: the claim, and the parts that act on it."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from expmgr.console import count
from expmgr.data.checks import DataChecks
from expmgr.distributed.group import RankGroup
from expmgr.engine.adapter import TrainerAdapter
from expmgr.engine.checkpointer import Checkpointer
from expmgr.engine.coordinator import StepCoordinator
from expmgr.engine.probe import Probe
from expmgr.engine.roles import Leader, Role
from expmgr.engine.step_timer import StepTimer
from expmgr.engine.watchdog import Watchdog
from expmgr.errors import Interrupted, Preempted
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.scope import AttemptScope


class Engine:
    """This rank's part in a claimed attempt. Making one is a collective."""

    def __init__(self, scope: AttemptScope, *, world_size: int, device: torch.device, parts: Iterable[object]) -> None:
        """``parts`` are the objects whose source files the result depends on."""
        self.scope, self.spec, self.timer = scope, scope.spec, StepTimer()
        self.group = scope.hold(_joined(scope.on_fatal)) if world_size > 1 else Group()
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
        return Checkpointer(adapter, self.group, self.role, self.timer, self.plan, self.spec.storage, config)

    def coordinator(self, adapter: TrainerAdapter) -> StepCoordinator:
        checkpointer, monitor = self.checkpointer(adapter), self.scope.monitor
        return StepCoordinator(adapter, checkpointer, self.group, self.role, monitor, self.timer, self.spec.settings)


@contextmanager
def _joined(on_fatal: Callable[[str], None]) -> Iterator[RankGroup]:
    group, watchdog = RankGroup(), Watchdog(on_fatal)
    host, failed = socket.gethostname(), True
    try:
        started_by_a_rank = (host, os.getppid()) in group.broadcast(group.gather((host, os.getpid())))
        try:
            yield group
        except (Preempted, Interrupted) as leaving:
            failed = False
            if started_by_a_rank:  # the launch's status is the parent's, and its launcher would kill it for a 75
                leaving.code = 0
            raise
        failed = False
    finally:
        watchdog.close(failed=failed)
        if not failed:
            group.close()


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} CPU with {count(torch.get_num_threads(), 'thread')}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
