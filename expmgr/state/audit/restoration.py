"""Puts saved attributes back, and finds what is still not as it was.

Three values decide what happens at a path: *base*, as the run's first batch began; *saved*; and *fresh*, in this
launch. Where saved equals base, training did not change it, and fresh is kept. Otherwise saved is restored, and the
check fails if that cannot be done. A fork or an extension restores it only where fresh equals base.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from expmgr.state.audit import code_state
from expmgr.state.audit.aliases import join_aliases, join_ties
from expmgr.state.audit.codec import NotPlainError, ObjectPickler, decode, fill
from expmgr.state.audit.describe import INCIDENTAL, is_same, readable
from expmgr.state.audit.fingerprint import Record, is_flag, is_no_state, lineage, unpack
from expmgr.state.audit.walk import ABSENT, DATA_ROOTS, HELD, HOOKS, Entry, Rules, Walk
from expmgr.state.trees import copied

_FIX = (
    "Training changed it, and it cannot be put back. Save it in a state_dict or, if it does not affect the result, "
    "list it in resume.unchecked"
)
_FIX_OF_MISSING = "Build it again under that name or, if it does not affect the result, list it in resume.unchecked"


class Difference(NamedTuple):
    """Describes one value that is not, after a resume, what it was at the save."""

    path: str
    was: str
    now: str
    fix: str = _FIX

    def __str__(self) -> str:
        return f"{self.path} {self.change}. {self.fix}"

    @property
    def change(self) -> str:
        if self.now == readable(ABSENT):
            return f"was {self.was} at the save, and does not exist in this launch"
        if self.was == self.now:
            return "has other content than at the save"
        return f"was {self.was} at the save, and is now {self.now}"


@dataclass
class Findings:
    """Holds the result of one rank's audit."""

    checked: int = 0
    restored: int = 0
    differences: list[Difference] = field(default_factory=list)
    missing_objects: list[Difference] = field(default_factory=list)  # such as a callback that had state
    pending: list[str] = field(default_factory=list)  # missing, but the first step may make them again
    fresh: list[Difference] = field(default_factory=list)  # unchanged by training, and other in this launch
    too_large: Collection[str] = ()
    cut_short: bool = False


