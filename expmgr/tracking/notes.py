"""Keeps expmgr's part of an MLflow description up to date, and every line that somebody else has typed.

The marker that opens expmgr's part lists a short digest of each line that expmgr wrote. So the text itself tells whose
a line is, also when an editor that was opened long ago writes it back.
"""

import re
from collections.abc import Callable

import xxhash

from expmgr.tracking.limits import fit_value

# A link without a text shows as nothing.
_OPEN = re.compile(r"\[\]\(#expmgr(?:-([0-9a-f]*))?\)")
_CLOSE = "[](#your-notes-go-below)"
_OUTDATED = "**An earlier description follows. It is out of date, and kept for any notes in it.**"
_DIGITS = 6


def with_block(note: str, describe: Callable[[int], str], length: int) -> str:
    """Return the description with expmgr's part renewed. Lines that were typed above or inside it move below it.

    ``describe`` gives the part in at most so many characters, and ``length`` is the store's limit for the whole.
    """
    opened = _OPEN.search(note)
    before, rest = (note[: opened.start()], note[opened.end() :]) if opened else ("", note)
    inside, _, after = rest.partition(_CLOSE)
    typed = _typed_lines(inside, set(re.findall("." * _DIGITS, opened[1] or "")) if opened else set())
    if typed and opened and not opened[1]:  # without digests, nothing tells whose its lines are
        typed = f"{_OUTDATED}\n\n{typed}"
    # Until it is expanded, the UI takes clicks only on the first line, which has the links.
    if typed := "\n\n".join(filter(str.strip, [before.strip("\r\n"), typed])):
        after = f"\n\n{typed}\n\n{after.lstrip()}".rstrip()
    after = after or "\n\n"  # a place to type

    room = length
    while room > 0:
        text = fit_value(describe(room), room)
        renewed = f"[](#expmgr-{''.join(_digests(text))}){text}\n\n{_CLOSE}{after}"
        if len(renewed) <= length:
            return renewed
        room = min(room, len(text)) - (len(renewed) - length)
    return note


def _typed_lines(text: str, ours: set[str]) -> str:
    """Return the lines of a description that users have typed, with a blank line wherever expmgr's stood between."""
    pieces: list[list[str]] = [[]]
    for line in text.split("\n"):
        if line.strip() and _digest(line) in ours:
            pieces.append([])
        else:
            pieces[-1].append(line)
    return "\n\n".join(piece.strip("\r\n") for piece in map("\n".join, pieces) if piece.strip())


def _digests(text: str) -> list[str]:
    return [_digest(line) for line in text.split("\n") if line.strip()]


def _digest(line: str) -> str:
    return xxhash.xxh32_hexdigest(line.strip().encode(errors="replace"))[:_DIGITS]
