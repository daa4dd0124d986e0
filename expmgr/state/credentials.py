"""Finds the secrets in a training's state by their names and keys, as the config's rules do."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from expmgr.config.secrets import MASK, Secrets
from expmgr.objects import attributes_of
from expmgr.state.trees import replace_leaves

_DEEPEST, _MOST_ITEMS = 3, 100


def is_secret(name: object, value: object, secrets: Secrets) -> bool:
    """Tell whether a value is text under a secret's name, or holds such text. That text is masked from then on."""
    if not (isinstance(name, str) and secrets.hides_attribute(name, is_text=isinstance(value, str | bytes))):
        return False
    texts = list(_texts_in(value, _DEEPEST))
    secrets.learn(texts)
    return bool(texts)


def masked(tree: Any, secrets: Secrets) -> Any:
    """Return a state with ``***`` in place of each secret. Only the containers on the way to one are copied."""
    if type(tree) is str:
        return MASK if secrets.is_credential(tree) else tree
    items = ((key, old, MASK if is_secret(key, old, secrets) else masked(old, secrets)) for key, old in _items(tree))
    changed = {(key,): new for key, old, new in items if new is not old}
    return replace_leaves(tree, changed) if changed else tree


def unmasked(saved: Any, live: Any) -> Any:
    """Replace each ``***`` in a saved state with this launch's own value. Drop a key for which it has none."""
    if type(saved) is str:
        return live if saved == MASK else saved
    if not (items := list(_items(saved))):
        return saved
    if not isinstance(saved, dict):
        others = live if isinstance(live, list | tuple) and len(live) == len(saved) else [None] * len(saved)
        return type(saved)(map(unmasked, saved, others))
    own, filled = live if isinstance(live, Mapping) else {}, copy.copy(saved)
    for key, item in items:
        if key not in own and type(item) is str and item == MASK:
            del filled[key]
        else:
            filled[key] = unmasked(item, own.get(key))
    return filled


def has_masks(saved: Any) -> bool:
    return saved == MASK if type(saved) is str else any(has_masks(item) for _, item in _items(saved))


def _items(node: Any) -> Iterable[tuple[Any, Any]]:
    """Return the items of a container that may hold a secret. A list of numbers may be long, and is not read."""
    if type(node) in (dict, OrderedDict, defaultdict):
        return list(node.items())
    return enumerate(node) if type(node) in (list, tuple) and node and type(node[0]) not in (int, float) else ()


def _texts_in(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str | bytes):
        yield from filter(None, [value if isinstance(value, str) else value.decode("latin-1")])
    elif depth and not callable(value):  # a layer may well be called `secret`
        table = value if isinstance(value, dict) else attributes_of(value)
        items = list(value) if isinstance(value, list | tuple | set) else list(table.values())
        for item in items[:_MOST_ITEMS]:
            yield from _texts_in(item, depth - 1)