class Restoration:
    """Restores one saved record of attributes. A resume may do so several times on its way to the saved position."""

    def __init__(
        self, record: Record, rules: Rules, walk: Callable[[Collection[str]], Walk], *, keeps_fresh: bool, forks: bool
    ) -> None:
        """Prepare to restore ``record``.

        With ``keeps_fresh``, a value that this launch has built differently is kept and not restored.
        """
        self.record, self.saved = record, unpack(record["fingerprint"])
        self._rules, self._keeps_fresh, self._forks = rules, keeps_fresh, forks
        self._walk = partial(walk, self.saved.unread)
        self.restored: set[str] = set()
        self.pending: list[str] = []
        self._left_fresh: set[str] = set()  # on purpose, though training had changed them
        self._guards: dict[str, list[str]] = {}  # the flags that are held back, by the missing thing that they guard

    def put_back(self, *, is_final: bool, whole_objects: bool) -> None:
        """Restore the attributes. With ``whole_objects``, an object gets all of its changes back or none."""
        entries, values = self._walk().entries, self.record["values"]
        if self._set_up(entries, is_final=is_final):
            entries = self._walk().entries
        if is_final and self._drop_repeated_modules(entries):
            entries = self._walk().entries
        tops = {}  # a value that was saved whole covers all that is inside it
        for path in self.saved.changed:
            top = next((above for above in reversed([*lineage(path)]) if above in values), path)
            was, now = self.saved.texts.get(path, ""), _text(entries, path)
            if was == now if top in values else is_same(was, now):
                continue
            if self._is_wanted(top, entries):
                tops[top] = next((entries[above].unit for above in lineage(top) if above in entries), top)
            elif is_final:
                self._left_fresh.add(top)
        objects = ObjectPickler(entries, self._rules)
        plans = {top: _assignment(top, values, entries, objects) for top in tops}
        lost = [top for top, plan in plans.items() if plan is None and not self._is_unset(top, entries)]
        self._guards = {path: self._flags_of(path, tops) for path in lost if self._may_be_made_again(path, entries)}
        incomplete = {tops[path] for path in lost if whole_objects and path not in self._guards}
        held_back = {flag for flags in self._guards.values() for flag in flags}
        placed: dict[str, Any] = {}
        for top, plan in plans.items():
            if plan and tops[top] not in incomplete and top not in held_back:
                plan(placed)
        self.restored.update(placed)
        if self.record["aliases"] or self.record["ties"]:
            entries = self._walk().entries if placed else entries
            join_ties(self.record["ties"], entries)
            join_aliases(self.record["aliases"], entries)

    def compare(self) -> Findings:
        walk, saved = self._walk(), self.saved
        entries, flags = walk.entries, {flag for flags in self._guards.values() for flag in flags}
        findings = Findings(len(saved.texts.keys() & entries.keys()), len(self.restored), too_large=saved.too_large)
        findings.cut_short = saved.cut_short or walk.cut_short
        differing = []
        for path, was in saved.texts.items():
            now = _text(entries, path)
            if is_same(was, now) or self._is_out_of_reach(path, entries) or (now == ABSENT and walk.cut_short):
                continue
            if self._is_unset(path, entries) or not self._left_fresh.isdisjoint(lineage(path)):
                continue
            if is_no_state(was) or any(is_no_state(_text(entries, above)) for above in lineage(path)):
                continue
            if path not in saved.changed and not was.startswith(HELD):
                if not (was.startswith(INCIDENTAL) or now.startswith(INCIDENTAL)):
                    findings.fresh.append(Difference(path, readable(was), readable(now)))
            elif path in flags or saved.was_made_by_training(path):
                findings.pending.append(path)
            else:
                differing.append(path)
        self.pending, findings.differences = findings.pending, list(self._named(differing, entries))
        if not self._keeps_fresh:
            findings.missing_objects = self._missing_objects(entries)
        return findings

    def compare_again(self, after_the_step: Mapping[str, str]) -> list[Difference]:
        """Return the pending values that, after the first step, match neither the save nor the step after it."""
        entries, pending, self.pending = self._walk().entries, self.pending, []
        excused = set()
        for path, flags in self._guards.items():
            is_missing = not is_same(self.saved.texts.get(path, ABSENT), _text(entries, path))
            if is_missing and flags and (path.endswith(HOOKS) or is_no_state(self.saved.texts[path])):
                excused |= {path, *flags}  # with its flags unset, it is made when it is next needed
        differing = [
            path
            for path in pending
            if path not in excused
            and not self._is_unset(path, entries)
            and not is_same(now := _text(entries, path), self.saved.texts[path])
            and not is_same(now, after_the_step.get(path, ""))
            and not is_no_state(now)
        ]
        return list(self._named(differing, entries))

    def _set_up(self, entries: Mapping[str, Entry], *, is_final: bool) -> bool:
        """Restore the values that the first launch set before its first batch, if this launch has not set them.

        A boolean flag is not restored until the start hooks have run again, since it may keep one of them from acting.
        """
        placed: dict[str, Any] = {}
        for path, stored in self.record["set_up"].items():
            is_untouched = is_same(stored["built"], _text(entries, path)) and not self._is_out_of_reach(path, entries)
            is_due = is_final or not is_flag(self.saved.texts[path])
            if is_untouched and is_due and (plan := _assignment(path, self.record["set_up"], entries)):
                plan(placed)
        return bool(placed)

    def _drop_repeated_modules(self, entries: Mapping[str, Entry]) -> bool:
        """Remove the modules that the saved epoch's start code has appended a second time to a restored list."""
        modules = {path: entry for path, entry in entries.items() if entry.role == "module"}
        grown = {path.rpartition(".")[0] for path in self.restored & modules.keys()}
        added = (modules[path] for path in modules.keys() - self.saved.texts.keys() if path.rpartition(".")[0] in grown)
        repeated = [entry for entry in added if entry.key.isdigit()]
        for entry in repeated:
            del entry.holder[entry.key]
        return bool(repeated)

    def _is_wanted(self, path: str, entries: Mapping[str, Entry]) -> bool:
        if self._is_out_of_reach(path, entries) or (self._forks and path.partition(".")[0] in DATA_ROOTS):
            return False
        base = self.saved.changed.get(path, (None,))[0]
        return not self._keeps_fresh or path in self.restored or base is None or is_same(base, _text(entries, path))

    def _is_out_of_reach(self, path: str, entries: Mapping[str, Entry]) -> bool:
        """Tell whether a path is unchecked, or lies under a root that this launch does not have."""
        above = list(lineage(path))
        if self._keeps_fresh and above[-1] == code_state.ROOT:  # other code may be in use from here on
            above.pop()
        return any(map(self._rules.is_unchecked, above)) or not any(each in entries for each in above)

    def _missing_objects(self, entries: Mapping[str, Entry]) -> list[Difference]:
        """Name the roots that held state of training at the save, and that this launch does not have.

        Data is left to the checks of the loaders, since a script may hand it over only later.
        """
        texts, roots = self.saved.texts, set[str]()
        for path in (self.saved.changed.keys() & texts.keys()) | self.saved.unread:
            above = list(lineage(path))
            if any(each in entries for each in above) or above[-1] in DATA_ROOTS:
                continue
            if not (is_no_state(texts[path]) or any(map(self._rules.is_unchecked, above))):
                roots.add(min(texts.keys() & above, key=len))
        return [Difference(root, "an object with state", readable(ABSENT), _FIX_OF_MISSING) for root in sorted(roots)]

    def _is_unset(self, path: str, entries: Mapping[str, Entry]) -> bool:
        """Tell whether a path lies in a variable of the script that has no value in this launch.

        That is not a mismatch: either the script never reads the variable, or reading it raises an error.
        """
        variable = self._rules.variable_of(path)
        return variable is not None and variable not in entries

    def _may_be_made_again(self, path: str, entries: Mapping[str, Entry]) -> bool:
        texts = (self.saved.texts.get(path, ABSENT), _text(entries, path))
        return self.saved.was_made_by_training(path) or any(map(is_no_state, texts))

    def _flags_of(self, path: str, units: Mapping[str, str]) -> list[str]:
        """Find the boolean flags that changed together with an object which cannot be restored.

        For example, if ``self.ready`` was set when such an object was built, it stays unset, so that the user's code
        builds the object again.
        """
        changed, texts = self.saved.changed, self.saved.texts
        if path not in changed or changed[path][0] is None:
            return []
        nearby = (other for other, unit in units.items() if unit == units[path] or path.endswith(HOOKS))
        return [other for other in nearby if is_flag(texts.get(other, "")) and changed[other][1] == changed[path][1]]

    def _named(self, paths: list[str], entries: Mapping[str, Entry]) -> Iterator[Difference]:
        """Describe the differences. An object that cannot be restored is named once, not once for each attribute."""
        named: set[str] = set()
        for path in paths:
            if not named.intersection(lineage(path)):
                assignable = (each for each in lineage(path) if each in entries and entries[each].holder is not None)
                named.add(next(assignable, path) if path in entries else path)
                keys = (each for each in self.saved.texts if each.rpartition(".")[0] == path and each not in entries)
                shown = next(keys, path) if path in entries and isinstance(entries[path].value, dict) else path
                yield Difference(shown, readable(self.saved.texts[shown]), readable(_text(entries, shown)))


