"""Handles notices outside a fit: while Python imports, a model is built, or a sweep moves on or waits for its jobs.

A pool of processes, as under Hydra's joblib launcher, kills all its workers once one exits or the sweep's process does.
So the sweep waits and passes notices on. A job that leaves reports that as its error, which Hydra raises at the end.
"""

import logging
import os
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module

import psutil
from omegaconf import DictConfig, OmegaConf

from expmgr.config.checks import parse_signals
from expmgr.config.schema import Settings
from expmgr.errors import EXIT_INTERRUPTED, EXIT_PREEMPTED, Interrupted, Preempted
from expmgr.lifecycle import finalize
from expmgr.platforms import detect_platform, signals
from expmgr.platforms.monitor import has_peers, listener_for
from expmgr.platforms.notices import Inbox

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2


class JobHasLeft(Exception):
    """Carries the exit status of a job that has ended on a notice, as its only argument."""


class _Process:
    """Holds the process-wide signal state of a launch: the blocked signals, the listener and its inbox."""

    def __init__(self, held: set[int]) -> None:
        self.held = held
        self.inbox = Inbox()
        self.listener: signals.SignalListener | None = None
        self.listed: list[str] | None = None
        self.stack = ExitStack()
        self.serves_a_pool = False  # which would kill its other workers if this one exited


_process = _Process(set())


@contextmanager
def holding(held: set[int]) -> Iterator[None]:
    """Wrap a whole launch, keeping the ``held`` signals blocked until a job says which of them are notices."""
    global _process
    _process = _Process(held)
    try:
        yield
    finally:
        if _process.listener and _process.inbox.notice:
            # A repeat must not turn the exit status into a kill's, so the earlier handlers are not put back.
            signals.ignore(_process.listener.signals)
        else:
            _process.stack.close()
        release()


def release(but: Collection[int] = ()) -> None:
    """Unblock the held signals. Those in ``but`` stay blocked for good."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _process.held.difference(but))
    _process.held = set()


@contextmanager
def leaving_at_once(settings: Settings) -> Iterator[None]:
    """Exit straight from the signal handler if a notice comes in this block, unless other processes depend on this one.

    Nothing has been written yet, and an exception raised into an import can be swallowed or abort the process.
    """
    listed = settings.preemption.signals if settings.preemption.enabled else None
    if listed != _process.listed:
        _process.stack.close()
        _process.listener, _process.listed = None, listed
        if listed is not None:
            listener = listener_for(settings.preemption, detect_platform(), _process.inbox)
            _process.listener = _process.stack.enter_context(listener)
    release()
    with ExitStack() as stack:
        if _process.serves_a_pool and (notice := _process.inbox.notice):
            raise Interrupted if notice.deliberate else Preempted
        if _process.listener and not (has_peers() or _process.serves_a_pool):
            stack.enter_context(_process.listener.reacting(lambda: _leave(settings)))
        yield


@contextmanager
def passing_notices_on(config: DictConfig) -> Iterator[None]:
    """Pass notices on to a sweep's workers, which inherit the signals blocked and so survive one as they start."""
    listed = config.preemption.signals
    notices, is_over = parse_signals(list(listed) if OmegaConf.is_list(listed) else listed), threading.Event()
    for package in ("multiprocessing", "joblib.externals.loky.backend"):  # each unblocks SIGTERM as it starts
        import_module(f"{package}.resource_tracker").ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, {*notices, signal.SIGINT})
    release(but={*notices, signal.SIGINT})  # the terminal sends Ctrl-C to the workers too

    def watch() -> None:
        told, notice = set[psutil.Process](), None
        while not is_over.wait(0 if notice is None else _LOOK_SECONDS):
            notice = notice or signal.sigtimedwait(notices, _LOOK_SECONDS)
            if notice:
                for worker in set(psutil.Process().children()) - told:
                    told.add(worker)
                    with suppress(psutil.Error):
                        worker.send_signal(notice.si_signo)

    threading.Thread(target=watch, name="expmgr-pool", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


@contextmanager
def in_a_worker() -> Iterator[None]:
    """Wrap one job in a worker, so that a job which leaves on a notice raises ``JobHasLeft`` and does not exit."""
    _process.serves_a_pool = True
    try:
        yield
    except (Preempted, Interrupted) as leaving:
        raise JobHasLeft(leaving.code) from None


def _leave(settings: Settings) -> None:
    notice, platform = _process.inbox.notice, detect_platform()
    assert notice
    outcome = finalize.outcome_of(notice, platform)
    try:
        requeued = finalize.requeue(outcome, platform, settings)
        follows = "The job is requeued" if requeued else "Launch it again to go on"
        log.info("%s during start-up, with nothing new to save. %s.", notice.source, follows)
    finally:
        os._exit(EXIT_PREEMPTED if outcome == "preempted" else EXIT_INTERRUPTED)
