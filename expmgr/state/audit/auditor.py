"""Finds and saves the attributes that training has changed, by comparing them with their values at the first batch."""

import logging
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import torch

from expmgr.state.audit import code_state
from expmgr.state.audit.aliases import can_be_shared, find_aliases, find_ties
from expmgr.state.audit.codec import Encoder, NotPlainError, ObjectPickler, SecretError, UnsafeError
from expmgr.state.audit.describe import FEW_ITEMS, INCIDENTAL, MOST_HASHED_BYTES, NUMBERS, is_same
from expmgr.state.audit.fingerprint import Fingerprint, Record, is_flag, is_no_state, lineage
from expmgr.state.audit.marks import AttributeMarks
from expmgr.state.audit.restoration import Difference, Findings, Restoration
from expmgr.state.audit.walk import (
    ABSENT,
    DATA_ROOTS,
    DEEPEST,
    HELD,
    HOOKS,
    LOADED,
    MOST_PATHS,
    RESOURCE,
    SECRET,
    Entry,
    Rules,
    Walk,
)
from expmgr.state.modules import ModuleIndex, is_metric
from expmgr.state.rollback import CannotRollBackError
from expmgr.state.training import Loaded, Part, Saving
from expmgr.state.trees import address_of, size_of, tensors_in

log = logging.getLogger(__name__)

# The limit on the changed attributes that each rank saves. Buffers are saved whatever their size.
_MOST_BYTES = 1 << 30
_SMALL_BYTES = 1 << 18


class _Base(NamedTuple):
    """Describes one value as it was when the first batch began. This baseline shows what training has changed."""

    text: str
    identity: int | None
    kept: object  # a small value itself, so that no later one gets its id


