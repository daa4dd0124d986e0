import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from click.testing import CliRunner

from expmgr import ExpmgrError, drill
from expmgr.cli import commands
from expmgr.drill.launching import is_command
from tests.helpers import loops
from tests.helpers.harness import TINY, environment
from tests.helpers.servers import free_port

SCRIPTS = "tests.drill.scripts"
SCRIPT = ("python", "-m", SCRIPTS)
ALL_THREE = [
    "SIGTERM in a batch, going on from step 2",
    "SIGUSR1 in a validation, going on from step 4",
    "SIGKILL just before an update, going on from step 5",
]


@pytest.fixture
def run_drill(lab, capsys):
    """With launches from the warm process. One test below pays for new interpreters."""

    def launch(arguments, variables):
        arguments = arguments[1:] if is_command(arguments) else ["-m", "expmgr.train", *arguments]
        done = lab.python(*arguments, env=variables).wait()
        return done.status, done.output

    def run(*arguments, as_json=True, steps=None):
        status = drill.command(list(arguments), as_json=as_json, steps=steps, root=str(lab.folder), launch=launch)
        printed = capsys.readouterr().out
        return status, json.loads(printed) if as_json else printed

    return run


def assert_passes(outcome, steps=12, epochs=3):
    status, report = outcome
    assert (status, report["verdict"], report.get("inexact")) == (0, "bit-identical", []), report
    assert report["audit"]["checked"] and not report["audit"]["differs"]
    assert (report["steps"], report["epochs"], len(report["interruptions"])) == (steps, epochs, 3)
    return report


@pytest.mark.slow
def test_the_command_passes_a_sound_script_and_leaves_nothing(lab):
    script = [sys.executable, "-m", "tests.helpers.loops", "runs", "", "mlflow", "--steps", "1"]
    command = [Path(sys.executable).with_name("expmgr"), "drill", "--json", "--", *script]
    done = subprocess.run(command, cwd=lab.folder, env=environment(), capture_output=True, text=True)
    assert_passes((done.returncode, json.loads(done.stdout)))
    assert not list(lab.folder.iterdir())


@pytest.mark.slow
def test_under_torchrun_whose_status_tells_nothing(run_drill):
    agent = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--start-method=fork")
    script = ("--run-path", loops.__file__, "runs", "ddp")
    assert_passes(run_drill("python", "-m", "torch.distributed.run", *agent, *script))


@pytest.mark.slow
def test_overrides_are_drilled_through_expmgr_train(run_drill, lab):
    report = assert_passes(run_drill(*TINY, "data.size=4000", "mlflow.enabled=true", "run.root=mine"))
    assert report["interruptions"] == ALL_THREE
    assert not list(lab.folder.iterdir())


@pytest.mark.slow
def test_overrides_that_set_the_length_stand(run_drill):
    assert_passes(run_drill(*TINY, "trainer.max_steps=9", "trainer.limit_train_batches=6"), steps=9)


@pytest.mark.parametrize("way", ["loop", *(pytest.param(way, marks=pytest.mark.slow) for way in ("fit", "callbacks"))])
def test_a_long_script_is_stopped_on_both_sides_of_an_epoch_s_end_and_its_files_are_left_alone(run_drill, lab, way):
    (kept := lab.folder / "checkpoints" / "last.ckpt").parent.mkdir()
    kept.write_text("a week's work")
    report = assert_passes(run_drill(*SCRIPT, way))
    assert (report["run"], report["interruptions"]) == ("mine/precious", ALL_THREE)
    assert sorted(lab.folder.rglob("*")) == [kept.parent, kept]
    assert kept.read_text() == "a week's work"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "steps", "epochs"),
    [(["from_config"], 12, 3), (["bare_loop"], 12, 1), (["short_loop"], 10, 2), (["fit", "manual"], 24, 3)],
    ids=str,
)
def test_any_shape_of_run_is_drilled_in_a_few_steps_and_what_follows_it_never_runs(
    run_drill, lab, script, steps, epochs
):
    assert_passes(run_drill(*SCRIPT, *script), steps, epochs)
    assert not list(lab.folder.iterdir())


