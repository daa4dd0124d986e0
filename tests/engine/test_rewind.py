"""Forks that go back to a step of another run: whose settings hold, which batches come, and what a relaunch needs."""

import shutil
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import expmgr
from expmgr.runs.folder import open_folder
from tests.helpers import loops, tiny
from tests.helpers.harness import assert_same_run, final_state
from tests.helpers.in_process import after_stops, attempt, plain
from tests.helpers.oracle import assert_identical
from tests.helpers.scripted_runs import expmgr_json

KEEP = {"checkpoint": {"keep": {"every_steps": 2, "monitor": "val_loss"}}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """24 steps, in three epochs."""
    return attempt(tmp_path_factory.mktemp("source"), plain(), settings=KEEP)


def fork_of(source, which, identity=None, **resume):
    return {"resume": {"checkpoint": f"{source.path}{which}", **resume}, "identity": identity}


def trained(run):
    state = final_state(run)
    return {key: state[key] for key in ("state_dict", "optimizer_states", "lr_schedulers")}


def ids(run):
    return final_state(run)["callbacks"]["Witness"]["ids"]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["step", "epoch"])
@pytest.mark.parametrize("stop", ["step:3", "step:7", "val:8", "epoch_end:0"])
def test_with_the_same_config_a_rewind_ends_as_its_source_would(tmp_path, schedule, stop):
    build = plain(model={"schedule": schedule})
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, build, f"{stop}=SIGTERM")
    (stopped,) = (tmp_path / "test").iterdir()
    fork = attempt(tmp_path, build, settings={"resume": {"checkpoint": stopped.name[:4], "load": "state"}})
    assert_identical(trained(fork), trained(attempt(tmp_path, build)))


@pytest.mark.slow
def test_the_new_rate_and_schedule_hold_and_adam_and_the_data_go_on(tmp_path, source):
    seen = {}

    class Slower(tiny.Model):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.layers.parameters(), lr=0.001, weight_decay=0.5)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

        def on_before_optimizer_step(self, optimizer):
            group, moments = optimizer.param_groups[0], next(iter(optimizer.state.values()))
            seen[self.global_step] = group["lr"], group["weight_decay"], int(moments["step"])

    def build():
        return Slower(), {"datamodule": tiny.Data()}

    settings = fork_of(source, "@10", load="state")
    fork = after_stops(tmp_path / "a", build, ["step:11", "step:17"], settings=settings)
    assert seen == {step: (pytest.approx(0.001 / (1 + step)), 0.5, step) for step in range(10, 24)}
    assert ids(fork) == ids(source) and not open_folder(fork.path).replaced_settings
    assert_same_run(fork, attempt(tmp_path / "b", build, settings=settings))


def test_another_kind_of_optimizer_is_refused(tmp_path, source):
    class Plain(tiny.Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.layers.parameters(), 0.1)

    with pytest.raises(expmgr.ExpmgrError, match=r"optimizer is not SGD.*resume\.load=weights"):
        attempt(tmp_path, lambda: (Plain(), {"datamodule": tiny.Data()}), settings=fork_of(source, "@4", load="state"))


def test_the_rate_in_effect_is_what_is_listed(tmp_path, source):
    fork = attempt(tmp_path, plain(model={"lr": 0.5}), settings=fork_of(source, "@20", {"lr": 0.5, "dropout": 0.5}))
    assert expmgr_json("show", fork.path)["replaced_settings"] == {"identity.lr": 0.01}
    assert open_folder(fork.path).settings_in_effect["identity.lr"] == 0.01


@pytest.mark.slow
@pytest.mark.parametrize("skip", [1, 4, 5, 13])
def test_skipped_batches_are_never_trained_and_never_skipped_again(tmp_path, source, skip):
    settings = fork_of(source, "@4", skip_batches=skip)
    fork = after_stops(tmp_path / "a", plain(), ["step:4", "step:6"], settings=settings)
    batches = [epoch[at : at + 4] for epoch in (ids(source)[n : n + 30] for n in (0, 30, 60)) for at in range(0, 30, 4)]
    assert ids(fork) == [sample for batch in batches[:4] + batches[4 + skip :] for sample in batch]
    assert fork.step == 24 - skip
    assert_same_run(fork, attempt(tmp_path / "b", plain(), settings=settings))
    assert fork.id != attempt(tmp_path / "b", plain(), settings=fork_of(source, "@4")).id


def test_best_latest_and_a_step_that_is_not_kept(tmp_path, source):
    for which, step in (("@best", source.best_checkpoint.step), ("@latest", 24), ("", 24)):
        assert attempt(tmp_path, plain(), settings=fork_of(source, which)).origin.step == step
    for which, problem in (
        ("@5", "no checkpoint of step 5. The nearest are of steps 2, 4, 6"),
        ("@last", "After an @"),
    ):
        with pytest.raises(expmgr.ExpmgrError, match=f"resume.checkpoint: .*{problem}"):
            attempt(tmp_path, plain(), settings=fork_of(source, which))


@pytest.mark.slow
@pytest.mark.parametrize("point", ["restore", "step:4"])
def test_a_fork_that_was_killed_at_once_needs_no_unchanged_source(lab, point):
    lab.train("run.id=base", "checkpoint.keep.last=1", trouble="step:3=SIGTERM", expect=75)
    fork = ("resume.checkpoint=base@latest", "resume.load=state", "model.lr=0.001", "run.name=fork")
    lab.train(*fork, trouble=f"{point}=SIGKILL", expect=-9)
    lab.train("run.id=base", "checkpoint.keep.last=1", expect=0)
    if point != "restore":
        shutil.rmtree(lab.folder / "runs/tiny")
    lab.train(*fork, expect=0)
    (run,) = [run for run in lab.runs() if run.name == "fork"]
    # One that had trained nothing takes what is latest now.
    assert (run.state, run.origin.step) == ("finished", 12 if point == "restore" else 4)


def test_a_loop_is_rewound_too(tmp_path):
    def train(lr, make_schedule, **sections):
        manager, model, log = loops.manager_in(tmp_path, identity={"lr": lr}, **sections), loops.network(), []
        optimizer = torch.optim.Adam(model.parameters(), lr)
        schedule, loader = make_schedule(optimizer), DataLoader(loops.Rows(20), 4, shuffle=True)
        with manager.loop(model=model, optimizer=optimizer, schedule=schedule) as loop:
            for _ in loop.epochs(4):
                for rows, x in loop.batches(loader):
                    optimizer.zero_grad()
                    loops.loss_of(model, x).backward()
                    log.append((rows.tolist(), optimizer.param_groups[0]["lr"]))
                    optimizer.step()
                    schedule.step()
                    loop.step()
        return manager.run, log

    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    falling = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step))
    source, first = train(0.1, halving, checkpoint={"keep": {"every_steps": 3}})
    _, log = train(0.01, falling, resume={"checkpoint": f"{source.id}@3", "load": "state", "skip_batches": 8})
    assert log[:3] == first[:3]  # the script's variables come along
    assert [rows for rows, _ in log[3:]] == [rows for rows, _ in first[11:]]
    assert [rate for _, rate in log[3:]] == pytest.approx([0.01 / (1 + step) for step in range(3, 12)])
    fork, log = train(0.01, halving, resume={"checkpoint": f"{source.id}@3"})
    assert log == first and open_folder(fork.path).replaced_settings == {"identity.lr": 0.1}