class Auditor(Part):
    """Saves the state in plain attributes, which no ``state_dict`` holds. ``restoration.py`` gives the rule."""

    name = "attributes"

    def __init__(
        self, roots: Callable[[], Mapping[str, object]], rules: Rules, index: ModuleIndex, warn: Callable[[str], None]
    ) -> None:
        """Note the attributes as the script has built them.

        ``roots`` is a function that returns the objects to audit, by name. It may return more of them later.
        """
        self._objects, self._rules, self._index, self._warn = roots, rules, index, warn
        self._known_roots: dict[str, object] | None = None  # until there is a baseline
        self._base: dict[str, _Base] = {}
        self._changed: dict[str, tuple[str | None, int]] = {}  # as in a fingerprint
        self._recent: dict[str, str] = {}  # as the last walk found them
        self._held: set[str] = set()  # paths of the tensors that the last checkpoint had in itself
        self._walks = self._first_walk = 0
        # The fingerprint, as it was built, of each value that the code before the first batch may set up.
        self._built = {path: entry.text for path, entry in self._walk(samples_weights=True).entries.items()}
        self._built_roots, self._set_up = set(self._roots()), dict[str, str]()
        self._unsaved: dict[str, str] = {}  # fingerprints of the changed values that the last record could not store
        self._unsaved_objects = weakref.WeakValueDictionary[str, Any]()
        self._warned: set[str] = set()
        self._sampled: set[str] = set()  # the arrays past the bounds that have been named
        self._unsafe: dict[str, str] = {}  # by path, what only `resume.trust_pickle` would load
        self._marks, self._is_stale = AttributeMarks(), True
        self._marked: Record | None = None
        self._restoration: Restoration | None = None
        self.has_changed_data = False  # in the attempts before this one

    def set_base(self) -> None:
        """Take the current values as the baseline, and remember which of them earlier attempts had already changed."""
        self._known_roots, self._base = {}, {}
        entries, self._is_stale = self.note_new_roots(), False
        if restoration := self._restoration:
            saved = restoration.saved
            self._held = {*saved.unread, *saved.read_though_held} if saved.texts else self._held
            is_back = {path for path in saved.changed if is_same(saved.texts.get(path, ""), self._recent.get(path, ""))}
            self._changed = {
                path: saved.changed[path] for path in saved.changed.keys() & (is_back | restoration.restored)
            }
            self._walks = self._first_walk = max((since for _, since in saved.changed.values()), default=0)
            for path, stored in restoration.record["values"].items():
                if path in self._base and not stored.get("in_place"):  # it is not the object that a launch builds
                    self._base[path] = self._base[path]._replace(identity=None)
            self._restoration = restoration if restoration.pending else None
        for path, entry in entries.items():
            built, root = self._built.get(path, ABSENT), _root(path, self._built_roots)
            if root and built == ABSENT and entry.role == "module" and _only_measures(entry.value):
                self._changed.setdefault(path, (ABSENT, self._walks))  # a later epoch's start may not make it again
            if path in self._changed and entry.slot:
                self._marks.add(*entry.slot)
            elif root not in (None, code_state.ROOT) and entry.role == "attribute" and not is_same(built, entry.text):
                self._set_up[path] = built

    def note_new_roots(self) -> dict[str, Entry]:
        """Take the baseline of any new root, such as a dataset, before it can change. Return the entries walked."""
        self._is_stale = True
        if self._known_roots is None:
            return {}
        roots = self._roots()
        new = {name for name, root in roots.items() if self._known_roots.get(name) is not root}
        self._known_roots = dict(roots)
        if not new:
            return {}
        self._base = {path: base for path, base in self._base.items() if _root(path, roots) not in new}
        self._changed = {path: change for path, change in self._changed.items() if _root(path, roots) not in new}
        entries = self._walk(() if new == roots.keys() else self._held, samples_weights=True).entries
        for path, entry in entries.items():
            if _root(path, roots) in new:
                kept = entry.value if _is_small(entry.value) else None
                self._base[path], self._recent[path] = _Base(entry.text, id(entry.value), kept), entry.text
                if entry.role in ("parameter", "buffer"):
                    self._held.add(path)
                elif entry.slot and entry.unit in new and path == f"{entry.unit}.{entry.key}":
                    self._marks.add(entry.slot.table)
                    if _is_there_to_be_filled(entry.value):
                        self._marks.add(*entry.slot)
        return entries

    def mark_boundary(self, *, thorough: bool) -> None:
        """Snapshot the audited attributes between two steps, so that a later save can record them as they are now.

        A ``thorough`` snapshot builds the whole record now. Any other copies only the attributes that have been seen to
        change, and walks the objects only after a thorough snapshot or ``note_new_roots``.
        """
        self._marked = None
        if thorough or self._is_stale:
            self._note_moves(walk := self._walk(self._held))
            self._is_stale = thorough
            if thorough:
                self._marked = self._record(walk)
                return
        self._marks.mark()

    def capture(self, marked: None, saving: Saving) -> Record:
        if saving.from_mark:
            return self._marked or self._record_as_marked()
        self.note_new_roots()
        addresses = set(map(address_of, (*tensors_in(saving.shared), *saving.left_out))) - {None}
        walk = self._walk(saved=addresses)
        # A large attribute that the checkpoint has is not saved twice, but is still compared.
        self._held = {
            path
            for path, (text, value, *_) in walk.entries.items()
            if text.startswith(HELD)
            or (torch.is_tensor(value) and size_of(value) > _SMALL_BYTES and address_of(value) in addresses)
        }
        self._note_moves(walk)
        self._is_stale, record = False, self._record(walk, addresses)
        self._name_what_is_left_out(walk, record["values"])
        self._warn_of_unsaved(walk, lambda path: self._cannot_come_back(path, walk))
        return record

    def texts_after_a_step(self) -> dict[str, str]:
        """Fingerprint, one step after a save, the values that the checkpoint could not store.

        A resume's first step must produce the same values.
        """
        if not self._unsaved:
            return {}
        walk = self._walk(self._held)
        entries = walk.entries

        def moves_in_place(path: str) -> bool:
            objects = ((each, self._unsaved_objects.get(each)) for each in lineage(path) if each in entries)
            is_kept = any(kept is not None and kept is entries[each].value for each, kept in objects)
            return is_kept and path in entries and not is_same(entries[path].text, self._unsaved[path])

        self._warn_of_unsaved(walk, moves_in_place)
        flags = (path for path in self._changed if path in entries and is_flag(entries[path].text))
        return {path: entries[path].text if path in entries else ABSENT for path in (*self._unsaved, *flags)}

    def prepare(self, saved: Record, loaded: Loaded) -> None:
        keeps_fresh = loaded.forks or loaded.extends
        self._restoration = Restoration(saved, self._rules, self._walk, keeps_fresh=keeps_fresh, forks=loaded.forks)
        self.has_changed_data = self._restoration.saved.has_changed_data

    def restore(self, saved: Record, loaded: Loaded) -> None:
        assert self._restoration
        self._restoration.put_back(is_final=True, whole_objects=not loaded.is_finished)

    def put_back_early(self) -> None:
        """Restore what can be restored already, since the code that runs before the saved position may read it."""
        assert self._restoration
        self._restoration.put_back(is_final=False, whole_objects=False)

    def was_changed(self, path: str) -> bool:
        """Tell whether the attempts before this one have changed the value at this path."""
        return bool(self._restoration and path in self._restoration.saved.changed)

    def compare(self) -> Findings:
        assert self._restoration
        return self._restoration.compare()

    def compare_again(self, after_the_step: Mapping[str, str]) -> list[Difference]:
        """Check, after the first step, the values that ``compare`` left pending, and return those that differ."""
        restoration, self._restoration = self._restoration, None
        if restoration is None:
            return []
        self._note_moves(self._walk(self._held))
        return restoration.compare_again(after_the_step)

    def _roots(self) -> dict[str, object]:
        return {**self._objects(), code_state.ROOT: code_state.ROOT}

    def _walk(self, held: Collection[str] = (), saved: Collection[Hashable] = (), **options: bool) -> Walk:
        metrics = set(map(id, self._index.metrics.values()))
        return Walk(self._roots(), self._rules, held=held, saved=saved, metrics=metrics, **options)

    def _identity(self, value: Any) -> int:
        return self._marks.originals.get(id(value), id(value))

    def _moved(self, walk: Walk) -> Iterator[tuple[str, Entry]]:
        entries = ((path, entry) for path, entry in walk.entries.items() if path not in self._held)
        return ((path, entry) for path, entry in entries if not is_same(self._recent.get(path, ABSENT), entry.text))

    def _note_moves(self, walk: Walk) -> None:
        for _, entry in self._moved(walk):
            if entry.slot:
                self._marks.add(*entry.slot)
        self._recent = {path: entry.text for path, entry in walk.entries.items()}
        self._note_changes(walk)

    def _note_changes(self, walk: Walk) -> None:
        entries, found, new_code = walk.entries, {}, set()
        for path, entry in entries.items():
            if entry.unit.startswith(f"{code_state.ROOT}.") and (
                entry.unit not in self._base or entry.unit in new_code
            ):
                new_code.add(entry.unit)  # it was there before, where no walk had come
                self._base[path] = _Base(entry.text, id(entry.value), None)
            base = self._base[path].text if path in self._base else ABSENT
            if not (path in self._changed or entry.text.startswith((HELD, LOADED)) or is_same(base, entry.text)):
                found[path] = base
        if not walk.cut_short:
            for path in self._base.keys() - entries.keys() - self._changed.keys():
                owner, base = entries.get(path.rpartition(".")[0]), self._base[path].text
                if self._rules.variable_of(path) == path:  # the script has no more use for it
                    continue
                if owner and not (is_no_state(owner.text) or base.startswith(INCIDENTAL) or path.endswith(HOOKS)):
                    found[path] = base
        self._walks += 1
        self._changed |= {path: (base, self._walks) for path, base in found.items()}

    def _record_as_marked(self) -> Record:
        with self._marks.rolled_back() as live:
            walk = self._walk(self._held)
            for path, entry in self._moved(walk):
                if not (self._marks.knows(entry.slot, entry.value, live) or is_no_state(entry.text)):
                    raise CannotRollBackError(f"{path} may have changed since the last step")
            self._note_changes(walk)
            return self._record(walk)

    def _record(self, walk: Walk, stored: Collection[Hashable] = ()) -> Record:
        entries = walk.entries
        texts = {path: entry.text for path, entry in entries.items()}
        values = self._encode([path for path in entries if path in self._changed], entries, texts, stored)
        if not walk.cut_short:
            for path in sorted(self._changed.keys() & self._base.keys() - entries.keys()):
                is_attribute = path.rpartition(".")[0] in entries and self._rules.variable_of(path) != path
                if is_attribute and not any(above in values for above in lineage(path)):
                    texts[path], values[path] = ABSENT, {"key": None, "as": "deleted"}
        changed = {path: self._changed[path] for path in texts if path in self._changed}
        self._unsaved = {
            path: texts[path]
            for path in changed
            if not (path in self._held or is_no_state(texts[path]) or any(above in values for above in lineage(path)))
        }
        self._unsaved_objects.clear()
        for path in self._unsaved:
            if not torch.is_tensor(entries[path].value):  # torch cannot swap one that has a weak reference
                with suppress(TypeError):  # a list or a dict cannot have one
                    self._unsaved_objects[path] = entries[path].value
        if earlier := self._restoration:  # a save before the first step must not hide what the resume still misses
            texts |= {path: earlier.saved.texts[path] for path in earlier.pending}
            changed |= {path: earlier.saved.changed[path] for path in earlier.pending if path in earlier.saved.changed}
            values |= {path: value for path, value in earlier.record["values"].items() if path in earlier.pending}
        read_though_held = [path for path in self._held if not texts.get(path, HELD).startswith(HELD)]
        fingerprint = Fingerprint(texts, changed, read_though_held, walk.too_large, walk.cut_short).pack()
        shared = {"aliases": find_aliases(entries), "ties": find_ties(entries, self._identity)}
        return {"fingerprint": fingerprint, "values": values, "set_up": self._encode_set_up(entries), **shared}

    def _encode(
        self, paths: list[str], entries: Mapping[str, Entry], texts: dict[str, str], held: Collection[Hashable]
    ) -> dict[str, Any]:
        """Encode the values that can be stored. In ``texts``, a value with a secret gets the fingerprint ``SECRET``."""
        values, bytes_left = dict[str, Any](), float(_MOST_BYTES)
        first_paths = {self._identity(entry.value): path for path, entry in reversed([*entries.items()])}
        made = {path for path, (base, _) in self._changed.items() if base in (None, ABSENT, "None")}
        objects = ObjectPickler(entries, self._rules, self._changed, made)
        for path in paths:
            entry = entries[path]
            if path in self._held or entry.holder is None or any(above in values for above in lineage(path)):
                continue
            if is_no_state(entry.text):
                continue
            frozen = isinstance(entry.value, torch.nn.Parameter) and not entry.value.requires_grad
            limit = _SMALL_BYTES if frozen else math.inf if "buffer" in entry.role else bytes_left
            takes = None if path.startswith(DATA_ROOTS) else objects  # data is never copied into a checkpoint
            encoder = Encoder(self._rules.secrets, limit, objects=takes, path=path, stored=held)
            base, identity = self._base.get(path), self._identity(entry.value)
            key = entry.key if isinstance(entry.key, str) else None  # an attribute's, which may have to be made
            stored = {"key": key, "as": entry.role, "in_place": bool(base and base.identity == identity)}
            try:
                if stored["in_place"] or first_paths[identity] == path or not can_be_shared(entry.value):
                    values[path] = stored | {"value": encoder.encode(entry.value)}
                elif first_paths[identity] in values or first_paths[identity] not in self._changed:
                    values[path] = stored | {"same_as": first_paths[identity]}
            except SecretError:
                texts[path] = texts[path] if hasattr(entry.value, "__dict__") else SECRET
            except UnsafeError as error:
                self._unsafe[path] = str(error)
            except NotPlainError:
                pass
            else:
                if encoder.has_left_out_a_secret and isinstance(entry.value, dict | list | tuple):
                    texts[path] = SECRET  # its keys need not be the same again
                bytes_left -= 0 if math.isinf(limit) else limit - encoder.bytes_left
        return values

    def _encode_set_up(self, entries: Mapping[str, Entry]) -> dict[str, Any]:
        """Encode the small values that were set before the first batch, by code that a resume might not run again.

        Such code is a sanity check, or a start hook that acts only at step 0. A string is stored only if it is a plain
        word.
        """
        values, encoder = dict[str, Any](), Encoder(self._rules.secrets, _SMALL_BYTES, only_words=True)
        for path, built in self._set_up.items():
            entry, above = entries.get(path), list(lineage(path))
            if entry and entry.holder is not None and not any(each in values for each in above):
                bytes_left, key = encoder.bytes_left, entry.key if isinstance(entry.key, str) else None
                try:
                    stored = {"key": key, "as": "attribute", "in_place": False, "built": built}
                    values[path] = stored | {"value": encoder.encode(entry.value)}
                except NotPlainError:
                    encoder.bytes_left = bytes_left
        return values

    def _cannot_come_back(self, path: str, walk: Walk) -> bool:
        """Tell whether a resume would lose this value, which could not be saved.

        It would if the value has changed inside an object that existed at the first batch, or if it was created only
        later in training.
        """
        (base, since), entries = self._changed[path], walk.entries
        if base == ABSENT or base == "None":
            return since > self._first_walk + 1 and not path.endswith(HOOKS)
        owner = next(each for each in lineage(path) if entries[each].holder is not None or each == entries[path].unit)
        return owner in self._base and self._base[owner].identity == id(entries[owner].value)

    def _warn_of_unsaved(self, walk: Walk, is_lost: Callable[[str], bool]) -> None:
        for path in self._unsaved:
            above = [each for each in lineage(path) if each in walk.entries]
            owner = next((each for each in above if walk.entries[each].holder is not None), path)
            if (variable := self._rules.variable_of(path)) and variable not in self._base:  # a resume leaves it unset
                continue
            if self._warned.intersection(above) or any(self._rules.saves_itself(walk.entries[a].value) for a in above):
                continue
            if is_lost(path) and not isinstance(walk.entries[owner].value, torch.nn.Module):  # that is told already
                self._warned.add(owner)
                fix = "Save it in a state_dict"
                if unsafe := next(filter(None, map(self._unsafe.get, above)), None):
                    fix = f"It holds {unsafe}, which is not only data. Set resume.trust_pickle=true"
                self._warn(
                    f"Training has changed {owner}, which cannot be saved, so a resume will be refused. {fix} or, if "
                    "it does not affect the result, list it in resume.unchecked."
                )

    def _name_what_is_left_out(self, walk: Walk, stored: Mapping[str, Any]) -> None:
        fix = "List what does not affect the result in resume.unchecked."
        if walk.cut_at and RESOURCE not in self._warned:
            self._warned.add(RESOURCE)
            bounds = f"{MOST_PATHS:,} values in one object, {DEEPEST} levels deep"
            log.warning(
                "A save's limit is %s. Some values are past it, from %s on, and are neither saved nor checked. %s",
                bounds,
                walk.cut_at,
                fix,
            )
        if sampled := [path for path in walk.too_large if path not in self._sampled]:
            self._sampled.update(sampled)
            message = "A save reads %d GiB of arrays, so it sees only a sample of %s, and may miss a change. %s"
            log.warning(message, MOST_HASHED_BYTES >> 30, ", ".join(sampled[:5]), fix)
        changed = ((path, walk.entries[path]) for path in self._changed if path in walk.entries)
        own = [path for path, entry in changed if _is_a_users_resource(entry)]
        own = [path for path in own if walk.entries[path].text == SECRET or stored.keys().isdisjoint(lineage(path))]
        if new := [path for path in own if path not in self._warned]:
            self._warned.update(new)
            log.info("Not saved, since each launch has its own files, connections and secrets: %s.", ", ".join(new[:5]))


