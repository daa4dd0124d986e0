"""The step coordinator's decisions, with a fake state, group, role and clock."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

from expmgr.config.checks import parse_settings
from expmgr.engine.ballot import Vote
from expmgr.engine.checkpointer import Checkpointer
from expmgr.engine.checks import Checks
from expmgr.engine.coordinator import StepCoordinator, Verdict
from expmgr.engine.events import Boundary
from expmgr.engine.role import Role
from expmgr.engine.step_timer import StepTimer
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.group import Group
from expmgr.platforms.base import Platform
from expmgr.platforms.monitor import PreemptionMonitor
from expmgr.platforms.notices import Notice, NoticeReceived
from expmgr.state.capture import CapturedState
from expmgr.state.rollback import CannotRollBackError


class FakeState:
    """Stands for a ``TrainingState``, and for its ``Training`` too."""

    step = epoch = 0
    marked, last_marked, why_not = None, None, ""
    device, is_sharded, frontend = torch.device("cpu"), False, "fake"
    replica_of, configured_ranks, global_batch, zero = (), None, None, None

    @property
    def training(self):
        return self

    def metrics(self, *, scored=True):
        return {}

    def capture(self, ranks, how="live"):
        return CapturedState({"taken": how, "weights": torch.zeros(1)}, {}, {}, finite=True)

    def capture_marked(self, ranks, weights_have_moved=False):
        if not self.marked:
            raise CannotRollBackError(self.why_not)
        return self.capture(ranks, "marked")

    def assemble(self, captured, position, group):
        return captured.shared

    def mark(self, position):
        self.marked = self.last_marked = position

    def unmark(self, why):
        self.marked, self.why_not = None, why

    def keys_at_rest(self):
        return []

    def own_format(self, checkpoint):
        return None


class FakeGroup(Group):
    """Rank 0 of two. The other rank's part in each all-reduce is ``peer``."""

    size, peer, notice, reductions, sent_ahead = 2, Vote(long_window=False, haste=-99), None, 0, 0

    def all_reduce_max(self, values):
        self.reductions += 1
        return self._with_peer(values)

    def start_all_reduce_max(self, values):
        self.sent_ahead, agreed = self.sent_ahead + 1, self._with_peer(values)
        return lambda: agreed

    def _with_peer(self, values):
        return list(map(max, values, self.peer) if isinstance(values, Vote) else values)

    def gather(self, value):
        return [value, self.notice]


class FakeRole(Role):
    save_seconds, error, best = 1.0, None, False

    def __init__(self):
        super().__init__()
        self.due, self.saved, self.warnings, self.notices = set(), [], [], []

    def failure(self):
        return self.error

    def is_save_due(self, previous_step, step, pause):
        return step in self.due

    def is_among_best(self, candidate):
        return self.best

    def needs(self, position):
        return not any(draft.position >= position for draft, *_ in self.saved)

    def write(self, draft, checkpoint, trained, late):
        self.saved.append((draft, checkpoint["taken"], "foreground" if late is None else "background"))

    def warn(self, message):
        self.warnings.append(message)

    def record_notice(self, notice, kill_time):
        self.notices.append((notice.source, kill_time))


class Rig:
    def __init__(self, group=None, **config):
        self.now, self.state, self.role, self.group = 0.0, FakeState(), FakeRole(), group or Group()
        settings, timer = parse_settings(config), StepTimer(lambda: self.now)
        self.monitor = PreemptionMonitor(settings.preemption, Platform(), 0.0, lambda: self.now)
        self.monitor.learn_deadline()
        spec, plan = SimpleNamespace(settings=settings, storage=None), StartPlan("uid", 1)
        scope = SimpleNamespace(spec=spec, monitor=self.monitor)
        self.checkpointer = Checkpointer(self.state, self.group, self.role, timer, plan, spec, self.group)
        self.checkpointer.prepare_buffers = lambda: None
        self.coordinator = StepCoordinator(scope, self.checkpointer, Checks(scope), self.group, self.role)
        self.coordinator.training_begins(0)

    def steps(self, count, window=1, batch_seconds=1.0, notice_in=None):
        for _ in range(count):
            for batch in range(window):
                self.coordinator.inside_window() if batch else self.coordinator.at_boundary(Boundary(window))
                self.now += batch_seconds
                if batch == notice_in:
                    self.notice()
            self.coordinator.before_update()
            self.state.step += 1
            self.coordinator.leave_if_saved()

    def notice(self):
        self.monitor.inbox.post(Notice("SIGTERM", received=self.now))

    @property
    def saves(self):
        return [(draft.step, draft.stage, draft.reason, *how) for draft, *how in self.role.saved]


