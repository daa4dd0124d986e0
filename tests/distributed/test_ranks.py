"""Several ranks, as real gloo processes."""

import collections
import pickle
import re
import signal
from pathlib import Path

import psutil
import pytest
import torch

from expmgr import ExpmgrError
from expmgr.checkpoints import dcp
from expmgr.checkpoints.reading import CheckpointFile
from expmgr.distributed.group import RankGroup
from tests.helpers.harness import TINY, Lab, assert_same_run, final_state
from tests.helpers.servers import eventually, free_port, has_ended
from tests.helpers.tiers import needs_fsdp2
from tests.lifecycle.test_resolution import Payload

DDP = ("trainer.devices=2", "trainer.strategy=ddp", "data.size=64")
SHARDED = ("model._target_=tests.helpers.tiny.ShardedModel", "data.size=64")


def sharded(ranks):
    strategy = "_target_:lightning.pytorch.strategies.ModelParallelStrategy,tensor_parallel_size:1"
    return (*SHARDED, f"trainer.devices={ranks}", f"trainer.strategy={{{strategy},data_parallel_size:{ranks}}}")


def external(lab, ranks, *overrides, trouble=""):
    """One launch for each rank, as srun or torchrun starts them, so that each one's status can be seen."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks), "NODE_RANK": "0"}
    return [lab.start(*overrides, trouble=trouble, env=shared | {"LOCAL_RANK": str(rank)}) for rank in range(ranks)]


def together(lab, ranks, *overrides, expect, **options):
    return [launch.wait(expect) for launch in external(lab, ranks, *overrides, **options)]


@pytest.fixture(scope="module")
def undisturbed_pair(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("pair")) as lab:
        together(lab, 2, *DDP, expect=0)
        return lab.run()


@pytest.mark.xdist_group("ddp")
@pytest.mark.slow
def test_under_lightnings_launcher(lab, undisturbed_pair):
    first = lab.train(*DDP, trouble="step:3@1=SIGTERM", expect=75)
    assert first.output.count("New run") == 1
    saved = ["step-000000001-a0001", "step-000000004-a0001-preval", "step-000000004-a0001"]
    assert [c.name for c in lab.run().lineage] == saved
    lab.train(*DDP, "data.num_workers=1", trouble="step:6@0=group-SIGTERM", expect=75)
    lab.train(*DDP, expect=0)
    assert_same_run(lab.run(), undisturbed_pair)
    assert "already finished" in lab.train(*DDP, expect=0).output
    assert "already finished" in lab.train("data.size=64", expect=0).output  # one rank keeps the same global batch


@pytest.mark.xdist_group("ddp")
@pytest.mark.slow
def test_under_torchrun(lab, undisturbed_pair):
    def torchrun(**options):
        agent = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return lab.python("-m", "torch.distributed.run", *agent, "-m", "expmgr.train", *TINY, *DDP, **options)

    launch = torchrun(trouble="step:4@0=hold").wait_for("holding").signal().wait_for("Notice received")
    (lab.folder / "go").touch()
    launch.wait()
    assert (lab.run().state, lab.run().steps_lost) == ("preempted", 0)
    torchrun().wait(expect=0)
    assert_same_run(lab.run(), undisturbed_pair)


@pytest.mark.xdist_group("ddp")
@pytest.mark.slow
def test_a_notice_to_any_rank_at_any_point_stops_all_at_one_step(lab, undisturbed_pair):
    together(lab, 2, *DDP, trouble="build@1=SIGTERM", expect=75)
    assert not lab.runs()
    for trouble, step in [
        ("step:2@0=SIGTERM", 3),
        ("val:12@1=SIGUSR1", 6),
        ("restore@1=SIGTERM", 6),
        ("step:8=SIGTERM", 9),
    ]:
        together(lab, 2, *DDP, trouble=trouble, expect=75)
        assert lab.run().step == step
    together(lab, 2, *DDP, "checkpoint.every_seconds=0.001", expect=0)
    assert_same_run(lab.run(), undisturbed_pair)
    assert sum(c.reason == "notice" for c in lab.run().lineage) == 3


@pytest.mark.xdist_group("ddp")
@pytest.mark.slow
def test_ranks_go_back_together_from_a_window_that_is_too_long(lab, undisturbed_pair):
    together(lab, 2, *DDP, "preemption.grace_seconds=0.001", trouble="batch:8@1=SIGTERM,batch:9=raise", expect=75)
    assert lab.run().latest_checkpoint.name == "step-000000004-a0001"
    together(lab, 2, *DDP, expect=0)
    assert_same_run(lab.run(), undisturbed_pair)


@pytest.mark.xdist_group("ddp")
@pytest.mark.slow
def test_a_rank_that_raises_or_hangs_costs_no_step(lab, undisturbed_pair):
    # After its backward pass rank 0 goes on to update its weights, as it would at once on a GPU.
    for trouble, step, rank in [("batch:5@1=raise", 2, 1), ("backward:7@1=raise", 3, 1), ("val:12@0=raise", 6, 0)]:
        outputs = [launch.output for launch in together(lab, 2, *DDP, trouble=trouble, expect=1)]
        run = lab.run()
        assert (run.latest_checkpoint.step, run.latest_checkpoint.reason) == (step, "crash"), outputs
        assert run.attempts[-1].error == f"On rank {rank}: RuntimeError: trouble was ordered"
        assert "in _do" in outputs[rank]
        assert "in _do" in Path(run.path, f"attempts/{len(run.attempts):04d}/errors/rank-{rank}.txt").read_text()

    leader, _ = together(lab, 2, *DDP, "preemption.stall_seconds=3", trouble="step:8@1=hang", expect=1)
    assert re.search(r"Stack of rank 0:.*in advance.*Stack of rank 1:.*in _do", leader.output, re.S)
    together(lab, 2, *DDP, "preemption.grace_seconds=2", trouble="step:10@1=SIGTERM+hang", expect=75)
    together(lab, 2, *DDP, expect=0)
    assert [attempt.first_step for attempt in lab.run().attempts] == [0, 2, 3, 6, 8, 10]
    assert_same_run(lab.run(), undisturbed_pair)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "trouble", "because"),
    [(DDP, "update:3=raise", "the optimizer had begun"), (sharded(2), "step:3@1=raise", "the state is sharded")],
)
def test_ranks_save_nothing_that_cannot_be_shown_whole(lab, job, trouble, because):
    if job is not DDP:
        needs_fsdp2()
    together(lab, 2, *job, trouble=trouble, expect=1)
    assert [checkpoint.reason for checkpoint in lab.run().lineage] == ["periodic"]
    assert f"Nothing is saved on this crash, because on rank 0 {because}" in lab.run().attempts[0].warnings[-1]


@pytest.mark.slow
def test_a_frozen_rank_does_not_keep_the_others_past_the_grace(lab):
    leader, _ = external(lab, 2, *DDP, "preemption.grace_seconds=2", trouble="step:3@1=SIGSTOP,step:3@0=SIGTERM")
    leader.wait(expect=75)
    assert "the other ranks do not all answer" in lab.run().attempts[0].warnings[0]


def test_a_gloo_group_that_cannot_connect_is_explained(monkeypatch):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    try:
        with pytest.raises(ExpmgrError, match=r"Set GLOO_SOCKET_IFNAME.*absent0"):
            RankGroup()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.xdist_group("ddp")
@pytest.mark.slow
def test_when_a_rank_dies_the_others_leave(lab, undisturbed_pair):
    saves = "checkpoint.every_steps=2"
    lab.train(*DDP, saves, trouble="step:5@1=SIGKILL", expect=1)
    assert lab.run().state == "failed"
    # Stuck where no collective would tell it, as under NCCL.
    stuck, killed = external(lab, 2, *DDP, saves, trouble="step:7@0=hold,step:7@1=SIGKILL")
    killed.wait(expect=-9)
    assert "Another rank has died" in stuck.wait(expect=1).output
    assert "Nothing is saved on this crash, because a rank has died." in lab.run().attempts[-1].warnings
    together(lab, 2, *DDP, expect=0)
    assert_same_run(lab.run(), undisturbed_pair)


def test_ranks_that_name_different_runs_are_refused(lab):
    leader, _ = together(lab, 2, *DDP, "run.tag=${oc.env:LOCAL_RANK}", expect=1)
    assert "The ranks name different runs" in leader.output
    assert not lab.runs()


@pytest.mark.slow
def test_a_killed_rank_0_leaves_no_orphan(lab):
    launch = lab.start(*DDP, trouble="step:3@1=hold").wait_for("holding")
    ranks = [child for child in psutil.Process(launch.pid).children() if "expmgr.train" in child.cmdline()]
    launch.signal(signal.SIGKILL).wait(expect=-9)
    assert ranks
    eventually(lambda: all(map(has_ended, ranks)), "the other ranks to end")


@pytest.mark.slow
def test_three_ranks_sum_their_gradients_in_the_same_order(lab):
    three = ("trainer.devices=3", "trainer.strategy=ddp", "data.size=96", "+model.width=64")
    together(lab, 3, *three, "run.root=undisturbed", expect=0)
    together(lab, 3, *three, trouble="step:4@2=SIGTERM", expect=75)
    together(lab, 3, *three, expect=0)
    assert_same_run(lab.run(), lab.run("undisturbed"))


@pytest.mark.slow
def test_a_sweep_under_lightnings_launcher(lab):
    sweep = ("-m", *DDP, "model.lr=0.01,0.02,0.03", "trainer.max_epochs=1")
    lab.train(*DDP, "trainer.max_epochs=1", expect=0)
    lab.train(*sweep, trouble="step:2@1=SIGTERM", expect=75)
    assert sorted(run.state for run in lab.runs()) == ["finished", "preempted"]
    lab.train(*sweep, expect=0)
    assert sorted((run.state, len(run.attempts)) for run in lab.runs()) == [("finished", 1)] * 2 + [("finished", 2)]


@pytest.mark.slow
def test_a_sweep_whose_ranks_are_started_from_outside(lab):
    sweep = ("-m", *DDP, "model.lr=0.01,0.02", "trainer.max_epochs=1")
    for failed in together(lab, 2, *sweep, trouble="setup=raise", expect=1):
        assert "#1 :" not in failed.output
    together(lab, 2, *sweep, trouble="fit_end@1=SIGTERM", expect=75)
    assert lab.run().state == "finished"
    together(lab, 2, *sweep, trouble="step:1@0=SIGTERM", expect=75)
    together(lab, 2, *sweep, expect=0)
    assert sorted((run.state, len(run.attempts)) for run in lab.runs()) == [("finished", 1), ("finished", 2)]


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2), (2, 3, 1)])
@pytest.mark.slow
def test_a_resize_neither_repeats_nor_skips_the_epochs_samples(lab, sizes):
    job = ["data.size=100", "trainer.max_epochs=1", "trainer.accumulate_grad_batches=1", "resume.allow_resize=true"]
    job += ["trainer.val_check_interval=1.0", "+callbacks.ids={_target_:tests.helpers.tiny.PrintIds}"]
    seen = collections.Counter()
    for number, ranks in enumerate(sizes, 1):
        last = number == len(sizes)
        hardware = [f"trainer.devices={ranks}", f"trainer.strategy={'ddp' if ranks > 1 else 'auto'}"]
        trouble = "" if last else f"step:{2 * number}=SIGTERM"
        for launch in together(lab, ranks, *job, *hardware, trouble=trouble, expect=0 if last else 75):
            batches = [line.split()[1:] for line in launch.output.splitlines() if line.startswith("ids ")]
            kept = len(batches) if last else lab.run().step - lab.run().attempts[-1].first_step  # not the proof's step
            seen.update(int(n) for batch in batches[:kept] for n in batch)
    assert set(seen) == set(range(100))
    assert seen.total() - 100 < sizes[-1]
    assert f"the world size has changed from {sizes[-2]} to {sizes[-1]}" in lab.run().attempts[-1].inexact
    assert not lab.run().latest_checkpoint.exact


@pytest.mark.slow
def test_shards_resume_exactly_and_fall_back_from_damage(lab):
    needs_fsdp2()
    together(lab, 2, *sharded(2), "run.root=undisturbed", expect=0)
    together(lab, 2, *sharded(2), trouble="step:2@1=SIGTERM", expect=75)
    together(lab, 2, *sharded(2), trouble="val:12@0=SIGTERM", expect=75)
    newest = lab.folder / lab.run().latest_checkpoint.path
    assert {file.name for file in newest.iterdir()} == {".metadata", "__0_0.distcp", "__1_0.distcp", "meta.pt"}
    shard = bytearray((newest / "__1_0.distcp").read_bytes())
    shard[-300] ^= 1
    (newest / "__1_0.distcp").write_bytes(shard)
    leader, _ = together(lab, 2, *sharded(2), trouble="val:16@0=SIGTERM", expect=75)
    assert "__1_0.distcp does not match its digest" in leader.output
    # Written in the background, while the next step changes the weights.
    together(lab, 2, *sharded(2), "checkpoint.every_steps=1", trouble="step:10=raise", expect=1)
    together(lab, 2, *sharded(2), expect=0)

    assert lab.run().attempts[-1].first_step == 10
    assert_same_run(lab.run(), lab.run("undisturbed"))
    assert final_state(lab.run())["shards"]["optimizer_0"]["state"]
    assert len(list(newest.parent.parent.iterdir())) == 2


@pytest.mark.slow
def test_shards_are_dealt_out_anew_at_another_size(lab):
    needs_fsdp2()
    together(lab, 2, *sharded(2), trouble="step:2=SIGTERM", expect=75)
    assert "is sharded" in lab.train(*SHARDED, "resume.allow_resize=true", expect=1).output
    lab.train(*sharded(1), "resume.allow_resize=true", expect=0)
    assert (lab.run().state, lab.run().attempts[-1].first_step) == ("finished", 3)


def test_the_index_of_shards_runs_no_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ExpmgrError, match=r"resume\.trust_pickle=true"):
        dcp.join(CheckpointFile(tmp_path, "it", trust_pickle=False))


@pytest.mark.slow
def test_a_rank_that_hangs_while_the_other_waits_to_record_the_proof(lab):
    hurried = ("checkpoint.every_steps=2", "preemption.grace_seconds=3")
    together(lab, 2, *DDP, *hurried, trouble="update:2@0=SIGTERM+hang", expect=75)
    assert (lab.run().state, lab.run().step) == ("preempted", 2)


@pytest.mark.slow
def test_short_steps_through_a_notice_and_a_crash(lab):
    """Past the first few dozen steps of an attempt the ranks no longer agree at each."""
    job = (*DDP, "data.size=1200", "trainer.max_epochs=1", "trainer.accumulate_grad_batches=1")
    job += ("trainer.val_check_interval=1.0", "checkpoint.every_steps=37")
    together(lab, 2, *job, "run.root=undisturbed", expect=0)
    # The notice would cancel the save of step 37 if that were still under way.
    together(lab, 2, *job, trouble="step:40@0=await_save,step:40@1=SIGTERM", expect=75)
    assert 41 <= lab.run().step <= 57
    together(lab, 2, *job, trouble="step:120@1=raise", expect=1)
    together(lab, 2, *job, expect=0)
    assert {37, 74, 111, 148} <= {checkpoint.step for checkpoint in lab.run().lineage}
    assert_same_run(lab.run(), lab.run("undisturbed"))
