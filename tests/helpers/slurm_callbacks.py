"""Callbacks that keep a run's first attempt going until Slurm has had its say. They leave the result as it is."""

import os
import signal
import time
from pathlib import Path

import lightning


class AwaitSignal(lightning.Callback):
    """Writes ``waiting.PID`` after step 4 and ``signalled`` on a notice, then waits while ``hold`` exists."""

    from_the_start = False

    def on_train_batch_start(self, trainer, *_):
        self.from_the_start |= trainer.global_step == 0
        if not self.from_the_start or trainer.fit_loop.total_batch_idx != 8:
            return
        reader, writer = os.pipe2(0)
        os.set_blocking(writer, False)
        earlier = signal.set_wakeup_fd(writer)
        Path(f"waiting.{os.getpid()}").touch()
        while os.read(reader, 1)[0] not in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            pass
        signal.set_wakeup_fd(earlier)
        Path("signalled").touch()
        while Path("hold").exists():
            time.sleep(0.05)


class Dawdle(lightning.Callback):
    """Makes the attempt that starts the run outlast a limit of one minute."""

    from_the_start = False

    def on_train_batch_start(self, trainer, *_):
        self.from_the_start |= trainer.global_step == 0
        if self.from_the_start:
            Path(f"waiting.{os.getpid()}").touch()
            time.sleep(2.6)
