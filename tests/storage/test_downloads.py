import multiprocessing
import os
import signal
import tempfile

import pytest

from expmgr.storage import downloads

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def downloading(tmp_path, monkeypatch):
    """Another process, in the middle of a download."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    began = FORK.Event()

    def download():
        with downloads.download_folder() as folder:
            (folder / "state.ckpt").write_bytes(b"weights")
            began.set()
            signal.pause()

    (process := FORK.Process(target=download)).start()
    assert began.wait(60)
    yield process
    process.kill()
    process.join()


def left_by_a_download(tmp_path):
    with downloads.download_folder():
        return len(list(tmp_path.rglob("state.ckpt")))


def test_a_download_is_cleared_once_its_process_is_dead_and_no_sooner(tmp_path, downloading):
    (tmp_path / "expmgr-download-notes").mkdir()
    with downloads.download_folder() as own:
        (own / "state.ckpt").touch()
        assert left_by_a_download(tmp_path) == 2
        downloading.kill()
        downloading.join()
        assert left_by_a_download(tmp_path) == 1
    assert os.listdir(tmp_path) == ["expmgr-download-notes"]


def test_another_machines_download_stays_since_its_lock_may_not_show_here(tmp_path, downloading, monkeypatch):
    downloading.kill()
    downloading.join()
    monkeypatch.setattr(downloads, "_machine_names", lambda: ["another", "machine"])
    assert left_by_a_download(tmp_path) == 1
