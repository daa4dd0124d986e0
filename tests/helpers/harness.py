"""Real launches, forked from one process that has already paid for importing Lightning."""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import expmgr
from expmgr.runs.folder import open_folder, run_folders
from expmgr.storage import open_storage
from tests.helpers.oracle import assert_identical

REPOSITORY = Path(__file__).parents[2]
TINY = ("--config-dir", str(REPOSITORY / "tests/helpers/conf"), "+exp=tiny")
PYTHON_PATH = f"{REPOSITORY}:{REPOSITORY}/tests/helpers/cold"
PATIENCE = 240  # seconds after which a launch is taken to hang. A drill on shared cores takes 100

_warm = multiprocessing.get_context("forkserver")
_warm.set_forkserver_preload(["tests.helpers.warm"])


class Launch:
    """One ``python ARGUMENTS`` in a session of its own, with stdout and stderr together in ``output``."""

    def __init__(self, arguments, folder, environment):
        self._lines, self._changed, self._closed = [], threading.Condition(), False
        reader, writer = _warm.Pipe(duplex=False)
        self._process = _warm.Process(target=_become, args=(list(map(str, arguments)), folder, environment, writer))
        self._process.start()
        writer.close()
        self.pid = self._process.pid
        self._reader = threading.Thread(target=self._read, args=[reader], daemon=True)
        self._reader.start()

    @property
    def output(self):
        return "".join(self._lines)

    @property
    def status(self):
        return self._process.exitcode

    def wait_for(self, text):
        with self._changed:
            self._changed.wait_for(lambda: text in self.output or self._closed, PATIENCE)
        assert text in self.output, f"never printed {text!r}:\n{self.output}"
        return self

    def signal(self, number=signal.SIGTERM, group=False):
        (os.killpg if group else os.kill)(self.pid, number)
        return self

    def wait(self, expect=None):
        """Also waits for every process that shares its output, so an orphan fails the test."""
        self._process.join(PATIENCE)
        self._reader.join(PATIENCE if self.status is not None else 0)
        assert self._closed, f"still running, or left a process behind:\n{self.output}"
        assert expect is None or self.status == expect, f"status {self.status}, not {expect}:\n{self.output}"
        return self

    def end(self):
        if not self._closed:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.join(PATIENCE)

    def _read(self, pipe):
        with pipe, open(pipe.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                with self._changed:
                    self._lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class Lab:
    """A working folder to launch in. ``trouble`` is explained in tests/helpers/trouble.py."""

    def __init__(self, folder):
        self.folder, self._launches = Path(folder), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for launch in self._launches:
            launch.end()

    def python(self, *arguments, trouble="", env=None):
        self._launches.append(Launch(arguments, str(self.folder), environment(trouble) | (env or {})))
        return self._launches[-1]

    def start(self, *overrides, **options):
        """``+exp=tiny``: 12 steps in 3 epochs, with MLflow off unless ``mlflow.enabled=true``."""
        return self.python("-m", "expmgr.train", *TINY, *overrides, **options)

    def train(self, *overrides, expect=None, **options):
        return self.start(*overrides, **options).wait(expect)

    def runs(self, root="runs"):
        storage = open_storage(root if "://" in str(root) else self.folder / root)
        found = [folder for folder in run_folders(storage) if storage.size(f"{folder}/run.json")]
        return [expmgr.open_run(f"{storage.url}/{folder}") for folder in found]

    def run(self, root="runs"):
        (only,) = self.runs(root)
        return only


def environment(trouble=""):
    """For a launch that something else starts: it can import tests.helpers.tiny."""
    return os.environ | {"PYTHONPATH": PYTHON_PATH, "PYTHONUNBUFFERED": "1", "TROUBLE": trouble}


def environments_for(ranks):
    """As torchrun sets them, so that every rank can be forked from the warm process."""
    from tests.helpers.servers import free_port  # here, or every launch would import pytest

    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def final_state(run):
    """All of a finished run's last checkpoint that training decides."""
    import torch
    from torch.distributed.checkpoint.format_utils import _EmptyStateDictLoadPlanner
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    from expmgr.runs.format.digests import verified_copy

    manifest = open_folder(run.path).catalog.accepted[-1]
    assert manifest.reason == "final"
    with verified_copy(open_folder(run.path).storage.child(f"checkpoints/{manifest.name}"), manifest) as folder:
        path = folder / "state.ckpt"
        state = torch.load(path / "meta.pt" if path.is_dir() else path, weights_only=False)
        if path.is_dir():
            reader, state["shards"] = torch.distributed.checkpoint.FileSystemReader(path), {}
            _load_state_dict(state["shards"], storage_reader=reader, planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    state.pop("datamodule_hyper_parameters", None)  # they tell the number of workers
    ours = state.pop("expmgr")["ranks"]
    return state | {"ranks": [{key: rank.get(key) for key in ("rng", "objects", "values")} for rank in ours]}


def curves(run):
    return {name: [(point.step, point.value) for point in points] for name, points in run.metrics().items()}


def assert_same_run(run, undisturbed):
    """Weights, optimizer, schedule, counters, generators, the order of samples, and every logged value.

    The audit and the proof must have raised no alarm on the way.
    """
    assert run.state == undisturbed.state == "finished"
    assert curves(run) == curves(undisturbed)
    assert not [path for attempt in run.attempts if attempt.audit for path in attempt.audit["differs"]], run.attempts
    assert {attempt.proof for attempt in run.attempts} <= {None, "exact"}, run.attempts
    assert_identical(final_state(run), final_state(undisturbed))


def _become(arguments, folder, variables, output):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    output.close()
    sys.stdout.reconfigure(line_buffering=True)
    sys.path[:0] = [folder, str(REPOSITORY)]
    multiprocessing.set_start_method("fork", force=True)  # which is the quickest; tests/interpreter has the others
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
