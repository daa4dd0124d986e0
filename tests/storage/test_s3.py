"""A bucket's own troubles: limits, bad settings, and a network that fails."""

import asyncio
import os
import random
import resource
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from expmgr.errors import ExpmgrError
from expmgr.storage import Storage, open_storage
from expmgr.storage.buckets import client, connection
from expmgr.storage.buckets.s3 import S3
from expmgr.storage.buckets.transfer import part_size
from tests.helpers.faulty_proxy import TRANSIENT, faulty_proxy
from tests.helpers.harness import REPOSITORY
from tests.helpers.servers import eventually, free_port, require

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40
TWO_PARTS = random.Random(0).randbytes(17 * MIB)

OPERATIONS = {
    "check_writable": lambda storage: storage.check_writable(),
    "read": lambda storage: storage.read("a"),
    "exists": lambda storage: storage.exists("a"),
    "size": lambda storage: storage.size("a"),
    "files": lambda storage: storage.files(""),
    "folders": lambda storage: storage.folders(""),
    "write": lambda storage: storage.write("a", b"x"),
    "create": lambda storage: storage.create("a", b"x"),
    "stream": lambda storage: upload(storage, "a"),
    "local_copy": lambda storage: fetch(storage, "a", 1),
    "delete": lambda storage: storage.delete("a"),
}


@pytest.fixture
def proxy(s3_server, bucket_url, monkeypatch):
    with faulty_proxy(s3_server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def bucket(bucket_url) -> Storage:
    return open_storage(bucket_url)


def upload(storage: Storage, key: str, content: bytes = TWO_PARTS) -> None:
    with storage.stream(key) as sink:
        sink.write(content)


def fetch(storage: Storage, key: str, size: int) -> bytes:
    with storage.local_copy("", {key: size}, lambda _: None) as folder:
        return (folder / key).read_bytes()


def test_botocore_is_imported_only_for_a_bucket():
    code = "import sys, expmgr.storage as s; s.open_storage('runs'); assert not {'s3fs', 'botocore'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "url", ["s3://", "s3:///runs", "s3://key:hunter2@bucket/runs", "s3://host:9000/b", "s3://b/../c"]
)
def test_a_malformed_location_is_refused_without_showing_a_password(url):
    with pytest.raises(ExpmgrError, match="s3://") as refusal:
        open_storage(url)
    assert "hunter2" not in str(refusal.value)


def test_an_express_bucket_is_refused_by_its_name():
    with pytest.raises(ExpmgrError, match="S3 Express"):
        open_storage("s3://fast--usw2-az1--x-s3/runs")


def test_no_request_waits_for_100_continue(bucket, proxy):
    upload(bucket, "state")
    assert proxy.requests and not proxy.expecting


def test_a_proxys_password_is_not_shown(bucket, proxy, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_CONTACT_SECONDS", 0)
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY", raising=False)
    for port, scheme in ((free_port(), "http"), (proxy.server_port, "https")):  # the second refuses to tunnel
        monkeypatch.setenv(f"{scheme}_proxy", f"http://me:hunter2@127.0.0.1:{port}")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"{scheme}://127.0.0.1:{free_port()}")
        with pytest.raises(OSError, match=str(port)) as failure:
            bucket.read("a")
        assert "hunter2" not in "".join(traceback.format_exception(failure.value))


def test_slashes_do_not_make_another_location():
    assert open_storage("s3://bucket//a/b/").child("c").url == "s3://bucket/a/b/c"
    assert open_storage("s3://bucket/").url == "s3://bucket"


@pytest.mark.parametrize("hint", [0, 1, GIB, 200 * GIB, 5 * TIB])
def test_parts_stay_within_s3s_limits_whatever_the_hint(hint):
    sizes = [part_size(number, hint) for number in range(1, 10_001)]
    assert min(sizes) >= 5 * MIB and max(sizes) <= 5 * GIB
    assert sum(sizes) >= 5 * TIB
    assert sum(sizes[:5000]) >= hint and len(set(sizes[:5000])) == 1


def test_listings_go_past_the_first_page(bucket):
    names = [f"{number:04d}" for number in range(1005)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: bucket.write(f"{name}/f", b"x"), names))
    assert bucket.folders("") == names
    assert bucket.files("") == {f"{name}/f": 1 for name in names}


