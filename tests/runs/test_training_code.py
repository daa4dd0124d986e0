"""Which edits to a project's files, and which arguments, make a launch another one."""

import hashlib
import runpy
import sys

import pytest

from expmgr.runs.identity import syntax
from expmgr.runs.identity.script import Script, changed_arguments
from expmgr.runs.identity.training_code import TrainingCode

FILES = {
    "main.py": """
import json
import plots
from parts_of_a_project import losses
from parts_of_a_project.models import Net

def report():
    return plots.draw(1)

def one_epoch():
    return losses.optimizer.step(1)

def main():
    def helper():
        return 1
    net = Net(width=8)
    print(f"{one_epoch():.2f}", report())
    for fold in range(2):
        fit(net, losses.squared, losses.REGISTRY)
        net.sample(helper())
    report()

if __name__ == "__main__":
    main()
    json.dumps(1)
""",
    "plots.py": "COLOR = 1\ndef draw(x): return 1",
    "parts_of_a_project/__init__.py": "",
    "parts_of_a_project/constants.py": "SCALE = 1",
    "parts_of_a_project/losses.py": """
from .constants import *
from unittest import mock
REGISTRY, optimizer = [], mock.Mock(step=float)
def squared(x): return x * x * SCALE
def unused(x): return 1
@REGISTRY.append
def registered(x): return 2
if __name__ == "__main__":
    squared(3)
""",
    "parts_of_a_project/models.py": """
import torch
class Net(torch.nn.Module):
    depth = 1
    def __init__(self, width: int):
        super().__init__()
    def forward(self, x):
        from parts_of_a_project import late
        return self.inner(late.f(x))
    def inner(self, x): return 1
    def sample(self, x): return 2
""",
    "parts_of_a_project/late.py": "def f(x): return 1",
}
COUNT = [
    ("width=8", "width=9"),
    ("range(2)", "range(3)"),
    ("step(1)", "step(2)"),
    ("x * x", "x + x"),
    ("SCALE = 1", "SCALE = 2"),
    ("registered(x): return 2", "registered(x): return 3"),
    ("depth = 1", "depth = 2"),
    ("inner(self, x): return 1", "inner(self, x): return 3"),
    ("f(x): return 1", "f(x): return 2"),
]
DO_NOT_COUNT = [
    ("draw(1)", "draw(2)"),
    ("COLOR = 1", "COLOR = 2"),
    ("        return 1\n    net", "        return 2\n    net"),
    ("sample(helper())", "sample(3)"),
    ("dumps(1)", "dumps(2)"),
    ("import json", "import json, os"),
    ("unused(x): return 1", "unused(x): return 2"),
    ("squared(3)", "squared(4)"),
    ("sample(self, x): return 2", "sample(self, x): return 3"),
    ("width: int", "width: float"),
    (":.2f}", ":.3f} in all"),
    ("Net(width=8)", "Net(\n        width=0x8,  # narrow\n    )"),
]


def fingerprints(folder, monkeypatch, edit=("", "")):
    assert any(edit[0] in text for text in FILES.values())
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(*edit))
    found = []

    def fit(net, *_):
        script = Script(frame := sys._getframe(1), None)
        script.callers = lambda: [frame, frame.f_back]
        found.append(TrainingCode(script, [net], [], block=None, runs=lambda _: True, operating={}).fingerprints)

    with monkeypatch.context() as patched:
        patched.syspath_prepend(folder)
        runpy.run_path(str(folder / "main.py"), {"fit": fit}, "__main__")
    for name in [name for name in sys.modules if name.startswith(("parts_of_a_project", "plots"))]:
        del sys.modules[name]
    return found[0]


@pytest.mark.parametrize("edit", COUNT + DO_NOT_COUNT, ids=str)
def test_which_edits_count(tmp_path, monkeypatch, edit):
    before, after = fingerprints(tmp_path / "a", monkeypatch), fingerprints(tmp_path / "b", monkeypatch, edit)
    assert (before != after) == (edit in COUNT)


def test_code_is_spelled_alike_on_every_python():
    source = """
class A(B, metaclass=C):
    def f(self, a, /, b=u'x', *c, d: int = 1, **e) -> None:
        try:
            with a as b, c:
                return f"{a!r:>{b}} {c=}" f'{d:.2f}' + f"plain", lambda: (yield), {**e, 1: [x for x in a[1:, ...] if x]}
        except* E as error:
            match error:
                case [1, *rest] | {"k": None} if rest: del a.b
"""
    words = [word for word in syntax.essentials(syntax.parsed(source).tree.body, lambda _: None) if type(word) is str]
    assert hashlib.sha256(" ".join(words).encode()).hexdigest()[:16] == "1f2e2ae35d27a2aa"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="t-strings are new in Python 3.14")
def test_a_t_string_counts_by_its_expressions_and_not_by_their_spacing():
    def words(source):
        return [
            word for word in syntax.essentials(syntax.parsed(source).tree.body, lambda _: None) if type(word) is str
        ]

    assert words('a = t"{b+1}"') == words("a = t'{b + 1}'") != words('a = t"{b+2}"')


@pytest.mark.parametrize(
    ("then", "now", "changes"),
    [
        ("--lr 0.1 --batch_size 8", "--batch-size=8 --lr=0.1", []),
        ("--shift -1", "--shift -2", ["the argument shift: -1 -> -2"]),
        ("data", "data --halve", ["the argument halve: not given -> given"]),
        ("a.yaml lr=1", "b.yaml lr=1", ["the arguments: a.yaml -> b.yaml"]),
        ("--out a one", "--out b two", ["the arguments: one -> two"]),
        ("--num-workers 2 --data.pin_memory=true", "--no-pin-memory", []),
    ],
)
def test_which_arguments_count(then, now, changes):
    assert list(changed_arguments(then.split(), now.split(), ["--out"])) == changes
