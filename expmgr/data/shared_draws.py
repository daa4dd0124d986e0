"""Records, in a few bytes, the random numbers that a loader has drawn from generators which training also uses.

A replay needs such a generator's state before each fetch, which takes 5 kB. Most of that is a table of 624 words that
the generator hands out in turn, so a record keeps only the words that the fetch has used.
"""

import ast
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from expmgr.data.draws import States

_TORCH, _PYTHON, _NUMPY = range(3)  # their numbers among the ``Generators``
_WORDS = 624
_TORCH_TABLE, _TORCH_POSITION = struct.Struct(f"={_WORDS}Q"), struct.Struct("=16xQ")  # the table follows the position
_NUMPY_TABLE = struct.Struct(f"={_WORDS + 1}I")  # with the position at its end
_HEAD = struct.Struct("<QI")  # of a note: the batches that had been read before it, and its length
_CHUNK_BYTES = 1 << 16  # so that a note is added without copying all the others


def used_part(number: int, before: Any, after: Any) -> Any:
    """Return the generator state ``before``, keeping only the random words that were drawn by ``after``.

    The rest of the Mersenne Twister's table is zeroed, and the same draws still give the same numbers.
    """
    (table, first), (table_after, last) = _table_of(number, before), _table_of(number, after)
    if not table or table != table_after or first > last:  # a new table is computed from all of the old one
        return before
    used = [*[0] * first, *table[first:last], *[0] * (_WORDS - last)]
    if number == _TORCH:
        start = _TORCH_POSITION.size
        return before[:start] + _TORCH_TABLE.pack(*used) + before[start + _TORCH_TABLE.size :]
    if number == _PYTHON:
        return before[0], (*used, first), *before[2:]
    return _NUMPY_TABLE.pack(*used, first), *before[1:]


def with_note(chunks: tuple[bytes, ...], start: int, states: States) -> tuple[bytes, ...]:
    packed = zlib.compress(repr(states).encode())
    note = _HEAD.pack(start, len(packed)) + packed
    return (*chunks[:-1], chunks[-1] + note) if chunks and len(chunks[-1]) < _CHUNK_BYTES else (*chunks, note)


def noted_in(chunks: tuple[bytes, ...]) -> Iterator[tuple[int, States]]:
    for chunk in chunks:
        at = 0
        while at < len(chunk):
            start, length = _HEAD.unpack_from(chunk, at)
            at += _HEAD.size + length
            yield start, ast.literal_eval(zlib.decompress(chunk[at - length : at]).decode())


def _table_of(number: int, state: Any) -> tuple[Any, int]:
    """Return a global generator's table and its position there. Any other generator's state is left whole."""
    if number == _TORCH:
        return _TORCH_TABLE.unpack_from(state, _TORCH_POSITION.size), _TORCH_POSITION.unpack_from(state)[0]
    if number == _PYTHON:
        return state[1][:_WORDS], state[1][_WORDS]
    if number == _NUMPY and isinstance(state, tuple):
        *table, position = _NUMPY_TABLE.unpack(state[0])
        return table, position
    return (), 0
