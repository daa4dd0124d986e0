"""Fingerprints a value as a short string that changes when the value does. A string value appears only as a digest."""

import datetime
import decimal
import enum
import fractions
import marshal
import math
import os
import re
import sys
import uuid
from array import array as Numbers
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.nn.parameter import is_lazy

from expmgr.state.arrays import Array, MappedFiles, hash_bytes, hash_whole, sample
from expmgr.state.digests import checksums
from expmgr.state.randomness import GENERATOR_TYPES, get_state
from expmgr.state.trees import local_part

# Begins the fingerprint of a value that may well differ between launches, such as a path or a function.
INCIDENTAL = "~"
# Comes before a digest of the whole, which is left out once the budget is spent.
_WHOLE = " #"

# The bytes in host memory that one walk reads whole. A GPU reads its own too quickly to need a limit.
MOST_HASHED_BYTES = 1 << 30
_SMALL_BYTES = 1 << 20  # always read whole
FEW_ITEMS = 64
_MOST_ITEMS, _MOST_NUMBERS, _MOST_CELLS = 100_000, 1_000_000, 2_000_000
_SAMPLED_VALUES = 64
_DEEPEST = 6

NUMBERS = (bool, int, float, complex, type(None))
SEQUENCES = (list, tuple, deque)
_VALUES = (Numbers, datetime.date, datetime.timedelta, decimal.Decimal, fractions.Fraction, uuid.UUID)


def is_same(one: str, other: str) -> bool:
    """Compare two fingerprints. If only one has a digest of the whole value, their samples decide."""
    if _WHOLE in one and _WHOLE in other:
        return one == other
    return one.partition(_WHOLE)[0] == other.partition(_WHOLE)[0]


def readable(text: str) -> str:
    """Return a fingerprint without its digests, for use in a message."""
    return re.sub(r" #?[0-9a-f]{8}$| [0-9a-f]{8}(?= #)", "", text.removeprefix(INCIDENTAL))


def is_a_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())))


