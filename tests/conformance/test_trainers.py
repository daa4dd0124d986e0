"""A Trainer under expmgr, however often it is stopped, ends as the unmodified Trainer does undisturbed."""

import contextlib
import itertools
import json
import re
import shutil
import signal
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import expmgr
from expmgr.frontends import transformers as front_end
from expmgr.frontends.transformers import fit, support
from expmgr.frontends.transformers.training import named_callbacks
from tests.conformance import trainers
from tests.conformance.output_files import assert_same_files
from tests.conformance.trainers import CASES, EXPORTED, ON_TWO_RANKS, STATEFUL_STREAMS, STOPPED_ONCE
from tests.helpers.harness import REPOSITORY, curves, environment, environments_for
from tests.helpers.oracle import assert_identical
from tests.helpers.private_names import private_names_in
from tests.helpers.released import resume_format_3

# Each comes round again until the run ends. Where there is no such point, the attempt ends at its third step.
STOPS = [
    "backward:1=SIGTERM",
    "evaluation:1=SIGTERM,step:3=SIGTERM",
    "step:1=group-SIGTERM",
    "step:2=SIGKILL",
    "epoch_end:1=SIGTERM",
    "backward:2=raise",
    "evaluation:2=raise,step:2=SIGTERM",
]
on_one_release = pytest.mark.skipif(trainers.IS_OLD, reason="the loaders are accelerate's, which both releases share")


def launch(lab, name, *words, stop="", overrides="", ranks=1, env=None):
    """Return rank 0's launch, once all ranks have ended."""
    ranks = 2 if name in ON_TWO_RANKS else ranks
    environments = environments_for(ranks) if ranks > 1 else [{}]
    command, settings = (
        ("-m", "tests.conformance.trainers", name, *words),
        {"EXPMGR_OVERRIDES": overrides, **(env or {})},
    )
    launches = [lab.python(*command, trouble=stop, env=each | settings) for each in environments]
    return [each.wait() for each in launches][0]  # noqa: RUF015


def ending(lab, name, *words, **options):
    launch(lab, name, *words, **options).wait(0)
    return torch.load(lab.folder / "result.pt")


def plain_ending(lab, name, *words, **options):
    """Train without expmgr, and move what that has written to the folder ``theirs``."""
    expected = ending(lab, name, "plain", *words, **options)
    (lab.folder / "out").rename(lab.folder / "theirs")
    return expected


def folders(lab):
    return sorted(int(each.name.removeprefix("checkpoint-")) for each in lab.folder.glob("out/checkpoint-*"))


def through_stops(lab, name, stops, *words):
    for stop in itertools.islice(itertools.cycle(stops), 40):
        # A launch of a finished run repeats its first step, where it could be stopped for ever.
        last = launch(lab, name, *words, stop="" if any(run.state == "finished" for run in lab.runs()) else stop)
        is_ordered = "trouble was ordered" in last.output or ("KILL" in stop and last.status in (1, -signal.SIGKILL))
        assert last.status in (0, 75) or is_ordered, last.output
        if last.status == 0:
            return torch.load(lab.folder / "result.pt")
    raise AssertionError("the run makes no progress")


@pytest.mark.parametrize("name", CASES | ON_TWO_RANKS)
def test_ends_as_the_plain_trainer_does(lab, name):
    if trainers.IS_OLD and name.startswith("sentence"):
        pytest.skip("sentence-transformers needs transformers 5")
    expected = plain_ending(lab, name)
    assert_identical(through_stops(lab, name, STOPS), expected)
    run = lab.run()
    assert len(run.attempts) > 2
    assert_same_files(lab.folder / "out", lab.folder / "theirs")
    assert not [reason for each in run.attempts for reason in each.inexact]
    for each in run.attempts:  # an ordered exception may strike in an epoch's last hooks, or before any new step
        of_a_crash = "was ordered|the hooks that end an epoch had begun|made no progress"
        assert all(each.outcome == "failed" and re.search(of_a_crash, said) for said in each.warnings), each
    assert {each.proof for each in run.attempts} <= {None, "exact"}
    assert curves(run)["loss"] == [(logs["step"], logs["loss"]) for logs in expected["history"] if "loss" in logs]

    again = launch(lab, name).wait(0)
    assert "has already finished" in again.output
    assert_identical(torch.load(lab.folder / "result.pt"), expected)


