"""Every form of secret is masked, and no run that release 0.1 stored gets another id for it."""

import json
import shlex
from dataclasses import replace
from urllib.parse import quote

import pytest

from expmgr.config import plain
from expmgr.config.secrets import Secrets
from expmgr.lifecycle.experiment import Experiment
from expmgr.runs.identity import resolution
from expmgr.runs.identity.spec import RunSpec
from tests.helpers.scripted_runs import ScriptedRun

S = "S3CR3Tvalue"
# The ids are those that release 0.1 gives: for the config, and with a trainer of max_steps=3.
FORMS = [
    ({"repo": f"https://{S}@example.org/a/b"}, "0d018c34", "cebe9f0f"),
    ({"db": f"postgres://u:{S}/x@h/db"}, "e9ab22d7", "be0a81ff"),
    ({"a": [[{"api_key": S}]]}, "d3d6d87e", "95b3411d"),
    ({"clientSecret": S}, "e7068308", "ec27857d"),
    ({"password": {"prod": S}}, "5cd01edc", "c5988b47"),
    ({"password": S + "\\x"}, "143171b4", "d833bfc7"),
    ({"api_key": S}, "6025851e", "1a105f95"),
    ({"api_keys": [S]}, "4935d673", "d1ce6c9b"),
    ({"dsn": f"Server=h;Password={S};Port=1"}, "61c0e285", "d459c509"),
    ({"args": ["--password", S]}, "3c6783b5", "c36c6101"),
    ({"clientSecret": S, "url": "h/${model.clientSecret}"}, "34fa49f7", "d2f57129"),
    ({"a": [[{"api_key": S}]], "b": "k ${model.a[0][0].api_key}"}, "2a14e7d3", "ea352c8f"),
]


def spec_of(model: dict, root: object = "unused") -> RunSpec:
    config = plain.resolved_and_not(plain.as_config({"model": model}))
    return RunSpec.of(*config, default_root=str(root), default_name="demo")


@pytest.mark.parametrize(("model", "run_id", "id_with_trainer"), FORMS)
def test_a_form_is_masked_and_keeps_its_released_id(model, run_id, id_with_trainer):
    spec = spec_of(model)
    assert (spec.id, spec.with_trainer({"max_steps": 3}).id) == (run_id, id_with_trainer)
    assert S not in json.dumps([spec.config, spec.identity, spec.operating_settings])
    assert S not in spec.secrets.scrub(f"cannot log in with {model}, nor with {[repr(model)]}")
    assert not resolution.differences(spec.hashed, spec.identity)


def test_a_run_that_was_stored_with_its_secret_goes_on_and_does_not_tell_it(tmp_path, monkeypatch):
    model = {"clientSecret": S, "repo": f"https://{S}@example.org/a", "lr": 1}
    with monkeypatch.context() as released:
        masking = ScriptedRun.spec_with
        released.setattr(ScriptedRun, "spec_with", lambda run: replace(spec := masking(run), identity=spec.hashed))
        run = ScriptedRun(tmp_path, model=model)
        run.launch().train(2).preempt()
    assert S in run.spec.storage.read("attempts/0001/owner.json").decode()
    resolution.check_launch(run.spec_with(), run.open(), 1)
    run.launch().train(4).preempt()
    assert run.open().attempts[1].changed_config == []
    assert not [path for path in tmp_path.rglob("0002/*.*") if S in path.read_text()]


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