class Describer:
    """Fingerprints the values of one walk, hashing at most 1 GiB. With ``samples``, it reads no large array whole."""

    def __init__(self, *, samples: bool = False) -> None:
        self._bytes_left, self._items_left = 0 if samples else MOST_HASHED_BYTES, _MOST_ITEMS
        self.sampled = 0  # containers of which only some items were read
        self.too_large = 0  # arrays that were past the budget
        self._files: MappedFiles | None = None

    def text(self, value: Any, depth: int = 0) -> str | None:
        """Fingerprint a value. Return None for an object or a small container of objects, which the walk enters."""
        if value is None or type(value) in (bool, float):
            return repr(value)
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}"
        if isinstance(value, np.number | np.bool_):  # a checkpoint may return it as Python's own
            value = value.item()
        if isinstance(value, NUMBERS):
            return repr(value) if not isinstance(value, int) or value.bit_length() < 256 else _digest(hex(value))
        if isinstance(value, os.PathLike) or (isinstance(value, str) and "/" in value and "\n" not in value):
            return f"{INCIDENTAL}text {_digest(str(value))}"
        if isinstance(value, str | bytes | bytearray):
            return f"text {_digest(value)}"
        if isinstance(value, torch.Tensor):
            # Frozen weights may be most of a large model, and the proof reads them anyway.
            return self.tensor(value, whole=not isinstance(value, torch.nn.Parameter) or value.requires_grad)
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, torch.dtype | range | slice):
            return repr(value)
        if isinstance(value, _VALUES):
            return f"{type(value).__name__} {_digest(value.tobytes() if isinstance(value, Numbers) else repr(value))}"
        if is_a_table(value):
            return self._table(value)
        if isinstance(value, GENERATOR_TYPES):
            with suppress(NotImplementedError):  # the system's has no state
                return f"{INCIDENTAL}generator {_digest(repr(_listed(get_state(value))))}"
        if isinstance(value, (*SEQUENCES, set, frozenset, dict)):
            return self._container(value, depth)
        return None

    def tensor(self, tensor: torch.Tensor, *, whole: bool) -> str:
        if is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
            return f"{INCIDENTAL}tensor"
        values, kind = local_part(tensor).detach(), f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        if values.is_quantized:
            values = values.int_repr()
        if values.layout != torch.strided:
            values = values.to_sparse().coalesce().values()
        if type(values) is not torch.Tensor:  # a subclass may have no bytes of its own
            return kind
        if values.numel() and values.device.type in ("cpu", "cuda") and not values.untyped_storage().nbytes():
            return INCIDENTAL + kind  # FSDP frees the memory of gathered weights under them
        if values.dim() == 0:
            return f"{kind} {values.item()!r}"
        if values.numel() <= _SAMPLED_VALUES:
            return f"{kind} {hash_bytes(values)[:8]}"
        text = f"{kind} {hash_bytes(sample(values))[:8]}"
        return text + _WHOLE + checksums([values])[0][:8] if whole and self._affords(values) else text

    def _array(self, array: "np.ndarray[Any, Any]") -> str:
        kind = f"{array.dtype}{list(array.shape)}"
        if isinstance(array, np.memmap) and array.mode == "r":  # a file, which reading would page in
            return kind
        if array.dtype.hasobject:
            return f"{kind} {self._container(sample(array).ravel().tolist(), 1) if array.ndim else ''}"
        text = f"{kind} {_digest(sample(array).tobytes())}"
        return text + _WHOLE + hash_whole(array).hex()[:8] if self._affords(array) else text

    def _table(self, table: Any) -> str:
        stride = max(1, math.ceil(table.size / _MOST_CELLS))
        self.too_large += stride > 1
        hashes, rows = sys.modules["pandas"].util.hash_pandas_object, table.iloc[::stride]
        try:
            content = hashes(rows)
        except TypeError:  # a cell holds a list
            content = hashes(rows.astype(str))
        columns = repr(list(getattr(table, "columns", ()))).encode()
        return f"{type(table).__name__}{list(table.shape)} {_digest(columns + content.to_numpy().tobytes())}"

    def _container(self, items: Any, depth: int) -> str | None:
        kind = "dict" if isinstance(items, dict) else "set" if isinstance(items, set | frozenset) else "list"
        text, few = f"{kind} of {len(items)}", len(items) <= FEW_ITEMS
        if depth == 0 and kind == "dict" and (few or not is_plain_key(next(iter(items))) or is_keyed_by_id(items)):
            return None  # so that a difference is named by its key
        if not items or depth > _DEEPEST or self._items_left <= 0:
            self.sampled += bool(items)
            return text
        if kind != "list":  # the order of a set, and of a dict that was filled from one, changes with the process
            if len(items) > min(self._items_left, _MOST_ITEMS // 10):
                self.sampled += 1
                return text
            self._items_left -= len(items)
            items = (
                sorted(items.items(), key=lambda item: _order(item[0])) if kind == "dict" else sorted(items, key=_order)
            )
        if few:
            picked = items
        elif isinstance(items, deque):
            picked = list(islice(items, 0, None, len(items) // FEW_ITEMS))
        else:
            picked = [*items[:: len(items) // FEW_ITEMS], items[-1]]
        self._items_left -= len(picked)
        texts = [self.text(item, depth + 1) for item in picked]
        if None in texts and few and kind != "set":
            return None
        parts = [(part or type(item).__name__).partition(_WHOLE) for part, item in zip(texts, picked, strict=True)]
        text = f"{text} {_digest(repr([part[0] for part in parts]))}"
        if any(part[0].startswith(INCIDENTAL) for part in parts):
            text = INCIDENTAL + text
        if not few:
            return text + self._all_numbers(items)
        whole = [part[2] for part in parts if part[1]]
        return text + _WHOLE + _digest(repr(whole)) if whole and not self.too_large else text

    def _all_numbers(self, items: Any) -> str:
        """Digest a whole long list if it holds numbers, which is cheap. Return an empty string for any other list."""
        if type(items[0]) in NUMBERS and type(items[-1]) in NUMBERS and len(items) <= _MOST_NUMBERS:
            with suppress(ValueError):
                return _WHOLE + _digest(marshal.dumps(list(items), 2))
        self.sampled += 1
        return ""

    def _affords(self, array: Array) -> bool:
        if array.nbytes <= _SMALL_BYTES or (isinstance(array, torch.Tensor) and not array.is_cpu):
            return True
        self._files = self._files or MappedFiles()
        if array.nbytes > self._bytes_left or (array.nbytes > 64 * _SMALL_BYTES and self._files.hold(array)):
            self.too_large += not self._files.hold(array)  # a file keeps its own content
            return False
        self._bytes_left -= array.nbytes
        return True


def keys_text(items: Mapping[Any, Any]) -> str:
    keys = [] if is_keyed_by_id(items) else sorted(map(_order, items))
    return f"{INCIDENTAL}dict of {len(items)} {_digest(repr(keys))}"


def is_keyed_by_id(items: Mapping[Any, Any]) -> bool:
    """Tell whether all keys are addresses, as ``id(parameter)`` gives. Those mean nothing to another process."""
    return bool(items) and all(type(key) is int and 1 << 44 <= key < 1 << 48 and key % 8 == 0 for key in items)


def _listed(state: Any) -> Any:
    """Convert a generator's state to a form whose ``repr`` is quick and leaves nothing out."""
    if isinstance(state, torch.Tensor | np.ndarray):
        return _digest(np.asarray(state).tobytes())
    if isinstance(state, dict):
        return [_listed(part) for part in state.values()]
    return [_listed(part) for part in state] if isinstance(state, tuple) and len(state) < FEW_ITEMS else state


def is_plain_key(key: Any) -> bool:
    """Tell whether another process can make an equal dict key. It cannot for an object hashed by identity."""
    if isinstance(key, tuple):
        return all(map(is_plain_key, key))
    return isinstance(key, (*NUMBERS, str, bytes, enum.Enum, np.generic, torch.dtype))


def _order(key: Any) -> str:
    return repr(key) if is_plain_key(key) else type(key).__name__


def _digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data.encode(errors="replace") if isinstance(data, str) else data)[:8]