@pytest.mark.parametrize("name", STOPPED_ONCE)
def test_a_resume_after_an_evaluation_and_a_save_is_proven(lab, name):
    expected = plain_ending(lab, name)
    launch(lab, name, stop="on_save:1=SIGTERM").wait(75)
    assert_identical(ending(lab, name), expected)
    assert lab.run().attempts[1].proof == "exact"
    assert_same_files(lab.folder / "out", lab.folder / "theirs")


@on_one_release
@pytest.mark.parametrize("change", ["optim='adagrad'", "lr_scheduler_type='reduce_lr_on_plateau'"])
def test_another_optimizer_or_schedule_goes_on_under_warn(lab, change):
    words = "plain", "eval_strategy='epoch'", "metric_for_best_model='loss'"
    launch(lab, *words, stop="step:5=SIGTERM", overrides="run.id=run").wait(75)
    launch(lab, *words, change, overrides="run.id=run").wait(1)
    launch(lab, *words, change, overrides="run.id=run resume.on_mismatch=warn").wait(0)
    assert (lab.run().step, lab.run().attempts[-1].first_step) == (12, 5)


@pytest.mark.parametrize("name", ["accumulation with a short last window", "masking", "a streaming dataset"])
def test_a_notice_at_every_step_loses_none(lab, name):
    expected = ending(lab, name, "plain")
    assert_identical(through_stops(lab, name, ["backward:1=SIGTERM"]), expected)
    assert [each.last_step for each in lab.run().attempts][: expected["step"]] == [*range(1, expected["step"] + 1)]


@pytest.mark.parametrize(
    ("name", "stop"), [("plain", "fetch:4"), ("SFTTrainer", "backward:3"), ("masking", "backward:3")]
)
def test_a_crash_saves_the_last_boundary(lab, name, stop):
    expected = ending(lab, name, "plain", "logging_steps=1")
    launch(lab, name, "logging_steps=1", stop=f"{stop}=raise").wait(1)
    assert (lab.run().latest_checkpoint.reason, lab.run().latest_checkpoint.step) == ("crash", 2)
    assert_identical(ending(lab, name, "logging_steps=1"), expected)


@pytest.mark.parametrize(("sizes", "more"), [((2, 1, 4, 2), "seed=42"), ((1, 2), "dataloader_drop_last=True")])
def test_other_ranks_keep_the_global_batch(lab, sizes, more):
    words = "without dropout", more, "optim='sgd'", "learning_rate=0.3", "eval_strategy='epoch'"
    expected = ending(lab, *words, "plain", ranks=sizes[0])
    for ranks in sizes[:-1]:
        launch(lab, *words, ranks=ranks, stop="step:3=SIGTERM").wait(75)
    found = ending(lab, *words, ranks=sizes[-1])
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-5)
    assert [logs["step"] for logs in found["history"]] == [logs["step"] for logs in expected["history"]]


@pytest.mark.skipif(trainers.IS_OLD, reason="has no DistributedConfig")
def test_tensor_parallel_ranks_count_as_one(lab):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(trainers.WORDS), **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(lab.folder / "base")
    words = "tensor parallel", "save_strategy='no'"
    expected = ending(lab, *words, "plain")
    for _ in range(2):
        launch(lab, *words, ranks=2, stop="step:2=SIGTERM").wait(75)
    found = ending(lab, *words)
    assert lab.run().attempts[1].proof == "exact"
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-5)


@pytest.mark.skipif(trainers.IS_OLD, reason="the test knows only the newer release's way to FSDP on a CPU")
def test_fsdp1_through_a_notice_to_one_rank_and_a_kill(lab):
    words, options = ("FSDP1", "gradient_accumulation_steps=2", "max_steps=6"), {"ranks": 2}
    expected = ending(lab, *words, "plain", **options)
    launch(lab, *words, stop="step:1@1=SIGTERM", **options).wait(75)
    launch(lab, *words, stop="step:4=SIGKILL", **options)
    assert_identical(ending(lab, *words, **options), expected)
    assert [(each.first_step, each.proof) for each in lab.run().attempts] == [(0, None), (1, "exact"), (3, "exact")]
    lab.python("-m", "expmgr.cli", "export", lab.run().path, "exported").wait(0)
    exported = transformers.AutoModelForCausalLM.from_pretrained(lab.folder / "exported")
    torch.testing.assert_close(dict(exported.named_parameters()), expected["weights"], rtol=0, atol=0)


