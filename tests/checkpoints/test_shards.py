"""Shards that one process writes and reads."""

import pytest
import torch

from expmgr.checkpoints import dcp
from expmgr.checkpoints.reading import CheckpointFile
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.group import Group
from expmgr.storage.folder import Folder

pytestmark = pytest.mark.filterwarnings("ignore")


class Unknown:
    pass


@pytest.mark.parametrize(
    ("wanted", "ending"),
    [({"object": None}, "set resume.trust_pickle=true."), ({"weight": torch.ones(3)}, "set run.tag for a new run.")],
)
def test_a_failed_load_gives_the_advice_for_its_cause(tmp_path, wanted, ending):
    dcp.write(Folder(tmp_path), {"weight": torch.ones(2), "object": Unknown()}, Group())
    with pytest.raises(ExpmgrError) as failure:
        dcp.read(CheckpointFile(tmp_path / "state.ckpt", "it", trust_pickle=False), wanted, Group())
    assert str(failure.value).endswith(ending)
