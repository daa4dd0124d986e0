"""The commit protocol and the retention policy, by their properties."""

import math
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from expmgr.config.schema import KeepConfig
from expmgr.errors import ExpmgrError, TakenOverError
from expmgr.lifecycle import claim
from expmgr.runs import ownership
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.folder import find_folder
from expmgr.runs.format import digests
from expmgr.runs.format.digests import digest_file
from expmgr.runs.format.manifest import Manifest
from expmgr.runs.format.records import Owner
from expmgr.runs.history import cadence
from expmgr.runs.history.history import Attempt
from expmgr.runs.identity.spec import RunSpec
from expmgr.runs.retention import rules_for, superseded
from expmgr.storage.folder import Folder


class Killed(BaseException):
    pass


class Mortal(Folder):
    """Dies, or lets something else happen, just before its nth change."""

    fuse, blow = math.inf, None

    def write(self, key, data):
        self._burn()
        super().write(key, data)

    def delete(self, key):
        if "expmgr-partial" not in key:
            self._burn()
        super().delete(key)

    def _burn(self):
        self.fuse -= 1
        if self.fuse < 0:
            self.fuse = math.inf
            self.blow()


def die():
    raise Killed


class Protocol(RuleBasedStateMachine):
    """Owners commit, die, freeze and wake at any point, and files rot. A launch must find the newest good state."""

    @initialize(last=st.integers(1, 3))
    def create(self, last):
        self.scratch = tempfile.TemporaryDirectory()
        config = {"run": {"root": self.scratch.name}, "checkpoint": {"keep": {"last": last}}}
        self.spec, self.last = RunSpec.of(config, {}, default_root="", default_name="model"), last
        self.uid = claim.ensure_run(self.spec, None).uid
        self.attempts, self.owner, self.stale = [], None, []
        self.step = 0
        self.good, self.rotten = [], set()  # the lineage as it should be, oldest first
        self.launch()

    def teardown(self):
        for attempt in getattr(self, "attempts", ()):
            attempt.close()
        if hasattr(self, "scratch"):
            self.scratch.cleanup()

    def folder(self, name):
        return Path(self.spec.storage.url, "checkpoints", name)

    def save(self, attempt, step):
        draft = Manifest(self.uid, step, attempt.number)
        attempt.storage.write(f"checkpoints/{draft.name}/state.ckpt", draft.name.encode())
        files = {"state.ckpt": digest_file(self.folder(draft.name) / "state.ckpt")}
        attempt.commit(Manifest(self.uid, step, attempt.number, files=files), seconds=0, trained=0)

    @rule()
    def launch(self):
        self.stale += [self.owner] if self.owner else []
        self.owner, number = None, len(self.attempts) + 1
        assert ownership.try_claim(self.spec.storage, number, Owner(0.0, "elsewhere", 1))
        attempt = ActiveAttempt(self.spec, self.uid, number)
        attempt.storage = Mortal(Path(attempt.storage.url))
        self.attempts.append(attempt)
        self.note_commits()
        usable = [
            name for name in self.good if name not in self.rotten and (self.folder(name) / "manifest.json").exists()
        ]
        try:
            point, _ = claim.choose_resume_point(self.spec, find_folder(self.spec.storage), attempt, ExitStack())
        except ExpmgrError:
            assert self.rotten and not usable
            self.refused = True
            return
        assert (point and point.manifest.name) == (usable[-1] if usable else None)
        assert point or not self.good
        self.owner, self.step, self.refused = attempt, point.manifest.step if point else 0, False
        self.pending = None

    def note_commits(self):
        """A save counts from the moment its manifest exists, whatever became of its writer."""
        name = getattr(self, "pending", None)
        if name and (self.folder(name) / "manifest.json").exists():
            self.good.append(name)
        self.pending = None

    @precondition(lambda self: self.owner)
    @rule(fuse=st.none() | st.integers(0, 5), frozen=st.booleans())
    def commit(self, fuse, frozen):
        owner, self.step = self.owner, self.step + 1
        self.pending = Manifest(self.uid, self.step, owner.number).name
        owner.storage.fuse, owner.storage.blow = math.inf if fuse is None else fuse, self.launch if frozen else die
        try:
            self.save(owner, self.step)
        except Killed:
            self.owner = None
        except (TakenOverError, FileNotFoundError):
            assert self.owner is not owner
        owner.storage.fuse = math.inf
        self.note_commits()
        if self.owner is owner:
            assert len(list(self.folder("").glob("*/manifest.json"))) <= self.last + len(self.stale)

    @precondition(lambda self: self.stale)
    @rule(index=st.integers(0, 9))
    def a_stale_owner_wakes(self, index):
        self.step += 1
        with suppress(TakenOverError):
            self.save(self.stale[index % len(self.stale)], self.step + 100)
            raise AssertionError("a stale owner has committed")

    @precondition(lambda self: self.good)
    @rule(back=st.integers(1, 2), file=st.sampled_from(["state.ckpt", "manifest.json"]))
    def rot(self, back, file):
        name = self.good[-min(back, len(self.good))]
        if (self.folder(name) / "manifest.json").exists():
            (self.folder(name) / file).write_bytes(b"rot")
            self.rotten.add(name)

    @invariant()
    def the_newest_commit_is_never_removed(self):
        if getattr(self, "good", None) and self.good[-1] not in self.rotten:
            assert (self.folder(self.good[-1]) / "state.ckpt").read_bytes() == self.good[-1].encode()
            assert self.good[-1] in [c.name for c in find_folder(self.spec.storage).checkpoints]


