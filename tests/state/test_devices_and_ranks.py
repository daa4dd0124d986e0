"""Each tensor returns to its kind of device, and each rank to its own state."""

import pytest
import torch
import xxhash

from expmgr.state.digests import are_same, checksums
from expmgr.state.divergence import DivergenceCheck
from expmgr.state.modules import ModuleIndex
from tests.distributed.test_ranks import DDP, together
from tests.helpers.harness import assert_same_run


@pytest.mark.parametrize(("way", "more"), [("with_lightning", ["val:4=SIGTERM"]), ("with_a_loop", ["batch:3=SIGTERM"])])
@pytest.mark.slow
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


def test_a_checksum_tells_tensors_apart_by_any_value_and_not_by_their_layout():
    large = torch.arange(1e6).view(1000, 1000)
    swapped, nudged = large.clone(), large.clone()
    swapped.view(-1)[[5, 70_001]] = large.view(-1)[[70_001, 5]]
    nudged[999, 999] = nudged[999, 999].nextafter(torch.tensor(0.0))
    unlike = [large, swapped, nudged, -large, large.double(), large.view(500, 2000), large[:0], large[0, 0]]
    unlike += [torch.zeros(2, 3), torch.zeros(3, 2), torch.ones(5000).bool(), torch.eye(3).to_sparse(), large * 1j]
    assert len(set(checksums(unlike))) == len(unlike)
    assert checksums([large.t().contiguous().t()]) == checksums([large])
    unlike += [torch.full([3], torch.nan), torch.zeros(3), -torch.zeros(3), torch.zeros(3).bfloat16()]
    for one in unlike:
        assert [are_same(one, other.clone()) for other in unlike] == [one is other for other in unlike]
    assert are_same(large.t().contiguous().t(), large)


def test_threads_find_a_difference_in_the_last_value_of_a_large_tensor(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    model = torch.nn.Linear(3000, 2000, bias=False)
    before, check = model.weight.detach().clone(), DivergenceCheck(ModuleIndex({"model": model}))
    assert check.is_finite() and are_same(model.weight, before)
    model.weight.data[-1, -1] = torch.inf
    assert not check.is_finite() and not are_same(model.weight, before)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("rows", [1, 514, 2061])
def test_a_checksum_is_that_of_the_plain_sums_of_the_columns(monkeypatch, dtype, rows):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    limits = torch.iinfo(dtype)
    values = torch.randint(limits.min, limits.max, [rows * 2039 + 5], dtype=dtype)
    sums, rest = values[:-5].view(rows, 2039).sum(0, dtype=dtype), values[-5:]
    content = f"{dtype}{tuple(values.shape)}".encode() + sums.numpy().tobytes() + rest.numpy().tobytes()
    assert checksums([values]) == [xxhash.xxh3_64_hexdigest(content)]
