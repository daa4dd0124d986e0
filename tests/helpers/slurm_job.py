"""A job that treats Slurm as training does and has nothing to train, so that it starts at once.

It writes ``<name>.ready`` and waits for a notice. Each later step waits while ``<name>.hold-<step>`` exists, and the
outcome goes to ``<name>.json``. Once requeued it ends at once.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from expmgr.errors import EXIT_PREEMPTED, ExpmgrError
from expmgr.platforms import detect_platform
from expmgr.platforms.notices import Inbox
from expmgr.platforms.signals import SignalListener


def main(name: str) -> int:
    def reach(step: str) -> None:
        Path(f"{name}.{step}").touch()
        while Path(f"{name}.hold-{step}").exists():
            time.sleep(0.05)

    platform, inbox = detect_platform(), Inbox()
    if Path(f"{name}.json").exists():
        Path(f"{name}.again").write_text(json.dumps({"job_id": platform.job_id, "restarted": platform.restarted}))
        return 0
    with SignalListener([signal.SIGTERM, signal.SIGUSR1], inbox):
        platform.end_time()
        Path(f"{name}.pid").write_text(str(os.getpid()))
        reach("ready")
        while inbox.notice is None:
            time.sleep(0.05)
        reach("notice")
        outcome = {"cancelled": platform.was_cancelled(inbox.notice)}
        reach("asked")
        try:
            outcome["requeued"] = not outcome["cancelled"] and platform.requeue()
        except ExpmgrError as error:
            outcome["error"] = str(error)
        Path(f"{name}.json").write_text(json.dumps(outcome))
    return EXIT_PREEMPTED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
