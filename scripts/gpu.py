"""Runs the CUDA tests and the benchmark's CUDA rows, and prints one table. Without a GPU it runs what a CPU can."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

TESTS = ("tests/gpu", "tests/state/test_determinism.py")
_MOST_WORKERS = 8
_DEEPSPEED = Path(".tools/deepspeed").absolute()


def test_rows(folder: Path, tests: Sequence[str] = TESTS, **variables: str) -> tuple[list[tuple[str, str, str]], bool]:
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    options = ["-q", "-rfE", "-n", str(workers), f"--junitxml={folder}/tests.xml"]
    status = subprocess.run([sys.executable, "-m", "pytest", *options, *tests], env=os.environ | variables).returncode
    rows = []
    for case in ElementTree.parse(folder / "tests.xml").iter("testcase"):
        outcome, skipped = "passed", case.find("skipped")
        if case.find("failure") is not None or case.find("error") is not None:
            outcome = "FAILED"
        elif skipped is not None:
            outcome = f"skipped: {skipped.get('message')}"
        rows.append((case.get("name").removeprefix("test_").replace("_", " "), outcome, ""))
    return sorted(rows), status == 0


def zero_rows(folder: Path) -> tuple[list[tuple[str, str, str]], bool]:
    """Run the cases of DeepSpeed and FSDP1, in a process of their own since other libraries import DeepSpeed."""
    if not torch.cuda.is_available():
        return [("DeepSpeed and FSDP1", "on a CPU, `make deepspeed` runs them", "")], True
    return test_rows(folder, ["tests/zero"], PYTHONPATH=str(_DEEPSPEED))


def benchmark_rows(folder: Path) -> tuple[list[tuple[str, str, str]], bool]:
    command = [sys.executable, "-m", "scripts.bench", "--parts", "device", "--rounds", "1", *sys.argv[1:]]
    variables = os.environ | {"BENCH_JSON": f"{folder}/bench.json"}
    if subprocess.run(command, env=variables, stdout=subprocess.DEVNULL).returncode:
        return [("the benchmark", "FAILED", "")], False
    (section,) = json.loads((folder / "bench.json").read_text()).values()
    targets = {
        "expmgr's step": "at most 1.02",
        "expmgr's save": "at most 1.15",
        "expmgr's pause": "under a step, and at most async_save's",
    }
    applying = targets if torch.cuda.is_available() else {}
    rows = [
        (name, f"{row['median']:.3g}", next((text for start, text in applying.items() if name.startswith(start)), ""))
        for name, row in section["rows"].items()
    ]
    return rows, True


def main() -> None:
    began, gpus = time.monotonic(), torch.cuda.device_count()
    with tempfile.TemporaryDirectory() as folder:
        sections = [part(Path(folder)) for part in (test_rows, zero_rows, benchmark_rows)]
    hardware = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "no GPU, so on the CPU"
    title = f"{hardware}; torch {torch.__version__}; {time.monotonic() - began:.0f} s"
    table = Table("", "result", "target", title=title, title_justify="left", box=box.SIMPLE)
    for rows, _ in sections:
        for row in rows:
            table.add_row(*map(Text, row))
        table.add_section()
    Console(width=120).print(table)
    sys.exit(0 if all(ok for _, ok in sections) else 1)


if __name__ == "__main__":
    main()
