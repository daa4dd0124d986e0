"""A mistake gets one line that names the key and the fix, and leaves nothing behind."""

import inspect
import subprocess
import sys

import lightning
import pytest

from expmgr.config.schema import TRAINER_DEFAULTS
from tests.helpers.harness import TINY, environment
from tests.helpers.tiers import slow_except

MISTAKES = {
    "checkpoint.every_step=5": "checkpoint.every_step: no such key. Did you mean checkpoint.every_steps?",
    "+checkpoint.keep.lats=5": "checkpoint.keep.lats: no such key. Did you mean checkpoint.keep.last?",
    "+checkpiont.every_steps=5": "checkpiont: no such key. Did you mean checkpoint?",
    "trainer.max_step=5": "trainer.max_step: no such key. Did you mean trainer.max_steps?",
    "+trainer.max_step=5": "trainer.max_step: no such key. Did you mean trainer.max_steps?",
    "model.lrr=1": "model.lrr: the experiment does not set it. Did you mean model.lr?",
    "+model.widht=1": "model.widht: tests.helpers.tiny.Model has no such argument. Did you mean width?",
    "preemption.signals=[SIGTREM]": "preemption.signals: 'SIGTREM' is not a signal. Did you mean SIGTERM?",
    "preemption.signals=[SIGKILL]": "preemption.signals: SIGKILL cannot be caught.",
    "checkpoint.keep.last=0": "checkpoint.keep.last: 0 is not allowed. Use 1 or more",
    "checkpoint.keep.last=many": "checkpoint.keep.last: Value 'many'",
    "checkpoint.every_seconds=often": "checkpoint.every_seconds: 'often' is not allowed.",
    "resume.mode=always": "resume.mode: 'always' is not allowed. Use one of auto, require, never.",
    "resume.mode=require": "has nothing to resume",
    "resume.load=weights": "resume.load: 'weights' needs a checkpoint",
    "resume.checkpoint=nowhere.ckpt": "resume.checkpoint: there is no file",
    "run.root=/dev/null/runs": "run.root: no file can be made in /dev/null",
    "run.root=ftp://host/runs": "run.root: ftp:// is not supported",
    "run.name=../out": "run.name: '../out' is not a plain folder name",
    "run.id=..": "run.id: '..' is not a plain folder name",
    "run.secrets=[data.pasword]": "run.secrets: the config has no key data.pasword",
    "seed=-1": "seed: -1 is not allowed",
    "model._target_=tests.helpers.tiny.Modle": "model._target_: tests.helpers.tiny has no Modle. Did you mean Model?",
    "model._target_=nosuch.Model": "model._target_: there is no module nosuch.",
    "callbacks.witness._target_=tests.helpers.tiny.Data": "does not give a lightning Callback",
    "model.lr=${nowhere}": "model.lr: Interpolation key 'nowhere' not found",
    "model.lr=???": "model.lr: has no value",
    "model.lr=${now:%S}": "model.lr: uses ${now:...}, which can differ on the next launch",
    "trainer.precision=12": "trainer: Precision 12 is invalid",
    "trainer.strategy=ddp_spawn": "trainer.strategy: ranks that are spawned",
}


@pytest.mark.parametrize("override", slow_except(MISTAKES, *list(MISTAKES)[::5]))
def test_a_mistake(lab, override):
    output = lab.train(override, expect=1).output
    assert MISTAKES[override] in output
    assert len(output.splitlines()) == 1
    assert not list(lab.folder.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+exp=lmm"], "exp: there is no lmm.yaml. There are: gpt2, llm, lora."),
        ([], "Choose an experiment, such as +exp=llm."),
        (["--config-dir", "nowhere", "+exp=llm"], "--config-dir: there is no folder"),
        (["+exp=llm", "data.path=missing.txt"], "data.path: missing.txt cannot be read"),
    ],
)
def test_a_mistake_in_the_command(lab, arguments, message):
    output = lab.python("-m", "expmgr.train", *arguments).wait(expect=1).output
    assert message in output
    assert "Traceback" not in output
    assert not list(lab.folder.iterdir())


