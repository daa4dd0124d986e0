"""Looking inside a user's dataset or sampler, without asking it for anything."""

import random
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from expmgr.state.randomness import GENERATOR_TYPES, digest_generators

_MOST_OBJECTS = 5_000
_MOST_ITEMS = 200
# Larger arrays, which may be mapped files, are sampled at this many places.
_HASHED_WHOLE_BYTES = 64 << 20
_SAMPLED_VALUES = 256
_CONTAINERS = (list, tuple, deque, dict)
_OPAQUE = (str, bytes, float, type, ModuleType, FunctionType)
# Lightning's wrapper for custom samplers keeps the last epoch's order here, and draws it anew each time.
_CACHES = {"_sampler_list"}


def is_stateful(item: Any) -> bool:
    return callable(getattr(item, "state_dict", None)) and callable(getattr(item, "load_state_dict", None))


def owned_generators(*roots: Any, skip: Any = None) -> list[Any]:
    found = (item for item in _reachable(roots, skip) if isinstance(item, GENERATOR_TYPES))
    return [item for item in found if item is not torch.default_generator and not isinstance(item, random.SystemRandom)]


def digest_memory(root: Any, *, skip: Any = None, generators: bool = False) -> int:
    """Differs once an object has remembered something of its passes: a counter, a list shuffled in place."""
    digest = xxhash.xxh3_64()
    for item in _reachable([root], skip):
        if isinstance(item, int | np.integer):
            digest.update(repr(item).encode())
        elif isinstance(item, list | deque):
            digest.update(repr([value for value in item if isinstance(value, int | str | np.integer)]).encode())
        elif isinstance(item, torch.Tensor | np.ndarray):
            digest.update(_content(item))
        elif generators and isinstance(item, GENERATOR_TYPES) and not isinstance(item, random.SystemRandom):
            digest.update(repr(digest_generators([item])).encode())
    return digest.intdigest() >> 1


def digest_arrays(dataset: Any) -> int:
    """Differs when the data that a dataset holds in tensors and arrays does."""
    digest = xxhash.xxh3_64()
    for item in _reachable([dataset], None):
        if isinstance(item, torch.Tensor | np.ndarray):
            digest.update(_content(item))
    return digest.intdigest() >> 1


def _reachable(roots: Any, skip: Any) -> Iterator[Any]:
    """Bounded, in an order that is the same in every process. Objects come before the rows of data in containers."""
    objects, containers, seen = deque(roots), deque[Any](), {id(skip)}
    while (objects or containers) and len(seen) < _MOST_OBJECTS:
        item = (objects or containers).popleft()
        if isinstance(item, int):
            yield item
        elif id(item) not in seen and not isinstance(item, _OPAQUE) and not _is_lightnings(item.__class__, "Trainer"):
            seen.add(id(item))
            yield item
            for child in _children(item):
                (containers if isinstance(item, _CONTAINERS) and isinstance(child, _CONTAINERS) else objects).append(
                    child
                )


@cache
def _is_lightnings(kind: type, name: str) -> bool:
    """By name, since a hand-written loop must not import Lightning."""
    return any(base.__name__ == name and "lightning" in base.__module__ for base in kind.__mro__)


def _children(item: Any) -> Iterator[Any]:
    if isinstance(item, _CONTAINERS):
        yield from islice(item.values() if isinstance(item, dict) else item, _MOST_ITEMS)
    elif _is_lightnings(item.__class__, "LightningModule"):  # reached through a collate_fn; its weights are not data
        yield from (value for value in vars(item).values() if isinstance(value, GENERATOR_TYPES))
    elif isinstance(item, MethodType):
        yield item.__self__
    elif isinstance(item, partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif not isinstance(item, (torch.Tensor, np.ndarray, *GENERATOR_TYPES)) and type(item).__module__ != "logging":
        yield from (value for name, value in getattr(item, "__dict__", {}).items() if name not in _CACHES)


def _content(array: "torch.Tensor | np.ndarray[Any, Any]") -> bytes:
    shape = repr(tuple(array.shape)).encode()
    if isinstance(array, torch.Tensor):
        if array.layout != torch.strided or array.is_meta or array.is_quantized or not array.is_contiguous():
            return shape
        flat = array.detach().reshape(-1)
        if flat.nbytes > _HASHED_WHOLE_BYTES:
            flat = flat[:: len(flat) // _SAMPLED_VALUES].contiguous()
        return shape + xxhash.xxh3_64_digest(flat.cpu().view(torch.uint8).numpy().data)
    if array.dtype.hasobject:
        return shape
    values = array.flat[:: max(1, array.size // _SAMPLED_VALUES)] if array.nbytes > _HASHED_WHOLE_BYTES else array
    return shape + xxhash.xxh3_64_digest(values.tobytes())
