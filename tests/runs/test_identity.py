import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from expmgr.config import plain
from expmgr.config.secrets import Secrets
from expmgr.errors import ConfigError
from expmgr.runs.identity.ids import differences, is_extension
from expmgr.runs.identity.spec import RunSpec

BASE = {"seed": 0, "model": {"_target_": "a.B", "lr": 0.001}, "data": {"path": "x"}, "trainer": {"max_steps": 10}}


def spec(*changes):
    config = OmegaConf.merge(BASE, *(OmegaConf.from_dotlist([c]) if isinstance(c, str) else c for c in changes))
    return RunSpec.of(*plain.resolved_and_not(config), default_root="runs", default_name="default")


names = st.text("abcxyz", min_size=1, max_size=3)
leaves = st.integers(-5, 5) | st.booleans() | st.none() | st.text("ab", max_size=2) | st.sampled_from([0.5, 1e-3])
trees = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3))


def respelled(tree):
    if isinstance(tree, dict):
        return {key: respelled(tree[key]) for key in reversed(tree)}
    if isinstance(tree, list):
        return [respelled(item) for item in tree]
    return float(tree) if type(tree) is int else tree


@given(trees)
def test_key_order_and_one_against_one_point_zero_never_change_an_id(tree):
    assert spec({"model": {"extra": tree}}).id == spec({"model": {"extra": respelled(tree)}}).id


@given(leaves, leaves)
def test_different_values_give_different_ids(one, other):
    same = one == other and type(one) is type(other)
    assert (spec({"model": {"extra": [one]}}).id == spec({"model": {"extra": [other]}}).id) == same


@pytest.mark.parametrize(
    "change",
    [
        *("trainer.devices=4", "trainer.num_nodes=2", "trainer.strategy=ddp", "trainer.accelerator=gpu"),
        *("trainer.log_every_n_steps=1", "trainer.enable_progress_bar=false", "trainer.profiler=simple"),
        *("trainer.accumulate_grad_batches=1", "trainer.limit_val_batches=1.0", "callbacks.unused=null"),
        *("data.num_workers=8", "checkpoint.every_steps=5", "run.root=elsewhere", "loggers.csv._target_=a.B"),
    ],
)
def test_what_does_not_decide_the_result_is_not_hashed(change):
    assert spec(change).id == spec().id


@pytest.mark.parametrize(
    "change",
    [
        *("seed=1", "model.lr=0.002", "data.path=y", "callbacks.a._target_=a.B", "run.tag=again"),
        *("trainer.max_steps=11", "trainer.precision=bf16-mixed", "trainer.limit_val_batches=1"),
        "resume.checkpoint=a.ckpt",
    ],
)
def test_what_does_is(change):
    assert spec(change).id != spec().id


def test_all_batches_and_one_batch_are_different_runs():
    assert spec("trainer.overfit_batches=1").id != spec("trainer.overfit_batches=1.0").id


def test_a_fork_is_named_by_its_checkpoint_wherever_that_lies():
    paths = ["runs/a/b/checkpoints/step-000000001-a0001", "s3://bucket/a/b/checkpoints/step-000000001-a0001/state.ckpt"]
    assert len({spec(f"resume.checkpoint={path}").id for path in paths}) == 1
    assert spec(f"resume.checkpoint={paths[0]}", "resume.load=weights").id != spec(f"resume.checkpoint={paths[0]}").id


@pytest.mark.parametrize(
    "changes",
    [
        ["data.path=${now:%Y}"],
        ["run.root=out/${now:%Y}", "data.path=${run.root}/cache"],
        ["data.cache=${now:%Y}", "data.path=${.cache}", "run.ignore=[data.cache]"],
        ["loggers.a.dir=${now:%Y}", "data.paths=${loggers.a}"],
    ],
)
def test_a_timestamp_is_refused_however_it_gets_there(changes):
    OmegaConf.register_new_resolver("now", str, replace=True)
    with pytest.raises(ConfigError, match=r"data\.path.*run\.ignore"):
        spec(*changes)
    assert spec(*changes, "run.ignore=[data]").id == spec("run.ignore=[data]").id


@pytest.mark.parametrize(
    ("changes", "extends"),
    [
        (["trainer.max_steps=20"], True),
        (["trainer.max_steps=-1"], True),
        (["trainer.max_steps=5"], False),
        (["trainer.max_steps=20", "model.lr=1"], False),
        (["trainer.max_steps=20", "model.total=20"], False),
        (["trainer.max_steps=20", "trainer.max_epochs=3"], False),
    ],
)
def test_only_a_higher_limit_and_what_interpolates_it_extend(changes, extends):
    old, new = (spec("model.total=${trainer.max_steps}", *more) for more in ([], changes))
    assert is_extension(differences(old.identity, new.identity), new.unresolved) == extends


def test_secrets_neither_change_an_id_nor_survive_in_the_config():
    def with_secret(value):
        return spec(
            *(
                f"data.{key}={value}"
                for key in ("password", "api_key", "hf_token", "login", "store.client_secret", "credentials.key")
            ),
            f"data.uri=postgres://me:{value}@db/x",
            f"data.url=https://127.0.0.1/x?v=1&sig={value}",
            "data.header=Bearer ${data.hf_token}",
            f"mlflow.tracking_uri=https://me:{value}@127.0.0.1",
            *("run.secrets=[data.login]", "model.eos_token=END", "model.max_tokens=5"),
        )

    first = with_secret("hunter2")
    assert first.id == with_secret("a").id
    assert "hunter2" not in repr([first.config, first.identity, first.operating_settings])
    assert (first.config["model"]["eos_token"], first.config["model"]["max_tokens"]) == ("END", 5)
    assert first.settings.mlflow.tracking_uri == "https://me:hunter2@127.0.0.1"


def test_secrets_are_masked_in_a_command():
    command = ["+data.password=pw", "--api-key", "k", "--hf_token=t", "lr=1", "uri=ftp://me:p@h"]
    masked = ["+data.password=***", "--api-key", "***", "--hf_token=***", "lr=1", "uri=ftp://me:***@h"]
    assert Secrets().mask_command(command) == masked
