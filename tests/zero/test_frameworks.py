"""Lightning, the Trainer and accelerate under DeepSpeed and FSDP1 end, however they are stopped, as without expmgr."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.harness import environments_for
from tests.helpers.oracle import assert_identical
from tests.zero.devices import RANKS

LAST = RANKS - 1


def launch(lab, *words, ranks=RANKS, trouble="", expect=0, **variables):
    command = "-m", "tests.zero.frameworks", *words
    launches = [lab.python(*command, trouble=trouble, env=each | variables) for each in environments_for(ranks)]
    return [each.wait(expect).output for each in launches][0]  # noqa: RUF015


def endings(lab, root):
    return [torch.load(lab.folder / f"{root}-{rank}.pt", map_location="cpu") for rank in range(RANKS)]


def stopped_twice(lab, *words, notice, kill, **variables):
    """Compare a run that has had a notice and a kill with a training without expmgr, and return its last output."""
    launch(lab, *words, "plain", **variables)
    launch(lab, *words, "runs", trouble=f"{notice}@{LAST}=SIGTERM", expect=75, **variables)
    launch(lab, *words, "runs", trouble=f"{kill}=SIGKILL", expect=None, **variables)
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


@pytest.mark.parametrize(("kind", "precision"), [("1", "fp32"), ("2", "fp16"), ("3", "bf16"), ("fsdp", "fp32")])
def test_lightning(lab, kind, precision):
    """DeepSpeed's windows cross the ends of epochs, so the notice comes while it holds gradients."""
    output = stopped_twice(lab, "lightning", kind, precision, notice="batch:5", kill="batch:18")
    torch.testing.assert_close(load_file(exported(lab)), dict(endings(lab, "plain")[0]), rtol=0, atol=0)
    assert names_in(lab.folder / "runs-files") == names_in(lab.folder / "plain-files") != []
    best = min(point.value for point in lab.run().metrics()["val_loss"])
    assert float(re.search(r"the best checkpoint scores (\S+)", output)[1]) == pytest.approx(best)


@pytest.mark.parametrize(
    ("stage", "precision", "variables"),
    [("1", "fp32", {}), ("2", "fp16", {}), ("3", "bf16", {"OPTIONS": '{"load_best_model_at_end": true}'}), ("3", "fp32", {"ADAPTER": "1"})],
)
def test_the_trainer(lab, stage, precision, variables):
    stopped_twice(lab, "transformers", stage, precision, notice="step:2", kill="step:8", **variables)
    assert names_in(lab.folder / "runs-files") == names_in(lab.folder / "plain-files")
    name = "adapter_model.safetensors" if "ADAPTER" in variables else "model.safetensors"
    last = load_file(lab.folder / "plain-files/checkpoint-9" / name)
    assert_identical(load_file(lab.folder / "runs-files/checkpoint-9" / name), last)
    assert not list(lab.folder.glob("runs-files/*/global_step*"))
    assert_identical(load_file(exported(lab, "exported") / name), last)


@pytest.mark.parametrize("kind", ["3", "fsdp"])
def test_accelerate(lab, kind):
    stopped_twice(lab, "accelerate", kind, "fp32", notice="step:2", kill="step:8")
    torch.testing.assert_close(load_file(exported(lab)), dict(endings(lab, "plain")[0]), rtol=0, atol=0)