@pytest.mark.skipif(trainers.IS_OLD, reason="the test knows only the newer release's way to FSDP on a CPU")
@pytest.mark.parametrize("version", [1, 2])
def test_an_adapter_resumes_on_a_sharded_base(lab, version):
    words = "FSDP with an adapter", f"version={version}", "max_steps=3", "save_strategy='no'"
    launch(lab, *words, ranks=2, stop="step:1=SIGTERM").wait(75)
    launch(lab, *words, ranks=2).wait(0)
    assert lab.run().attempts[1].proof == "exact"


@pytest.mark.skipif(trainers.IS_OLD, reason="has no such sampler")
def test_other_ranks_are_refused_a_sampler_that_deals_by_itself(lab):
    words = "without dropout", "train_sampling_strategy='batch_rebalance'"
    launch(lab, *words, stop="step:3=SIGTERM").wait(75)
    assert "cannot be split among them" in launch(lab, *words, ranks=2).wait(1).output


def test_only_the_arguments_that_decide_the_result_name_the_run(lab):
    launch(lab, "plain", stop="step:2=SIGTERM").wait(75)
    others = "output_dir='else'", "logging_steps=1", "save_steps=4", "dataloader_num_workers=1", "run_name='x'"
    assert "Resuming" in launch(lab, "plain", *others).wait(0).output
    assert "New run" in launch(lab, "plain", "weight_decay=0.1").wait(0).output


def test_the_trainers_settings_for_saves_apply_unless_ours_are_given(lab):
    ending(lab, "evaluation by steps", "save_steps=2", "save_total_limit=3", "metric_for_best_model='loss'")
    run = lab.run()
    assert [each.step for each in run.checkpoints][-3:] == [9, 10, 12] and run.best_checkpoint.metrics["eval_loss"]
    ours = "run.root=ours checkpoint.every_steps=5 checkpoint.keep.last=9"
    ending(lab, "plain", "save_steps=2", "save_total_limit=1", overrides=ours)
    assert [each.step for each in lab.run("ours").checkpoints] == [1, 5, 10, 12]
    for root, limit, kept in (("all", "", [3, 6, 9, 12]), ("two", "checkpoint.keep.last=2", [9, 12])):
        ending(lab, "plain", overrides=f"run.root={root} {limit}")
        assert [each.step for each in lab.run(root).checkpoints] == kept


@pytest.mark.parametrize("step", [6, 8])
def test_a_folder_that_the_trainer_wrote_starts_a_fork(lab, step):
    expected = ending(lab, "evaluation by steps", "plain", "save_steps=2")
    given = f"resume_from_checkpoint='out/checkpoint-{step}'", "save_total_limit=1"
    found = through_stops(lab, "evaluation by steps", ["step:1=SIGTERM"], *given)
    assert_identical([found["weights"], found["history"][:-1]], [expected["weights"], expected["history"][:-1]])
    assert lab.run().origin.path.endswith(f"checkpoint-{step}") and folders(lab) == [step, 12]
    assert not (lab.folder / "out/checkpoint-12/optimizer.pt").exists()


def test_a_fork_of_a_run_goes_on_as_that_did_or_with_its_own_rate(lab):
    expected = ending(lab, "the best model", overrides="checkpoint.keep.every_steps=2")
    source = f"resume.checkpoint={lab.run().id}@6"
    assert_identical(ending(lab, "the best model", overrides=source), expected)
    slower = ending(lab, "the best model", "learning_rate=0.01", overrides=f"{source} resume.load=state")
    rates = [[logs["learning_rate"] for logs in each["history"] if "loss" in logs] for each in (slower, expected)]
    assert rates[0] == pytest.approx(rates[1][:3] + [rate / 10 for rate in rates[1][3:]])
    assert ending(lab, "the best model", overrides=f"{source} resume.load=weights")["history"][0]["step"] == 1
    assert ending(lab, "the best model", overrides=f"{source} resume.skip_batches=3")["step"] == 9


