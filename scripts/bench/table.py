"""Interleaved measurements, and their medians and spread."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table


class Results:
    def __init__(self) -> None:
        self.sections: dict[str, dict] = {}

    def interleave(self, title: str, unit: str, rounds: int, rows: dict[str, Callable[[], float | dict]]) -> None:
        """Each round runs every row once, from another start, so that drift in the machine hits all alike.

        A row that measures several things at once returns them by the ending of their names.
        """
        samples: dict[str, list[float]] = defaultdict(list)
        names = list(rows)
        for index in range(rounds):
            for name in names[index % len(names) :] + names[: index % len(names)]:
                measured = rows[name]()
                for ending, value in (measured if isinstance(measured, dict) else {"": measured}).items():
                    samples[name + ending].append(value)
        self.add(title, unit, samples)

    def add(self, title: str, unit: str, samples: dict[str, list[float]]) -> None:
        """Ratios are to the first row."""
        medians = {name: statistics.median(values) for name, values in samples.items()}
        first = next(iter(medians.values()))
        table = Table(
            "", f"median ({unit})", "least", "most", "n", "ratio", title=title, box=box.SIMPLE, title_justify="left"
        )
        for name, values in samples.items():
            ratio = f"{medians[name] / first:.3f}" if first else ""
            table.add_row(
                name, *(f"{x:.4g}" for x in (medians[name], min(values), max(values))), str(len(values)), ratio
            )
        Console(width=120).print(table)
        rows = {name: {"median": medians[name], "samples": values} for name, values in samples.items()}
        self.sections[title] = {"unit": unit, "rows": rows}
        if path := os.environ.get("BENCH_JSON"):
            Path(path).write_text(json.dumps(self.sections, indent=1))
