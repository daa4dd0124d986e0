"""Every form of secret is masked, and a run that an earlier release stored with one is still found."""

import json
import shlex
from dataclasses import replace
from urllib.parse import quote

import pytest

from expmgr.config import plain
from expmgr.config.secrets import Secrets
from expmgr.lifecycle.experiment import Experiment
from expmgr.runs.identity.ids import run_id
from expmgr.runs.identity.spec import RunSpec
from tests.helpers.scripted_runs import ScriptedRun

S = "S3CR3Tvalue"
FORMS = [
    {"repo": f"https://{S}@example.org/a/b"},
    {"db": f"postgres://u:{S}/x@h/db"},
    {"a": [[{"api_key": S}]]},
    {"clientSecret": S},
    {"password": {"prod": S}},
    {"password": S + "\\x"},
    {"api_key": S},
    {"api_keys": [S]},
    {"dsn": f"Server=h;Password={S};Port=1"},
    {"args": ["--password", S]},
    {"clientSecret": S, "url": "h/${model.clientSecret}"},
    {"a": [[{"api_key": S}]], "b": "k ${model.a[0][0].api_key}"},
]


def spec_of(model: dict, root: object = "unused") -> RunSpec:
    config = plain.resolved_and_not(plain.as_config({"model": model}))
    return RunSpec.of(*config, default_root=str(root), default_name="demo")


@pytest.mark.parametrize("model", FORMS)
def test_a_form_is_masked_and_does_not_name_the_run(model):
    spec = spec_of(model)
    assert spec.id == spec_of(json.loads(json.dumps(model).replace(S, "r0tated-since"))).id
    assert S not in json.dumps([spec.config, spec.identity, spec.operating_settings])
    assert S not in spec.secrets.scrub(f"cannot log in with {model}, nor with {[repr(model)]}")


@pytest.mark.parametrize(
    ("config", "stored"),
    [
        ({"model": {"clientSecret": S}}, {"model.clientSecret": S}),
        ({"model": {"repo": f"https://{S}@example.org/a"}}, {"model.repo": f"https://{S}@example.org/a"}),
        (
            {"trainer": {"max_steps": "3", "deterministic": "null"}},
            {"trainer.max_steps": "3", "trainer.deterministic": "null"},
        ),
    ],
)
def test_a_run_that_was_hashed_in_another_way_is_found_by_its_stored_identity(tmp_path, monkeypatch, config, stored):
    def as_released(run, spec_with=ScriptedRun.spec_with):
        identity = spec_with(run).identity | stored
        return replace(spec_with(run), identity=identity, id=run_id(identity))

    with monkeypatch.context() as released:
        released.setattr(ScriptedRun, "spec_with", as_released)
        run = ScriptedRun(tmp_path, **config)
        run.launch().train(2).preempt()
    experiment = Experiment(run.config | {"run": {"root": str(tmp_path), "name": "demo"}}, {})
    assert experiment.spec.id == run.id != run_id(experiment.spec.identity)
    assert experiment.check_launch(1).step == 2 and S not in json.dumps(experiment.spec.identity)


def test_a_new_secret_finds_the_same_run_and_another_value_does_not(tmp_path):
    def found(secret: str, host: str = "example.org") -> str:
        model = {"clientSecret": secret, "repo": f"https://{secret}@{host}/a"}
        return Experiment({"model": model, "run": {"root": str(tmp_path), "name": "demo"}}, {}).spec.id

    run = ScriptedRun(tmp_path, model={"clientSecret": S, "repo": f"https://{S}@example.org/a"})
    run.launch().train(2).preempt()
    assert found(S) == found("r0tated-since") == run.id != found(S, "example.com")


def test_what_only_resembles_a_secret_is_left_alone():
    model = {
        "eosToken": "END",
        "maxTokens": 5,
        "token": {"width": 8},
        "forward_pass": "twice",
        "password_file": "/run/keys",
        "sources": ["abfss://images@account.example/a", "hf://gpt2@main", "http://host:8080/model@v2"],
        "more": ["ssh://git@example.org/a", "http://[::1]:80/a@b", "someone@example.org", "lr=1 pad_token=PAD"],
    }
    spec = spec_of(model)
    assert spec.config["model"] == model and spec.secrets.values == ()
    assert spec_of({"db": "postgres://alice@h/db"}).secrets.scrub("/home/alice") == "/home/alice"


@pytest.mark.parametrize("spell", [repr, ascii, json.dumps, quote, shlex.quote, str.encode, lambda s: repr([repr(s)])])
def test_a_secret_is_found_however_a_message_quotes_it(spell):
    secret = f"{S}\\ 'é\"\n/{S}"
    assert S not in Secrets.find({"password": secret}, []).scrub(f"refused {spell(secret)}")


@pytest.mark.parametrize(
    "argument",
    [
        json.dumps({"api_key": S}),
        "--data=" + json.dumps({"hub": {"token": S + "0123456789"}, "size": 3}),
        "--options=" + json.dumps(json.dumps({"password": f"a b {S}"})),
        f"+data.login={{user: me, password: {S}}}",
        f"+data.login={{credentials:{{key:{S}}}}}",
        f"--extra={{'client_secret': '{S}'}}",
        f"--api-key={S}",
    ],
)
def test_a_secret_in_the_command_is_masked_there_and_in_any_message(argument, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", argument])
    assert S not in " ".join(Secrets().mask_command(["train.py", argument]))
    assert S not in Secrets().scrub(f"ValueError: cannot parse {argument!r}")


@pytest.mark.parametrize("name", ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD", "GH_PAT"])
def test_a_secret_of_the_environment_is_masked_in_a_message(name, monkeypatch):
    monkeypatch.setenv(name, secret := f"{S}0123456789")
    monkeypatch.setenv("SORT_KEY", "val_loss")
    assert Secrets().scrub(f"401 for {secret}: val_loss") == "401 for ***: val_loss"
