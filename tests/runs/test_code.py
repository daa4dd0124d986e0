"""Which source files a run's record covers."""

import importlib
import sys
from functools import partial

import pytest
import xxhash

from expmgr.runs.history.history import changed_code
from expmgr.runs.identity import code
from tests.helpers import in_process, loops, tiny

FILES = {
    "shop/__init__.py": "",
    "shop/net.py": """
import torch, yaml
from . import (  # (as constants)
    sizes as widths,
)
from shop.maths.scaling import SCALE
import site_library

class Net(torch.nn.Module):
    def forward(self, x):
        from .late import helper
""",
    "shop/sizes.py": "import shop.net",
    "shop/maths/scaling.py": "from ..deep import *\nSCALE = 1",
    "shop/deep.py": "",
    "shop/late.py": "raise RuntimeError('only a forward pass may import this')",
    "shop/child.py": "import torch\nclass Child(torch.nn.Identity): ...",
    "shop/losses.py": "def focal(x, gamma): ...",
    "shop/augment.py": "class Flip: ...",
    "shop/plots.py": "",
    "site-packages/site_library.py": "import torch\nclass Layer(torch.nn.Identity): ...",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name, source in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    for folder in (tmp_path, tmp_path / "site-packages"):
        monkeypatch.syspath_prepend(folder)
    yield importlib.import_module
    for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "site_library")]:
        del sys.modules[name]


def test_children_held_objects_and_imports_are_covered_and_libraries_and_the_rest_are_not(load):
    load("shop.plots")
    net = load("shop.net").Net()
    net.layers = loops.nn.Sequential(*(loops.nn.Identity() for _ in range(100)), load("shop.child").Child())
    net.other, net.loss = load("site_library").Layer(), partial(load("shop.losses").focal, gamma=2)
    net.transforms = {"train": [load("shop.augment").Flip()]}
    covered = ("net", "sizes", "maths.scaling", "deep", "late", "child", "losses", "augment")
    assert code.code_digests([net, None]).keys() == {"shop", *(f"shop.{name}" for name in covered)}


def test_the_files_are_found_again_without_importing_them(load, tmp_path):
    digests = code.code_digests([load("shop.net").Net()])
    for name in digests:
        sys.modules.pop(name, None)
    (tmp_path / "shop/maths/scaling.py").write_text("SCALE = 2")
    found = code.module_digests(digests)
    assert found.keys() == digests.keys() and not digests.keys() & sys.modules.keys()
    assert changed_code(digests, found) == ["shop.maths.scaling"]


def test_a_record_with_fewer_files_as_release_0_1_wrote_them_shows_no_change(load):
    released = {"shop.net": xxhash.xxh3_64_hexdigest(FILES["shop/net.py"].removesuffix("\n").encode())}
    now = code.code_digests([load("shop.net").Net()])
    assert released.items() < now.items() and changed_code(released, now) == []


def test_the_number_of_files_is_bounded_and_the_nearest_come_first(load, monkeypatch):
    monkeypatch.setattr(code, "_MOST_FILES", 3)
    assert code.code_digests([load("shop.net").Net()]).keys() == {"shop", "shop.net", "shop.late"}


@pytest.mark.parametrize("front_end", ["trainer", "loop"])
def test_an_edit_to_a_child_module_is_named_on_a_resume(load, tmp_path, monkeypatch, front_end):
    def with_child(model):
        model.append(load("shop.child").Child())
        return model

    def build():
        model = tiny.Model()
        with_child(model.layers)
        return model, {"datamodule": tiny.Data()}

    def launch(ordered):
        if front_end == "trainer":
            return in_process.attempt(tmp_path / "runs", build, ordered, max_epochs=1)
        monkeypatch.setenv("TROUBLE", ordered)
        in_process.trouble.reset()
        return loops.train(tmp_path / "runs", epochs=1)

    network = loops.network
    monkeypatch.setattr(loops, "network", lambda: with_child(network()))
    with pytest.raises(SystemExit):
        launch("batch:1=SIGTERM")
    (tmp_path / "shop/child.py").write_text(FILES["shop/child.py"] + "\nEDITED = True")
    assert launch("").attempts[1].changed_code == ["shop.child"]


def test_a_package_that_pip_has_put_beside_the_script_is_not_the_user_s_code(tmp_path, monkeypatch):
    for name in ("vendored/__init__.py", "own_module.py", "vendored-1.0.dist-info/RECORD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("vendored/__init__.py,,\n" if name.endswith("RECORD") else "")
    monkeypatch.syspath_prepend(tmp_path)
    assert code.is_users_module("own_module") and not code.is_users_module("vendored")
