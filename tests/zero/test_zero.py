"""A loop around a DeepSpeed engine ends, however it is stopped, as it does without expmgr."""

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.harness import environments_for
from tests.helpers.oracle import assert_identical
from tests.zero.devices import RANKS, cases


def launch(lab, *words, ranks=RANKS, trouble="", expect=0, **variables):
    command = "-m", "tests.zero.training", *words
    launches = [lab.python(*command, trouble=trouble, env=each | variables) for each in environments_for(ranks)]
    return [each.wait(expect).output for each in launches][0]  # noqa: RUF015


def exported(lab):
    lab.python("-m", "expmgr.cli", "export", lab.run().path, "model.safetensors").wait(0)
    weights = load_file(lab.folder / "model.safetensors").items()
    return {name.removeprefix("model."): each for name, each in weights if name.startswith("model.")}


def endings(lab, root):
    return [torch.load(lab.folder / f"{root}-{rank}.pt", map_location="cpu") for rank in range(RANKS)]


@pytest.mark.parametrize(
    ("stage", "precision", "variables"),
    cases(
        [("1", "fp32", {}), ("2", "fp16", {"SUMS": "fp32"}), ("3", "bf16", {})],
        [("1", "fp16", {"SUMS": "fp32"}), ("2", "fp16", {}), ("3", "bf16", {"SUMS": "fp32"})],
    ),
)
def test_a_notice_to_one_rank_and_a_kill(lab, stage, precision, variables):
    """The last launch goes on from the best score's checkpoint, which was saved inside a window."""
    launch(lab, stage, precision, "plain", **variables)
    launch(lab, stage, precision, "runs", trouble=f"batch:4@{RANKS - 1}=SIGTERM", expect=75, **variables)
    launch(lab, stage, precision, "runs", trouble="batch:16=SIGKILL", expect=None, **variables)
    launch(lab, stage, precision, "runs", **variables)
    assert_identical(endings(lab, "runs"), endings(lab, "plain"))
    assert_identical(endings(lab, "runs-beside"), endings(lab, "plain-beside"))
    attempts = lab.run().attempts
    assert [(each.first_step, each.proof) for each in attempts] == [(0, None), (3, "exact"), (7, "exact")]
    assert not any(each.inexact or each.warnings for each in attempts)
    assert lab.run().best_checkpoint.step == 7

    torch.testing.assert_close(exported(lab), endings(lab, "plain")[0], rtol=0, atol=0)


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_the_proof_sees_partitions_and_other_ranks_take_only_the_weights(lab):
    words = "3", "fp32", "runs"
    launch(lab, *words, trouble="batch:4=SIGTERM", expect=75)
    assert "times the size of the update" in launch(lab, *words, expect=1, SCALE="-1")
    assert "resume.load=weights" in launch(lab, *words, ranks=1, expect=1)
    saved = exported(lab)
    fork = f"resume.checkpoint={lab.run().path} resume.load=weights"
    launch(lab, "3", "fp32", "fork", ranks=1, SCALE="0", EXPMGR_OVERRIDES=fork)
    found = torch.load(lab.folder / "fork-0.pt", map_location="cpu")
    assert all(found[name].equal(saved[name]) for name in saved if name.endswith(("weight", "bias")))


def test_a_fork_clips_as_it_is_configured(lab):
    launch(lab, "2", "fp32", "runs", ranks=1, trouble="batch:4=SIGTERM", expect=75)
    fork = f"resume.checkpoint={lab.run().path} resume.load=state"
    launch(lab, "2", "fp32", "fork", ranks=1, CLIP="0.25", EXPMGR_OVERRIDES=fork)
    assert torch.load(lab.folder / "fork-beside-0.pt")[1] == 0.25


@pytest.mark.parametrize(
    ("stage", "variables", "message"),
    [("0", {}, "with the optimizer AdamW, which is not"), ("1", {"EAGER": "1"}, "was still accumulating")],
)
def test_what_cannot_be_saved_is_refused_at_once(lab, stage, variables, message):
    assert message in launch(lab, stage, "fp32", "runs", ranks=1, expect=1, **variables)
    assert not any(run.lineage for run in lab.runs())