TestProtocol = pytest.mark.slow(Protocol.TestCase)
TestProtocol.settings = settings(max_examples=50, stateful_step_count=20)

saves = st.lists(
    st.tuples(st.sampled_from(["periodic", "notice", "crash"]), st.none() | st.floats(), st.booleans()), min_size=1
)


@given(saves, st.builds(KeepConfig, last=st.integers(1, 3), best=st.integers(0, 2), monitor=st.just("m")))
def test_pruning_after_each_save_keeps_what_pruning_once_would(saves, keep):
    everything, kept = [], []
    for step, (reason, score, milestone) in enumerate(saves):
        scores = {"metrics": {"m": score}, "scored": True} if score is not None else {}
        everything.append(Manifest("uid", step, 1, reason=reason, milestone=milestone, **scores))
        gone = {manifest.name for manifest in superseded([*kept, everything[-1]], rules_for(keep))}
        kept = [manifest for manifest in [*kept, everything[-1]] if manifest.name not in gone]
        assert kept[-1] is everything[-1]
    at_once = {manifest.step for manifest in superseded(everything, rules_for(keep))}
    assert [manifest.step for manifest in kept] == [step for step in range(len(saves)) if step not in at_once]
    assert sum(not manifest.milestone for manifest in kept) <= keep.last + keep.best + 1
    finite = sorted(m.metrics["m"] for m in everything if m.scored and math.isfinite(m.metrics["m"]))
    assert set(finite[: keep.best]) <= {manifest.metrics.get("m") for manifest in kept}


@given(st.lists(st.binary(max_size=40)))
def test_a_digest_is_the_same_written_in_any_pieces_and_read_in_parallel(pieces):
    with tempfile.NamedTemporaryFile(buffering=0) as file, mock.patch.object(digests, "BLOCK_BYTES", 16):
        sink = digests.HashingSink(file, lambda _: None)
        for piece in pieces:
            sink.write(piece)
        assert sink.digest() == digest_file(Path(file.name))
    whole = b"".join(pieces)
    blocks = b"".join(xxhash.xxh3_128_digest(whole[start : start + 16]) for start in range(0, len(whole), 16))
    assert sink.digest().digest == xxhash.xxh3_128_hexdigest(blocks)


def test_the_interval_follows_the_cost_of_a_save_and_the_rate_of_losses():
    def interval(save_seconds, outcome):
        earlier = [Attempt(n, outcome, 0, 600, "host", None, 1) for n in range(9)]
        return cadence.young_daly_interval(save_seconds, cadence.seconds_between_losses(earlier, 0))

    assert interval(8, "lost") == math.sqrt(2 * 8 * (5400 + 3600) / 10)
    assert interval(8, "preempted") == math.sqrt(2 * 8 * (5400 + 3600))
    assert (interval(0.001, "lost"), interval(1000, "preempted")) == (30, 1800)
