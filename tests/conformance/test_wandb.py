"""W&B's own client, offline."""

SCRIPT = """
import expmgr
from lightning.pytorch.loggers import WandbLogger
from tests.helpers import tiny

manager = expmgr.ExperimentManager(mlflow={"enabled": False})
logger = WandbLogger(offline=True)
try:
    manager.fit(manager.trainer(max_epochs=2, logger=logger, log_every_n_steps=1), tiny.Model(), datamodule=tiny.Data())
finally:
    logger.experiment.finish()
"""


def test_a_logger_keeps_one_run_across_attempts_and_a_new_run_gets_another(lab):
    (lab.folder / "train.py").write_text(SCRIPT)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(lab.folder)}

    def ids():
        return [path.stem for path in lab.folder.glob("wandb/offline-run-*/run-*.wandb")]

    lab.python("train.py", trouble="step:5=SIGTERM", env=offline).wait(expect=75)
    lab.python("train.py", env=offline).wait(expect=0)
    assert len(ids()) == 2 and len(set(ids())) == 1
    lab.python("-m", "expmgr.cli", "rm", lab.run().id, "--yes").wait(expect=0)
    lab.python("train.py", env=offline).wait(expect=0)
    assert len(set(ids())) == 2
