"""What a folder and a bucket must both do."""

import mmap
import multiprocessing
import os
import pickle
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from expmgr.errors import ExpmgrError
from expmgr.storage import Storage, open_storage

MIB = 1 << 20
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def storage(any_root: str) -> Storage:
    return open_storage(any_root)


def whole_log(storage: Storage, folder: str) -> bytes:
    return b"".join(storage.read(f"{folder}/{name}") for name in sorted(storage.files(folder)))


def test_an_unused_location_is_empty(storage):
    storage.check_writable()
    assert (storage.files(""), storage.folders(""), storage.size("a"), storage.exists("a")) == ({}, [], None, False)
    with pytest.raises(FileNotFoundError):
        storage.read("a")
    storage.delete("a")
    storage.clear_partial("")


def test_a_write_replaces_and_is_seen_from_elsewhere_at_once(storage):
    other = open_storage(storage.url)
    for content in (b"the first", b"second", b""):
        storage.write("a/b", content)
        assert other.exists("a/b")
        assert (other.read("a/b"), other.size("a/b"), other.files("a")) == (content, len(content), {"b": len(content)})


def test_a_listing_starts_after_a_key(storage):
    for key in ("log/1", "log/2", "log/3"):
        storage.write(key, b"x")
    assert storage.files("log", "2") == {"3": 1}


def test_read_from_an_offset(storage):
    storage.write("a", b"0123456789")
    assert [storage.read("a", start) for start in (0, 4, 9)] == [b"0123456789", b"456789", b"9"]


def test_listings_stop_at_the_folder_and_not_at_a_common_beginning(storage):
    for key in ("run/a", "run/deep/er/b", "run/deep.txt", "run2/c", "run.json"):
        storage.write(key, b"xy")
    assert storage.files("run") == {"a": 2, "deep/er/b": 2, "deep.txt": 2}
    assert (storage.folders(""), storage.folders("run")) == (["run", "run2"], ["deep"])
    assert storage.child("run").child("deep").files("") == {"er/b": 2}
    assert storage.size("run") is storage.size("run.js") is None
    assert (storage.files("run.json"), storage.folders("run.json")) == ({}, [])
    for key in ("run", "run.json/below"):
        with pytest.raises(FileNotFoundError):
            storage.read(key)


@pytest.mark.parametrize("name", ["with space", "lr=1e-3,b+c", "ünï-語", "[*]?", "50%25#&", "a?versionId=1"])
def test_names_are_only_text(storage, name):
    storage.write(f"{name}/{name}", b"x")
    assert (storage.folders(""), storage.files(name)) == ([name], {name: 1})
    assert open_storage(storage.child(name).url).read(name) == b"x"


def test_delete_takes_emptied_folders_along(storage):
    storage.write("a/b/c", b"x")
    storage.write("a/d", b"x")
    storage.delete("a/b/c")
    assert (storage.folders("a"), storage.files("")) == ([], {"a/d": 1})


def test_of_racing_creators_one_wins(storage):
    start = threading.Barrier(8)

    def wins(racer: int) -> bool:
        start.wait()
        try:
            storage.create("owner", b"%d" % racer)
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(wins, range(8)))
    assert won.count(True) == 1
    assert storage.read("owner") == b"%d" % won.index(True)


def test_create_loses_even_to_equal_content(storage):
    storage.create("owner", b"same")
    with pytest.raises(FileExistsError):
        storage.create("owner", b"same")


@pytest.mark.parametrize("size", [0, 5, 16 * MIB, 32 * MIB + 1])
def test_a_stream_appears_at_its_end_and_whole(storage, size):
    content, reused = random.Random(size).randbytes(size), bytearray(3 * MIB)
    with storage.stream("c/state", size_hint=7) as sink:
        for start in range(0, size, len(reused)):
            chunk = content[start : start + len(reused)]
            reused[: len(chunk)] = chunk
            sink.write(memoryview(reused)[: len(chunk)])
        assert storage.files("") == {}
    assert storage.files("") == {"c/state": size}
    with storage.local_copy("c", {"state": size}, lambda _: None) as folder:
        assert (folder / "state").read_bytes() == content
    storage.delete("c/state")
    assert storage.folders("") == []


@pytest.mark.parametrize("size", [5, 17 * MIB])
def test_a_stream_that_fails_leaves_what_was_there(storage, size):
    storage.write("state", b"old")
    for key in ("state", "new/state"):
        with pytest.raises(KeyboardInterrupt), storage.stream(key) as sink:
            sink.write(bytes(size))
            raise KeyboardInterrupt
    assert (storage.files(""), storage.folders(""), storage.read("state")) == ({"state": 3}, [], b"old")


def test_a_killed_writer_leaves_no_file_and_its_remains_can_be_cleared(storage):
    def die_writing() -> None:
        with storage.stream("checkpoints/one/state") as sink:
            sink.write(bytes(17 * MIB))
            os.kill(os.getpid(), signal.SIGKILL)

    storage.write("checkpoints/.mine", b"x")
    (writer := FORK.Process(target=die_writing)).start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert (storage.files("checkpoints"), storage.folders("checkpoints")) == ({".mine": 1}, ["one"])
    storage.clear_partial("checkpoints")
    assert (storage.files("checkpoints"), storage.folders("checkpoints")) == ({".mine": 1}, [])


def test_a_local_copy_holds_shards_and_a_mapping_outlives_it(storage):
    shards = {"state/0": b"first", "state/1": b"", "state/.metadata": b"third"}
    for name, content in shards.items():
        storage.write(f"c/{name}", content)
    with storage.local_copy("c", storage.files("c"), lambda _: None) as folder:
        assert {name: (folder / name).read_bytes() for name in shards} == shards
        with (folder / "state/0").open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    assert mapped[:] == b"first"


def test_a_log_keeps_each_threads_lines_whole_and_in_order(storage):
    def write_lines(thread: int) -> None:
        for number in range(50):
            log.append(b"%d %d\n" % (thread, number))
            if number % 17 == 0:
                log.sync()

    with closing(storage.open_log("log", ".txt")) as log:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write_lines, range(4)))
        log.sync()
        segments = storage.files("log")
        log.sync()
    assert storage.files("log") == segments
    assert sorted(segments) == [f"{number:06d}.txt" for number in range(1, len(segments) + 1)]
    assert all(storage.read(f"log/{name}").endswith(b"\n") for name in segments)
    lines = [tuple(map(int, line.split())) for line in whole_log(storage, "log").splitlines()]
    assert sorted(lines, key=lambda line: line[0]) == [(thread, n) for thread in range(4) for n in range(50)]


def test_a_reopened_log_goes_on(storage):
    for line in (b"one\n", b"two\n"):
        with closing(storage.open_log("log", ".txt")) as log:
            log.append(line)
            log.sync()
    assert whole_log(storage, "log") == b"one\ntwo\n"


def test_storage_works_on_both_sides_of_a_fork_and_after_pickling(storage):
    storage.write("before", b"x")
    (child := FORK.Process(target=storage.write, args=["child", b"x"])).start()
    child.join()
    storage.write("after", b"x")
    assert set(pickle.loads(pickle.dumps(storage)).files("")) == {"before", "child", "after"}


def test_other_schemes_are_refused():
    with pytest.raises(ExpmgrError, match="ftp:// is not supported"):
        open_storage("ftp://bucket/runs")
