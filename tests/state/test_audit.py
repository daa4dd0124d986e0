"""What cannot be put back is named, and what does not matter is not."""

import itertools
import json
import logging
import os
import time
import zlib
from collections import OrderedDict, defaultdict
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import expmgr
from expmgr.config.secrets import Secrets
from expmgr.state.audit import Auditor, Rules, codec, walk
from expmgr.state.credentials import has_masks, masked, unmasked
from expmgr.state.modules import ModuleIndex
from expmgr.state.training import Loaded, Saving
from tests.helpers import loops, tiny
from tests.helpers.in_process import TRAIN_ON, after_stops, attempt

pytestmark = pytest.mark.filterwarnings("ignore")

ONE_EPOCH = {"max_epochs": 1}


def building(model):
    return lambda: (model(), {"datamodule": tiny.Data()})


class Unrestorable(tiny.Model):
    """The count could be put back, but not the iterator that goes with it."""

    def __init__(self):
        super().__init__()
        self.layers[0].draws, self.layers[0].count, self.steps = itertools.cycle([1, 2, 3, 4]), 0, 0

    def on_train_batch_start(self, *_):
        self.layers[0].count += next(self.layers[0].draws)
        self.steps += 1


def test_a_difference_is_named_with_its_values_and_no_object_is_half_restored(tmp_path, caplog):
    run = after_stops(tmp_path, building(Unrestorable), ["batch:2"], settings=TRAIN_ON, **ONE_EPOCH)
    audit = run.attempts[1].audit
    assert [path.split(".")[:4] for path in audit["differs"]] == [
        ["model", "layers", "0", n] for n in ("draws", "count")
    ]
    assert f"Checked {audit['checked']} values against the checkpoint, after restoring " in caplog.text
    assert "model.layers.0.count was 6 at the save, and is now 0. Training changed it" in run.attempts[1].inexact[1]
    assert run.attempts[0].audit is None
    assert not run.latest_checkpoint.exact


def test_refuse_trains_nothing_and_unchecked_goes_on(tmp_path):
    build = building(Unrestorable)
    with pytest.raises(expmgr.ExpmgrError, match=r"(?s)model\.layers\.0\.count was 6.*resume\.on_mismatch=warn"):
        after_stops(tmp_path, build, ["batch:2"], **ONE_EPOCH)
    run = attempt(tmp_path, build, settings={"resume": {"unchecked": ["model.layers.0.[cd]*"]}}, **ONE_EPOCH)
    assert [(a.outcome, a.last_step) for a in run.attempts] == [("preempted", 3), ("failed", 3), ("finished", 8)]
    assert run.attempts[2].inexact == []
    (warning,) = run.attempts[0].warnings
    assert warning.startswith("Training has changed model.layers.0.draws, which cannot be saved, so a resume will be")


def test_the_state_of_an_optimizer_that_nothing_saves_is_named(tmp_path):
    class SecondOptimizer(tiny.Model):
        def on_fit_start(self):
            self.inner = torch.optim.Adam(self.layers[0].parameters())

        def on_after_backward(self):
            self.inner.step()

    run = after_stops(tmp_path, building(SecondOptimizer), ["batch:2"], settings=TRAIN_ON, **ONE_EPOCH)
    assert [path.split(".")[:2] for path in run.attempts[1].audit["differs"]] == [["model", "inner"]]


def test_what_each_launch_builds_differently_is_named_and_left(tmp_path, caplog):
    class Unseeded(tiny.Model):
        def __init__(self):
            super().__init__()
            self.projection = torch.from_numpy(np.random.default_rng().random((30, 30)))

    resumed = after_stops(tmp_path / "proven", building(Unseeded), ["batch:2"], **ONE_EPOCH).attempts[1]
    assert (resumed.proof, resumed.inexact) == ("exact", [])
    assert "model.projection" not in caplog.text

    with pytest.raises(RuntimeError, match="ordered"):
        attempt(tmp_path / "crashed", building(Unseeded), "batch:3=raise", **ONE_EPOCH)
    resumed = attempt(tmp_path / "crashed", building(Unseeded), **ONE_EPOCH).attempts[1]
    assert resumed.proof is None and resumed.inexact[0].startswith("model.projection has other content")


