"""Mounts that are not a local disk. The files are real, and the client's faults are put into the system calls."""

import builtins
import errno
import multiprocessing
import os
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from expmgr.errors import TakenOverError
from expmgr.runs import ownership
from expmgr.runs.format.digests import digest_file
from expmgr.runs.format.records import Owner
from expmgr.storage import nfs, open_storage
from tests.helpers.scripted_runs import ScriptedRun
from tests.helpers.servers import eventually


@pytest.fixture
def storage(tmp_path):
    return open_storage(tmp_path)


def fail(monkeypatch, holder, name, code, times=float("inf"), after=False):
    """Have the next calls fail, ``after`` doing their work or in its place. Returns the failed calls."""
    real, failed = getattr(holder, name), []

    def failing(*arguments, **options):
        if len(failed) >= times:
            return real(*arguments, **options)
        failed.append(arguments)
        if after:
            real(*arguments, **options)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(holder, name, failing)
    return failed


class AbsenceCache:
    """A name that was once missing stays so. If ``listing_clears``, only until its folder is listed, as on NFS."""

    def __init__(self, monkeypatch, listing_clears):
        self.absent, self._lstat = set(), os.lstat
        for holder, name in ((builtins, "open"), *((os, n) for n in ("open", "stat", "lstat", "listdir", "scandir"))):
            clears = listing_clears and name in ("listdir", "scandir")
            monkeypatch.setattr(holder, name, self._cached(getattr(holder, name), clears))

    def _cached(self, real, clears):
        def call(path, *arguments, **options):
            if isinstance(path, str | Path) and threading.current_thread() is threading.main_thread():
                for part in (*reversed(Path(path).parents), Path(path)):
                    try:
                        self._lstat("" if part in self.absent else part)
                    except FileNotFoundError:
                        self.absent.add(part)
                        raise
                if clears:
                    self.absent -= {name for name in self.absent if name.parent == Path(path)}
            return real(path, *arguments, **options)

        return call


def on_another_host(action):
    (host := threading.Thread(target=action)).start()
    host.join()


@pytest.mark.parametrize("call", ["open", "stat", "scandir", "listdir", "fsync", "replace", "link", "unlink"])
def test_a_stale_handle_is_retried(storage, monkeypatch, call):
    storage.write("a/old", b"old")
    failed = fail(monkeypatch, os, call, errno.ESTALE, times=2)
    assert (storage.size("a/old"), storage.read("a/old"), storage.exists("a/old")) == (3, b"old", True)
    storage.delete("a/old")
    storage.write("a/written", b"1")
    storage.create("a/created", b"22")
    assert storage.files("a") == {"written": 1, "created": 2}
    assert len(failed) == 2


def test_a_digest_survives_a_stale_handle(tmp_path, monkeypatch):
    (tmp_path / "state").write_bytes(b"weights")
    expected, failed = digest_file(tmp_path / "state"), fail(monkeypatch, Path, "open", errno.ESTALE, times=2)
    assert digest_file(tmp_path / "state") == expected and len(failed) == 2


def test_a_handle_that_stays_stale_is_an_error_by_the_deadline_and_never_an_absence(storage, monkeypatch):
    monkeypatch.setattr(nfs, "_STALE_SECONDS", 1e9)
    fail(monkeypatch, os, "scandir", errno.ESTALE)
    child = storage.child("run")
    storage.give_up_at(time.time() + 0.05)
    with pytest.raises(OSError, match="Stale file handle"):
        child.folders("checkpoints")


def test_a_log_writes_again_what_a_stale_handle_lost(storage, tmp_path, monkeypatch):
    path = tmp_path / "log/000001.txt"
    with closing(storage.open_log("log", ".txt")) as log:
        log.append(b"one\n")
        log.sync()
        log.append(b"two\nthree\n")
        eventually(lambda: path.stat().st_size == 14, "the lines")
        os.truncate(path, 6)
        fail(monkeypatch, os, "fsync", errno.ESTALE, times=1)
        log.sync()
    assert path.read_bytes() == b"one\ntwo\nthree\n"


