"""Buckets that are mounted as folders. The folders are real, and the kernel's table of mounts is written here."""

import os
import re
from types import SimpleNamespace

import pytest

from expmgr.storage import mounts, open_storage


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Enter a mount in the table, on top of those before it, and return its mount point."""
    table, device = tmp_path / "mountinfo", tmp_path.stat().st_dev
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", table)

    def add(kind, source, inside="/", at="my mount"):
        (point := tmp_path / at).mkdir(exist_ok=True)
        spelt = str(point).replace(" ", r"\040")
        with table.open("a") as file:
            file.write(f"7 1 {os.major(device)}:{os.minor(device)} {inside} {spelt} rw shared:3 - {kind} {source} rw\n")
        return point

    return add


@pytest.mark.parametrize(
    ("kind", "source", "inside", "address"),
    [
        ("fuse.gcsfuse", "models", "/", "gs://models"),
        ("fuse.gcsfuse", "models", "/team/a", "gs://models/team/a"),
        ("fuse.gcsfuse", "gcsfuse", "/models/team", "gs://models/team"),
        ("fuse.s3fs", "s3fs", "/", "s3://BUCKET"),
        ("fuse", "mountpoint-s3", "/", "s3://BUCKET"),
        ("fuse", "blobfuse2", "/", "az://BUCKET"),
    ],
)
def test_the_refusal_gives_the_address(mount, tmp_path, kind, source, inside, address):
    point = mount(kind, source, inside)
    (tmp_path / "link").symlink_to(point)
    for root in (point / "not/yet/made", tmp_path / "link/runs"):
        with pytest.raises(OSError, match=re.escape(f"write {address} in place of {point},")):
            open_storage(root).check_writable()
    assert os.listdir(point) == []


def test_a_mount_of_all_buckets_names_the_one_that_is_meant(mount):
    (bucket := mount("fuse.gcsfuse", "gcsfuse") / "models").mkdir()
    with pytest.raises(OSError, match=re.escape(f"write gs://models in place of {bucket},")):
        open_storage(bucket / "runs").check_writable()


def test_gkes_mount_is_known_by_its_capacity(mount, monkeypatch):
    root = open_storage(mount("fuse", "models"))
    root.check_writable()
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_blocks=1 << 33, f_files=1 << 50))
    with pytest.raises(OSError, match="write gs://models in place of"):
        root.check_writable()


def test_other_mounts_beside_and_inside_a_bucket_pass(mount):
    bucket = mount("fuse.gcsfuse", "models", at="data")
    with pytest.raises(OSError, match="gcsfuse"):
        open_storage(bucket).check_writable()
    for point in (mount("nfs4", "gcsfuse", at="data2"), mount("fuse.juicefs", "JuiceFS:a", at="data/scratch")):
        open_storage(point / "runs").check_writable()
