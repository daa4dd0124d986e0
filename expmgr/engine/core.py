"""Joins the ranks, and makes the parts of the engine that act on a claimed run."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from expmgr.distributed.group import RankGroup
from expmgr.engine.checkpointer import Checkpointer
from expmgr.engine.checks import Checks
from expmgr.engine.coordinator import StepCoordinator
from expmgr.engine.judge import Judge
from expmgr.engine.leader import Leader
from expmgr.engine.probe import Probe
from expmgr.engine.role import Role
from expmgr.engine.step_timer import StepTimer
from expmgr.engine.verifier import Verifier
from expmgr.engine.watchdog import Watchdog
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.group import Group
from expmgr.state.capture import TrainingState


class Engine:
    """Builds and holds the objects that run one attempt on this rank, such as its checkpointer and verifier."""

    def __init__(
        self,
        watchdog: Watchdog,
        plan: StartPlan,
        state: TrainingState,
        judge: Judge,
        checks: Checks,
        group: Group,
        writers: Group,
    ) -> None:
        scope, spec, training = watchdog.scope, watchdog.scope.spec, state.training
        self.plan, self.timer = plan, StepTimer(activity=watchdog.activity)
        self.role = role = Leader(scope.attempt, plan, spec.settings, training.sources()) if scope.attempt else Role()
        self.checkpointer = Checkpointer(state, group, role, self.timer, plan, spec, writers)
        self.coordinator = StepCoordinator(scope, self.checkpointer, checks, group, role)
        self.verifier = Verifier(state, judge, checks, group, role, plan)
        self.probe = Probe(scope.drill, scope, group, role, training.device) if scope.drill else None
        watchdog.check.checkpointer = self.checkpointer


@contextmanager
def joined(watchdog: Watchdog) -> Iterator[tuple[RankGroup, RankGroup]]:
    """Create three process groups, one each for the training thread, the shard writer and the watchdog.

    It yields the first two, and gives the third to ``watchdog``.
    """
    group, writers, host = RankGroup(), RankGroup(), socket.gethostname()
    with watchdog.connections.adopting():
        its_group = RankGroup()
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