def test_clocks_paths_handles_caches_and_what_loading_sets_raise_no_alarm(tmp_path, caplog):
    launches = itertools.count()

    class Busy(tiny.Model):
        def __init__(self):
            super().__init__()
            self.began, self.tic, self.pid, self.file = time.time(), time.perf_counter(), os.getpid(), None
            self.scratch, self.num_workers = f"/scratch/{time.time()}", next(launches)
            self.logging, self.row_cache, self.was_loaded = logging.getLogger("busy"), {}, False

        def on_train_batch_start(self, batch, batch_idx):
            self.file = self.file or open(os.devnull)  # noqa: SIM115
            self.row_cache[batch_idx] = torch.zeros(1 << 18)

        def on_load_checkpoint(self, checkpoint):
            self.was_loaded = True

    class Stop(lightning.Callback):
        def __init__(self):
            self.at = next(launches)

    run = after_stops(tmp_path, building(Busy), ["batch:2", "batch:4"], callbacks=lambda: [Stop()], **ONE_EPOCH)
    assert [a.inexact for a in run.attempts] == [[]] * 3
    assert caplog.text.count(": all match.") == 2
    assert "callbacks.Stop.at" not in caplog.text


def test_no_secret_is_written(tmp_path, monkeypatch):
    class Client(tiny.Model):
        def __init__(self):
            super().__init__()
            self.login, self.headers = "hunter0000", {"x": None}

        def on_train_start(self):
            self.session = "hunter5555"

        def on_train_batch_end(self, *_):
            self.a, self.headers = os.environ["ANY"], {"x": "Bearer hunter2222hunter", "Accept": "json"}
            self.uri, self.notes = "postgres://me:hunter3333@host/db", ["uses hunter4444"]

    monkeypatch.setenv("ANY", "hunter1111")
    identity = {"identity": {"password": "hunter4444"}}
    run = after_stops(tmp_path, building(Client), ["batch:2"], settings=identity, **ONE_EPOCH)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]
    fingerprint = zlib.decompress(
        torch.load(run.checkpoints[0].path)["expmgr"]["ranks"][0]["attributes"]["fingerprint"]
    )
    assert "model.login" in json.loads(fingerprint)[0]
    assert b"hunter" not in fingerprint


@pytest.mark.parametrize("kind", [dict, OrderedDict, partial(defaultdict, list)])
def test_a_secret_in_any_kind_of_dict_is_masked_and_filled_in_again(kind):
    def state(secret):
        return kind({"count": 1, "clients": [kind({"api_key": secret})]})

    saved = masked(live := state("hunter0000"), Secrets())
    assert (saved, live, type(saved)) == (state("***"), state("hunter0000"), type(live))
    assert has_masks(saved) and unmasked(saved, state("other")) == state("other")
    assert unmasked(saved, {})["clients"] == [{}]


SAVING = Saving({}, ranks=1)


def auditor_of(model):
    auditor = Auditor(lambda: {"model": model}, Rules(Secrets()), ModuleIndex({"": model}), pytest.fail)
    auditor.set_base()
    return auditor


def restored(auditor, record):
    loaded = Loaded("test", {}, {}, load=None, extends=False, is_finished=False, has_same_seed=True)
    auditor.prepare(record, loaded)
    auditor.restore(record, loaded)
    return auditor.compare()


def test_the_bounds_are_kept_and_told(monkeypatch, caplog):
    model = nn.Linear(2, 2)
    model.huge, model.rows, model.cycle = torch.zeros(1).expand(10**6, 10**6), [(n, "a") for n in range(10**6)], []
    model.cycle.append(model.cycle)
    model.chain = link = nn.Identity()
    for _ in range(100):
        link.following = link = nn.Identity()
    model.many = [{f"k{n}": object() for n in range(60)} for _ in range(60)]
    monkeypatch.setattr(walk, "MOST_PATHS", 500)
    auditor = auditor_of(model)
    record = auditor.capture(None, SAVING)
    findings = restored(auditor, record)
    assert 500 < findings.checked < 600 and (findings.cut_short, findings.differences) == (True, [])
    assert "from model.many." in caplog.text and "only a sample of model.huge" in caplog.text
    assert findings.too_large == ["model.huge"]
    assert len(record["fingerprint"]) < 20_000


