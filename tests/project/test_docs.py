import re
import shlex
from dataclasses import asdict

import pytest
import yaml

import expmgr
from expmgr.config.schema import Settings
from expmgr.config.tree import flatten
from tests.helpers.harness import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])


def test_the_configuration_page_has_every_key_with_its_default():
    rows = re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \|", (REPOSITORY / "docs/configuration.md").read_text(), re.M)
    assert {key: yaml.safe_load(default) for key, default in rows} == flatten({"seed": 0} | asdict(Settings()))


@pytest.mark.slow
def test_the_quick_start_runs_as_written(lab):
    page = (REPOSITORY / "docs/your-project.md").read_text()
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", page, re.M | re.S):
        (lab.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.folder / name).write_text(content)
    commands = [line for block in re.findall(r"```sh\n(.*?)```", page, re.S) for line in block.splitlines()]
    outputs = [
        lab.python(*(["-m", "expmgr.cli"] if program == "expmgr" else []), *arguments).wait(expect=0).output
        for program, *arguments in map(shlex.split, commands)
    ]
    assert outputs[-2].endswith("finished 192\n")
    assert [run.state for run in lab.runs()] == ["finished"] * 4
    assert all(f"`{name}" in page for name in expmgr.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
