"""Treats a nested config as a mapping of dotted keys."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Map each dotted key to its leaf. A list is a leaf, unless it holds mappings."""
    flat: dict[str, Any] = {}
    change_leaves(tree, flat.__setitem__, prefix)
    return flat


def change_leaves(tree: Mapping[Any, Any], change: Callable[[str, Any], Any], prefix: str = "") -> dict[Any, Any]:
    """Return a copy in which each leaf, as ``flatten`` sees them, has gone through ``change(key, value)``."""
    changed: dict[Any, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            changed[name] = list(change_leaves(dict(enumerate(value)), change, f"{key}.").values())
        elif isinstance(value, Mapping) and value:
            changed[name] = change_leaves(value, change, f"{key}.")
        else:
            changed[name] = change(key, value)
    return changed


def is_under(key: str, parents: Iterable[str]) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)