@pytest.mark.parametrize("lengths", [("max_steps=6", "max_steps=11"), ("num_train_epochs=1", "num_train_epochs=3")])
def test_a_finished_run_is_extended_under_its_id(lab, lengths):
    constant = "lr_scheduler_type='constant'"
    expected = ending(lab, "plain", "plain", constant, lengths[1])
    ending(lab, "plain", constant, lengths[0], overrides="run.id=mine")
    refused = launch(lab, "plain", constant, lengths[1], "warmup_steps=3", overrides="run.id=mine").wait(1)
    assert "warmup_steps: 2 -> 3" in refused.output
    assert_identical(
        ending(lab, "plain", constant, lengths[1], overrides="run.id=mine")["weights"], expected["weights"]
    )


def test_a_finished_run_goes_only_to_the_launch_that_made_it(lab):
    name = "set by the environment"
    first = ending(lab, name)
    for runs, env in enumerate(({"DROPOUT": "0.3"}, {"ROW": "a b c"}, {"EVALUATION": "2"}), 2):
        expected, output = ending(lab, name, "plain", env=env), launch(lab, name, env=env).wait(0).output
        assert_identical(torch.load(lab.folder / "result.pt"), expected)
        assert len(lab.runs()) == runs and "4/4" in output
    assert_identical(ending(lab, name, "run_name='other'"), first)
    assert [len(run.attempts) for run in lab.runs()] == [1] * 4


def test_no_other_checkpoint_is_loaded_in_place_of_a_best_one_that_is_gone(lab):
    ending(lab, "the best model", "save_steps=1", overrides="checkpoint.keep.last=99")
    manifests = sorted(lab.folder.glob("runs/*/*/checkpoints/*/manifest.json"))
    *earlier, best = (file for file in manifests if json.loads(file.read_text())["pinned"])
    assert earlier and best != manifests[-1]
    best.unlink()
    shutil.rmtree(lab.folder / "out")
    assert "its best model cannot be loaded" in launch(lab, "the best model", "save_steps=1").wait(1).output


def test_the_best_model_comes_from_the_run_if_its_folder_is_gone_or_another_runs(lab):
    expected = ending(lab, "the best model")
    (best,) = folders(lab)
    ending(lab, "plain", "save_steps=2")
    assert_identical(ending(lab, "the best model"), expected)
    assert folders(lab) == [2, 4, 6, 8, 10, 12] and best < 12
    shutil.rmtree(lab.folder / "out")
    assert_identical(ending(lab, "the best model"), expected)


def test_a_kill_leaves_no_folder_half_written_and_lost_steps_are_written_anew(lab):
    words, rarely = ("hooked", "save_total_limit=1"), "checkpoint.every_steps=100"
    expected = plain_ending(lab, *words)
    launch(lab, *words, stop="folder:1=SIGKILL", overrides=rarely).wait(-signal.SIGKILL)
    assert folders(lab) == []
    launch(lab, *words, stop="folder:4=SIGKILL", overrides=rarely).wait(-signal.SIGKILL)
    assert (folders(lab), lab.run().latest_checkpoint.step) == ([9], 1)
    assert_identical(ending(lab, *words, overrides=rarely), expected)
    assert_same_files(lab.folder / "out", lab.folder / "theirs")


def test_the_save_on_a_notice_waits_for_no_folder(lab):
    expected = plain_ending(lab, "hooked")
    launch(lab, "hooked", stop="backward:3=SIGTERM,folder:1=hang").wait(75)
    assert (folders(lab), lab.run().latest_checkpoint.step) == ([], 3)
    launch(lab, "hooked", stop="folder:2=SIGTERM+hold", overrides="preemption.grace_seconds=4").wait(75)
    assert (folders(lab), lab.run().latest_checkpoint.step) == ([3], 6)
    assert_identical(ending(lab, "hooked"), expected)
    assert_same_files(lab.folder / "out", lab.folder / "theirs")


