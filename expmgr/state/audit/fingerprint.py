"""Defines what a checkpoint records of the attributes: a fingerprint of each, and which have changed."""

import json
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from expmgr.state.audit.describe import INCIDENTAL
from expmgr.state.audit.walk import ABSENT, CLASS, DATA_ROOTS, HELD, HOOKS, LOADED, RESOURCE

_EMPTY = (ABSENT, "None", "list of 0", "set of 0", f"{INCIDENTAL}dict of 0 ")

# It has the packed `fingerprint`, the `values` that training has changed, those that were `set_up` before the first
# batch, and the `aliases` and `ties` among paths.
Record = dict[str, Any]


class Fingerprint(NamedTuple):
    """Holds the fingerprint of every value at a save, and what else is needed to compare a resume with them."""

    texts: dict[str, str]  # by path
    # For each path that training has changed: its fingerprint at the first batch, if known, and the number of the walk
    # that first saw the change.
    changed: dict[str, tuple[str | None, int]]
    read_though_held: Sequence[str]  # large attributes that the checkpoint holds elsewhere
    too_large: Sequence[str] = ()  # arrays that were only sampled
    cut_short: bool = False

    @property
    def unread(self) -> set[str]:
        """The paths of the weights and buffers whose content the audit does not read, as the checkpoint holds it."""
        return {path for path, text in self.texts.items() if text.startswith(HELD)}

    @property
    def has_changed_data(self) -> bool:
        """Whether a dataset had changed by the save: it loaded data lazily, or training modified one of its arrays."""
        texts = ((path, text) for path, text in self.texts.items() if path.partition(".")[0] in DATA_ROOTS)
        return any(text == LOADED or (path in self.changed and ("[" in text or " of " in text)) for path, text in texts)

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(self).encode(), 1)

    def was_made_by_training(self, path: str) -> bool:
        """Tell whether a value is inside something that did not exist at the first batch, and so may be made again."""
        bases = [self.changed[above][0] for above in lineage(path) if above in self.changed]
        return path.endswith(HOOKS) or any(base is None or base.startswith(_EMPTY) for base in bases)


@lru_cache(maxsize=1)  # a resume asks for the same one several times
def unpack(packed: bytes) -> Fingerprint:
    return Fingerprint(*json.loads(zlib.decompress(packed)))


def lineage(path: str) -> Iterator[str]:
    """Yield a dotted path and then its parents, as ``a.b.c``, ``a.b``, ``a``."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def is_no_state(text: str) -> bool:
    """Tell whether a fingerprint belongs to a value that is never saved, since each process makes its own.

    That is a file, a secret, lazily loaded data or a class.
    """
    return text.startswith((RESOURCE, CLASS))


def is_flag(text: str) -> bool:
    return text in ("True", "False")
