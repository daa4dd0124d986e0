"""Remembers the values inside some objects as they were at one moment, and puts them back temporarily."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from expmgr.objects import attributes_of
from expmgr.state.audit.codec import Encoder, NotPlainError, ObjectPickler, decode
from expmgr.state.audit.describe import is_same
from expmgr.state.audit.fingerprint import is_no_state, lineage
from expmgr.state.audit.walk import Entry, Rules, Walk

_MOST_BYTES = 1 << 20  # of one value
_UNSET: Any = object()
_LOST: Any = object()  # a large array that has been changed in place


class EarlierValues:
    """Snapshots the attributes of some objects, with a copy of each container and small array, to put back later."""

    def __init__(
        self, roots: Mapping[str, object], rules: Rules, stored: Mapping[str, Any] | None, *, shares_tensors: bool
    ) -> None:
        """Remember the current values. Those in ``stored``, which comes from ``for_storage``, take precedence.

        ``shares_tensors`` says that every tensor will be moved to shared memory, where a change in place is no change.
        """
        self._roots, self._rules, self._shares_tensors = roots, rules, shares_tensors
        now, values = self._walk() if stored else {}, {}
        for path, encoded in (stored or {}).items():
            with suppress(NotPlainError):  # the loader's check of its batches then decides
                values[path] = decode(encoded[0], None, ObjectPickler(now, rules)) if encoded else _UNSET
        with _replaced(values, now):
            self._then = self._walk()
            self._copies = {path: _copy(entry.value) for path, entry in self._then.items()}

    @contextmanager
    def put_back(self) -> Iterator[None]:
        now = self._walk()
        with _replaced({path: value for path, value in self._changed(now).items() if value is not _LOST}, now):
            yield

    def for_storage(self) -> tuple[dict[str, Any], list[str]]:
        """Return the earlier values of all that has changed since, and the paths of those that cannot be stored."""
        now, stored, lost = self._walk(), dict[str, Any](), []
        objects = ObjectPickler(now, self._rules, changed := self._changed(now), made=changed)
        for path, value in changed.items():
            encoder = Encoder(self._rules.secrets, _MOST_BYTES, objects=objects, path=path)
            try:
                if value is _LOST:
                    raise NotPlainError
                stored[path] = () if value is _UNSET else (encoder.encode(value),)
            except NotPlainError:
                lost.append(path)
        return stored, lost

    def _walk(self) -> dict[str, Entry]:
        return Walk(self._roots, self._rules, samples_arrays=True).entries

    def _changed(self, now: Mapping[str, Entry]) -> dict[str, Any]:
        """Return the earlier value at each outermost path that differs and can be assigned."""
        changed: dict[str, Any] = {}
        for path, entry in (self._then | dict(now)).items():
            before, after = self._then.get(path), now.get(path)
            if before and after and (is_same(before.text, after.text) or self._is_shared(before.value, after.value)):
                continue
            if not (is_no_state(entry.text) or any(above in changed for above in lineage(path))):
                known = ((above, now.get(above) or self._then[above]) for above in lineage(path) if "." in above)
                if top := next((above for above, each in known if each.holder is not None), None):
                    value, live = self._copies.get(top, _UNSET), now.get(top)
                    changed[top] = _LOST if _is_an_array(value) and live and live.value is value else value
        return changed

    def _is_shared(self, before: Any, after: Any) -> bool:
        """Tell whether both are one array in memory that other processes see too."""
        if before is not after:
            return False
        while isinstance(after, np.ndarray) and after.base is not None:
            after = after.base
        if isinstance(after, torch.Tensor):
            return bool(after.is_shared()) or (self._shares_tensors and after is before)
        return isinstance(before, np.ndarray) and not isinstance(after, np.ndarray)


@contextmanager
def _replaced(values: Mapping[str, Any], entries: Mapping[str, Entry]) -> Iterator[None]:
    with ExitStack() as stack:
        for path, value in values.items():
            owner, _, name = path.rpartition(".")
            if (entry := entries.get(path)) and entry.holder is not None:
                stack.callback(_assign, entry.holder, entry.key, entry.value)
                _assign(entry.holder, entry.key, value)
            elif entry is None and owner in entries:
                stack.callback(_assign, table := attributes_of(entries[owner].value), name, _UNSET)
                _assign(table, name, value)
        yield


def _assign(table: Any, key: Any, value: Any) -> None:
    if value is _UNSET:
        table.pop(key, None)
    else:
        table[key] = value


def _copy(value: Any) -> Any:
    if _is_an_array(value):
        return value if value.nbytes > _MOST_BYTES else value.clone() if torch.is_tensor(value) else value.copy()
    return copy.copy(value) if type(value) in (list, dict, set, deque) else value


def _is_an_array(value: Any) -> bool:
    return type(value) is np.ndarray or (type(value) is torch.Tensor and value.layout == torch.strided)