def test_a_consoles_folder_objects_are_not_files(s3_server, bucket):
    s3_server.client.put_object(Bucket=bucket.url.removeprefix("s3://"), Key="made/")
    assert (bucket.files(""), bucket.files("made"), bucket.folders("")) == ({}, {}, ["made"])


def test_a_save_takes_bounded_memory_and_no_disk(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    bucket.check_writable()
    tracemalloc.start()
    try:
        with bucket.stream("state") as sink:
            for number in range(300):
                sink.write(bytes([number % 256]) * MIB)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 256e6
    advanced = []
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with bucket.local_copy("", {"state": 300 * MIB}, advanced.append) as folder, open(folder / "state", "rb") as file:
        assert all(file.read(MIB) == bytes([number % 256]) * MIB for number in range(300))
    assert sum(advanced) == 300 * MIB
    assert not list(tmp_path.iterdir())


def test_no_room_for_the_local_copy_names_tmpdir(bucket):
    upload(bucket, "state")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, limits[1]))
    try:
        with pytest.raises(OSError, match=r"no room .* TMPDIR"):
            fetch(bucket, "state", len(TWO_PARTS))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_local_copy_of_a_missing_or_shorter_file_fails(bucket):
    with pytest.raises(FileNotFoundError):
        fetch(bucket, "state", 10)
    bucket.write("state", b"short")
    with pytest.raises(OSError, match="changed its size"):
        fetch(bucket, "state", 10)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_missing_bucket_is_never_a_missing_file(bucket_url, operation):
    with pytest.raises(OSError, match=r"there is no bucket test-\w+-typo at http://127.0.0.1") as failure:
        OPERATIONS[operation](open_storage(f"{bucket_url}-typo/runs"))
    assert type(failure.value) is OSError


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_named(bucket, monkeypatch, variable):
    require("minio")  # moto takes any
    monkeypatch.setenv(variable, "wrong-value")
    for operation in OPERATIONS.values():
        with pytest.raises(PermissionError, match=r"rejects the AWS credentials.*AWS_ACCESS_KEY_ID"):
            operation(bucket)


