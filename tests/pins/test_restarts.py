"""Which code a new interpreter runs once the checkout has been edited, by who has started it."""

import json
import shutil
import sys

import pytest

from expmgr.pins.store import Store
from tests.helpers.harness import environments_for
from tests.helpers.pinned import TRAINING, interpreter, launch, write

pytestmark = pytest.mark.slow

FIRST, REQUEUED = {"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}
SAYS = "so this job runs the code and config that it last trained with"
PROJECT = {
    "package/__init__.py": "",
    "package/losses.py": "LOSS = 'old'\n",
    "package/late.py": "LOSS = 'old'\n",
    "config.yaml": "old",
    "data.txt": "old",
    "train.py": """
import json, multiprocessing, os, sys
from package import losses
import expmgr

def in_a_worker():
    from package import late
    print("WORKER", late.LOSS, flush=True)

if __name__ == "__main__":
    from tests.helpers.pinned import pin
    seed = pin(int(os.environ.get("SEED", 0)))
    if "--workers" in sys.argv:
        (worker := multiprocessing.get_context("spawn").Process(target=in_a_worker)).start()
        worker.join()
    print("PLACES", json.dumps([os.getcwd(), __file__, losses.__file__, sys.argv, sys.path[0], sys.flags.optimize]))
    print("RAN", losses.LOSS, open("config.yaml").read(), open("data.txt").read(), seed)
""",
}
HYDRA_APP = """
import hydra
from package import losses

@hydra.main(version_base="1.3", config_path="conf", config_name="app")
def main(config):
    from tests.helpers.pinned import pin
    pin()
    print("RAN", losses.LOSS, config.size, hydra.utils.get_original_cwd())

main()
"""
EDITS = {"package/losses.py": "LOSS = 'edited'\n", "config.yaml": "edited", "data.txt": "edited"}


def line(output, start):
    (found,) = (each.removeprefix(f"{start} ") for each in output.splitlines() if each.startswith(start))
    return found


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return interpreter(tmp_path_factory.mktemp("venv"), with_pth=True)


@pytest.fixture
def project(tmp_path):
    return write(tmp_path, PROJECT)


@pytest.mark.parametrize("command", [("-O", "./train.py", "--workers"), ("-m", "train", "--workers")], ids=" ".join)
def test_a_requeued_job_outlives_a_wrecked_checkout_and_sees_the_same_paths(project, python, command):
    first = launch(project, python, *command, **FIRST)
    shutil.rmtree(project / "package")
    write(project, {"train.py": "not Python at all", "config.yaml": "edited", "data.txt": "edited"})
    again = launch(project, python, *command, **REQUEUED)
    assert (line(again, "RAN"), line(again, "WORKER")) == ("old old edited 0", "old")
    assert json.loads(line(again, "PLACES")) == json.loads(line(first, "PLACES"))
    assert again.count(SAYS) == 1 and SAYS not in first
    assert (project / "train.py").read_text() == "not Python at all"


def test_only_the_schedulers_own_start_runs_the_stored_code(project, python):
    launch(project, python, "train.py", **FIRST)
    write(project, EDITS)
    by_hand = {"EXPMGR_OVERRIDES": "run.id=two"}
    for variables in ({}, REQUEUED | {"SLURM_JOB_ID": "8"}):  # the second is another task of an array
        assert line(launch(project, python, "train.py", **variables, **by_hand), "RAN") == "edited edited edited 0"
    assert line(launch(project, python, "train.py", **REQUEUED), "RAN") == "old old edited 0"
    assert line(launch(project, python, "train.py", **REQUEUED), "RAN") == "edited edited edited 0"
    write(project, {"config.yaml": "newer"})
    in_a_session = REQUEUED | {"SLURM_RESTART_COUNT": "2", "JPY_PARENT_PID": "1"}
    assert line(launch(project, python, "train.py", **in_a_session), "RAN") == "edited newer edited 0"


def test_without_the_pth_file_a_late_import_of_expmgr_starts_the_app_again_in_its_first_folder(
    project, tmp_path_factory
):
    write(project, {"app.py": HYDRA_APP, "conf/app.yaml": "size: old\nhydra: {job: {chdir: true}}\n"})
    python = interpreter(tmp_path_factory.mktemp("venv"), with_pth=False)
    job = {"SUBMITIT_LOCAL_JOB_ID": "7"}
    launch(project, python, project / "app.py", **job)
    write(project, EDITS | {"conf/app.yaml": "size: edited\nhydra: {job: {chdir: true}}\n"})
    assert line(launch(project, python, project / "app.py", **job), "RAN") == f"old old {project}"


def test_a_job_whose_store_is_damaged_runs_the_checkout_and_says_so(project, python):
    launch(project, python, "train.py", **FIRST)
    write(project, EDITS)
    shutil.rmtree(Store().objects)
    output = launch(project, python, "train.py", **REQUEUED)
    assert line(output, "RAN") == "edited edited edited 0" and "cannot be read, so it runs the checkout" in output


def test_a_drawn_seed_is_given_again_and_a_jobs_earlier_seed_is_left_alone(project, python):
    for seed in "12":
        launch(project, python, "train.py", **FIRST, SEED=seed)
    assert line(launch(project, python, "train.py", **REQUEUED, SEED="1"), "RAN").endswith(" 1")
    third_start = REQUEUED | {"SLURM_RESTART_COUNT": "2"}
    assert line(launch(project, python, "train.py", **third_start, SEED="928"), "RAN").endswith(" 1")


def test_torchrun_restarts_its_workers_on_the_stored_code_and_resume_starts_it_again(project, python):
    crash = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and "EXPMGR_RESUMING" not in os.environ:
        open("package/losses.py", "w").write("LOSS = 'edited'")
        sys.exit(1)
"""
    write(project, {"train.py": PROJECT["train.py"] + crash})
    agent = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1", "train.py"]
    output = launch(project, python, *agent)
    assert output.count("RAN old old") == 2 and output.count(SAYS) == 1
    assert line(launch(project, sys.executable, "-m", "expmgr.cli", "resume", "one"), "RAN") == "old old old 0"
    (ref,) = Store().folder.glob("refs/run-*")
    assert Store().load(Store().find(ref.name)).torchrun == agent


def test_ranks_are_refused_if_only_some_run_the_stored_code(lab):
    with_a_pin = """
import os, torch, expmgr.pins.startup as startup
from expmgr.pins.store import Pin
torch.distributed.init_process_group("gloo")
if os.environ["RANK"] == "1":  # as on the only machine that has the store
    startup.pin, startup.changed = Pin("t/one", "runs/t/one", "python", ".", {}, None), ["losses.py"]
"""
    write(lab.folder, TRAINING | {"train.py": with_a_pin + TRAINING["train.py"]})
    for rank in [lab.python("train.py", env=variables | {"SEED": "1"}) for variables in environments_for(2)]:
        assert "only some of the machines have the code" in rank.wait(1).output
    assert not lab.runs()


@pytest.mark.parametrize("how", ['open("results.yaml", "w").write(text)', 'replace("results.yaml", text)'])
def test_a_file_that_the_script_writes_is_never_served_as_it_was(tmp_path, how):
    script = f"""
import os, pathlib, expmgr
from tests.helpers.pinned import pin

def replace(name, text):
    pathlib.Path("draft").write_text(text)
    os.replace("draft", name)

text = open("results.yaml").read() + "x"
pin()
{how}
print("RAN", open("results.yaml").read(), open("config.yaml").read())
"""
    write(tmp_path, {"train.py": script, "results.yaml": "x", "config.yaml": "old"})
    launch(tmp_path, sys.executable, "train.py", **FIRST)
    write(tmp_path, {"config.yaml": "edited"})
    for count in (1, 2):
        output = launch(tmp_path, sys.executable, "train.py", **FIRST, SLURM_RESTART_COUNT=str(count))
        assert line(output, "RAN") == f"xx{'x' * count} old"


def test_a_file_that_is_replaced_before_the_run_opens_is_read_back_as_written(tmp_path):
    script = """
import os, pathlib, expmgr
from tests.helpers.pinned import pin

pathlib.Path("draft").write_text(os.environ["SLURM_RESTART_COUNT"])
os.replace("draft", "start.yaml")
print("RAN", open("start.yaml").read())
pin()
"""
    write(tmp_path, {"train.py": script})
    for count in "01":
        assert line(launch(tmp_path, sys.executable, "train.py", **FIRST, SLURM_RESTART_COUNT=count), "RAN") == count