def test_pushes_to_the_hub_and_uploads_to_wandb_are_those_of_the_plain_trainer(lab):
    words = "plain", "push_to_hub=True", "hub_strategy='all_checkpoints'", "report_to='wandb'", "hub_token='hf_kept'"
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(lab.folder)}
    offline["WANDB_LOG_MODEL"] = "checkpoint"

    def sent():
        pushed = re.sub(r" (optimizer\.pt|rng_state\.pth)", "", (lab.folder / "hub.txt").read_text())
        records = b"".join(file.read_bytes() for file in lab.folder.glob("wandb/offline-run-*/run-*.wandb"))
        (lab.folder / "hub.txt").unlink()
        shutil.rmtree(lab.folder / "wandb")
        return pushed, set(re.findall(rb"checkpoint_global_step_(\d+)", records))

    plain_ending(lab, *words, env=offline)
    expected = sent()
    assert "out/checkpoint-6 checkpoint-6" in expected[0] and expected[1] == {b"3", b"6", b"9", b"12"}
    launch(lab, *words, stop="backward:6=SIGTERM", env=offline).wait(75)
    ending(lab, *words, env=offline)
    assert sent() == expected
    lab.python("-m", "expmgr.cli", "export", lab.run().id, "exported").wait(0)
    assert b"hf_kept" not in (lab.folder / "exported/training_args.bin").read_bytes()


def test_without_model_folders_the_best_model_is_loaded_and_the_hooks_are_named(lab):
    expected, off = plain_ending(lab, "the best model"), "checkpoint.model_folders=false"
    assert_identical(ending(lab, "the best model", overrides=off), expected)
    assert "does not call SFTTrainer._save_checkpoint" in launch(lab, "SFTTrainer", overrides=off).wait(0).output
    assert folders(lab) == []


def test_a_runs_own_folders_start_no_fork(lab):
    expected = ending(lab, "plain", "plain")
    for step in (9, 12):
        shutil.rmtree(lab.folder / f"out/checkpoint-{step}")
    words = "plain", "resume_from_checkpoint=True", "save_total_limit=1"
    launch(lab, *words, stop="step:4=SIGTERM").wait(75)
    assert folders(lab) == [6, 9]
    assert_identical(ending(lab, *words)["weights"], expected["weights"])
    assert lab.run().origin.path.endswith("checkpoint-6") and len(lab.run().attempts) == 2
    refused = launch(lab, "plain", "output_dir='else'", "resume_from_checkpoint='out/checkpoint-12'").wait(1)
    assert "has no optimizer" in refused.output and "resume.checkpoint=RUN@12" in refused.output


@pytest.mark.parametrize("name", ["causal_lm.py", "SFTTrainer"])
def test_under_torchrun_the_files_are_those_of_an_undisturbed_plain_run(lab, name):
    command, plain = [trainers.__file__, "SFTTrainer", "per_device_train_batch_size=2", "save_total_limit=2"], "plain"
    if name == "causal_lm.py":
        for part in (trainers.gpt(), trainers.tokenizer()):
            part.save_pretrained(lab.folder / "base")
        (lab.folder / "text.txt").write_text("\n".join(trainers.texts(60)))
        flags = """--model_name_or_path base --train_file text.txt --output_dir out --use_cpu --report_to none
            --per_device_train_batch_size 2 --max_steps 14 --learning_rate 0.05 --logging_steps 2 --save_steps 3
            --eval_strategy steps --eval_steps 3 --save_total_limit 2 --load_best_model_at_end --streaming"""
        command, plain = [REPOSITORY / "tests/conformance/scripts" / name, *flags.split()], "--plain"

    def torchrun(*more, **options):
        agent = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--start-method=fork", "--run-path"]
        port = f"--master-port={environments_for(1)[0]['MASTER_PORT']}"
        return lab.python("-m", "torch.distributed.run", *agent, port, *command, *more, **options)

    torchrun(plain).wait(0)
    (lab.folder / "out").rename(lab.folder / "theirs")
    stopped = torchrun(trouble="step:7@0=hold").wait_for("holding").signal().wait_for("Notice received")
    (lab.folder / "go").touch()
    stopped.wait()
    assert (lab.run().state, folders(lab)) == ("preempted", [3, 6])
    torchrun(trouble="on_save:1@1=SIGKILL").wait(1)
    torchrun().wait(0)
    assert [each.proof for each in lab.run().attempts][:2] == [None, "exact"]
    assert_same_files(lab.folder / "out", lab.folder / "theirs")


