"""What the audit remembers of the values: how each was built, and a short text for each in a checkpoint."""

import json
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from expmgr.state.audit.describe import INCIDENTAL
from expmgr.state.audit.walk import HELD

ABSENT = INCIDENTAL + "absent"

Record = dict[str, Any]  # `fingerprint`, compressed, the `values` that training has changed, and `aliases`


class AsBuilt(NamedTuple):
    """One value as it was before any loading or training."""

    text: str
    identity: int
    number: Any  # the value, if it is a plain number or flag


class Fingerprint(NamedTuple):
    """A short text for every value at a save, and what else is needed to compare a resume with them."""

    texts: dict[str, str]  # by path
    changed: set[str]  # by training
    unread: set[str]
    held: set[str]  # by the checkpoint itself
    sampled: int
    cut_short: bool


def pack(texts: dict[str, str], changed: list[str], held: Iterable[str], sampled: int, cut_short: bool) -> bytes:
    read_though_held = [path for path in held if not texts.get(path, HELD).startswith(HELD)]
    return zlib.compress(json.dumps([texts, changed, read_though_held, sampled, cut_short]).encode(), 1)


def fingerprint_of(saved: Record) -> Fingerprint:
    return _unpack(saved["fingerprint"])


def lineage(path: str) -> Iterator[str]:
    """The path, and then each one above it."""
    while path:
        yield path
        path = path.rpartition(".")[0]


@lru_cache(maxsize=1)  # a resume asks for the same one several times
def _unpack(packed: bytes) -> Fingerprint:
    texts, changed, read_though_held, sampled, cut_short = json.loads(zlib.decompress(packed))
    unread = {path for path, text in texts.items() if text.startswith(HELD)}
    return Fingerprint(texts, set(changed), unread, unread | set(read_though_held), sampled, cut_short)