def test_it_saves_when_that_is_due_and_goes_on():
    rig = Rig(checkpoint={"keep": {"every_steps": 4}})
    rig.role.due = {2, 4}
    rig.steps(6)
    assert rig.saves == [(step, "ready", "periodic", "live", "background") for step in (2, 4)]
    assert [draft.milestone for draft, *_ in rig.role.saved] == [False, True]


def test_a_notice_waits_for_a_boundary_that_comes_in_time():
    rig = Rig()
    with pytest.raises(NoticeReceived):
        rig.steps(2, window=4, notice_in=0)
    assert rig.saves == [(1, "ready", "notice", "live", "foreground")]
    assert rig.role.notices == [("SIGTERM", 31.0)]


def test_a_window_that_would_outlast_the_grace_is_saved_from_its_start():
    rig = Rig()
    rig.steps(3, window=4, batch_seconds=10)
    with pytest.raises(NoticeReceived):
        rig.steps(1, window=4, batch_seconds=10, notice_in=0)
    assert (rig.saves, rig.now) == ([(3, "ready", "notice", "marked", "foreground")], 130)


@pytest.mark.parametrize(
    ("batch_seconds", "is_lost", "saves", "step"),
    [
        (1, False, [("preval", "marked"), ("ready", "live")], 2),
        (5, False, [("preval", "marked")], 1),
        (1, True, [("ready", "live")], 2),
    ],
)
def test_a_validation_is_saved_at_once_and_runs_on_while_time_is_ample(batch_seconds, is_lost, saves, step):
    rig = Rig()
    rig.steps(1)
    rig.coordinator.before_validation(5, at_boundary=True)
    if is_lost:
        rig.state.unmark("weights were swapped")
    rig.notice()
    with pytest.raises(NoticeReceived):
        for _ in range(5):
            rig.coordinator.before_validation_batch()
            assert len(rig.saves) == (not is_lost)
            rig.now += batch_seconds
        rig.coordinator.after_validation(at_boundary=True)
        rig.steps(1)
    assert rig.saves == [(1, stage, "notice", how, "foreground") for stage, how in saves]
    assert rig.state.step == step and rig.now < 20


@pytest.mark.parametrize(("seconds", "saved", "leaves"), [(1, 0, False), (None, 1, False), (60, 1, True)])
def test_code_that_cannot_be_interrupted_runs_after_a_notice_unless_it_is_too_long(seconds, saved, leaves):
    rig, left = Rig(), True
    rig.steps(1, notice_in=0)
    with suppress(NoticeReceived):
        rig.coordinator.before_unwatched_code(seconds)
        left = False
    assert (len(rig.saves), left) == (saved, leaves)


def test_a_time_limit_leaves_room_for_a_step_and_a_save():
    rig = Rig(preemption={"max_seconds": 100})
    with pytest.raises(NoticeReceived):
        rig.steps(100, batch_seconds=5)
    assert rig.role.notices == [("time limit", 100)]
    # After the next, 1.5 * (two batches and a save) and 10 s to spare would not fit. That next is the proof's step.
    assert (rig.saves[0][0], rig.now) == (15, 80)


def test_another_ranks_notice_is_everyones():
    rig = Rig(FakeGroup())
    rig.steps(2)
    rig.group.peer, rig.group.notice = Vote(Verdict.LEAVE), Notice("SIGUSR1", received=1.5)
    with pytest.raises(NoticeReceived):
        rig.steps(1)
    assert (rig.saves[0][:3], rig.role.notices) == ((2, "ready", "notice"), [("SIGUSR1", 31.5)])


@pytest.mark.parametrize(("batch_seconds", "reductions"), [(0.1, 1), (10, 4)])
def test_ranks_agree_inside_a_window_only_if_it_is_long(batch_seconds, reductions):
    rig = Rig(FakeGroup())
    rig.steps(2, window=4, batch_seconds=batch_seconds)
    before = rig.group.reductions
    rig.steps(1, window=4, batch_seconds=batch_seconds)
    assert rig.group.reductions - before == reductions