def _is_a_users_resource(entry: Entry) -> bool:
    """Tell whether a value is one of the user's files, connections or secrets, which the log lists as not saved.

    Imported modules and expmgr's own objects do not count.
    """
    is_plumbing = isinstance(entry.value, ModuleType) or type(entry.value).__module__.startswith("expmgr.")
    return entry.text.startswith(RESOURCE) and entry.text != LOADED and not is_plumbing


def _only_measures(module: Any) -> bool:
    """Tell whether a module holds metrics and no weights, so that no ``state_dict`` shows that it is missing."""
    is_a_module = isinstance(module, torch.nn.Module)
    return is_a_module and any(map(is_metric, module.modules())) and next(module.parameters(), None) is None


def _is_there_to_be_filled(value: Any) -> bool:
    """Tell whether a value is an empty list or dict, or a dict of nothing but those."""
    if isinstance(value, dict):
        return len(value) <= FEW_ITEMS and all(isinstance(item, list | dict) and not item for item in value.values())
    return isinstance(value, list) and not value


def _is_small(value: Any) -> bool:
    """Tell whether a value is small enough to keep a reference to: a few numbers in a list, a dict or a tensor.

    An empty list does not count, since it may later be filled with anything.
    """
    if type(value) in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return 0 < len(value) <= FEW_ITEMS and all(type(item) in NUMBERS for item in items)
    return type(value) is torch.Tensor and value.numel() <= FEW_ITEMS and value.grad_fn is None and value._base is None


def _root(path: str, roots: Collection[str]) -> str | None:
    return next((above for above in lineage(path) if above in roots), None)
