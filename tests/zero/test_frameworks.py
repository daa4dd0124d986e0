"""Lightning, the Trainer and accelerate under DeepSpeed and FSDP1 end, however they are stopped, as without expmgr."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.harness import environments_for
from tests.helpers.oracle import assert_identical
from tests.zero.devices import RANKS, cases

LAST = RANKS - 1
BEST = '{"load_best_model_at_end": true, "greater_is_better": true}'  # which makes an early step the best
needs_two_ranks = pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")


def launch(lab, *words, ranks=RANKS, trouble="", expect=0, **variables):
    command = "-m", "tests.zero.frameworks", *words
    launches = [lab.python(*command, trouble=trouble, env=each | variables) for each in environments_for(ranks)]
    return [each.wait(expect).output for each in launches][0]  # noqa: RUF015


def endings(lab, root, ranks=RANKS):
    return [torch.load(lab.folder / f"{root}-{rank}.pt", map_location="cpu") for rank in range(ranks)]


def stopped_twice(lab, *words, notice, kill, **variables):
    """Compare a run that has had a notice and a kill with a training without expmgr, and return its last output.

    The newest checkpoint must have its proof at the kill, so ``kill`` must not be in the step that follows a save.
    """
    launch(lab, *words, "plain", **variables)
    launch(lab, *words, "runs", trouble=f"{notice}@{LAST}=SIGTERM", expect=75, **variables)
    launch(lab, *words, "runs", trouble=f"{kill}=await_save+SIGKILL", expect=None, **variables)
    output = launch(lab, *words, "runs", **variables)
    assert_identical(endings(lab, "runs"), endings(lab, "plain"))
    attempts = lab.run().attempts
    assert [each.proof for each in attempts] == [None, "exact", "exact"]
    assert not [reason for each in attempts for reason in (*each.inexact, *each.warnings)]
    return output


def exported(lab, target="model.safetensors"):
    lab.python("-m", "expmgr.cli", "export", lab.run().path, target).wait(0)
    return lab.folder / target


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("kind", "precision"),
    cases([("3", "bf16"), ("fsdp", "fp32")], [("1", "fp32"), ("2", "fp16"), ("3", "fp32"), ("fsdp", "bf16")]),
)
def test_lightning(lab, kind, precision):
    """DeepSpeed's windows cross the ends of epochs, so the notice comes while it holds gradients."""
    smooth = "1" if (kind, precision) == ("fsdp", "bf16") else ""  # FSDP1 casts batch normalization's weights apart
    kill = "batch:19" if kind == "fsdp" else "batch:18"  # under FSDP1, batch 18 is in the step that follows a save
    output = stopped_twice(lab, "lightning", kind, precision, notice="batch:5", kill=kill, SMOOTH=smooth)
    torch.testing.assert_close(load_file(exported(lab)), dict(endings(lab, "plain")[0]), rtol=0, atol=0)
    assert names_in(lab.folder / "runs-files") == names_in(lab.folder / "plain-files") != []
    best = min(point.value for point in lab.run().metrics()["val_loss"])
    assert float(re.search(r"the best checkpoint scores (\S+)", output)[1]) == pytest.approx(best)


@pytest.mark.parametrize(
    ("stage", "precision", "variables"),
    cases(
        [("3", "bf16", {"ADAPTER": "1", "OPTIONS": BEST})],
        [("1", "fp32", {}), ("2", "fp16", {"OPTIONS": BEST}), ("3", "bf16", {"OPTIONS": BEST})],
    ),
)
def test_the_trainer(lab, stage, precision, variables):
    stopped_twice(lab, "transformers", stage, precision, notice="step:1", kill="step:5", **variables)
    assert names_in(lab.folder / "runs-files") == names_in(lab.folder / "plain-files")
    name = "adapter_model.safetensors" if "ADAPTER" in variables else "model.safetensors"
    last = load_file(lab.folder / "plain-files/checkpoint-6" / name)
    assert_identical(load_file(lab.folder / "runs-files/checkpoint-6" / name), last)
    assert not list(lab.folder.glob("runs-files/*/global_step*"))
    last.pop("lm_head.weight", None)  # it is tied, and under ZeRO 1 and 2 the Trainer writes a copy
    assert_identical(load_file(exported(lab, "exported") / name), last)


@pytest.mark.parametrize("kind", cases(["2", "fsdp"], ["1", "3"]))
def test_accelerate(lab, kind):
    stopped_twice(lab, "accelerate", kind, "fp32", notice="step:1", kill="step:5")
    torch.testing.assert_close(load_file(exported(lab)), dict(endings(lab, "plain")[0]), rtol=0, atol=0)


def test_lightning_saves_a_best_score_inside_a_window(lab):
    """The third batch is validated, and the resume goes on from there, with the engine's gradients."""
    words, options = ("lightning", "2", "fp32"), {"OPTIONS": '{"val_check_interval": 3, "max_epochs": 1}'}
    launch(lab, *words, "plain", **options)
    launch(lab, *words, "runs", trouble="batch:3=SIGKILL", expect=None, **options)
    assert lab.run().best_checkpoint.step == 1
    if RANKS > 1:
        assert "resume.load=weights" in launch(lab, *words, "runs", ranks=1, expect=1, **options)
    launch(lab, *words, "runs", **options)
    assert lab.run().attempts[-1].first_step == 1
    assert_identical(endings(lab, "runs"), endings(lab, "plain"))


@needs_two_ranks
def test_lightning_goes_on_under_fsdp1_with_other_ranks(lab):
    words, options = ("lightning", "fsdp", "fp32"), {"SMOOTH": "1", "ROWS": "48"}
    options["OPTIONS"] = '{"val_check_interval": 3, "max_epochs": 2}'
    launch(lab, *words, "plain", **options)
    output = launch(lab, *words, "runs", trouble="batch:3=SIGTERM", expect=75, **options)
    assert "The best score, at step 1, gets no checkpoint" in output
    assert "Keeping the global batch of 2 ranks" in launch(lab, *words, "runs", ranks=1, **options)
    torch.testing.assert_close(endings(lab, "runs", 1), endings(lab, "plain", 1), rtol=0, atol=1e-4)


@needs_two_ranks
def test_the_trainer_takes_only_weights_from_other_ranks_and_from_its_own_folders(lab):
    words, short = ("transformers", "3", "fp32"), {"OPTIONS": '{"max_steps": 2}'}
    launch(lab, *words, "runs", **short)
    assert "resume.load=weights" in launch(lab, *words, "runs", ranks=1, expect=1, **short)
    saved = load_file(lab.folder / "runs-files/checkpoint-2/model.safetensors")
    for root, source in {"fork": lab.run().path, "folder": lab.folder / "runs-files/checkpoint-2"}.items():
        fork = {"EXPMGR_OVERRIDES": f"resume.checkpoint={source} resume.load=weights"}
        launch(lab, *words, root, ranks=1, OPTIONS='{"max_steps": 1, "learning_rate": 0}', **fork)
        assert_identical({name: endings(lab, root, 1)[0][name] for name in saved}, saved)
