"""A taste of ``make soak``: each front end, on one rank and two, in a folder and in a bucket."""

import pytest

from tests.helpers.soak import Soak


@pytest.mark.usefixtures("bucket_url")
@pytest.mark.parametrize("seed", [0, 3, 7, 8])
def test_every_run_ends_bit_identical(tmp_path, s3_server, seed):
    assert Soak(tmp_path, s3_server).survive(seed, faults=3).total() == 3
