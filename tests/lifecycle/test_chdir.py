"""An app whose Hydra changes to a new folder at each launch."""

import pytest

APP = """
import hydra, expmgr
from tests.helpers import loops, tiny

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(config):
    manager, model = expmgr.ExperimentManager.from_config(config), loops.network()
    if "trainer" in config:
        return manager.fit(manager.trainer(), tiny.Model(), datamodule=tiny.Data())
    with manager.loop(model=model) as loop:
        while loop.global_step < 4:
            loops.reached("step", loop.global_step)
            loop.step(loss=1.0)

main()
"""
CONFIG = "mlflow: {enabled: false}\nhydra: {job: {chdir: true}}"


@pytest.fixture
def launch(lab):
    (lab.folder / "app.py").write_text(APP)
    (lab.folder / "app.yaml").write_text(CONFIG)

    def run(folder, *overrides, stop=False):
        arguments = (lab.folder / "app.py", f"hydra.run.dir={folder}", *overrides)
        return lab.python(*arguments, trouble="step:1=SIGTERM" if stop else "").wait(75 if stop else 0)

    return run


def only_run(lab, root):
    assert len(list(lab.folder.rglob("run.json"))) == 1
    return [attempt.outcome for attempt in lab.run(root).attempts]


@pytest.mark.parametrize(
    ("overrides", "root"), [((), "runs"), pytest.param(("+run.root=kept/here",), "kept/here", marks=pytest.mark.slow)]
)
def test_a_relative_root_stays_where_the_command_is_given(lab, launch, overrides, root):
    launch("outputs/first", *overrides, stop=True)
    launch("outputs/second", *overrides)
    assert only_run(lab, root) == ["preempted", "finished"]


def test_a_run_under_hydra_s_folder_goes_on_with_the_root_that_the_changelog_gives(lab, launch):
    root = f"+run.root={lab.folder / 'out/first/runs'}"
    launch("out/first", root, stop=True)
    launch("out/second", root)
    assert only_run(lab, "out/first/runs") == ["preempted", "finished"]


@pytest.mark.slow
def test_mlflow_s_default_store_and_the_ranks_that_lightning_starts_stay_too(lab, launch):
    ranks = "+trainer={accelerator:cpu,devices:2,strategy:ddp,max_steps:2}"
    launch("outputs/first", ranks, "mlflow.enabled=true")
    assert only_run(lab, "runs") == ["finished"]
    assert list(lab.folder.rglob("mlflow.db")) == [lab.folder / "mlflow.db"]
    assert "already finished" in launch("outputs/second", ranks).output