def _assignment(
    path: str, values: Mapping[str, Any], entries: Mapping[str, Entry], objects: ObjectPickler | None = None
) -> Callable[[dict[str, Any]], None] | None:
    """Return a function that restores the value at ``path``, or None if it cannot be restored.

    Assignments are planned first, since an object is restored whole or not at all. The function takes the values that
    have been put back so far, by path, and adds its own.
    """
    entry, stored = entries.get(path), values.get(path)
    if stored is None:
        return None
    key, live = (entry.key, entry.value) if entry else (stored["key"], None)
    owner = entry or entries.get(path.removesuffix(f".{key}"))
    if owner is None or not (entry.holder is not None if entry else hasattr(owner.value, "__dict__")):
        return None
    if stored["as"] == "deleted":
        return (lambda _: entry.holder.pop(key)) if entry and entry.role == "attribute" else None
    try:
        value = copied(stored["plain"]) if "plain" in stored else decode(stored.get("value"), live, objects)
    except NotPlainError:
        return None
    if stored["as"] == "parameter" and (entry is None or getattr(live, "shape", ()) != getattr(value, "shape", None)):
        return None
    if (source := stored.get("same_as")) and source not in entries and source not in values:
        return None

    def assign(placed: dict[str, Any]) -> None:
        new = placed.get(source, entries[source].value if source in entries else None) if source else value
        if stored["as"] == "module" and isinstance(owner.value, torch.nn.Module) and entry is None:
            vars(owner.value).pop(key, None)
            owner.value._modules[key] = new
        elif entry is None and stored["as"] != "attribute":
            owner.value.register_buffer(key, new, persistent=False)
        elif entry is None:
            vars(owner.value)[key] = new
        elif not source and fill(live, new, in_place=stored["in_place"]):
            new = live
        else:
            entry.holder[key] = new
        placed[path] = new

    return assign


def _text(entries: Mapping[str, Entry], path: str) -> str:
    return entries[path].text if path in entries else ABSENT
