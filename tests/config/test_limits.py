"""A config past the stated limits is refused in one line on every way in, and one within them is taken whole."""

from textwrap import indent

import pytest
from omegaconf import OmegaConf

from expmgr import ExperimentManager
from expmgr.config import limits, plain
from expmgr.errors import ExpmgrError
from expmgr.launch.config_files import FileConfigSource

DEEP, MANY, LONG = "more than 32 levels deep", "more than [0-9,]+ values", "more than 10,000,000 characters"


def tower(first: str, layer: str) -> str:
    """Each of 12 keys has the one below it nine times. The highest comes first where YAML allows that."""
    keys = [f"a0: &a0 {first}", *(f"a{n}: &a{n} {layer.replace('#', f'a{n - 1}')}" for n in range(1, 12))]
    return "\n".join(keys if "*" in layer else reversed(keys))


def nested(levels: int) -> dict:
    return {"a": nested(levels - 1) if levels > 1 else 1}


def load(folder, content: str | bytes):
    (folder / "one.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return FileConfigSource("test", str(folder)).load_config("one")


FILES = {
    "cycle": ("a: &x {b: [*x]}", "line 1: .x is inside the value that it refers to"),
    "flow": ("a: " + "[" * 100_000, DEEP),
    "block": ("".join(f"{' ' * n}a:\n" for n in range(33)), DEEP),
    "depth by aliases": ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), DEEP),
    "aliases": (tower("1", "[" + "*#, " * 9 + "]"), MANY),
    "merges": (tower("{x: 1}", "{<<: [" + "*#, " * 9 + "]}"), MANY),
    "long aliases": (tower("x" * 5000, "[" + "*#, " * 9 + "]"), LONG),
    "large": ("#" * (limits.MOST_FILE_BYTES + 1), "larger than 2 MiB"),
    "UTF-16": ("a: 1".encode("utf-16"), "not UTF-8"),
    "NUL": ("a: \0", "not valid YAML"),
    "tag": ("a: !!bool maybe", "not valid YAML"),
    "number": ("5", "not valid YAML"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_refused_by_name(tmp_path, name):
    content, problem = FILES[name]
    with pytest.raises(ExpmgrError, match=problem) as refusal:
        load(tmp_path, content)
    assert "one.yaml" in str(refusal.value) and "\n" not in str(refusal.value)


def test_a_file_as_windows_saves_it_keeps_its_header_and_its_aliases(tmp_path):
    text = "# @package _global_\nbase: &base {lr: 1}\nmodel: {<<: *base, width: 2}\n"
    clean, saved = load(tmp_path, text), load(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert saved == clean and clean.header["package"] == "_global_" and clean.config.model == {"lr": 1, "width": 2}


INTERPOLATIONS = {
    "lists": (tower("1", "[" + "'${#}', " * 9 + "]"), MANY),
    "text": (tower("x", "'" + "${#}" * 9 + "'"), MANY),
    "relative": (tower("1", "[" + "'${..#}', " * 9 + "]"), MANY),
    "selected": (tower("1", "[" + "'${oc.select:#,0}', " * 9 + "]"), MANY),
    "by a detour": ("to: ${box}\nbox:\n" + indent(tower("1", "[" + "'${to.#}', " * 9 + "]"), " "), MANY),
    "to nowhere": ("a0: 1\n" + "".join(f"a{n + 1}: ${{a{n}.x}}\n" for n in range(20)), "a1: "),
    "cycle": ("a: {x: '${b}'}\nb: {y: '${a}'}", DEEP),
    "chain": ("".join(f"a{n}: ${{a{n + 1}}}\n" for n in range(200)) + "a200: 1", DEEP),
}


@pytest.mark.parametrize("name", INTERPOLATIONS)
def test_interpolations_are_measured_before_they_are_resolved(name):
    content, problem = INTERPOLATIONS[name]
    with pytest.raises(ExpmgrError, match=problem):
        ExperimentManager.from_config(OmegaConf.create(content))


@pytest.mark.parametrize("way_in", [ExperimentManager.from_config, lambda given: ExperimentManager(identity=given)])
def test_python_values_are_held_to_the_limits(way_in):
    cycle, shared = {}, [1] * 999
    cycle["a"] = [cycle]
    for _ in range(5):
        shared = [shared] * 9
    for given, problem in (
        (cycle, DEEP),
        (nested(200), DEEP),
        ({"a": shared}, MANY),
        ({"a": ["x" * 10**6] * 11}, LONG),
    ):
        with pytest.raises(ExpmgrError, match=problem):
            way_in(given)


def test_the_deepest_config_that_is_allowed_is_read_alike_on_every_way_in(tmp_path):
    deepest = nested(limits.MOST_LEVELS)
    for config in (load(tmp_path, str(deepest)).config, plain.as_config(deepest)):
        assert plain.resolved_and_not(config) == (deepest, deepest)
    with pytest.raises(ExpmgrError, match=DEEP):
        plain.values({"a": deepest})


def test_a_defaults_list_that_includes_itself_is_refused_in_one_line(lab):
    (lab.folder / "exp").mkdir()
    (lab.folder / "exp/loop.yaml").write_text("defaults: [loop, _self_]")
    launch = lab.python("-m", "expmgr.train", "--config-dir", ".", "+exp=loop").wait(1)
    assert "includes itself" in launch.output and "Traceback" not in launch.output
