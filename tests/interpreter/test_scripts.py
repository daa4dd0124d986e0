"""What Python 3.14 has changed for a script: workers from a fork server, annotations, and Hydra's arguments."""

import signal
import subprocess
import sys

import pytest
import torch

from tests.helpers.harness import TINY, assert_same_run, curves, environment

# Each such server takes seconds to import torch.
where_it_is_the_default = pytest.mark.skipif(sys.version_info < (3, 14), reason="workers are forked before Python 3.14")

MASKS = """
import multiprocessing, signal, sys

def show():
    print(*map(int, signal.pthread_sigmask(signal.SIG_BLOCK, ())), end=";", flush=True)

def in_a_child():
    (child := multiprocessing.get_context(sys.argv[1]).Process(target=show)).start()
    child.join()

if __name__ == "__main__":
    from expmgr.interpreter.workers import started_with_blocked

    for _ in range(2):
        with started_with_blocked(frozenset({signal.SIGTERM})):
            in_a_child()
        in_a_child()
"""
LOOP = """
import multiprocessing, sys, time

if __name__ == "__main__":
    from tests.helpers import loops

    multiprocessing.set_start_method(sys.argv[2], force=True)
    (early := multiprocessing.Process(target=int)).start()  # and with it the script's own server
    early.join()
    try:
        loops.train(sys.argv[1], workers=2, epochs=2)
    finally:
        (late := multiprocessing.Process(target=time.sleep, args=[600])).start()
        late.terminate()
        late.join()
        print("terminated with", late.exitcode)
"""
LIGHTNING = """
import multiprocessing

if __name__ == "__main__":
    from expmgr.train import main

    multiprocessing.set_start_method("forkserver", force=True)
    main()
"""
ANNOTATED = """
import sys, torch, expmgr
from tests.helpers.trouble import reached

class Model(torch.nn.Linear):
    calls: int = 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        Model.calls += 1
        return super().forward(x) * Model.calls

manager = expmgr.ExperimentManager(root=sys.argv[1], mlflow={"enabled": False})
model = Model(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with manager.loop(model=model, optimizer=optimizer) as loop:
    for x in loop.batches(torch.utils.data.DataLoader(torch.randn(4, 2))):
        loss: torch.Tensor = model(x).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        reached("step", loop.global_step)
        loop.step(loss=loss)
"""
UNGUARDED = """
import multiprocessing, torch, expmgr

multiprocessing.set_start_method("forkserver", force=True)
with expmgr.ExperimentManager(mlflow={"enabled": False}).loop(model=torch.nn.Linear(1, 1)):
    (worker := multiprocessing.Process(target=int)).start()
    worker.join()
    raise SystemExit(worker.exitcode)
"""
HYDRA = """
import expmgr, hydra

@hydra.main(version_base="1.3")
def main(config):
    print("seed", config.seed)

main()
"""


def script(lab, source):
    (lab.folder / "script.py").write_text(source)
    return lab.folder / "script.py"


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_only_the_workers_that_expmgr_starts_have_the_notices_blocked(lab, method):
    command = [sys.executable, script(lab, MASKS), method]
    assert subprocess.check_output(command, env=environment(), text=True) == "15;;15;;"


@where_it_is_the_default
def test_workers_from_a_fork_server_outlive_a_notice_to_the_group_and_the_scripts_own_stay_killable(lab):
    path = script(lab, LOOP)
    lab.python(path, "undisturbed", "fork").wait(0)
    # A validation and the next epoch start new workers, and the notice comes while the latter are loading.
    stopped = lab.python(path, "runs", "forkserver", trouble="batch:5=group-SIGTERM").wait(75)
    assert "terminated with -15" in stopped.output and "Traceback" not in stopped.output
    assert (lab.run().latest_checkpoint.reason, lab.run().step) == ("notice", 6)
    lab.python(path, "runs", "fork").wait(0)
    assert curves(lab.run()) == curves(lab.run("undisturbed"))
    assert [attempt.inexact for attempt in lab.run().attempts] == [[], []]


@where_it_is_the_default
def test_a_resume_with_workers_from_a_fork_server_is_exact_and_a_kill_leaves_none_behind(lab, undisturbed):
    overrides = "model._target_=tests.helpers.tiny.SmoothModel", "data._target_=tests.helpers.tiny.CollatingData"
    overrides += "data.num_workers=1", "trainer.max_epochs=2", "checkpoint.every_steps=1"
    lab.train(*overrides, trouble="step:1=SIGTERM", expect=75)
    lab.python(script(lab, LIGHTNING), *TINY, *overrides, trouble="step:7=SIGKILL").wait(-signal.SIGKILL)
    assert lab.run().latest_checkpoint.step > 4
    lab.train(*overrides, expect=0)
    assert_same_run(lab.run(), undisturbed(*overrides))


@where_it_is_the_default
def test_a_worker_that_imports_an_unguarded_script_does_not_take_its_run(lab):
    assert 'under `if __name__ == "__main__":`' in lab.python(script(lab, UNGUARDED)).wait(1).output
    assert len(lab.run().attempts) == 1


def test_annotations_are_no_state(lab):
    path = script(lab, ANNOTATED)
    lab.python(path, "undisturbed").wait(0)
    lab.python(path, "runs", trouble="step:1=SIGTERM").wait(75)
    state = torch.load(next(lab.folder.glob("runs/*/*/checkpoints/step-000000002*/state.ckpt")))
    saved = state["expmgr"]["ranks"][0]
    assert "Model.calls" in repr(saved) and "__annotate" not in repr(saved) and "__conditional" not in repr(saved)
    lab.python(path, "runs").wait(0)
    assert curves(lab.run()) == curves(lab.run("undisturbed"))


def test_an_app_with_its_own_hydra_main_starts(lab):
    assert "seed 3" in lab.python(script(lab, HYDRA), "+seed=3").wait(0).output
