"""Limits how deep and how large a config may be, measuring it before anything is expanded.

docs/reference/configuration.md states the limits.
"""

import io
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import yaml
from omegaconf._utils import split_key

from expmgr.config.references import references
from expmgr.errors import ConfigError

MOST_LEVELS = 32
MOST_VALUES = 100_000
MOST_ARGUMENT_VALUES = 1_000_000  # these never become OmegaConf's nodes, which are slow
MOST_CHARACTERS = 10_000_000
MOST_FILE_BYTES = 2 << 20

_PLACE_SHOWN = 120

Place = tuple[str, ...]


class Size(NamedTuple):
    """Says how large a part of a config is, with aliases and interpolations written out."""

    values: int = 1
    characters: int = 0
    levels: int = 0  # of lists and mappings

    def plus(self, part: "Size", *, nested: bool) -> "Size":
        levels = max(self.levels, part.levels + nested)
        return Size(self.values + part.values, self.characters + part.characters, levels)


def check_size(place: str, size: Size, most_values: int = MOST_VALUES) -> None:
    if size.levels > MOST_LEVELS:
        raise too_deep(place)
    for found, most, what in ((size.values, most_values, "values"), (size.characters, MOST_CHARACTERS, "characters")):
        if found > most:
            raise ConfigError(
                _shortened(place),
                f"the config has more than {most:,} {what}, with each alias and interpolation written out. "
                "Keep large data in a file of its own, and give its path.",
            )


def too_deep(place: str) -> ConfigError:
    return ConfigError(
        _shortened(place),
        f"is nested more than {MOST_LEVELS} levels deep, or contains itself. Flatten it, or break the cycle.",
    )


def check_yaml(text: str, name: str) -> None:
    """Raise if a YAML text exceeds the limits. It reads parser events, so it neither recurses nor expands aliases."""
    anchors: dict[str | None, Size] = {}
    unclosed: list[tuple[str | None, Size]] = []
    total = Size(0)
    # From a stream, so that an error quotes no line: it could hold a secret.
    for event in yaml.parse(io.StringIO(text), yaml.SafeLoader):
        place = f"{name}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, Size(levels=1)))
            total = total.plus(Size(levels=len(unclosed)), nested=False)
        elif isinstance(event, yaml.CollectionEndEvent | yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.CollectionEndEvent):
                anchor, size = unclosed.pop()
            else:
                anchor, size = _leaf(event, anchors, [anchor for anchor, _ in unclosed], place)
                total = total.plus(size._replace(levels=size.levels + len(unclosed)), nested=False)
            anchors[anchor] = size
            if unclosed:
                unclosed[-1] = unclosed[-1][0], unclosed[-1][1].plus(size, nested=True)
        check_size(place, total)


def check_interpolations(written: Any) -> None:
    """Raise if the config would exceed the limits once resolved. An endless chain raises ``RecursionError``."""
    sizes: dict[Place, Size] = {}

    def measure(place: Place, node: Any) -> Size:
        if place not in sizes:
            size = sizes[place] = Size(1, len(node) if isinstance(node, str) else 0)  # what a cycle finds
            for name, child in _children(node).items():
                size = size.plus(measure((*place, name), child), nested=True)
            for target in targets(place, node):
                size = size.plus(measure(*target), nested=False)
            check_size(".".join(place) or "config", size)
            sizes[place] = size
        return sizes[place]

    def targets(place: Place, node: Any) -> Iterator[tuple[Place, Any]]:
        if not isinstance(node, str):
            return
        for reference in references(node):
            dots = len(reference) - len(reference.lstrip("."))
            if found := find((*(place[:-dots] if dots else ()), *filter(None, split_key(reference)))):
                yield found

    indexes: dict[Place, dict[str, Any]] = {}

    @cache
    def find(wanted: Place) -> tuple[Place, Any] | None:
        place: Place = ()
        node: Any = written
        for name in wanted:
            for _ in range(MOST_LEVELS):  # the way may lead through sections that are interpolations
                place, node = next(targets(place, node), (place, node))
            if place not in indexes:
                indexes[place] = _children(node)
            if name not in indexes[place]:
                return None
            place, node = (*place, name), indexes[place][name]
        return place, node

    measure((), written)


def _leaf(
    event: yaml.ScalarEvent | yaml.AliasEvent, anchors: dict[str | None, Size], around: list[str | None], place: str
) -> tuple[str | None, Size]:
    if isinstance(event, yaml.ScalarEvent):
        return event.anchor, Size(1, len(event.value))
    if event.anchor in around:
        raise ConfigError(place, f"*{event.anchor} is inside the value that it refers to. Break the cycle.")
    return None, anchors.get(event.anchor, Size())  # loading reports an unknown one


def _children(node: Any) -> dict[str, Any]:
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return {str(name): child for name, child in items}


def _shortened(place: str) -> str:
    return place if len(place) <= _PLACE_SHOWN or ", line " in place else f"{place[:_PLACE_SHOWN]}..."
