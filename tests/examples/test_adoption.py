"""The three projects in examples/, as their owners would run them."""

import difflib
import re
import shutil

import pytest

from expmgr import drill
from tests.helpers.harness import REPOSITORY, Lab
from tests.helpers.servers import free_port

pytestmark = pytest.mark.slow

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
HYDRA = ("train.py", "callbacks=expmgr", "+callbacks.expmgr_checkpoint.mlflow.enabled=false")
CLI = ("-c", "config.yaml", "-c", "expmgr.yaml")
COMMANDS = {"hydra_app": HYDRA, "lightning_cli": ("main.py", "fit", *CLI), "ddp_script": (*TORCHRUN, "train.py")}
# Runs a script as it is, with a point of trouble after each optimizer step of this process.
STRIKER = """
import itertools, runpy, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from tests.helpers.trouble import reached

steps = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: reached("update", next(steps)))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def project(tmp_path):
    """``project(name)``: a lab in a new copy of it."""
    labs = []

    def copy(name):
        folder = shutil.copytree(REPOSITORY / "examples" / name, tmp_path / str(len(labs)))
        (folder / "strike.py").write_text(STRIKER)
        labs.append(Lab(folder))
        return labs[-1]

    yield copy
    for lab in labs:
        lab.__exit__()


def scores(launch):
    return re.findall(r"^test score (.*)", launch.wait(expect=0).output, re.MULTILINE)


def assert_checked(runs):
    attempts = [attempt for run in runs for attempt in run.attempts]
    assert not any(attempt.inexact for attempt in attempts)
    assert any(attempt.audit and attempt.audit["checked"] for attempt in attempts)


@pytest.mark.parametrize("name", COMMANDS)
def test_it_passes_the_drill(project, name, capsys):
    lab = project(name)

    def launch(arguments, variables):  # forked from the warm process, which saves six imports of torch
        done = lab.python(*arguments[1:], env=variables).wait()
        return done.status, done.output

    status = drill.command(["python", *COMMANDS[name]], as_json=False, steps=None, root=str(lab.folder), launch=launch)
    assert status == 0, capsys.readouterr().out


def test_the_hydra_app_tests_the_same_best_weights(project):
    expected, lab = scores(project("hydra_app").python(*HYDRA)), project("hydra_app")
    for trouble, status in (("update:30=SIGTERM", 75), ("update:45=SIGKILL", -9), ("update:70=SIGTERM", 75)):
        lab.python("strike.py", *HYDRA, trouble=trouble).wait(expect=status)
    assert scores(lab.python(*HYDRA)) == scores(lab.python(*HYDRA)) == expected != []
    assert [repr(point.value) for point in lab.run().metrics()["test/loss"]] == expected
    assert_checked(lab.runs())


def test_its_optuna_sweep_goes_on_where_it_stopped(project):
    sweep = (HYDRA[0], "-m", *HYDRA[1:], "hparams_search=optuna", "trainer.max_epochs=2")
    undisturbed, lab = project("hydra_app").python(*sweep), project("hydra_app")
    lab.python("strike.py", *sweep, trouble="update:50=SIGTERM").wait(expect=75)
    resumed = lab.python(*sweep)
    assert scores(resumed) == scores(undisturbed) and len(set(scores(resumed))) == len(lab.runs()) == 3
    assert len({re.search("Best value: .*", launch.output)[0] for launch in (resumed, undisturbed)}) == 1
    assert_checked(lab.runs())


def test_the_lightning_cli_project_tests_the_same(project):
    results = []
    for stops in ((), ("update:30=SIGTERM", "update:50=SIGTERM")):
        lab = project("lightning_cli")
        settings = lab.folder / "expmgr.yaml"
        settings.write_text(settings.read_text().replace("name: waves", "name: waves, mlflow: {enabled: false}"))
        for trouble in stops:
            lab.python("strike.py", "main.py", "fit", *CLI, trouble=trouble).wait(expect=75)
        lab.python("main.py", "fit", *CLI).wait(expect=0)
        lab.python("main.py", "test", *CLI, "--ckpt_path", lab.run().best_checkpoint.path).wait(expect=0)
        results.append([point[:2] for point in lab.run().metrics()["test_loss"]])
    assert results[0] == results[1]
    assert_checked(lab.runs())


def test_the_ddp_script_takes_four_lines_and_tests_the_same(project):
    def launch(lab, trouble=""):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(2)]
        return [lab.python("strike.py", "train.py", trouble=trouble, env=place) for place in places]

    lab = project("ddp_script")
    before, after = ([line.strip() for line in (lab.folder / name).open()] for name in ("before.py", "train.py"))
    assert len([line for line in difflib.ndiff(before, after) if re.match(r"\+ .", line)]) == 4
    expected = [scores(rank) for rank in launch(project("ddp_script"))]
    for trouble in ("update:27@1=SIGTERM", "update:33@0=SIGTERM"):
        assert [rank.wait().status for rank in launch(lab, trouble)] == [75, 75]
    assert [scores(rank) for rank in launch(lab)] == [scores(rank) for rank in launch(lab)] == expected
    assert expected[0] and lab.run().step == 120
    assert_checked(lab.runs())
