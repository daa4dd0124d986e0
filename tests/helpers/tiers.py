"""Keeps a few cases of a long table in ``make test``, and leaves the rest to ``make test-all``."""

import pytest


def slow_except(names, *quick):
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
