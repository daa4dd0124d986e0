"""A reader or a terminal that goes away changes neither the save nor the exit status."""

import pytest

SCRIPT = """
import os, pty, signal, sys
from tests.helpers import in_process, tiny

class Chatty(tiny.Model):
    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            os.close(theirs)
        print("step", self.global_step, flush=self.global_step < 5)
        print("step", self.global_step, file=sys.stderr)

theirs, ours = os.pipe() if sys.argv[1] == "pipe" else pty.openpty()
for descriptor in (1, 2):
    os.dup2(ours, descriptor)
if "nohup" in sys.argv:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
try:
    build = lambda: (Chatty(), {"datamodule": tiny.Data()})
    in_process.attempt("runs", build, os.environ["TROUBLE"], enable_progress_bar=True, max_epochs=1)
finally:
    sys.stdout.flush()  # as Python does at exit, where a failure gives status 120
"""


@pytest.mark.parametrize(
    ("arguments", "signals", "status", "state", "step"),
    [
        (["pipe"], "SIGTERM", 75, "preempted", 6),
        (["terminal"], "SIGHUP+sleep-0.01+SIGHUP", 130, "interrupted", 6),
        (["terminal", "nohup"], "SIGHUP", 0, "finished", 8),
    ],
)
def test_the_attempt_ends_as_it_would_have(lab, arguments, signals, status, state, step):
    (lab.folder / "train.py").write_text(SCRIPT)
    lab.python("train.py", *arguments, trouble=f"batch:5={signals}").wait(expect=status)
    assert (lab.run().state, lab.run().latest_checkpoint.step) == (state, step)


def test_a_listed_hang_up_is_a_preemption(lab):
    lab.train("preemption.signals=[HUP]", trouble="step:2=SIGHUP", expect=75)
