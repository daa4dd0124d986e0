import errno
import os
import random

import pytest

from expmgr.storage.direct_file import BUFFER_BYTES
from expmgr.storage.folder import Folder

CONTENT = random.Random(0).randbytes(6 * BUFFER_BYTES + 5000)


def write_in_pieces(folder, content):
    with Folder(folder).stream("big", size_hint=len(CONTENT)) as sink:
        for start in range(0, len(content), 3_000_001):
            sink.write(memoryview(content)[start : start + 3_000_001])


@pytest.mark.parametrize("size", [0, 100, BUFFER_BYTES, len(CONTENT)])
def test_a_large_file_is_whole_at_any_size(tmp_path, size):
    write_in_pieces(tmp_path, CONTENT[:size])
    assert (tmp_path / "big").read_bytes() == CONTENT[:size]


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOSPC])
def test_a_refused_alignment_is_worked_around_and_another_error_is_raised(tmp_path, monkeypatch, code):
    write, errors = os.write, [OSError(code, os.strerror(code))]

    def fail_once(descriptor, data):
        if errors and len(data) == BUFFER_BYTES:
            raise errors.pop()
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", fail_once)
    if code == errno.EINVAL:
        write_in_pieces(tmp_path, CONTENT)
        assert (tmp_path / "big").read_bytes() == CONTENT
    else:
        with pytest.raises(OSError, match="No space"):
            write_in_pieces(tmp_path, CONTENT)
        assert not list(tmp_path.iterdir())
    assert not errors
