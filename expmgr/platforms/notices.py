"""Holds a notice that the attempt must end, from whichever source, until training can act on it."""

import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Notice:
    """Warns that the attempt must end, and says where the warning came from and when."""

    source: str  # as people should read it: "SIGTERM", "Ctrl-C", "EC2 spot interruption"
    deliberate: bool = False  # someone wants the run stopped, so it is not requeued
    kill_time: float | None = None  # where the source names it; else the grace period applies
    received: float = field(default_factory=time.time)


class NoticeReceived(BaseException):
    """Unwinds a fit that has nothing more to save. It is not an Exception, which the user's code might swallow."""


class Inbox:
    """Holds the first notice, and any request to save. Signal handlers write to it, so it takes no lock."""

    def __init__(self) -> None:
        self.notice: Notice | None = None
        self.save_requested = False  # a warning of risk: save, and go on

    def post(self, notice: Notice) -> None:
        """Keep a notice unless there is one already, since the grace period runs from the first."""
        if self.notice is None:
            self.notice = notice
