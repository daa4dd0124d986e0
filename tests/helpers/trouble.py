"""Trouble at an exact point of a launch, named in the environment so that it is no part of the run's identity.

``TROUBLE="batch:5=SIGTERM"`` sends the process SIGTERM in its run's sixth training batch. Several are joined by
commas, and ``batch:5@1`` is for rank 1 alone. Each happens once in a process.

| point | where |
|---|---|
| ``build``, ``setup``, ``restore``, ``fit_end`` | the model's constructor, and its hooks |
| ``batch:N``, ``backward:N``, ``transfer:N`` | in batch N of the whole run, from 0 |
| ``step:N`` | in the first batch after N optimizer steps |
| ``update:N`` | just after the optimizer has changed the weights for the Nth time, from 0 |
| ``val:N``, ``val_end:N`` | in the validation that follows N batches |
| ``epoch_end:N``, ``load:N`` | at the end of epoch N; on loading sample N |
| ``save:N`` | while the state of step N is taken |

Actions: a signal's name, ``group-SIGNAL`` for the whole process group, ``raise``, ``sleep-SECONDS``, and
``hold``, which prints "holding" and waits until the file ``go`` exists. ``hang`` prints "hanging" and deadlocks outside
Python, where no signal handler runs. ``deaf`` takes the reader of stdout and stderr away, ``nan`` spoils a weight, and
``in-SECONDS-SIGNAL`` sends a signal later. ``doze`` waits outside Python until another thread does ``wake``,
which prints "waking". ``await_save`` waits for this rank's background save, and for the proof that is written after it.
``a+b`` does both, and ``once+b`` does it in one launch only.
"""

import ctypes
import functools
import gc
import os
import signal
import threading
import time
from pathlib import Path


@functools.cache
def _done():
    """As a global, this would be state of the training, and a resume would put it back."""
    return set()


@functools.cache
def _woken():
    return threading.Event()


def reached(point, number=None):
    rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID", os.environ.get("LOCAL_RANK", "0")))
    here = point if number is None else f"{point}:{number}"
    for entry in filter(None, os.environ.get("TROUBLE", "").split(",")):
        where, _, actions = entry.partition("=")
        if where in (here, f"{here}@{rank}") and entry not in _done():
            _done().add(entry)
            for action in actions.split("+"):
                if action == "once" and not _is_first_time(entry):
                    break
                _do(action)


def reset():
    _done().clear()


def _is_first_time(entry):
    happened = Path(f"happened {entry}")
    return not happened.exists() and not happened.touch()


def _do(action):
    if action == "raise":
        raise RuntimeError("trouble was ordered")
    if action == "hold":
        print("holding", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.02)
    elif action == "hang":
        print("hanging", flush=True)
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)
    elif action == "doze":
        _woken().wait()
    elif action == "wake":
        print("waking", flush=True)
        _woken().set()
    elif action == "await_save":
        for thread in threading.enumerate():
            if thread.name.startswith("expmgr-save"):
                thread.join()
    elif action == "deaf":
        reader, writer = os.pipe()
        os.close(reader)
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)
    elif action == "nan":
        weights = [each for each in gc.get_objects() if type(each).__name__ == "Parameter" and each.requires_grad]
        weights[0].data.fill_(float("nan"))
    elif action.startswith("in-"):
        _, seconds, later = action.split("-", 2)
        timer = threading.Timer(float(seconds), _do, [later])
        timer.daemon = True
        timer.start()
    elif action.startswith("sleep-"):
        time.sleep(float(action.removeprefix("sleep-")))
    elif action.startswith("group-"):
        os.killpg(0, signal.Signals[action.removeprefix("group-")])
    elif action != "once":
        os.kill(os.getpid(), signal.Signals[action])