@pytest.mark.slow
def test_a_lightning_cli_app(run_drill, lab):
    callbacks = [{"class_path": f"expmgr.{name}Callback"} for name in ("Checkpoint", "Preemption")]
    config = {"seed_everything": 1, "trainer": {"accelerator": "cpu", "callbacks": callbacks}, "data": {"size": 4000}}
    (file := lab.folder / "app.yaml").write_text(yaml.safe_dump(config))
    assert_passes(run_drill("python", "-m", "tests.helpers.either", "--pytorch_lightning", "fit", f"--config={file}"))
    assert list(lab.folder.iterdir()) == [file]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fit", "loop"])
def test_state_that_changes_only_at_the_end_of_a_long_epoch_is_caught(run_drill, way):
    status, report = run_drill(*SCRIPT, way, "epoch")
    assert (status, report["verdict"], report["difference"]["kind"]) == (1, "resume-differs", "tensor")
    assert "of epoch 1" in report["difference"]["what"]


@pytest.mark.slow
def test_state_beyond_the_audit_s_reach_is_caught_and_blamed_on_the_resume(run_drill):
    status, text = run_drill(*TINY, f"model._target_={SCRIPTS}.CountsOutOfSight", as_json=False)
    assert status == 1
    assert "resume-differs: the first difference is in step 3: weight layers.0.weight after batch 5 of epoch 0" in text
    assert "lies in a library" in text


@pytest.mark.slow
def test_the_advice_is_the_audit_s_where_that_has_found_the_cause(run_drill):
    status, report = run_drill(*SCRIPT, "from_config", "audited")
    assert (status, report["verdict"], report["audit"]["differs"]) == (1, "resume-differs", ["model.squash"])
    assert "The audit points to model.squash" in report["advice"]
    assert "resume.unchecked" in report["inexact"][0]


@pytest.mark.slow
def test_a_difference_in_the_random_numbers_is_named(run_drill):
    _, report = run_drill(*TINY, f"model._target_={SCRIPTS}.DrawsOnceInAProcess")
    assert (report["verdict"], report["difference"]["kind"]) == ("resume-differs", "rng")
    assert "python" in report["difference"]["what"]


@pytest.mark.slow
def test_an_experiment_that_differs_by_itself_is_told_apart(run_drill):
    status, report = run_drill(*TINY, "data._target_=tests.helpers.tiny.Unseeded")
    assert (status, report["verdict"], report["interruptions"]) == (1, "not-deterministic", [])
    assert report["difference"] == {"step": 2, "kind": "batch", "what": "the data in batch 4 of epoch 0"}


@pytest.mark.slow
def test_a_grace_period_that_is_too_short_fails_the_drill(run_drill):
    status, report = run_drill(*TINY, "preemption.grace_seconds=0.0001", steps=6)
    assert (status, report["verdict"], report["fits_grace"]) == (1, "bit-identical", False)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([*TINY, "model.lrr=1"], "Did you mean model.lr?"),
        ([*TINY, "-m"], "a drill takes one experiment"),
        ([*SCRIPT, "without_expmgr"], "ended without training through expmgr"),
        ([*SCRIPT, "bare_loop", "volatile"], "identity.launch"),
        ([*SCRIPT, "no_such_way"], "status 1 before it had begun a run with expmgr"),
        pytest.param([*SCRIPT, "loop", "own batches"], "through loop.batches", marks=pytest.mark.slow),
        pytest.param([*SCRIPT, "loop", "no step"], "call loop.step after each update", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_drilled_is_explained(run_drill, arguments, said):
    status, report = run_drill(*arguments)
    assert (status, report["verdict"]) == (1, "error")
    assert said in report["error"]


def test_too_few_steps_and_a_missing_program_are_explained():
    with pytest.raises(ExpmgrError, match="6 or more"):
        drill.command(list(TINY), as_json=False, steps=2, root=None)
    with pytest.raises(ExpmgrError, match=r"'train\.py' cannot be run.*-- python train\.py"):
        drill.command(["train.py"], as_json=False, steps=None, root=None)


def test_what_follows_two_dashes_is_the_command_s_own():
    script = ["python", "train.py", "--steps", "1000", "--json", "-h", "--", "x"]
    with mock.patch("expmgr.drill.command", return_value=0) as command:
        CliRunner().invoke(commands.app, ["drill", "--steps", "9", "--", *script])
    command.assert_called_once_with(script, as_json=False, steps=9, root=None)
    assert is_command(script) and not any(map(is_command, ([], ["+exp=llm"], ["seed=1"], ["--config-dir", "conf"])))
