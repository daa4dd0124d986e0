"""Putting one saved attribute back. It is planned first, since an object is restored whole or not at all."""

from collections.abc import Callable, Mapping
from typing import Any

from expmgr.state.audit.codec import NotPlainError, decode, fill
from expmgr.state.audit.fingerprint import ABSENT, AsBuilt, Record, fingerprint_of
from expmgr.state.audit.walk import Entry

Assignment = Callable[[dict[str, Any]], None]  # takes the values put back so far, by path, and adds its own


def assignment(path: str, saved: Record, entries: Mapping[str, Entry], built: AsBuilt | None) -> Assignment | None:
    """What would put this value back, or None where that cannot be done."""
    entry, stored = entries.get(path), saved["values"].get(path)
    if stored is None:
        is_as_built = entry and built and built.number is not ABSENT and built.text == fingerprint_of(saved).texts[path]
        if not (entry and built and is_as_built and entry.holder is not None):
            return None
        stored = {"key": entry.key, "as": "attribute", "in_place": False, "value": built.number}
    key, live = (entry.key, entry.value) if entry else (stored["key"], None)
    owner = entry or entries.get(path.removesuffix(f".{key}"))
    if owner is None or not (entry.holder is not None if entry else hasattr(owner.value, "__dict__")):
        return None
    try:
        value = decode(stored.get("value"), live)
    except NotPlainError:
        return None
    if stored["as"] == "parameter" and (entry is None or getattr(live, "shape", ()) != getattr(value, "shape", None)):
        return None
    if (source := stored.get("same_as")) and source not in entries and source not in saved["values"]:
        return None

    def assign(placed: dict[str, Any]) -> None:
        new = placed.get(source, entries[source].value if source in entries else None) if source else value
        if entry is None and stored["as"] != "attribute":
            owner.value.register_buffer(key, new, persistent=False)
        elif entry is None:
            vars(owner.value)[key] = new
        elif not source and fill(live, new, in_place=stored["in_place"]):
            new = live
        else:
            entry.holder[key] = new
        placed[path] = new

    return assign
