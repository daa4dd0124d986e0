"""What every cloud's bucket must do beyond the storage suite, and the troubles of Google's and Azure's."""

import base64
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from expmgr.errors import ExpmgrError
from expmgr.storage import open_storage
from expmgr.storage.buckets import bucket, client, transfer
from tests.helpers.clouds import BUCKETS, azure_connection
from tests.helpers.faulty_proxy import TRANSIENT, faulty_proxy
from tests.helpers.harness import Lab, assert_same_run
from tests.storage.test_s3 import TWO_PARTS, fetch, upload

pytestmark = pytest.mark.system


@pytest.fixture(params=["gs", "az"])
def proxied(request, monkeypatch):
    """A bucket, and the proxy through which it is reached."""
    url = request.getfixturevalue(BUCKETS[request.param])
    server = request.getfixturevalue("google_server" if request.param == "gs" else "azure_server")
    with faulty_proxy(int(server.rpartition(":")[2])) as proxy:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.endpoint)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_connection(proxy.endpoint))
        yield open_storage(url), proxy


@pytest.mark.parametrize("kind", TRANSIENT)
def test_every_request_survives_a_passing_fault(proxied, kind):
    storage, proxy = proxied
    requests = ["small", "owner|multipart", "part-.*-2|comp=block&", "compose|blocklist", "prefix=|comp=list"]
    faults = [proxy.inject(kind, pattern, times=1) for pattern in (*requests, "^GET .*/state", "^DELETE .*small")]
    generator = random.getstate()
    storage.write("small", b"0123456789")
    storage.create("owner", b"me")
    upload(storage, "state")
    assert storage.child("").files("") == {"small": 10, "owner": 2, "state": len(TWO_PARTS)}
    assert fetch(storage, "state", len(TWO_PARTS)) == TWO_PARTS
    storage.delete("small")
    assert random.getstate() == generator, "training draws from it too"
    assert [fault.pattern for fault in faults if not fault.hits] == []


def test_the_deadline_ends_a_stalled_save_and_the_next_attempt_clears_it(proxied, monkeypatch):
    storage, proxy = proxied
    monkeypatch.setattr(client, "_HURRIED_STALL_SECONDS", 0.5)
    fault = proxy.inject("stall", "compose|blocklist")
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(upload, storage, "checkpoints/state")
        assert fault.struck.wait(60)
        storage.give_up_at(time.time())
        with pytest.raises(OSError, match="grace period ran out"):
            saving.result(60)
    again = open_storage(storage.url)
    assert (again.files(""), again.folders("")) == ({}, ["checkpoints"])
    again.clear_partial("checkpoints")
    assert again.folders("") == []


def test_a_medium_object_is_sent_and_fetched_whole(proxied):
    storage, content = proxied[0], random.Random(0).randbytes(5 << 20)
    storage.write("medium", content)
    assert storage.read("medium") == fetch(storage, "medium", len(content)) == content


def test_a_token_that_could_not_be_fetched_is_asked_for_again():
    from gcsfs.retry import HttpError
    from google.auth.exceptions import RefreshError, TransportError

    from expmgr.storage.buckets.google import Fault, Google

    error = HttpError({"code": 401, "message": "Invalid Credentials"})  # as gcsfs reports any failed refresh
    error.__cause__ = RefreshError("no token")
    assert Google.fault_of(error) is Fault.BAD_CREDENTIALS
    error.__cause__.__cause__ = TransportError("no answer")
    assert Google.fault_of(error) is Fault.PASSING


def test_an_interpreter_ends_without_a_word(any_bucket):
    program = f"from expmgr.storage import open_storage; open_storage({any_bucket!r}).write('a', b'1')"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True)
    assert ended.stderr == ""


def test_a_missing_bucket_is_named(any_bucket):
    with pytest.raises(OSError, match=r"there is no bucket test-\w+-typo at http://127.0.0.1") as failure:
        open_storage(f"{any_bucket}-typo/runs").check_writable()
    assert type(failure.value) is OSError


def test_a_wrong_key_is_named_and_not_shown(azure_url, azure_server, monkeypatch):
    wrong = base64.b64encode(b"another key").decode()
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_connection(azure_server, wrong))
    with pytest.raises(PermissionError, match="credentials") as failure:
        open_storage(azure_url).check_writable()
    assert wrong not in str(failure.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "expmgr.storage.buckets.azure", raising=False)
    monkeypatch.setitem(sys.modules, "adlfs", None)
    with pytest.raises(ExpmgrError, match=r"pip install 'expmgr\[azure\]'"):
        open_storage("az://container/runs")


def test_many_parts_and_many_pages(proxied, monkeypatch):
    storage, content = proxied[0], TWO_PARTS[:70_000]
    monkeypatch.setattr(transfer, "_PART_BYTES", 1000)
    monkeypatch.setattr(bucket, "_PAGE", 2)
    upload(storage, "0/state", content)
    for name in "1234":
        storage.write(f"{name}/state", b"x")
    assert (storage.read("0/state"), storage.folders(""), len(storage.files(""))) == (content, [*"01234"], 5)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_an_empty_machine_resumes_exactly(request, scheme, tmp_path, undisturbed):
    root, large = f"{request.getfixturevalue(BUCKETS[scheme])}/runs", "+model.ballast=5000000"
    for machine, trouble, status in (("first", "step:4=SIGTERM", 75), ("second", "", 0)):
        (disk := tmp_path / machine).mkdir()
        with Lab(disk) as lab:
            launch = lab.train(large, f"run.root={root}", trouble=trouble, expect=status, env={"HOME": str(disk)})
        assert "Traceback" not in launch.output
    assert lab.run(root).attempts[1].proof == "exact"
    assert_same_run(lab.run(root), undisturbed(large))
