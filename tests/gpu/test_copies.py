"""The copies between a real device and the host. tests/checkpoints/test_devices.py has the rest, on a CPU."""

import pytest
import torch

from expmgr.checkpoints.files import write_state
from expmgr.checkpoints.snapshot import AtRest, Snapshot
from expmgr.storage import open_storage

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def state():
    """Tensors on every GPU, whose values come from work that is still queued."""
    tensors = [torch.zeros(20 << 20, device=f"cuda:{index}") for index in range(torch.cuda.device_count())]
    for tensor in tensors * 1000:
        tensor.add_(1)
    return {"tensors": tensors}


def test_streamed_save(state, tmp_path):
    write_state(open_storage(tmp_path), "state", state, 0, lambda _: None)
    assert all(tensor.is_cpu and tensor.eq(1000).all() for tensor in torch.load(tmp_path / "state")["tensors"])


def test_background_copy(state):
    snapshot = Snapshot()
    copy = snapshot.take(state, AtRest(weights=state["tensors"]))
    snapshot.fill()
    assert all(tensor.is_pinned() and tensor.eq(1000).all() for tensor in copy["tensors"])