def write_experiment(lab, name, content, *overrides):
    (lab.folder / "my conf/exp").mkdir(parents=True, exist_ok=True)
    (lab.folder / f"my conf/exp/{name}.yaml").write_bytes(content.encode())
    return lab.python("-m", "expmgr.train", f"+exp={name}", "--config-dir=my conf", "mlflow.enabled=false", *overrides)


MINIMAL = """model:
  _target_: tests.helpers.tiny.Model
data:
  _target_: tests.helpers.tiny.Data
trainer:
  max_steps: 2
"""


@pytest.mark.slow
def test_an_experiment_as_people_save_it_names_one_run(lab):
    """The user's llm.yaml also wins over the packaged one."""
    assert "New run llm/" in write_experiment(lab, "llm", f"# @package _global_\n{MINIMAL}").wait(expect=0).output
    for content in (
        MINIMAL,
        f"\ufeff# @package _global_\n{MINIMAL}".replace("\n", "\r\n"),
        MINIMAL.replace("2", "${steps}") + "steps: 2\n",
        MINIMAL + "checkpoint:\n#  every_steps: 5\ncallbacks:\n",
        MINIMAL + "checkpoint:\n  keep:\nseed: null\n",
        MINIMAL.replace("2", "${oc.env:UNSET,2}") + "  gradient_clip_val: ${oc.env:UNSET,'null'}\n",
        MINIMAL + "seed: ${oc.env:UNSET,0}\ncheckpoint: {every_seconds: '60'}\npreemption: {requeue: 'False'}\n",
    ):
        assert "already finished, at step 2" in write_experiment(lab, "llm", content).wait(expect=0).output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MINIMAL + "checkpoint:\n  every_step: 1\n", "Did you mean checkpoint.every_steps?"),
        (MINIMAL.replace("trainer", "trainner"), "trainner: no such key. Did you mean trainer?"),
        (MINIMAL.replace("  max", "\tmax"), "a config file is not valid YAML"),
    ],
)
def test_a_mistake_in_a_file(lab, content, message):
    output = write_experiment(lab, "mine", content).wait(expect=1).output
    assert message in output
    assert len(output.splitlines()) == 1


def test_every_trainer_argument_is_a_key_with_lightnings_default():
    arguments = {name: p.default for name, p in inspect.signature(lightning.Trainer).parameters.items()}
    later = {"enable_autolog_hparams": True, "model_registry": None} if lightning.__version__ < "2.6" else {}
    assert later | arguments | {"logger": False} == TRAINER_DEFAULTS


@pytest.mark.parametrize(
    "arguments",
    [["-c", "import expmgr; expmgr.ExperimentManager, expmgr.open_run"], ["--help"], ["checkpoint.keep.last=0"]],
)
def test_needs_neither_torch_nor_mlflow(lab, arguments):
    arguments = arguments if "-c" in arguments else ["-m", "expmgr.train", *TINY, *arguments]
    command = [sys.executable, "-X", "importtime", *arguments]
    imports = subprocess.run(command, cwd=lab.folder, env=environment(), capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "omegaconf" in imported
    assert not imported & {"torch", "lightning", "mlflow"}


def test_all_mistakes_come_in_one_message(lab):
    overrides = ["checkpoint.every_step=5", "trainer.max_step=5", "resume.mode=always", "+lr=1", "preemption.signal=1"]
    lines = lab.train(*overrides, expect=1).output.splitlines()
    assert lines[0] == "expmgr: error: the config has 5 mistakes:"
    assert sorted(line.split(":")[0].strip() for line in lines[1:]) == sorted(
        o.lstrip("+").split("=")[0] for o in overrides
    )


def test_a_key_of_a_section_that_the_file_left_empty_can_be_set(lab):
    empty = MINIMAL.replace("  max_steps: 2\n", "checkpoint:\n  keep:\nresume:\n")
    overrides = ["checkpoint.keep.every_steps=1", "trainer.max_steps=3", "resume.mode=never"]
    write_experiment(lab, "mine", empty, *overrides).wait(expect=0)
    assert [checkpoint.step for checkpoint in lab.run().checkpoints] == [1, 2, 3]
