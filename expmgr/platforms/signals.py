"""Turns signals into notices. A handler only notes the notice, except while nothing could be lost by leaving."""

import atexit
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import Any, Self

from expmgr.errors import EXIT_INTERRUPTED, ExpmgrError
from expmgr.interpreter.workers import started_with_blocked
from expmgr.platforms.notices import Inbox, Notice

# A launcher passes Ctrl-C on to ranks that the terminal has already sent it to.
_ECHO_SECONDS = 1.0

_listening: list["SignalListener"] = []
_open_pipes: list["WakeupPipe"] = []
_forking = threading.local()


class SignalListener:
    """Handles the listed signals, Ctrl-C and a terminal's hang-up, inside its ``with`` block.

    Listeners nest, as a sweep's and its job's do, and a notice to one is a notice to the other.
    """

    def __init__(self, signals: Iterable[signal.Signals], inbox: Inbox, *, launcher_echoes: bool = False) -> None:
        self._listed = set(signals)
        self.signals = self._listed | {signal.SIGINT}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            self.signals.add(signal.SIGHUP)
        self._inbox, self._launcher_echoes = inbox, launcher_echoes
        self._earlier: dict[signal.Signals, Any] = {}
        self._reaction: Callable[[], None] | None = None
        self._first_ctrl_c: dict[int, float] = {}  # by thread, since two may each hear of the same signal
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            raise ExpmgrError(
                "Signals can be caught only in the main thread. Call fit there, or set preemption.enabled=false."
            )
        self._earlier = {number: signal.signal(number, self._handle) for number in self.signals}
        if _listening and (pending := _listening[-1]._inbox.notice):
            self._inbox.post(pending)
        _listening.append(self)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)  # held back during start-up
        return self

    def __exit__(self, *_: object) -> None:
        _listening.remove(self)
        if _listening and self._inbox.notice:
            _listening[-1]._inbox.post(self._inbox.notice)
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._inbox.notice:
            # Notices come twice, and the second must not turn the exit status into a kill's.
            atexit.register(ignore, self._listed | self.signals - {signal.SIGINT})

    @contextmanager
    def reacting(self, reaction: Callable[[], None] | None) -> Iterator[None]:
        """In this block, have the signal handler call ``reaction`` once. None suspends an outer block's reaction."""
        outer, self._reaction = self._reaction, reaction
        try:
            self._react()
            yield
        finally:
            self._reaction = outer
        self._react()

    @property
    def is_outermost(self) -> bool:
        """Tell whether no other listener surrounds this one. An outer one is handed the notice, and acts on it."""
        return _listening[:1] == [self]

    def take(self, number: int) -> None:
        """Turn a signal into a notice. Any thread may call this."""
        if number in self._listed:
            self._inbox.post(Notice(signal.Signals(number).name))
        elif number == signal.SIGINT:
            self._take_ctrl_c()
        elif number in self.signals:  # a hang-up comes from the terminal and from the shell, and never twice by hand
            self._inbox.post(Notice("SIGHUP", deliberate=True))

    def stop_reacting(self) -> None:
        self._reaction = None

    def _react(self) -> None:
        if self._reaction and self._inbox.notice:
            reaction, self._reaction = self._reaction, None
            reaction()

    def _handle(self, number: int, _: FrameType | None) -> None:
        received = signal.Signals(number)
        if os.getpid() != self._pid:  # a fork of the user's own, such as a pool's worker, that must stay killable
            signal.signal(received, signal.SIG_DFL)
            signal.raise_signal(received)
        else:
            self.take(received)
        self._react()

    def _take_ctrl_c(self) -> None:
        now, is_news = time.monotonic(), not self._first_ctrl_c
        first = self._first_ctrl_c.setdefault(threading.get_ident(), now)
        if first is not now and (not self._launcher_echoes or now - first > _ECHO_SECONDS):
            os._exit(EXIT_INTERRUPTED)
        self._inbox.post(Notice("Ctrl-C", deliberate=True))
        if is_news:
            with suppress(OSError):
                os.write(2, b"\nStopping at the next boundary. Press Ctrl-C again to leave at once.\n")


class WakeupPipe:
    """Lets another thread hear of signals. Python runs a handler only in the main thread, and not while that is stuck.

    It reads the process's wake-up descriptor, to which Python writes each signal's number the moment it arrives.
    """

    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        for end in (self._read, self._write):
            os.set_blocking(end, False)
        self._earlier = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        _open_pipes.append(self)

    def drain(self) -> bytes:
        """Return the numbers of the signals that have arrived since the last call."""
        try:
            numbers = os.read(self._read, 1 << 16)
        except BlockingIOError:
            return b""
        if self._earlier != -1:  # an event loop's, such as a notebook's
            with suppress(OSError):
                os.write(self._earlier, numbers)
        return numbers

    def close(self) -> None:
        _open_pipes.remove(self)
        signal.set_wakeup_fd(self._earlier)
        self.drain()
        os.close(self._read)
        os.close(self._write)


def listened_for() -> frozenset[signal.Signals]:
    return frozenset(number for listener in _listening for number in listener.signals)


def ignore(signals: Iterable[signal.Signals]) -> None:
    for number in signals:
        signal.signal(number, signal.SIG_IGN)


def signals_blocked() -> AbstractContextManager[None]:
    """Block the notice signals here, so that a process started in this block survives one sent to the whole group."""
    return started_with_blocked(listened_for())


def obey_only_when(dismissed: Callable[[], bool], signals: frozenset[signal.Signals]) -> None:
    """In a loader worker with ``signals`` blocked, exit on one of them only once ``dismissed()`` is true.

    The worker must outlive a notice, but torch ends a stuck worker with SIGTERM, which must still work.
    """

    def listen() -> None:
        while signal.sigwait(signals) and not dismissed():
            pass
        os._exit(0)

    if signals:
        threading.Thread(target=listen, daemon=True).start()


def _before_fork() -> None:
    """Block signals during a fork, until the child has dropped the wake-up descriptor.

    Otherwise a signal to the child would look like one to the parent.
    """
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()) if _open_pipes else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _open_pipes:
        signal.set_wakeup_fd(-1)
        _open_pipes.clear()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
