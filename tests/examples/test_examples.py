import math
import re

import pytest
import torch

from expmgr.examples.text import TextData
from tests.helpers.harness import assert_same_run, final_state

QUICK = ["mlflow.enabled=false", "trainer.val_check_interval=20", "trainer.limit_val_batches=2"]
TEXT = "Un café, s'il vous plaît.\nThe quick brown fox jumps over the lazy dog.\n" * 40


@pytest.mark.slow
def test_the_small_gpt_learns_and_resumes(lab):
    def train(*overrides):
        small = ["+exp=llm", *QUICK, "trainer.max_steps=40", "model.width=32", "model.layers=1", "model.warmup_steps=5"]
        stop = "+callbacks.trouble._target_=tests.helpers.tiny.Troubled"
        return lambda **options: lab.python("-m", "expmgr.train", *small, stop, *overrides, **options)

    output = train("run.root=undisturbed")().wait(expect=0).output
    assert float(re.search(r"A sample, at a validation loss of ([\d.]+):\n\nThe ", output)[1]) < math.log(256) - 2
    train()(trouble="step:17=SIGTERM").wait(expect=75)
    train()().wait(expect=0)
    assert_same_run(lab.run(), lab.run("undisturbed"))


def tokens(path):
    data = TextData(str(path), context=8)
    data.setup("fit")
    return torch.cat([data.train_set.tokens, data.val_set.tokens])


def test_a_corpus_as_windows_saves_it_gives_the_same_tokens(tmp_path):
    (tmp_path / "windows.txt").write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n")).encode())
    assert bytes(tokens(tmp_path / "windows.txt")) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "has 0 tokens"), (b"too short", "Give one of 18 or more"), (TEXT.encode("utf-16"), "Save it as UTF-8")],
)
def test_a_corpus_that_cannot_be_used(tmp_path, content, message):
    (tmp_path / "corpus.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        tokens(tmp_path / "corpus.txt")


@pytest.mark.system
def test_the_pretrained_model_resumes_with_its_weights_tied(lab):
    """Downloads distilgpt2. Tied weights that had come apart would be updated differently."""
    (lab.folder / "my text.txt").write_text(TEXT)
    job = ["-m", "expmgr.train", "+exp=gpt2", *QUICK, "data.path=my text.txt", "data.context=8", "trainer.max_steps=3"]
    job += ["+callbacks.trouble._target_=tests.helpers.tiny.Troubled", "checkpoint.keep.last=1"]
    lab.python(*job, "run.root=undisturbed").wait(expect=0)
    lab.python(*job, trouble="step:1=SIGTERM").wait(expect=75)
    lab.python(*job).wait(expect=0)

    assert_same_run(lab.run(), lab.run("undisturbed"))
    weights = final_state(lab.run())["state_dict"]
    assert weights["network.lm_head.weight"].data_ptr() == weights["network.transformer.wte.weight"].data_ptr()


@pytest.mark.slow
def test_the_loop_ends_on_the_same_loss_after_a_notice(lab):
    command = ("-m", "expmgr.examples.loop")
    lab.python(*command).wait_for("Saved step-000000250").signal().wait(expect=75)
    resumed = lab.python(*command).wait(expect=0).output.splitlines()[-1]
    (lab.folder / "runs").rename(lab.folder / "resumed")
    assert resumed == lab.python(*command).wait(expect=0).output.splitlines()[-1]
    assert float(resumed.split()[1]) < 0.1


@pytest.mark.system
def test_lora_stores_the_frozen_model_once(lab):
    (lab.folder / "text.txt").write_text(TEXT)
    job = ["-m", "expmgr.train", "+exp=lora", *QUICK, "data.path=text.txt", "data.context=8", "trainer.max_steps=3"]
    job += ["+callbacks.trouble._target_=tests.helpers.tiny.Troubled"]
    lab.python(*job, trouble="step:1=SIGTERM").wait(expect=75)
    assert lab.run().latest_checkpoint.size < 2e6
    assert "all match" in lab.python(*job).wait(expect=0).output
    assert lab.run().latest_checkpoint.size > 3e8
