"""Several hosts under torchrun, with the root in a bucket."""

import re
import sys
import time

import pytest

from tests.helpers.hosts import ADDRESSES, Network
from tests.helpers.servers import eventually

pytestmark = pytest.mark.system
RUN = "s3://bucket/runs/sized/run"


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


def torchrun(network, host, *options, root="s3://bucket/runs", trouble=""):
    command = sys.executable, "-m", "torch.distributed.run", *options, "-m", "tests.helpers.sized_loop", root
    return network.start(host, *command, TROUBLE=trouble)


def both(network, *hosts, **options):
    """Launch with the first of the hosts as rank 0, and return the statuses."""
    shared = "--nnodes=2", f"--master-addr={hosts[0]}"
    agents = [torchrun(network, host, *shared, f"--node-rank={n}", **options) for n, host in enumerate(hosts)]
    return [agent.wait(300) for agent in agents]


def weights_in(output):
    return [[float(word) for word in line.split()] for line in re.findall(r"^weights (.*)", output, re.M)]


def test_a_notice_on_one_host_and_swapped_hosts(network):
    assert both(network, "ash", "birch", root="s3://bucket/undisturbed") == [0, 0], network.output("ash")
    assert both(network, "ash", "birch", trouble="step:8@1=SIGTERM") == [1, 1]
    assert both(network, "birch", "ash") == [0, 0], network.output("birch")
    attempts = [(each["host"], each["outcome"], each["proof"]) for each in network.show(RUN)["attempts"]]
    assert attempts == [("ash", "preempted", None), ("birch", "finished", "exact")]
    undisturbed, resumed = weights_in(network.output("ash"))
    assert resumed == undisturbed


def test_an_elastic_job_outlasts_a_cut_and_finishes_without_a_vanished_host(network):
    options = "--nnodes=1:2", "--max-restarts=2", "--rdzv-backend=c10d", "--rdzv-endpoint=ash", "--rdzv-id=job"
    options += ("--rdzv-conf=last_call_timeout=15",)
    trouble = "step:5@1=hold,step:9@1=hang"
    survivor, lost = (torchrun(network, host, *options, trouble=trouble) for host in ("ash", "birch"))
    eventually(lambda: "holding" in network.output("birch"), "training")
    network.ip("switch", "link set birch down")
    time.sleep(10)  # the length of the cut
    network.ip("switch", "link set birch up")
    (network.folder / "birch/go").touch()
    eventually(lambda: "hanging" in network.output("birch") or survivor.poll() is not None, "training to go on")
    network.ip("switch", "link set birch down")
    network.kill(lost)
    assert survivor.wait(300) == 0, network.output("ash")
    first, second = network.show(RUN)["attempts"]
    assert (first["outcome"], first["notice"]) == ("preempted", f"lost host {ADDRESSES['birch']}")
    assert [(each["world_size"], each["first_step"]) for each in (first, second)] == [(2, 0), (1, 8)]