@on_one_release
@pytest.mark.parametrize("name", STATEFUL_STREAMS)
def test_a_stream_with_a_state_resumes_as_cheaply_late_as_early(lab, name):
    options = {"ranks": 2 if "two ranks" in name else 1}
    # The end is in the second epoch, and over 16 steps after the last notice, which ranks may take that long to hear.
    words = name, "max_steps=40" if "workers" in name else "max_steps=100"
    expected, read = ending(lab, *words, "plain", **options), []
    launch(lab, *words, stop="step:6=SIGTERM", **options).wait(75)
    for steps in (19, 0) if "workers" in name else (72, 0):
        (lab.folder / "read.txt").unlink()
        stop = f"step:1=hold,step:{steps}=SIGTERM"
        environments = environments_for(2) if "two ranks" in name else [{}]
        launches = [lab.python("-m", trainers.__name__, *words, trouble=stop, env=each) for each in environments]
        assert "by loading its dataset's state_dict" in launches[0].wait_for("holding").output
        read.append(len((lab.folder / "read.txt").read_text()))
        (lab.folder / "go").touch()
        for each in launches:
            each.wait(75 if steps else 0)
        assert lab.run().state == ("preempted" if steps else "finished")
        (lab.folder / "go").unlink()
    assert max(read) <= 48, read  # the first batches, two steps again, one step more, and what is fetched ahead
    assert_identical(torch.load(lab.folder / "result.pt"), expected)


@pytest.mark.parametrize("more", ["seed=42", "dataloader_num_workers=2 dataloader_persistent_workers=True"])
def test_a_streaming_dataset_resumes_by_its_state(lab, more):
    words = "an ordered streaming dataset", "max_steps=65", "save_strategy='no'", *more.split()
    expected = ending(lab, *words, "plain")
    launch(lab, *words, stop="step:45=SIGTERM").wait(75)
    output = launch(lab, *words).wait(0).output
    assert "loader at batch 15 of the epoch by loading its dataset's state_dict" in output
    assert "again took" not in output
    assert_identical(torch.load(lab.folder / "result.pt"), expected)


@on_one_release
def test_a_stream_that_shares_dropouts_generator_resumes_after_any_number_of_steps(lab):
    words = "a long shared stream", "max_steps=1030", "save_strategy='no'", "logging_steps=500"
    launch(lab, *words, stop="step:1020=SIGTERM").wait(75)
    ((*_, notes),) = torch.load(lab.run().latest_checkpoint.path)["expmgr"]["ranks"][0]["loaders"]["passes"]
    assert sum(map(len, notes)) < 1020 * 300  # a whole state has 5,056 bytes
    output = launch(lab, *words).wait(0).output
    assert "it gives the batch that it gave before" in output and lab.run().attempts[1].proof == "exact"


@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_is_what_save_model_gives(lab, name):
    if trainers.IS_OLD and name.startswith("sentence"):
        pytest.skip("sentence-transformers needs transformers 5")
    expected = ending(lab, name, "max_steps=3", "save_strategy='no'")["weights"]
    lab.python("-m", "expmgr.cli", "export", lab.run().id, "exported").wait(0)
    assert_same_files(lab.folder / "exported", lab.folder / "saved")
    with contextlib.chdir(lab.folder):
        if name.startswith("sentence"):
            model = pytest.importorskip("sentence_transformers").SentenceTransformer("exported", device="cpu")
        elif name == "experts":
            model = transformers.AutoModelForCausalLM.from_pretrained("exported")
        else:
            base = trainers.resized_base() if "tokens" in name else trainers.gpt().from_pretrained("base")
            model = peft.PeftModel.from_pretrained(base, "exported")
    if name != "a prompt encoder":  # of which only the prompt that it computes is saved
        assert_identical(dict(model.state_dict()), dict(expected))


def test_an_export_of_a_step_without_a_folder_has_that_steps_weights(lab):
    words = "a prompt encoder", "max_steps=6"
    plain_ending(lab, *words, "save_steps=4")
    launch(lab, *words, stop="step:4=SIGTERM").wait(75)
    lab.python("-m", "expmgr.cli", "export", lab.run().id, "exported").wait(0)
    ours, theirs = (lab.folder / each / "adapter_model.safetensors" for each in ("exported", "theirs/checkpoint-4"))
    assert ours.read_bytes() == theirs.read_bytes()


