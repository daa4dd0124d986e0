"""Models load as their makers expect: from one whole file."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import loops, tiny
from tests.helpers.harness import REPOSITORY, final_state
from tests.helpers.in_process import attempt, plain
from tests.helpers.mlflow_stores import client_of, new_database

FSDP2 = ("model._target_=tests.helpers.tiny.ShardedModel", "trainer.devices=2")
FSDP2 += (
    "+trainer.strategy={_target_:lightning.pytorch.strategies.ModelParallelStrategy,data_parallel_size:2,tensor_parallel_size:1}",
)


def export(lab, *arguments, expect=0):
    return lab.python("-m", "expmgr.cli", "export", *arguments).wait(expect).output


@pytest.mark.parametrize("name", ["model.ckpt", "model.safetensors"])
@pytest.mark.slow
def test_an_export_follows_the_umask_and_holds_nothing_of_expmgr_s(lab, name):
    run = attempt(lab.folder / "runs", plain())
    script = "import os, sys; os.umask(0o027); from expmgr.cli import main; main()"
    (lab.folder / "export.py").write_text(script)
    lab.python("export.py", "export", run.id, name).wait(expect=0)
    assert (lab.folder / name).stat().st_mode & 0o777 == 0o640
    assert b"expmgr" not in (lab.folder / name).read_bytes()


@pytest.mark.slow
def test_an_incremental_checkpoint_becomes_whole(lab, any_root):
    job = ("+model.ballast=100000", "checkpoint.every_steps=1", f"run.root={any_root}")
    for name, incremental in (("parts", "true"), ("whole", "false")):
        lab.train(*job, f"run.id={name}", f"checkpoint.incremental={incremental}", trouble="step:5=SIGTERM", expect=75)
        told = json.loads(export(lab, f"{name}@6", f"out/{name}.ckpt", "--root", any_root, "--json"))
        assert (told["step"], told["path"]) == (6, str(lab.folder / f"out/{name}.ckpt"))
    assert lab.runs(any_root)[0].latest_checkpoint.incremental
    models = [tiny.Model.load_from_checkpoint(path).state_dict() for path in (lab.folder / "out").iterdir()]
    torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.slow
def test_nothing_is_overwritten_and_nothing_damaged_is_exported(lab):
    lab.train("run.id=one", expect=0)
    (lab.folder / "mine.ckpt").write_text("mine")
    assert "pass --force" in export(lab, "one", "mine.ckpt", expect=1)
    assert "is a folder" in export(lab, "one", "runs", expect=1)
    assert "no checkpoint.keep.monitor" in export(lab, "one@best", "best.ckpt", expect=1)
    file = Path(lab.run().latest_checkpoint.path)
    assert "the run's own checkpoints" in export(lab, "one", file, "--force", expect=1)
    lab.train("run.id=other", "run.root=elsewhere", expect=0)
    others = Path(lab.run("elsewhere").latest_checkpoint.path)
    before = others.read_bytes()
    assert "the run's own checkpoints" in export(lab, "one", others, "--force", expect=1)
    (lab.folder / "link.ckpt").symlink_to(others)
    export(lab, "one", "link.ckpt", "--force")
    assert others.read_bytes() == before and not (lab.folder / "link.ckpt").is_symlink()
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert "is damaged" in export(lab, "one", "mine.ckpt", "--force", expect=1)
    assert (lab.folder / "mine.ckpt").read_text() == "mine"


@pytest.mark.slow
def test_a_loop_s_weights_have_its_model_s_names(lab):
    run = loops.train(lab.folder / "runs")
    export(lab, run.id, "model.safetensors")
    torch.testing.assert_close(
        load_file(lab.folder / "model.safetensors"), dict(final_state(run)["model"]), rtol=0, atol=0
    )


@pytest.mark.slow
def test_shards_are_joined_into_a_checkpoint_that_one_process_trains_on_from(lab):
    lab.train(*FSDP2, "run.id=sharded", "run.test=last", expect=0)
    export(lab, "sharded", "whole.ckpt")
    weights = tiny.Model.load_from_checkpoint(lab.folder / "whole.ckpt").state_dict()
    torch.testing.assert_close(dict(weights), final_state(lab.run())["shards"]["state_dict"], rtol=0, atol=0)
    assert len(lab.run().metrics()["test_loss"]) == 1
    lab.train("resume.checkpoint=whole.ckpt", "trainer.max_epochs=4", "run.root=other", expect=0)
    assert final_state(lab.run("other"))["optimizer_states"][0]["state"][0]["step"] == lab.run("other").step


@pytest.mark.slow
def test_a_loop_s_shards_are_joined(lab):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
    lab.python(*torchrun, "-m", "tests.helpers.loops", "runs", "fsdp").wait(expect=0)
    export(lab, lab.run().id, "model.safetensors")
    weights = load_file(lab.folder / "model.safetensors")
    loops.network().load_state_dict(weights)
    assert torch.equal(weights["0.weight"], final_state(lab.run())["shards"]["model.0.weight"])


@pytest.mark.slow
def test_the_manual_s_way_to_the_model_registry(lab):
    uri = new_database(lab.folder)
    lab.train("run.name=mnist", "run.id=3f2a91c0", "checkpoint.keep.monitor=val_loss", "mlflow.enabled=true", expect=0)
    page = "".join((REPOSITORY / "docs" / name).read_text() for name in ("guide/8-results.md", "reference/results.md"))
    export(lab, *re.search(r"^expmgr export (.*\.ckpt)", page, re.MULTILINE)[1].split())
    (lab.folder / "my_project.py").write_text("from tests.helpers.tiny import Model as MyModel")
    (lab.folder / "register.py").write_text(
        next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "mlflow" in code)
    )
    lab.python("register.py").wait(expect=0)
    (version,) = client_of(uri).search_model_versions("name = 'mnist'")
    assert (version.run_id, client_of(uri).get_run(version.run_id).info.status) == (lab.run().mlflow_run_id, "FINISHED")

    import mlflow

    mlflow.set_tracking_uri(uri)
    try:
        loaded = mlflow.pytorch.load_model("models:/mnist/1")
    finally:
        mlflow.set_tracking_uri(None)
    best = tiny.Model.load_from_checkpoint(lab.run().best_checkpoint.path).eval()
    assert torch.equal(loaded(torch.ones(2, 6)), best(torch.ones(2, 6)))
