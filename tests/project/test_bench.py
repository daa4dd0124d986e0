"""The benchmark reaches into private parts, so see that it still runs. Nothing here judges a time."""

import json

import pytest


@pytest.mark.slow
def test_the_in_process_rows_run(lab):
    parts = ["--parts", "save", "load", "background", "incremental", "--sizes", "smoke", "--rounds", "1"]
    lab.python("-m", "scripts.bench", *parts, env={"BENCH_JSON": "bench.json"}).wait(expect=0)
    sections = json.loads((lab.folder / "bench.json").read_text())
    assert len(sections) == 11
    assert all(any("expmgr" in name for name in section["rows"]) for section in sections.values())
