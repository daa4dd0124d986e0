"""What a launch decides: new, resuming, finished, forked, extended, or refused."""

import csv
import pathlib
import re
import shlex
import shutil
from pathlib import Path

import lightning
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from expmgr.runs.folder import open_folder
from tests.helpers import tiny
from tests.helpers.harness import REPOSITORY, assert_same_run, final_state


@pytest.mark.slow
def test_a_near_miss_is_named_and_its_advice_works(lab, undisturbed):
    lab.train("data.size=30", "+data.persistent=false", trouble="step:4=SIGTERM", expect=75)
    first = lab.run()
    output = lab.train(trouble="step:0=SIGTERM", expect=75).output
    assert f"Run {first.id} (preempted at step 5) differs only in data.persistent: false -> (unset)." in output
    advice = shlex.split(re.search(r"result, add (.*)", output)[1])
    assert "at step 5" in lab.train(*advice, expect=0).output
    assert_same_run(next(run for run in lab.runs() if run.id == first.id), undisturbed())


@pytest.mark.slow
def test_modes(lab):
    lab.train("resume.mode=never", trouble="step:4=SIGTERM", expect=75)
    assert "resume.mode: is never" in lab.train("resume.mode=never", expect=1).output
    assert "differs only in model.lr" in lab.train("resume.mode=require", "model.lr=0.5", expect=1).output
    lab.train("resume.mode=require", expect=0)
    assert len(lab.run().attempts) == 2
    assert "New run" in lab.train("run.tag=again", expect=0).output


@pytest.mark.slow
def test_a_given_id_extends_and_refuses_all_else(lab):
    lab.train(expect=0)
    given = f'run.id="{lab.run().id}"'
    refused = lab.train(given, "model.lr=0.5", "trainer.max_epochs=4", expect=1).output
    assert "model.lr: 0.01 -> 0.5" in refused
    assert len(lab.run().attempts) == 1

    lab.train(given, "trainer.max_epochs=5", trouble="step:14=SIGTERM", expect=75)
    assert lab.run().attempts[1].changed_config == ["trainer.max_epochs: 3 -> 5"]
    lab.train(given, "trainer.max_epochs=5", expect=0)
    assert (lab.run().step, final_state(lab.run())["callbacks"]["Witness"]["epochs"]) == (20, 5)
    assert "trainer.max_epochs: 5 -> 3" in lab.train(expect=1).output


@pytest.mark.slow
def test_a_change_of_code_is_named_and_loses_nothing(lab):
    source = lab.folder / "mine.py"
    source.write_text("from tests.helpers import tiny\nclass Model(tiny.Model): pass\n")
    lab.train("model._target_=mine.Model", trouble="step:4=SIGTERM", expect=75)
    source.write_text(source.read_text() + "LIMIT = 1\n")
    assert (
        "differs from attempt 1: the code of mine has changed."
        in lab.train("model._target_=mine.Model", expect=0).output
    )
    assert lab.run().attempts[1].changed_code == ["mine"]
    source.write_text(source.read_text() + "# another\n")
    assert "has already finished" in lab.train("model._target_=mine.Model", expect=0).output


@pytest.mark.slow
def test_a_fork_goes_on_exactly_and_outlives_its_source(lab, undisturbed):
    lab.train("run.root=source", trouble="step:4=SIGTERM", expect=75)
    source = lab.run("source")
    fork = f"resume.checkpoint={source.latest_checkpoint.path}"
    lab.train(fork, "checkpoint.keep.last=1", trouble="step:8=SIGTERM", expect=75)
    assert len(lab.run("source").checkpoints) == 2
    shutil.rmtree(source.path)
    lab.train(fork, expect=0)

    run = lab.run()
    assert (run.origin.run_id, run.origin.step, run.attempts[0].first_step) == (source.id, 5, 5)
    for part in ("state_dict", "optimizer_states"):
        ours, theirs = (final_state(each)[part] for each in (run, undisturbed()))
        torch.testing.assert_close(
            *(ours, theirs) if part == "state_dict" else (ours[0]["state"], theirs[0]["state"]), rtol=0, atol=0
        )


@pytest.mark.slow
def test_a_fork_is_told_whose_learning_rate_applies(lab, undisturbed):
    fork = (f"resume.checkpoint={undisturbed().latest_checkpoint.path}", "model.lr=0.0")
    assert "model.lr is 0.01 instead of 0.0" in lab.train(*fork, "run.root=all", expect=0).output
    lab.train(*fork, "resume.load=weights", expect=0)
    assert (lab.run().attempts[0].first_step, lab.run().step) == (0, 12)
    weights = [final_state(run)["state_dict"]["layers.0.weight"] for run in (lab.run(), undisturbed())]
    assert torch.equal(*weights)
    assert "do not fit this model" in lab.train(*fork, "resume.load=weights", "+model.width=3", expect=1).output


