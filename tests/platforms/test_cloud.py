"""The clouds' notices, against stand-ins on loopback only."""

import threading
from datetime import UTC, datetime

import pytest

from expmgr.errors import ExpmgrError
from expmgr.platforms import cloud
from expmgr.platforms.notices import Inbox
from tests.helpers.harness import assert_same_run
from tests.helpers.metadata_services import metadata_service
from tests.helpers.servers import eventually, free_port

PROVIDERS = ["aws", "gcp", "azure"]
KILL_TIME = datetime(2040, 1, 1, tzinfo=UTC).timestamp()
REBALANCE = "events/recommendations/rebalance"


@pytest.fixture(autouse=True)
def service(monkeypatch):
    with metadata_service() as service:
        monkeypatch.setenv(cloud.ENDPOINT_VARIABLE, service.url)
        monkeypatch.setattr(cloud, "_POLL_SECONDS", 0.01)
        yield service


@pytest.fixture
def inbox() -> Inbox:
    return Inbox()


@pytest.mark.parametrize(
    ("provider", "source", "kill_time"),
    [
        ("aws", "EC2 spot interruption", KILL_TIME),
        ("gcp", "GCP preemption", None),
        ("azure", "Azure Preempt event", KILL_TIME),
    ],
)
def test_a_notice_is_posted_when_it_comes_and_past_any_proxy(service, inbox, monkeypatch, provider, source, kill_time):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    with cloud.watching(provider, inbox):
        service.wait_for_polls()
        assert (inbox.notice, inbox.save_requested) == (None, False)
        service.preempt(provider)
        notice = eventually(lambda: inbox.notice, "the notice")
    assert (notice.source, notice.kill_time, notice.deliberate) == (source, kill_time, False)


def test_an_ec2_token_is_reused_until_it_expires(service, inbox):
    with cloud.watching("aws", inbox):
        service.wait_for_polls()
        assert len(service.tokens) == 1
        service.tokens.clear()
        service.preempt("aws")
        eventually(lambda: inbox.notice, "the notice")


def test_each_rebalance_warning_asks_for_one_save(service, inbox):
    with cloud.watching("aws", inbox):
        for minute in (1, 2):
            service.ec2[REBALANCE] = {"noticeTime": f"2040-01-01T00:0{minute}:00Z"}
            eventually(lambda: inbox.save_requested, "the request to save")
            inbox.save_requested = False
            service.wait_for_polls()
            assert (inbox.notice, inbox.save_requested) == (None, False)


def test_azure_events_count_only_for_this_machine_and_by_their_kind(service, inbox):
    service.schedule("Preempt", machine="trainers_30")
    service.schedule("Freeze")
    with cloud.watching("azure", inbox):
        service.wait_for_polls()
        assert (inbox.notice, inbox.save_requested) == (None, False)
        service.schedule("Reboot")
        eventually(lambda: inbox.save_requested, "the request to save")
        assert inbox.notice is None
        service.schedule("Terminate", not_before="")
        assert eventually(lambda: inbox.notice, "the notice").kill_time is None


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("reply", [(500, ""), (200, "<html>"), (200, "[]")])
def test_a_broken_service_warns_once_and_is_heard_when_it_mends(service, inbox, caplog, provider, reply):
    service.forced = reply
    with cloud.watching(provider, inbox):
        service.wait_for_polls()
        assert inbox.notice is None
        assert caplog.text.count("gives no usable answer") == 1
        service.forced = None
        service.preempt(provider)
        eventually(lambda: inbox.notice, "the notice")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_absent_service_only_warns(inbox, monkeypatch, caplog, provider):
    monkeypatch.setenv(cloud.ENDPOINT_VARIABLE, f"http://127.0.0.1:{free_port()}")
    with cloud.watching(provider, inbox):
        eventually(lambda: "only signals give notice" in caplog.text, "the warning")
    assert inbox.notice is None


def test_leaving_does_not_wait_for_a_slow_service_and_drops_its_late_answer(service, inbox):
    service.answering.clear()
    service.preempt("azure")
    before = set(threading.enumerate())
    with cloud.watching("azure", inbox):
        eventually(lambda: service.asked, "the first request")
    (poller,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "expmgr-cloud")
    assert poller.is_alive() and poller.daemon
    service.answering.set()
    poller.join()
    assert inbox.notice is None


def test_an_endpoint_that_is_no_url_is_refused(inbox, monkeypatch):
    monkeypatch.setenv(cloud.ENDPOINT_VARIABLE, "127.0.0.1:1338")
    with pytest.raises(ExpmgrError, match="EXPMGR_METADATA_URL"), cloud.watching("aws", inbox):
        pass


@pytest.mark.slow
def test_training_saves_on_a_rebalance_warning_and_leaves_on_a_notice(service, lab, undisturbed):
    reference = undisturbed()
    command = ["preemption.cloud=aws", "run.ignore=[model.pause]"]
    service.ec2[REBALANCE] = {"noticeTime": "2040-01-01T00:00:00Z"}
    launch = lab.start(*command, "model.pause=0.5")
    launch.wait_for("saving, and going on")
    eventually(lambda: lab.runs() and lab.run().checkpoints, "the save")
    assert launch.status is None
    service.preempt("aws")
    launch.wait(expect=75)
    assert (lab.run().attempts[0].notice, lab.run().steps_lost) == ("EC2 spot interruption", 0)

    service.ec2.clear()
    service.answering.clear()  # a service that hangs holds up neither training nor the exit
    lab.train(*command, expect=0)
    assert_same_run(lab.run(), reference)


def test_nothing_is_polled_by_default(service, lab):
    lab.train(expect=0)
    assert service.asked == 0
