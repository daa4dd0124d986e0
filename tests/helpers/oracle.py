"""The tests' own comparison of two states. It shares no code with the product, whose faults it could then share."""

import pickle
import struct

import numpy as np
import torch


def assert_identical(found, expected):
    """Bit for bit: -0.0 is not 0.0, and a NaN equals itself."""
    ours, theirs = dict(_flattened(found, "")), dict(_flattened(expected, ""))
    differing = [path for path in sorted(ours.keys() | theirs.keys()) if ours.get(path) != theirs.get(path)]
    assert not differing, f"{len(differing)} values differ, such as {differing[:5]}"


def _flattened(value, path):
    if isinstance(value, dict | list | tuple):
        yield path, len(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(item, f"{path}/{key!r}")
    elif isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        yield path, (value.dtype, tuple(value.shape), dense.view(torch.uint8).numpy().tobytes())
    elif isinstance(value, np.ndarray):
        yield path, (value.dtype, value.shape, value.tobytes())
    elif isinstance(value, float):
        yield path, struct.pack("d", value)
    else:
        yield path, pickle.dumps(value)