def test_missing_credentials_and_a_missing_profile_are_named(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(PermissionError, match="no AWS credentials"):
        bucket.check_writable()
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(OSError, match=r"\(typo\) could not be found"):
        bucket.check_writable()


def test_an_endpoint_that_is_down_or_malformed_is_named(bucket, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_CONTACT_SECONDS", 0)
    for endpoint in (f"http://127.0.0.1:{free_port()}", "127.0.0.1:9"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(OSError, match=f"{endpoint}.*AWS_ENDPOINT_URL"):
            bucket.files("")


def test_a_web_page_is_not_an_empty_listing(bucket, proxy):
    proxy.inject("web page")
    with pytest.raises(OSError, match="not an S3 listing"):
        bucket.folders("")


def test_a_store_that_ignores_conditions_is_refused(bucket, proxy):
    proxy.inject("agree", "^PUT")
    with pytest.raises(OSError, match="ignores create-only writes"):
        bucket.check_writable()


def test_a_refusal_is_not_retried(bucket, proxy):
    denied = proxy.inject("deny", "^PUT")
    with pytest.raises(PermissionError, match=r"AccessDenied.*policy"):
        bucket.check_writable()
    assert denied.hits == 1


@pytest.mark.parametrize("kind", TRANSIENT)
def test_every_request_survives_a_passing_fault(s3_server, bucket, proxy, kind):
    requests = ["PUT .*small", "PUT .*owner", "PUT .*partial", r"POST .*\?uploads", "partNumber=1", "partNumber=2"]
    requests += ["POST .*uploadId", r"GET .*\?uploads", "list-type", "GET .*/small", "GET .*/state", "DELETE .*small"]
    faults = [proxy.inject(kind, pattern, times=1) for pattern in requests]
    generator = random.getstate()
    bucket.write("small", b"0123456789")
    bucket.create("owner", b"me")
    upload(bucket, "state")
    assert bucket.files("") == {"small": 10, "owner": 2, "state": len(TWO_PARTS)}
    assert bucket.read("small", 2) == b"23456789"
    assert fetch(bucket, "state", len(TWO_PARTS)) == TWO_PARTS
    bucket.delete("small")
    assert random.getstate() == generator, "training draws from it too"
    assert [fault.pattern for fault in faults if not fault.hits] == []
    assert s3_server.keys(bucket.url) == ["owner", "state"]
    assert s3_server.unfinished_uploads(f"{bucket.url}/state") == []


def test_a_retried_create_still_loses_to_another(bucket, proxy):
    bucket.create("owner", b"same")
    proxy.inject("lose reply", "^PUT", times=1)
    with pytest.raises(FileExistsError):
        bucket.create("owner", b"same")


def test_a_stalled_part_is_sent_again_within_the_grace(bucket, proxy):
    stall = proxy.inject("stall", "partNumber=1", times=1)
    bucket.give_up_at(time.time() + 20)
    upload(bucket, "state")
    assert stall.hits == 1
    assert fetch(bucket, "state", len(TWO_PARTS)) == TWO_PARTS


@pytest.mark.parametrize("kind", ["throttle", "stall"])
def test_a_deadline_ends_a_save_that_is_already_under_way(s3_server, bucket, proxy, monkeypatch, kind):
    monkeypatch.setattr(client, "_OUTAGE_SECONDS", 1e9)
    monkeypatch.setattr(client, "_STALL_SECONDS", 1e9)
    fault = proxy.inject(kind, "partNumber=1")
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(upload, bucket.child("checkpoints"), "state")
        assert fault.struck.wait(60)
        bucket.give_up_at(time.time() + 0.5)
        with pytest.raises(OSError, match="grace period ran out"):
            saving.result(60)
    sent = len(proxy.requests)
    with pytest.raises(OSError, match="grace period ran out"):
        bucket.write("more", b"x")
    assert len(proxy.requests) == sent

    next_attempt = open_storage(bucket.url)
    assert next_attempt.files("") == {}
    assert len(s3_server.unfinished_uploads(f"{bucket.url}/checkpoints/state")) == 1
    next_attempt.clear_partial("checkpoints")
    assert s3_server.unfinished_uploads(f"{bucket.url}/checkpoints/state") == s3_server.keys(bucket.url) == []


def test_a_completion_that_sends_whitespace_is_not_cut_short(bucket, proxy, monkeypatch):
    fault, second = proxy.inject("whitespace", "POST .*uploadId", times=1), proxy.inject("stall", "POST .*uploadId")
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(upload, bucket, "state")
        eventually(lambda: proxy.spaces_sent, "the reply to begin")
        with monkeypatch.context() as impatient:
            impatient.setattr(client, "_STALL_SECONDS", 1)
            assert second.struck.wait(60)
        proxy.finish.set()
        saving.result(60)
    assert fault.hits == 1
    assert bucket.files("") == {"state": len(TWO_PARTS)}


@pytest.mark.parametrize(("first", "second"), [("slow", "stall"), ("stall", "slow")])
def test_a_silent_completion_is_asked_for_again_and_either_answer_counts(bucket, proxy, monkeypatch, first, second):
    faults = proxy.inject(first, "POST .*uploadId", times=1), proxy.inject(second, "POST .*uploadId")
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(upload, bucket, "state")
        assert faults[0].struck.wait(60)
        with monkeypatch.context() as impatient:
            impatient.setattr(client, "_STALL_SECONDS", 0)
            assert faults[1].struck.wait(60)
        proxy.finish.set()
        saving.result(60)
    assert faults[1].hits == 1
    assert bucket.files("") == {"state": len(TWO_PARTS)}


def test_the_deadline_ends_a_silent_completion(bucket, proxy, monkeypatch):
    fault = proxy.inject("stall", "POST .*uploadId")
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(upload, bucket, "state")
        assert fault.struck.wait(60)
        monkeypatch.setattr(client, "_HURRIED_STALL_SECONDS", 0)
        bucket.give_up_at(time.time())
        with pytest.raises(OSError, match="grace period ran out"):
            saving.result(60)


def test_the_deadline_ends_a_wait_for_credentials(bucket, monkeypatch):
    monkeypatch.setattr(S3, "__init__", lambda *_, **__: threading.Event().wait())
    monkeypatch.setattr(client, "_HURRIED_STALL_SECONDS", 0)
    bucket.give_up_at(time.time())
    with pytest.raises(OSError, match="grace period ran out"):
        bucket.read("a")


def test_a_healthy_save_goes_on_past_the_deadline(bucket):
    bucket.give_up_at(time.time() - 1)
    bucket.write("state", b"late")
    assert bucket.read("state") == b"late"


def test_an_outage_with_no_deadline_ends_too_and_the_upload_is_aborted(s3_server, bucket, proxy, monkeypatch):
    monkeypatch.setattr(client, "_OUTAGE_SECONDS", 0)
    fault = proxy.inject("500", "partNumber=2")
    with pytest.raises(OSError, match=r"keeps failing.*InternalError"):
        upload(bucket, "state")
    assert fault.hits == 3
    assert s3_server.unfinished_uploads(f"{bucket.url}/state") == s3_server.keys(bucket.url) == []


def test_an_upload_that_a_later_attempt_cleared_never_appears(bucket, monkeypatch):
    monkeypatch.setattr(client, "_OUTAGE_SECONDS", 0)  # moto answers 500 where S3 says NoSuchUpload
    with pytest.raises(OSError), bucket.stream("state") as sink:
        sink.write(TWO_PARTS)
        open_storage(bucket.url).clear_partial("")
    assert bucket.files("") == {}


def test_a_save_needs_no_right_to_list_uploads(bucket, proxy, caplog):
    proxy.inject("deny", r"GET .*\?uploads")
    upload(bucket, "state")
    assert bucket.files("") == {"state": len(TWO_PARTS)}
    assert "Unfinished uploads cannot be cleared" in caplog.text


def test_a_segment_never_changes_and_append_never_waits(bucket, proxy, monkeypatch):
    monkeypatch.setattr(client, "_OUTAGE_SECONDS", 0)
    log = bucket.open_log("log", ".txt")
    log.append(b"one\n")
    assert proxy.requests == []
    proxy.inject("lose reply", "^PUT")
    with pytest.raises(OSError):
        log.sync()
    assert bucket.read("log/000001.txt") == b"one\n"

    proxy.heal()
    stall = proxy.inject("stall", "^PUT", times=1)
    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(log.sync)
        assert stall.struck.wait(60)
        log.append(b"two\n")
        assert not syncing.done()
        proxy.closing.set()
        syncing.result()
    assert {name: bucket.read(f"log/{name}") for name in bucket.files("log")} == {
        "000001.txt": b"one\n",
        "000002.txt": b"two\n",
    }


def test_a_process_that_used_a_bucket_leaves_quietly(bucket_url):
    code = "import sys, expmgr.storage as s; s.open_storage(sys.argv[1]).check_writable()"
    done = subprocess.run([sys.executable, "-c", code, bucket_url], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_lightning_loads_from_a_bucket(lab, bucket_url):
    lab.train(f"run.root={bucket_url}", expect=0)
    script = f"""
import expmgr
from tests.helpers import tiny
path = expmgr.open_run("{lab.run(bucket_url).path}").latest_checkpoint.path
print("lr", tiny.Model.load_from_checkpoint(path).hparams.lr)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=REPOSITORY)
    assert done.stdout == "lr 0.01\n", done.stderr


def test_tls_is_checked_against_the_bundle(tmp_path, bucket_url, s3_server, monkeypatch):
    from werkzeug.serving import make_ssl_devcert

    certificate, key = make_ssl_devcert(str(tmp_path / "tls"), host="localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    async def relay(reader, writer):
        async def copy(source, sink):
            with closing(sink):
                while data := await source.read(1 << 16):
                    sink.write(data)
                    await sink.drain()

        replies, requests = await asyncio.open_connection("127.0.0.1", s3_server.port)
        await asyncio.gather(copy(reader, requests), copy(replies, writer), return_exceptions=True)

    loop = connection.event_loop()
    server = asyncio.run_coroutine_threadsafe(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context), loop).result()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://localhost:{server.sockets[0].getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "localhost")
    monkeypatch.setattr(client, "_FIRST_CONTACT_SECONDS", 0)
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        open_storage(bucket_url).write("file", b"x")
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
    storage, data = open_storage(bucket_url), os.urandom(20 << 20)
    with storage.stream("a file+é") as sink:
        sink.write(data)
    assert storage.read("a file+é") == data
    loop.call_soon_threadsafe(server.close)
