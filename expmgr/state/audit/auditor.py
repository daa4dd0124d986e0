"""Finds, saves and restores the attributes that training has changed, by comparing with the objects as built."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from expmgr.state.audit.aliases import find_aliases, join_aliases
from expmgr.state.audit.assignment import Assignment, assignment
from expmgr.state.audit.codec import Encoder, NotPlainError
from expmgr.state.audit.describe import INCIDENTAL, NUMBERS, is_same, readable
from expmgr.state.audit.fingerprint import ABSENT, AsBuilt, Record, fingerprint_of, lineage, pack
from expmgr.state.audit.walk import CLASS, HELD, RESOURCE, Entry, Rules, Walk
from expmgr.state.audit.watch import Watch
from expmgr.state.modules import ModuleIndex
from expmgr.state.rollback import CannotRollBackError
from expmgr.state.trees import address_of, size_of

# Limits on the changed attributes that each rank saves. Buffers are saved whatever their size.
_MOST_BYTES, _MOST_BYTES_OF_DATA = 1 << 30, 64 << 20
_SHARE_OF_A_CACHE = 64
_SMALL_BYTES = 1 << 18


class Difference(NamedTuple):
    """One value that is not, after a resume, what it was at the save."""

    path: str
    was: str
    now: str
    changed_by_training: bool  # if not, the two launches built it differently


@dataclass
class Findings:
    """The result of one rank's audit."""

    checked: int = 0
    restored: int = 0
    differences: list[Difference] = field(default_factory=list)
    settings: list[Difference] = field(default_factory=list)  # callbacks' arguments and roots' classes
    sampled: int = 0
    cut_short: bool = False