def test_the_bound_is_on_each_layer_and_not_on_the_model(monkeypatch):
    monkeypatch.setattr(walk, "MOST_PATHS", 50)
    before, after = (nn.Sequential(*(nn.Linear(1, 1) for _ in range(40))) for _ in range(2))
    auditor = auditor_of(before)
    before[-1].calls = 3
    findings = restored(auditor_of(after), auditor.capture(None, SAVING))
    assert (after[-1].calls, findings.cut_short) == (3, False)


def test_a_step_without_a_save_walks_nothing(tmp_path, monkeypatch):
    walks, per_step, init = [], [], walk.Walk.__init__
    monkeypatch.setattr(walk.Walk, "__init__", lambda *args, **kwargs: walks.append(1) or init(*args, **kwargs))

    class Look(lightning.Callback):
        def on_train_batch_end(self, *_):
            per_step.append(len(walks))

    attempt(tmp_path, building(tiny.Model), callbacks=lambda: [Look()], **ONE_EPOCH)
    assert len(set(per_step[1:])) == 1


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.builds(np.float32, st.integers(0, 9)),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=12,
)


@given(PLAIN)
def test_any_plain_value_comes_back_through_a_safe_load(tmp_path_factory, value):
    trained, fresh, file = nn.Identity(), nn.Identity(), tmp_path_factory.getbasetemp() / "record.pt"
    before, after = auditor_of(trained), auditor_of(fresh)
    trained.value = value
    torch.save(before.capture(None, SAVING), file)
    record = torch.load(file, weights_only=True)
    findings = restored(after, record)
    assert repr(fresh.value) == repr(value)
    assert not (findings.differences or findings.pending)


def test_a_checkpoint_cannot_name_code_to_run():
    with pytest.raises(codec.NotPlainError):
        codec.decode(("enum", "os:system", "true"))
    assert type(codec.decode(("namedtuple", "subprocess:Popen", ["args"], ["true"]))).__module__ != "subprocess"


def test_a_form_that_a_new_model_cannot_take_is_warned_of_and_then_explained(tmp_path):
    class Widening(tiny.Model):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                self.head = nn.Linear(1, 1)

    with pytest.raises(expmgr.ExpmgrError, match=r"(?s)does not fit.*on_load_checkpoint.*head\.weight"):
        after_stops(tmp_path, building(Widening), ["batch:2"])
    (warning,) = expmgr.open_run(*(tmp_path / "test").iterdir()).attempts[0].warnings
    assert warning.startswith("Since training began the model has gained head.bias, head.weight. A resume will fail")


@pytest.mark.parametrize("first_step", [0, 2], ids=["at a first save on notice", "added later"])
def test_a_notice_is_never_answered_with_75_for_a_state_that_will_not_load(tmp_path, first_step):
    class Late(tiny.Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["ratio"] = os.getpid if self.global_step > first_step else None

    with pytest.raises(expmgr.ExpmgrError, match=r"getpid.*resume\.trust_pickle=true"):
        attempt(tmp_path, building(Late), f"batch:{first_step}=SIGTERM", **ONE_EPOCH)
    run = attempt(tmp_path, building(Late), settings={"resume": {"trust_pickle": True}}, **ONE_EPOCH)
    assert run.attempts[1].first_step == first_step + 1


def test_a_hand_written_loop_is_restored_and_audited_too(tmp_path):
    def launch(stop):
        manager, model, rows = loops.manager_in(tmp_path, **TRAIN_ON), loops.network(), loops.Rows(8)
        model.calls, rows.scale, model[0].draws = 0, 1, itertools.count()
        with manager.loop(model=model) as loop:
            for _ in loop.epochs(3):
                for _ in loop.batches(DataLoader(rows, 4)):
                    model.calls += 1 + 0 * next(model[0].draws)
                    loop.step()
                    if loop.global_step == stop:
                        os.kill(os.getpid(), 15)
                rows.scale *= 2
        return manager.run, model.calls, rows.scale

    with pytest.raises(expmgr.Preempted):
        launch(3)
    run, calls, scale = launch(None)
    assert (calls, scale, run.attempts[1].audit["differs"]) == (6, 8, ["model.0.draws.place"])


def test_a_walk_leaves_tensors_resizable_and_does_not_read_freed_memory():
    model = nn.Identity()
    model.kept, model.freed = torch.ones(1000), torch.ones(1000)
    model.freed.untyped_storage().resize_(0)
    auditor_of(model).capture(None, SAVING)
    assert model.kept.resize_(10**5).shape == (10**5,)