@pytest.fixture(scope="module")
def lightning_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "epoch=0-step=8.ckpt"
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(tiny.Model(), datamodule=tiny.Data())
    trainer.save_checkpoint(path)
    return path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_fork_from_any_lightning_file(lab, lightning_file):
    fork = f"resume.checkpoint='{lightning_file}'"
    lab.train(fork, trouble="step:10=SIGTERM", expect=75)
    lab.train(fork, expect=0)
    assert [(a.first_step, a.last_step) for a in lab.run().attempts] == [(8, 11), (11, 16)]


class Payload:
    def __reduce__(self):
        return pathlib.Path.touch, (Path("code-ran"),)


@pytest.mark.filterwarnings("ignore")
def test_no_code_runs_from_a_checkpoint_unless_it_is_trusted(lab, lightning_file):
    torch.save(torch.load(lightning_file) | {"extra": Payload()}, lab.folder / "odd.ckpt")
    assert "set resume.trust_pickle=true" in lab.train("resume.checkpoint=odd.ckpt", expect=1).output
    assert not (lab.folder / "code-ran").exists()
    lab.train("resume.checkpoint=odd.ckpt", "resume.trust_pickle=true", expect=0)
    assert (lab.folder / "code-ran").exists()


def test_a_file_that_is_no_checkpoint_is_refused(lab):
    (lab.folder / "notes.ckpt").write_text("not a checkpoint")
    output = lab.train("resume.checkpoint=notes.ckpt", expect=1).output
    assert "notes.ckpt" in output
    assert "Traceback" not in output


def test_names_and_roots_as_people_write_them(lab):
    names = ["run.root='~/my runs/lr=0.1'", "run.name='café [essai]'", "run.id='n° 1=a'"]
    home = {"HOME": str(lab.folder)}
    lab.train(*names, trouble="step:4=SIGTERM", env=home, expect=75)
    assert "Resuming run café [essai]/n° 1=a" in lab.train(*names, env=home, expect=0).output
    assert lab.run("my runs/lr=0.1").state == "finished"


@pytest.mark.slow
def test_no_secret_is_written_or_logged(lab):
    secret = ["+data.password=hunter2222", "+loggers=[csv,tensorboard]"]
    output = lab.train(*secret, trouble="step:4=raise", expect=1).output
    output += lab.train("-m", *secret, "model.lr=0.01,0.02", trouble="step:6=raise", expect=1).output
    assert "hunter2222" not in output
    written = [path for path in lab.folder.rglob("*") if path.is_file()]
    assert {"config.yaml", "hparams.yaml", "state.ckpt", "owner.json"} <= {path.name for path in written}
    assert not [path for path in written if b"hunter2222" in path.read_bytes()]
    assert "Resuming" in lab.train("+data.password=changed", expect=0).output


@pytest.mark.slow
def test_other_loggers_go_on_across_attempts(lab):
    lab.train("+loggers=[csv,tensorboard]", trouble="step:4=SIGTERM", expect=75)
    lab.train("+loggers=[csv,tensorboard]", expect=0)
    files = Path(lab.run().path, "files")
    (table,) = files.rglob("metrics.csv")
    assert [int(row["step"]) for row in csv.DictReader(table.read_text().splitlines()) if row["loss_step"]] == [
        *range(12)
    ]
    (folder,) = {path.parent for path in files.rglob("events.out.*")}
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("loss_step")] == [*range(12)]


def test_an_attempt_records_how_it_was_launched(lab):
    lab.train(expect=0)
    attempt = Path(lab.run().path, "attempts/0001")
    assert "max_epochs: 3" in (attempt / "config.yaml").read_text()
    assert "New run" in (attempt / "log/000001.txt").read_text()
    owner = open_folder(lab.run().path).owner
    assert owner.command == [
        "python",
        "-m",
        "expmgr.train",
        "--config-dir",
        str(REPOSITORY / "tests/helpers/conf"),
        "+exp=tiny",
    ]
    assert owner.versions["torch"] == torch.__version__
    assert list(owner.code) == ["tests.helpers.tiny", "tests.helpers.trouble"]


@pytest.mark.slow
def test_without_checkpoints_a_launch_says_that_it_starts_over(lab):
    off = "checkpoint.enabled=false"
    assert "starts from the beginning" in lab.train(off, trouble="step:4=SIGTERM", expect=75).output
    assert "from the beginning: checkpoint.enabled is false" in lab.train(off, expect=0).output
    assert "already finished" in lab.train(off, expect=0).output
    assert not lab.run().lineage