class Auditor:
    """Owns this rank's knowledge of the attributes: how they were built, and which of them move."""

    def __init__(self, roots: Callable[[], Mapping[str, object]], rules: Rules, index: ModuleIndex) -> None:
        """Make it before any saved state is loaded. ``roots`` gives the objects by name, and may give more later."""
        self._roots, self._rules, self._index = roots, rules, index
        self._known_roots: dict[str, object] = {}
        self._as_built: dict[str, AsBuilt] = {}
        self._recent: dict[str, str] = {}  # as the last walk found them
        self._changed_earlier: set[str] = set()  # in earlier attempts
        self._set_by_loading: set[str] = set()
        self._restored: set[str] = set()
        self._held: set[str] = set()  # paths of the tensors that the last checkpoint had in itself
        self._watch = Watch()
        self._marked: Record | None = None
        self._is_stale = True
        self.note_new_roots()

    def note_new_roots(self) -> None:
        """Record new roots, such as a dataset, as they were built. Call it before anything can change them."""
        roots = self._roots()
        new = {name for name, root in roots.items() if self._known_roots.get(name) is not root}
        self._known_roots, self._is_stale = dict(roots), True
        if not new:
            return
        self._as_built = {path: built for path, built in self._as_built.items() if _root(path, roots) not in new}
        for path, entry in self._walk(() if new == roots.keys() else self._held).entries.items():
            if _root(path, roots) in new:
                number = entry.value if isinstance(entry.value, NUMBERS) else ABSENT
                self._as_built[path], self._recent[path] = AsBuilt(entry.text, id(entry.value), number), entry.text
                if entry.role in ("parameter", "buffer"):
                    self._held.add(path)
                elif entry.slot and entry.unit in new and path == f"{entry.unit}.{entry.key}":
                    # An empty container is there to be filled.
                    is_empty = isinstance(entry.value, list | dict) and not entry.value
                    self._watch.add(entry.slot.table, *[entry.key] * is_empty)

    def capture(self, saved_tensors: Collection[torch.Tensor]) -> Record:
        """The record to save at a boundary. ``saved_tensors`` are those that the checkpoint holds anyway."""
        addresses = set(map(address_of, saved_tensors)) - {None}
        walk = self._walk(saved=addresses)
        # A large attribute that the checkpoint has is not saved twice, but is still compared.
        self._held = {
            path
            for path, entry in walk.entries.items()
            if entry.text.startswith(HELD)
            or (
                torch.is_tensor(entry.value)
                and size_of(entry.value) > _SMALL_BYTES
                and address_of(entry.value) in addresses
            )
        }
        self._note_moves(walk)
        return self._record(walk)

    def mark(self, *, thorough: bool) -> None:
        """Copy enough for ``capture_marked`` to give this boundary's record later.

        A ``thorough`` mark makes the whole record now. Any other copies only the attributes seen to change, and walks
        only after a thorough mark, a restore or ``note_new_roots``.
        """
        self._marked = None
        if thorough or self._is_stale:
            self._note_moves(walk := self._walk(self._held))
            self._is_stale = thorough
            if thorough:
                self._marked = self._record(walk)
                return
        self._watch.mark()

    def capture_marked(self) -> Record:
        if self._marked:
            return self._marked
        with self._watch.rolled_back() as live:
            walk = self._walk(self._held)
            for path, entry in self._moved(walk):
                if not (self._watch.knows(entry.slot, entry.value, live) or _is_harmless(path, entry.text)):
                    raise CannotRollBackError(f"{path} may have changed since the boundary")
            return self._record(walk)

    def note_loading(self, saved: Record) -> None:
        """Note which attributes the objects' own ``load_state_dict`` have just set, so that the audit skips them."""
        fingerprint = fingerprint_of(saved)
        self._changed_earlier, self._held = fingerprint.changed, fingerprint.held
        entries = self._walk(fingerprint.unread).entries.items()
        self._set_by_loading = {p for p, e in entries if p not in fingerprint.changed and self._has_changed(p, e.text)}

    def restore(self, saved: Record) -> None:
        """Put back what training had changed, for each module or root whose every change can be put back."""
        entries, values = self._walk(fingerprint_of(saved).unread).entries, saved["values"]
        assignments: dict[str, tuple[str, Assignment | None]] = {}
        for path, _, _, by_training in self._differences(saved, entries):
            # A value that was saved whole covers all that is inside it.
            top = next((above for above in reversed([*lineage(path)]) if above in values), path)
            if by_training and top not in assignments:
                unit = next((entries[above].unit for above in lineage(top) if above in entries), top)
                assignments[top] = unit, assignment(top, saved, entries, self._as_built.get(top))
        incomplete = {unit for path, (unit, assign) in assignments.items() if assign is None}
        placed: dict[str, Any] = {}
        for unit, assign in assignments.values():
            if assign and unit not in incomplete:
                assign(placed)
        if aliases := saved.get("aliases"):
            join_aliases(aliases, self._walk(fingerprint_of(saved).unread).entries if placed else entries)
        self._restored.update(placed)
        self._is_stale = True

    def compare(self, saved: Record) -> Findings:
        fingerprint = fingerprint_of(saved)
        walk = self._walk(fingerprint.unread)
        findings = Findings(len(fingerprint.texts.keys() & walk.entries.keys()), len(self._restored))
        findings.sampled, findings.cut_short = fingerprint.sampled, fingerprint.cut_short or walk.cut_short
        named: set[str] = set()
        for path, was, now, by_training in self._differences(saved, walk.entries):
            if named.intersection(lineage(path)) or _is_harmless(path, was) or (now is ABSENT and walk.cut_short):
                continue
            # What cannot be assigned is named once, and not for each of its parts.
            fixed = (
                above for above in lineage(path) if above in walk.entries and walk.entries[above].holder is not None
            )
            named.add(next(fixed, path) if path in walk.entries else path)
            is_setting = (
                not by_training and (path in self._known_roots or path.startswith("callbacks.")) and "[" not in was
            )
            difference = Difference(path, readable(was), readable(now), by_training)
            (findings.settings if is_setting else findings.differences).append(difference)
        return findings

    def _walk(self, held: Collection[str] = (), saved: Collection[Hashable] = ()) -> Walk:
        return Walk(
            self._roots(), self._rules, held=held, saved=saved, metrics=set(map(id, self._index.metrics.values()))
        )

    def _identity(self, value: Any) -> int:
        return self._watch.originals.get(id(value), id(value))

    def _has_changed(self, path: str, text: str) -> bool:
        built = self._as_built.get(path)
        return not text.startswith(HELD) and (built is None or not is_same(built.text, text))

    def _moved(self, walk: Walk) -> Iterator[tuple[str, Entry]]:
        entries = ((path, entry) for path, entry in walk.entries.items() if path not in self._held)
        return ((path, entry) for path, entry in entries if not is_same(self._recent.get(path, ABSENT), entry.text))

    def _note_moves(self, walk: Walk) -> None:
        for _, entry in self._moved(walk):
            if entry.slot:
                self._watch.add(*entry.slot)
        self._recent = {path: entry.text for path, entry in walk.entries.items()}

    def _record(self, walk: Walk) -> Record:
        entries, values, bytes_left = walk.entries, dict[str, Any](), float(_MOST_BYTES)
        texts = {path: entry.text for path, entry in entries.items()}
        changed = [p for p, text in texts.items() if self._has_changed(p, text) or p in self._changed_earlier]
        first_paths = {self._identity(entry.value): path for path, entry in reversed(entries.items())}
        for path in changed:
            entry = entries[path]
            frozen = isinstance(entry.value, torch.nn.Parameter) and not entry.value.requires_grad
            if path in self._held or entry.holder is None or any(above in values for above in lineage(path)):
                continue
            limit = _SMALL_BYTES if frozen else math.inf if "buffer" in entry.role else min(bytes_left, _limit(path))
            encoder, built = Encoder(self._rules.secrets, limit), self._as_built.get(path)
            with suppress(NotPlainError):
                identity = self._identity(entry.value)
                key = entry.key if isinstance(entry.key, str) else None  # an attribute's, which may have to be made
                stored = {"key": key, "as": entry.role, "in_place": bool(built and built.identity == identity)}
                if stored["in_place"] or first_paths[identity] == path or not _can_be_shared(entry.value):
                    values[path] = stored | {"value": encoder.encode(entry.value)}
                else:
                    values[path] = stored | {"same_as": first_paths[identity]}
                bytes_left -= 0 if math.isinf(limit) else limit - encoder.bytes_left
        if not walk.cut_short:
            gone = [path for path in self._as_built if path not in texts and path.rpartition(".")[0] in texts]
            gone = [path for path in gone if not self._as_built[path].text.startswith(INCIDENTAL)]
            texts, changed = texts | dict.fromkeys(gone, ABSENT), changed + gone
        fingerprint = pack(texts, changed, self._held, walk.sampled, walk.cut_short)
        return {"fingerprint": fingerprint, "values": values, "aliases": find_aliases(entries)}

    def _differences(self, saved: Record, entries: Mapping[str, Entry]) -> Iterator[tuple[str, str, str, bool]]:
        texts, changed = fingerprint_of(saved)[:2]
        pattern = self._rules.unchecked_pattern
        for path, was in texts.items():
            now = entries[path].text if path in entries else ABSENT
            if is_same(was, now) or path in self._set_by_loading:
                continue
            if was.startswith(CLASS) and now is ABSENT:  # made at its first use, as it will be again
                continue
            above = [*lineage(path)]
            if (pattern and any(map(pattern.match, above))) or not any(root in self._known_roots for root in above):
                continue
            # A start hook that runs again changes things too.
            if (
                by_training := path in changed
                or was.startswith(HELD)
                or (path in entries and self._has_changed(path, now))
            ):
                yield path, was, now, by_training
            elif not (
                was[0] == INCIDENTAL or now[0] == INCIDENTAL or self._rules.settings.intersection(path.split("."))
            ):
                yield path, was, now, False


def _can_be_shared(value: Any) -> bool:
    """Whether it matters that two attributes are the very same object."""
    return isinstance(value, list | dict | set | deque | np.ndarray) or hasattr(value, "__dict__")


def _root(path: str, roots: Collection[str]) -> str | None:
    return next((above for above in lineage(path) if above in roots), None)


def _limit(path: str) -> int:
    return (_MOST_BYTES_OF_DATA if path.startswith("data") else _MOST_BYTES) // (
        _SHARE_OF_A_CACHE if _is_cache(path) else 1
    )


def _is_harmless(path: str, was: str) -> bool:
    """Whether the value is a cache or a resource such as a file, which is made again without changing the result."""
    return was.startswith(RESOURCE) or _is_cache(path)


def _is_cache(path: str) -> bool:
    return "cache" in path  # in lower case, so not in the name of a callback's class
