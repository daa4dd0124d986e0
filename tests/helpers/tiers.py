"""Which tests run where."""

import pytest


def slow_except(names, *quick):
    """Keeps a few cases of a long table in ``make test``, and leaves the rest to ``make test-all``."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def needs_fsdp2():
    """torch 2.6 runs it only on a GPU."""
    import torch

    if not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