def test_an_export_is_a_folder_that_from_pretrained_loads(lab):
    expected = ending(lab, "plain")
    lab.python("-m", "expmgr.cli", "export", lab.run().id, "exported").wait(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(lab.folder / "exported")
    assert_identical(dict(model.state_dict()), dict(expected["weights"]))
    assert transformers.AutoTokenizer.from_pretrained(lab.folder / "exported")("a b").input_ids == [4, 5]
    assert "holds files" in lab.python("-m", "expmgr.cli", "export", lab.run().id, "saved", "--force").wait(1).output


def test_an_adapters_checkpoint_leaves_out_the_base_and_exports_as_an_adapter(lab):
    expected = ending(lab, "SFTTrainer")
    assert all("lora_" in name for name in torch.load(lab.run().latest_checkpoint.path)["model"])
    lab.python("-m", "expmgr.cli", "export", lab.run().id, "exported").wait(0)
    transformers.set_seed(7)
    model = peft.PeftModel.from_pretrained(trainers.gpt(), lab.folder / "exported")
    assert_identical(dict(model.state_dict()), dict(expected["weights"]))
    ours, theirs = (
        json.loads((lab.folder / each / "adapter_config.json").read_text()) for each in ("exported", "saved")
    )
    assert ours == theirs


SCRIPT = """
import sys, expmgr, hydra, transformers
from omegaconf import OmegaConf
from tests.conformance.trainers import *
settings = {"learning_rate": 0.02, "output_dir": sys.argv[1], "report_to": "mlflow", **BY_STEPS}
manager = expmgr.ExperimentManager.from_config(OmegaConf.create({"trainer": settings, "mlflow": {"enabled": %s}}))
trainer = %s
trainer.add_callback(Points())
manager.fit(trainer)
trainer.evaluate(metric_key_prefix="final")
"""


def script(lab, trainer, folder="out", stop="", mlflow=False):
    (lab.folder / "train.py").write_text(SCRIPT % (mlflow, trainer))
    return lab.python("train.py", folder, trouble=stop)


def test_a_hydra_config_and_report_to_give_one_mlflow_run(lab):
    import mlflow

    script(lab, "plain(**settings)", "first", "step:4=SIGTERM", mlflow=True).wait(75)
    script(lab, "plain(**settings)", "second", mlflow=True).wait(0)
    client = mlflow.MlflowClient(f"sqlite:///{next(lab.folder.rglob('mlflow.db'))}")
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    (run,) = (each for each in runs if "mlflow.parentRunId" not in each.data.tags)
    assert [each.step for each in client.get_metric_history(run.info.run_id, "loss")] == [2, 4, 6, 8, 10, 12]
    assert {"train_loss", "eval_loss", "final_loss"} <= run.data.metrics.keys()
    assert run.data.params["training_arguments.learning_rate"] == "0.02"


@pytest.mark.parametrize(
    ("edited", "message"),
    [
        ("plain(adapted, data=partial(rows, seed=2))", "train_dataset has other data"),
        ("plain(lambda: (torch.rand(1), adapted())[1])", "which checkpoints leave out"),
        ("plain(adapted, auto_find_batch_size=True)", "auto_find_batch_size: lets each machine"),
        ("plain(adapted, callbacks=[expmgr.PreemptionCallback])", "PreemptionCallback is for Lightning"),
        ("plain(adapted); del Trainer._load_rng_state", "lacks _load_rng_state"),
    ],
)
def test_refuses_and_stays_resumable(lab, edited, message):
    adapted = "0; adapted = lambda: peft.get_peft_model(gpt(), lora()); trainer = "
    script(lab, adapted + "plain(adapted)", stop="step:2=SIGTERM").wait(75)
    assert message in script(lab, adapted + edited).wait(1).output
    assert "gave exactly" in script(lab, adapted + "plain(adapted)").wait(0).output


@on_one_release
def test_a_callback_with_state_that_is_left_out_is_refused(lab):
    trainer = "plain(**BEST | BY_STEPS | {'learning_rate': 0.0}, callbacks=[%s])"  # so that its patience runs down
    script(lab, trainer % "patient", stop="step:7=SIGTERM").wait(75)
    assert "callbacks.EarlyStoppingCallback was an object with state" in script(lab, trainer % "").wait(1).output


@pytest.mark.parametrize("module", ["app.results", "my_notebook"])
def test_a_users_callback_is_saved_whatever_its_module_is_called(module):
    callback = type("Counting", (transformers.TrainerCallback,), {"__module__": module})()
    assert named_callbacks([transformers.PrinterCallback(), callback]) == {"callbacks.Counting": callback}
    twins = [transformers.DefaultFlowCallback(), transformers.DefaultFlowCallback()]
    assert named_callbacks(twins).items() < named_callbacks([callback, *twins]).items()  # as 0.3.0 has stored them


PASSING_ON = """
import expmgr
from tests.conformance.trainers import *
class Listening(Trainer):
    def evaluate(self, *arguments, ignore_keys=None, **options):
        print("ignoring", ignore_keys, "at", self.state.global_step)
        return super().evaluate(*arguments, ignore_keys=ignore_keys, **options)
manager = expmgr.ExperimentManager("case", mlflow={"enabled": False})
manager.fit(plain(kind=Listening, callbacks=[Points], max_steps=6, **BY_STEPS), %s)
"""


@pytest.mark.parametrize("given", ["ignore_keys_for_eval=['logits']", "True, None, ['logits']"])
def test_the_arguments_of_train_pass_through(lab, given):
    (lab.folder / "train.py").write_text(PASSING_ON % given)
    lab.python("train.py", trouble="evaluation:1=raise").wait(1)
    assert re.findall("ignoring (.*)", lab.python("train.py").wait(0).output) == ["['logits'] at 3", "['logits'] at 6"]


@pytest.mark.parametrize(
    ("owner", "name"), [(transformers.Trainer, "_save_rng_state"), (transformers.trainer, "PREFIX_CHECKPOINT_DIR")]
)
def test_a_private_name_that_is_gone_is_refused(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(expmgr.ExpmgrError, match=f"lacks .*{name}, so a resumed run"):
        support.refuse_unsupported(None, saves=True)


def test_every_private_name_that_is_used_is_checked():
    tables = [support.PRIVATE_NAMES, *support._RENAMED.values(), *support._LATER_NAMES.values()]
    checked = {*support._RENAMED, *(name for table in tables for names in table.values() for name in names.split())}
    overridden = {name for mixin in (fit.ManagedTrainer, fit._Handler) for name in vars(mixin) if name[:2] != "__"}
    of_torch = {"_fsdp_flattened", "_orig_mod", "_schema", "_version", "_getframe"}
    not_attributes = {"_expmgr", "_per_second", "_preparation_time", "_runtime", "_size"}
    only_left_unchecked = {"_generator_pid"}
    used = private_names_in(front_end, leaving_out="support.py") | overridden
    assert not used - checked - of_torch - not_attributes - only_left_unchecked


def test_the_drill_passes(lab):
    (lab.folder / "train.py").write_text(SCRIPT % (False, "plain(data=partial(rows, 400), **settings)"))
    assert (
        "bit-identical"
        in lab.python("-m", "expmgr.cli", "drill", "--", sys.executable, "train.py", "out").wait(0).output
    )
    assert folders(lab) == []


@pytest.mark.skipif(trainers.IS_OLD, reason="once is enough for a download")
def test_the_example_resumes_with_a_proof(lab):
    online = {name: value for name, value in environment().items() if name not in ("HF_HUB_OFFLINE", "HF_HOME")}
    command = sys.executable, "-m", "tests.conformance.stopped", REPOSITORY / "examples/sft_lora/train.py"
    options = {"cwd": lab.folder, "env": online, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    first, second = (subprocess.run([*command, step], **options) for step in ("25", "0"))
    assert (first.returncode, second.returncode) == (75, 0), first.stdout + second.stdout
    assert [(each.proof, each.inexact) for each in lab.run().attempts] == [(None, []), ("exact", [])]
    assert (lab.folder / "adapter/adapter_model.safetensors").exists()


@pytest.mark.skipif(trainers.IS_OLD, reason="the stored run was trained with transformers 5")
@pytest.mark.parametrize("release", ["format-3", "0.3.0"])
def test_a_stored_run_of_format_3_goes_on(lab, release):
    resume_format_3(lab, "transformers", release)