def test_a_claim_whose_reply_was_lost_is_still_won(storage, monkeypatch):
    fail(monkeypatch, os, "link", errno.EEXIST, times=1, after=True)
    assert [ownership.try_claim(storage, 1, Owner(0.0, "host", pid)) for pid in (1, 2)] == [True, False]


@pytest.mark.parametrize("listing_clears", [True, False])
def test_a_stale_owner_is_fenced_though_absence_is_cached(tmp_path, monkeypatch, listing_clears):
    run = ScriptedRun(tmp_path)
    stale = run.launch().train(10).save()
    AbsenceCache(monkeypatch, listing_clears)
    stale.writer.check_still_owner()
    on_another_host(lambda: ownership.try_claim(run.spec.storage, 2, Owner(0.0, "other", 1)))
    with pytest.raises(TakenOverError, match="Attempt 2 has taken"):
        stale.writer.check_still_owner()
    stale.vanish()


def test_a_new_owner_sees_a_manifest_that_it_once_found_missing(storage, monkeypatch):
    AbsenceCache(monkeypatch, listing_clears=True)
    assert not os.path.exists(f"{storage.url}/checkpoints/one/manifest.json")
    on_another_host(lambda: storage.write("checkpoints/one/manifest.json", b"{}"))
    assert not os.path.exists(f"{storage.url}/checkpoints")
    assert storage.read("checkpoints/one/manifest.json") == b"{}"


def test_a_file_that_is_listed_is_never_called_absent(storage, monkeypatch):
    AbsenceCache(monkeypatch, listing_clears=False)
    assert storage.size("manifest.json") is None
    on_another_host(lambda: storage.write("manifest.json", b"{}"))
    storage.give_up_at(time.time())
    with pytest.raises(OSError, match="listed, but cannot be opened"):
        storage.read("manifest.json")


def test_a_dangling_link_is_absent(storage, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    assert (storage.size("link"), storage.size("link/below"), storage.files("link")) == (None, None, {})


@pytest.mark.parametrize(
    ("lacks", "ability"),
    [(["link", "replace"], "rename or link"), (["replace"], "rename a file over"), (["fsync"], "append to")],
)
def test_a_mount_that_cannot_hold_the_protocol_is_refused(storage, tmp_path, monkeypatch, lacks, ability):
    for call in lacks:
        fail(monkeypatch, os, call, errno.ENOSYS)
    with pytest.raises(OSError, match=rf"{tmp_path} cannot {ability}.*s3://"):
        storage.child("not/yet/made").check_writable()
    assert os.listdir(tmp_path) == []


def test_a_mount_that_lets_two_creators_win_is_refused(storage, monkeypatch):
    monkeypatch.setattr(os, "link", os.replace)
    with pytest.raises(OSError, match="cannot create a file only if it is absent"):
        storage.check_writable()


@pytest.mark.parametrize(("call", "code"), [("link", errno.EPERM), ("fsync", errno.ENOSPC)])
def test_a_mount_without_links_or_room_passes(storage, tmp_path, monkeypatch, call, code):
    failed = fail(monkeypatch, os, call, code)
    storage.check_writable()
    assert failed and os.listdir(tmp_path) == []


def test_appending_goes_on_while_the_disk_hangs(storage, monkeypatch):
    write, hanging, healed = os.write, threading.Event(), threading.Event()

    def hang(descriptor, data):
        hanging.set()
        assert healed.wait(60)
        return write(descriptor, data)

    lines = [b"%d\n" % number for number in range(1000)]
    with closing(storage.open_log("log", ".txt")) as log:
        monkeypatch.setattr(os, "write", hang)
        for line in lines:
            log.append(line)
            assert hanging.wait(60)
        assert storage.read("log/000001.txt") == b""
        healed.set()
        log.sync()
    assert storage.read("log/000001.txt") == b"".join(lines)


def test_a_forked_worker_logs_its_own_lines(storage):
    with closing(storage.open_log("log", ".txt")) as log:
        log.append(b"parent\n")
        (worker := multiprocessing.get_context("fork").Process(target=log.append, args=[b"worker\n"])).start()
        worker.join()
    assert sorted(storage.read("log/000001.txt").split()) == [b"parent", b"worker"]
