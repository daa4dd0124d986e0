"""Inspects a user's loader, dataset or sampler without reading any data from it."""

import inspect
import random
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from expmgr.state.randomness import GENERATOR_TYPES

_MOST_OBJECTS = 5_000
_MOST_ITEMS = 200
_CONTAINERS = (list, tuple, deque, dict)
_OPAQUE = (str, bytes, float, type, ModuleType, FunctionType)
# Lightning's wrapper for custom samplers keeps the last epoch's order in the first, and draws it anew each time.
# A DataLoader notes in the second that it has been asked for its length.
_CACHES = {"_sampler_list", "_IterableDataset_len_called"}
# The members through which a DataLoader turns its dataset into batches.
_ITERATION = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")


def is_plain_loader(loader: Any) -> bool:
    """Tell whether this is a DataLoader with no iteration code of its own, which can be rebuilt from its options."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterDataPipe):  # torch shards pipes
        return False
    added = [kind for kind in type(loader).__mro__ if not kind.__module__.startswith(("torch.", "torchdata."))]
    return not any(name in vars(owner) for owner in (loader, *added) for name in _ITERATION)


def is_indexed(loader: Any) -> bool:
    return is_plain_loader(loader) and not isinstance(loader.dataset, IterableDataset)


def sampler_of(loader: "DataLoader[Any]") -> Any:
    """Return the sampler that gives one item for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def stated_length(item: Any) -> int | None:
    """Return the length of a loader or a dataset, or None if it has none."""
    with suppress(TypeError, NotImplementedError):
        return len(item)
    return None


def is_stateful(item: Any) -> bool:
    return callable(getattr(item, "state_dict", None)) and callable(getattr(item, "load_state_dict", None))


def can_report_state(item: Any) -> bool:
    """Tell whether ``state_dict()`` works without arguments. Some datasets need ones that only their loader knows."""
    if not is_stateful(item):
        return False
    try:
        inspect.signature(item.state_dict).bind()
    except TypeError:
        return False
    except ValueError:  # a built-in method may have no signature
        pass
    return True


def owned_generators(*roots: Any, skip: Any = None) -> list[Any]:
    found = (item for item in reachable(roots, skip) if isinstance(item, GENERATOR_TYPES))
    return [item for item in found if item is not torch.default_generator and not isinstance(item, random.SystemRandom)]


def loaders_inside(loader: Any) -> "list[DataLoader[Any]]":
    """List every DataLoader that can be reached from ``loader``, itself included."""
    return [item for item in reachable([loader]) if isinstance(item, DataLoader)]


def reachable(roots: Any, skip: Any = None, ignored: Collection[str] = _CACHES) -> Iterator[Any]:
    """Yield a bounded number of the objects under ``roots``, in an order that is the same in every process.

    Containers within containers come last, so that rows of data do not use up the bound.
    """
    objects, containers, seen = deque(roots), deque[Any](), {id(skip)}
    while (objects or containers) and len(seen) < _MOST_OBJECTS:
        item = (objects or containers).popleft()
        if isinstance(item, int):
            yield item
        elif id(item) not in seen and not isinstance(item, _OPAQUE) and not _is_lightnings(item.__class__, "Trainer"):
            seen.add(id(item))
            yield item
            for child in _children(item, ignored):
                (containers if isinstance(item, _CONTAINERS) and isinstance(child, _CONTAINERS) else objects).append(
                    child
                )


@cache
def _is_lightnings(kind: type, name: str) -> bool:
    """Tell whether ``kind`` derives from Lightning's class ``name``, without importing Lightning."""
    return any(base.__name__ == name and "lightning" in base.__module__ for base in kind.__mro__)


def _children(item: Any, ignored: Collection[str]) -> Iterator[Any]:
    if isinstance(item, _CONTAINERS):
        yield from islice(item.values() if isinstance(item, dict) else item, _MOST_ITEMS)
    elif _is_lightnings(item.__class__, "LightningModule"):  # reached through a collate_fn; its weights are not data
        yield from (value for value in vars(item).values() if isinstance(value, GENERATOR_TYPES))
    elif isinstance(item, MethodType):
        yield item.__self__
    elif isinstance(item, partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif not isinstance(item, (torch.Tensor, np.ndarray, *GENERATOR_TYPES)) and type(item).__module__ != "logging":
        yield from (value for name, value in getattr(item, "__dict__", {}).items() if name not in ignored)
