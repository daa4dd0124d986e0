"""Each tensor returns to its kind of device, and each rank to its own state."""

import pytest
import torch

from expmgr.lifecycle.group import Group
from expmgr.state.rank_state import maybe_unlike
from expmgr.state.trees import checksum
from tests.distributed.test_ranks import DDP, together
from tests.helpers.harness import assert_same_run


@pytest.mark.parametrize(("way", "more"), [("with_lightning", ["val:4=SIGTERM"]), ("with_a_loop", ["batch:3=SIGTERM"])])
def test_on_a_second_device(lab, way, more):
    lab.python("-m", "tests.helpers.second_device", way, "batch:1=SIGTERM", *more, "batch:6=raise").wait(expect=0)
    assert lab.run("stopped").step == 8


@pytest.mark.slow
def test_a_ranks_own_state_of_any_size_is_restored_and_its_differences_are_recorded(lab):
    job = (*DDP, "trainer.max_epochs=1", "+callbacks.own._target_=tests.helpers.tiny.OwnToEachRank")
    together(lab, 2, *job, "run.root=undisturbed", expect=0)
    together(lab, 2, *job, trouble="step:1=SIGTERM", expect=75)
    together(lab, 2, *job, expect=0)
    assert_same_run(lab.run(), lab.run("undisturbed"))

    job = (*job, "+callbacks.own.stubborn=true", "run.root=stubborn")
    together(lab, 2, *job, trouble="step:1=SIGTERM", expect=75)
    together(lab, 2, *job, "resume.on_mismatch=refuse", expect=1)
    (reason,) = lab.run("stubborn").attempts[1].inexact
    assert reason.startswith("on rank 1, callbacks.OwnToEachRank.draws")


def test_a_large_state_is_kept_for_a_rank_only_if_it_differs_among_the_ranks():
    class Pair(Group):
        size = 2

        def gather(self, own):
            return [own, {"same": checksum(large), "other": checksum(large)}]

    large = torch.arange(1e6)
    swapped = large.clone()
    swapped[[5, 70_001]] = large[[70_001, 5]]
    assert [*maybe_unlike({"same": large.clone(), "other": swapped, "small": 1}, Pair())] == ["other", "small"]
