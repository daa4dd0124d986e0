"""Seeded random kills and signals, at any instant of training and saving. `make soak` runs 200."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest

from tests.helpers.harness import assert_same_run

BLOWS = int(os.environ.get("EXPMGR_SOAK", "12"))
RESULT = ["trainer.max_epochs=12", "trainer.val_check_interval=3", "+model.ballast=500000"]
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
STATUS = {signal.SIGKILL: -9, signal.SIGTERM: 75, signal.SIGUSR1: 75, signal.SIGINT: 130}


@pytest.mark.slow
def test_every_run_ends_bit_identical(lab, undisturbed):
    chance, landed, runs = random.Random(2026), Counter(), 0
    while landed.total() < BLOWS:
        runs += 1
        while True:
            operating = [
                f"run.root=root{runs}",
                f"checkpoint.every_steps={chance.choice([1, 2, 5])}",
                f"checkpoint.background={chance.choice([True, False])}",
                f"checkpoint.keep.last={chance.choice([1, 2])}",
                f"data.num_workers={chance.choice([0, 0, 0, 1])}",
                "checkpoint.keep.monitor=val_loss",
            ]
            blow, delay, group = chance.choice(SIGNALS), chance.uniform(0, 0.5), chance.random() < 0.5
            launch = lab.start(*RESULT, *operating).wait_for("un tiny/")
            if landed.total() < BLOWS:
                time.sleep(delay)  # not a wait: it picks the instant
                with suppress(ProcessLookupError):
                    launch.signal(blow, group or blow == signal.SIGKILL)
            launch.wait()
            if lab.run(f"root{runs}").state == "finished":
                break
            assert launch.status == STATUS[blow], launch.output
            landed[blow.name] += 1
        assert_same_run(lab.run(f"root{runs}"), undisturbed(*RESULT))
    print(f"{runs} runs ended bit-identical after {dict(landed)}")
