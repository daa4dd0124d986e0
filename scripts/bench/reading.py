"""How long the command line takes to answer, from launch to exit."""

import shutil
from pathlib import Path

from scripts.bench.disk import timed
from scripts.bench.table import Results
from tests.helpers.scripted_runs import ScriptedRun, expmgr, rough_night


def run(results: Results, scratch: Path, rounds: int) -> None:
    sample = Path(rough_night(scratch / "sample").url)
    for runs in (100, 1000):
        for number in range(runs):
            shutil.copytree(sample, scratch / str(runs) / f"name{number}" / sample.name)
    long = ScriptedRun(scratch / "long")
    attempt = long.launch()
    for step in range(1000, 1_000_000, 1000):
        attempt.train(step).save()
    attempt.train(1_000_000).finish()
    commands = {
        "ls, 100 runs of three attempts": ("ls", "--root", scratch / "100"),
        "ls, 1,000 such runs": ("ls", "--root", scratch / "1000"),
        "show, a million steps and 1,000 checkpoints": ("show", long.url),
    }
    rows = {name: lambda words=words: timed(lambda: expmgr(*words)) for name, words in commands.items()}
    results.interleave("The command line", "s", rounds, rows)