def test_a_score_among_the_best_is_saved_with_the_weights_that_earned_it():
    rig = Rig(checkpoint={"keep": {"monitor": "val_loss"}})
    rig.role.best = True
    rig.steps(1)
    rig.coordinator.at_boundary(Boundary(2))
    rig.coordinator.before_validation(1, at_boundary=False)
    rig.coordinator.after_validation(at_boundary=False)
    assert rig.saves == [(1, "scored", "best", "marked", "background")]
    assert rig.role.saved[0][0].scored


def test_the_leaders_failure_ends_the_attempt():
    rig = Rig()
    rig.role.error = ExpmgrError("the disk is full")
    with pytest.raises(ExpmgrError, match="the disk is full"):
        rig.steps(1)


def test_a_crash_saves_the_mark_or_says_why_not():
    rig = Rig()
    rig.steps(2)
    rig.checkpointer.save_last_boundary(rig.group, "crash", None)
    assert rig.role.warnings == [
        "Nothing is saved on this crash, because the optimizer had begun to change the weights."
    ]
    rig.coordinator.at_boundary(Boundary())
    rig.checkpointer.save_last_boundary(rig.group, "crash", None)
    assert rig.saves == [(2, "ready", "crash", "marked", "foreground")]


def test_without_checkpoints_a_notice_still_ends_the_attempt():
    rig = Rig(checkpoint={"enabled": False})
    rig.role.due = {0, 1}
    with pytest.raises(NoticeReceived):
        rig.steps(2, notice_in=0)
    assert not rig.saves


def test_a_slow_first_batch_tells_nothing_of_the_grace():
    rig = Rig()
    rig.role.due = {1}
    rig.steps(1, batch_seconds=100)
    rig.steps(5)
    assert not rig.role.warnings
    rig.steps(4, batch_seconds=30)
    assert "A batch (30.0 s) and a save (1.0 s) do not fit" in rig.role.warnings[0]


@pytest.mark.parametrize(("batch_seconds", "blocking", "sent_ahead"), [(0.01, 0, 10), (0.2, 0, 80), (1, 80, 0)])
def test_ranks_do_not_wait_for_each_other_while_steps_are_short(batch_seconds, blocking, sent_ahead):
    rig = Rig(FakeGroup())
    rig.steps(40, batch_seconds=batch_seconds)
    rig.group.reductions = rig.group.sent_ahead = 0
    rig.steps(80, batch_seconds=batch_seconds)
    assert (rig.group.reductions, rig.group.sent_ahead) == (blocking, sent_ahead)


@pytest.mark.parametrize("offset", range(8))
def test_with_short_steps_a_scheduled_save_is_on_time_and_all_else_a_few_steps_late(offset):
    rig = Rig(FakeGroup(), checkpoint={"every_steps": 50 + offset})
    rig.role.due = {50 + offset, 70}
    rig.steps(90, batch_seconds=0.01)
    rig.group.peer, rig.group.notice = Vote(Verdict.LEAVE), Notice("SIGUSR1", received=rig.now)
    with pytest.raises(NoticeReceived):
        rig.steps(17, batch_seconds=0.01)
    scheduled, by_the_clock, _ = (save[0] for save in rig.saves)
    assert scheduled == 50 + offset and 70 <= by_the_clock <= 86


def test_the_interval_is_told_what_a_save_has_paused_training_for():
    rig, pauses = Rig(), []
    rig.role.is_save_due = lambda previous, step, pause: pauses.append(pause) or step == 1
    rig.role.write = lambda *_: setattr(rig, "now", rig.now + 0.25)
    rig.steps(4)
    assert pauses == [None, None, 0.25, 0.25]


@pytest.mark.parametrize(("batch_seconds", "last_step"), [(1, 4), (20, 3)])
def test_after_a_notice_the_step_for_the_proof_is_taken_only_if_it_fits(batch_seconds, last_step):
    rig = Rig()
    rig.steps(3, batch_seconds=batch_seconds)
    rig.notice()
    with pytest.raises(NoticeReceived):
        rig.steps(5, batch_seconds=batch_seconds)
    assert ([save[0] for save in rig.saves], rig.state.step) == ([3], last_step)
