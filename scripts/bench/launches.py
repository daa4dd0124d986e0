"""The rows that need whole processes: cost per step, start-up, exit, and a night of interruptions."""

import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from unittest import mock

import psutil

import expmgr
from scripts.bench.table import Results

TOOLS = ("lightning", "expmgr")
REPOSITORY = Path(__file__).parents[2]


@dataclass
class Launch:
    began: float
    imported: float = 0.0  # torch and Lightning, which both tools need
    ended: float = 0.0
    signalled: float = 0.0
    steps: dict[int, float] = field(default_factory=dict)
    weights: str | None = None

    def step_seconds(self, after: int = 0) -> list[float]:
        return [later - earlier for earlier, later in pairwise(list(self.steps.values())[after:])]


def start(tool: str, folder: Path, *arguments: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "scripts.bench.job", tool, folder / tool, *map(str, arguments)]
    variables = os.environ | {"BENCH_MLFLOW": f"sqlite:///{folder.parent}/mlflow.db", "PYTHONPATH": str(REPOSITORY)}
    folder.mkdir(exist_ok=True)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(command, cwd=folder.parent, env=variables, start_new_session=True, **pipes)


def launch(
    tool: str, folder: Path, *arguments: object, blow: tuple[int, int] | None = None, at_once: bool = False
) -> Launch:
    """``blow`` is a signal, and the steps that this launch gets before it. ``at_once``, the next launch follows."""
    seen, helpers = Launch(time.time()), []
    with start(tool, folder, *arguments) as process:
        for words in map(str.split, process.stdout):
            if words[0] == "weights":
                seen.weights = words[1]
            elif words[0] == "imported":
                seen.imported = float(words[1])
            elif words[0] == "step":
                seen.steps[int(words[1])] = float(words[2])
                if len(seen.steps) == 1 and not at_once:
                    helpers = psutil.Process(process.pid).children()
                if blow and len(seen.steps) == blow[1]:
                    seen.signalled = time.time()
                    process.send_signal(blow[0])
    seen.ended = time.time()
    if not at_once:  # a publisher that outlives its launch would compete with the next one
        psutil.wait_procs(helpers, timeout=60)
    assert seen.steps, f"{tool} trained nothing, and ended with status {process.returncode}"
    return seen


def cost_per_step(results: Results, scratch: Path, rounds: int) -> None:
    """The two jobs take turns of a few steps, the other frozen, so that both meet the same noise."""
    turn, warm_up = 5, 60
    for ranks in (1, 2):
        jobs, seconds = {}, defaultdict(list)
        try:
            for tool in TOOLS:
                jobs[tool] = start(tool, scratch / f"ranks{ranks}", 100_000, "--ranks", ranks)
                _steps(jobs[tool], warm_up)
                os.killpg(jobs[tool].pid, signal.SIGSTOP)
            for _ in range(15 * rounds):
                for tool, job in jobs.items():
                    os.killpg(job.pid, signal.SIGCONT)
                    times = _steps(job, turn + 2)[1:]  # the first was frozen in the middle
                    os.killpg(job.pid, signal.SIGSTOP)
                    seconds[tool].append(1000 * (times[-1] - times[0]) / turn)
        finally:
            for job in jobs.values():
                os.killpg(job.pid, signal.SIGKILL)
                job.wait()
        results.add(f"Time for a step of +exp=llm with no save, MLflow on, {ranks} rank(s)", "ms", seconds)


def _steps(job: subprocess.Popen, count: int) -> list[float]:
    lines = (line.split() for line in job.stdout if line.startswith("step"))
    return [float(words[2]) for words in islice(lines, count)]


def start_up(results: Results, scratch: Path, rounds: int, done: tuple[int, ...] = (100, 3_000)) -> None:
    def resume(tool: str, steps: int) -> float:
        seen = launch(tool, scratch / f"done{steps}", 10**6, "--small", "--every", 100, blow=(signal.SIGKILL, 1))
        return next(iter(seen.steps.values())) - seen.imported

    for steps in done:
        for tool in TOOLS:
            launch(tool, scratch / f"done{steps}", 10**6, "--small", "--every", 100, blow=(signal.SIGTERM, steps))
    rows = {f"{tool}, {n} steps done": lambda tool=tool, n=n: resume(tool, n) for n in done for tool in TOOLS}
    results.interleave("Launch to first resumed step, less the import of torch and Lightning", "s", rounds, rows)


def cost_of_mlflow(results: Results, scratch: Path, rounds: int) -> None:
    """Every core is kept busy, first by the training itself and then by other processes. Each launch is a new run."""

    def seconds(*arguments: object, **variables: str) -> float:
        with mock.patch.dict(os.environ, variables):
            seen = launch("expmgr", scratch / "short", *arguments)
        run = expmgr.open_run(scratch / "short/expmgr/default/run")
        assert run.mlflow_run_id or "--no-mlflow" in arguments, "the run has not reached MLflow"
        shutil.rmtree(scratch / "short")
        return seen.ended - seen.imported

    seconds(20, "--small")  # which creates the store
    cores = len(os.sched_getaffinity(0))
    for title, job, others in (("its training", (40,), 0), ("other processes", (100, "--small"), cores)):
        rows = {
            "MLflow off": partial(seconds, *job, "--no-mlflow"),
            "on, with SQLite": partial(seconds, *job),
            "on, in a pod, where the exit must wait": partial(seconds, *job, KUBERNETES_SERVICE_HOST="127.0.0.1"),
        }
        with ExitStack() as stack:
            for _ in range(others):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            results.interleave(f"A short launch after its imports, with every core used by {title}", "s", rounds, rows)


def interruptions(results: Results, scratch: Path, rounds: int, steps: int = 600) -> None:
    rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    job = (steps, "--every", 50)
    undisturbed = {tool: launch(tool, scratch / "undisturbed", *job).weights for tool in TOOLS}
    for seed in range(min(rounds, 3)):
        chance = random.Random(seed)
        schedule = [(kind, chance.randint(60, 120)) for kind in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM) * 2]
        for tool in TOOLS:
            launches = []
            for blow in [*schedule, None]:
                launches.append(launch(tool, scratch / "night", *job, blow=blow, at_once=True))
                if launches[-1].weights:
                    break
                if blow[0] == signal.SIGTERM:
                    rows["Notice to exit|s"][tool].append(launches[-1].ended - launches[-1].signalled)
                    if tool == "expmgr":
                        saved = expmgr.open_run(scratch / "night/expmgr/default/run").lineage[-1].created
                        rows["Durable checkpoint to exit, MLflow healthy|s"][tool].append(launches[-1].ended - saved)
            step = statistics.median(seconds for each in launches for seconds in each.step_seconds())
            rows["Steps redone|steps"][tool].append(sum(len(each.steps) for each in launches) - steps)
            total = sum(each.ended - each.began for each in launches)
            rows["All launches|s"][tool].append(total)
            rows["Goodput|share"][tool].append(steps * step / total)
            rows["Ends equal to its own uninterrupted run|1 is yes"][tool].append(
                launches[-1].weights == undisturbed[tool]
            )
        shutil.rmtree(scratch / "night")
    for heading, samples in rows.items():
        title, unit = heading.split("|")
        results.add(
            f"{steps} steps under 4 notices and 2 kills: {title}",
            unit,
            {k: list(map(float, v)) for k, v in samples.items()},
        )
