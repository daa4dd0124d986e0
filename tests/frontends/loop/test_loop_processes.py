"""A hand-written loop as real processes: kills, several ranks, Fabric and MLflow."""

import pytest

from tests.helpers.harness import assert_same_run, final_state
from tests.helpers.mlflow_stores import client_of, default_store
from tests.helpers.servers import free_port
from tests.helpers.tiers import needs_fsdp2

SCRIPT = ("-m", "tests.helpers.loops")


def together(lab, ranks, *arguments, expect, trouble=""):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks), "NODE_RANK": "0"}
    places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    return [launch.wait(expect) for launch in [lab.python(*SCRIPT, *arguments, trouble=trouble, env=e) for e in places]]


@pytest.mark.parametrize(("wrapper", "ranks"), [("ddp", 3), ("fsdp", 2), ("fabric1", 1), ("fabric2", 2)])
@pytest.mark.slow
def test_a_notice_to_one_rank_stops_all(lab, wrapper, ranks):
    if wrapper == "fsdp":
        needs_fsdp2()
    together(lab, ranks, "undisturbed", wrapper, expect=0)
    for trouble, step in ((f"batch:2@{ranks - 1}=SIGTERM", 3), ("batch:9@0=SIGUSR1", 10)):
        together(lab, ranks, "runs", wrapper, trouble=trouble, expect=75)
        assert lab.run().step == step
    together(lab, ranks, "runs", wrapper, expect=0)
    assert_same_run(lab.run(), lab.run("undisturbed"))
    state = final_state(lab.run())
    assert ("model.0.weight" in state["shards"]) if wrapper == "fsdp" else ("0.weight" in state["model"])
    assert sorted(n for rank in state["ranks"] for n in rank["values"]["ids"][20:40]) == [*range(20 * ranks)]


@pytest.mark.slow
def test_a_rank_that_raises_costs_no_step(lab):
    together(lab, 2, "undisturbed", "ddp", expect=0)
    together(lab, 2, "runs", "ddp", trouble="batch:3@1=raise", expect=1)
    together(lab, 2, "runs", "ddp", trouble="backward:6@1=raise", expect=1)  # rank 0 has taken its step
    together(lab, 2, "runs", "ddp", expect=0)
    assert [attempt.first_step for attempt in lab.run().attempts] == [0, 3, 6]
    assert_same_run(lab.run(), lab.run("undisturbed"))


def test_a_kill_between_epochs_after_a_notice_costs_nothing(lab):
    lab.python(*SCRIPT, "runs", trouble="batch:4=SIGTERM,epoch_end:0=SIGKILL").wait(expect=-9)
    assert (lab.run().latest_checkpoint.name, lab.run().steps_lost) == ("step-000000005-a0001-preval", 0)


def test_ranks_that_have_not_met_are_refused(lab):
    assert "Call init_process_group" in together(lab, 2, "runs", expect=1)[0].output


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_under_torchrun(lab, wrapper):
    if wrapper == "fsdp":
        needs_fsdp2()

    def torchrun(**options):
        agent = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return lab.python("-m", "torch.distributed.run", *agent, *SCRIPT, "runs", wrapper, **options)

    launch = torchrun(trouble="batch:6@0=hold").wait_for("holding").signal().wait_for("Notice received")
    (lab.folder / "go").touch()
    launch.wait()
    assert (lab.run().state, lab.run().step) == ("preempted", 7)
    torchrun().wait(expect=0)
    together(lab, 2, "undisturbed", wrapper, expect=0)
    assert_same_run(lab.run(), lab.run("undisturbed"))


@pytest.mark.slow
def test_under_fabrics_own_launcher(lab):
    lab.python(*SCRIPT, "runs", "fabric2", trouble="batch:6@1=SIGTERM").wait(expect=75)
    lab.python(*SCRIPT, "runs", "fabric2").wait(expect=0)
    together(lab, 2, "undisturbed", "fabric2", expect=0)
    assert_same_run(lab.run(), lab.run("undisturbed"))


@pytest.mark.slow
def test_mlflow_gets_one_run_with_its_attempts(lab):
    uri = default_store(lab.folder)
    lab.python(*SCRIPT, "runs", "", "mlflow", trouble="batch:6=SIGTERM").wait(expect=75)
    lab.python(*SCRIPT, "runs", "", "mlflow").wait(expect=0)
    client = client_of(uri)
    runs = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert (len(runs), parent.info.status, parent.data.metrics["system/preemptions"]) == (3, "FINISHED", 1)
    assert sorted(point.step for point in client.get_metric_history(parent.info.run_id, "loss")) == [*range(1, 16)]
