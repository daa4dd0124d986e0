"""Reads the command line of a Python process."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_OPTION = re.compile(r"-([bBdEiIOPqRsSuvx]*)([cmWX]?)(.*)", re.DOTALL)
_RANK = re.compile(r"--local[-_]rank=\d+")  # which torch.distributed.launch adds


class Command(NamedTuple):
    """Holds what follows ``python``, and the folder in which that was given."""

    options: list[str]  # the interpreter's
    program: list[str]  # ["-m", MODULE], or a script's path as it was typed
    arguments: list[str]
    folder: str

    @classmethod
    def parse(cls, words: Sequence[str], folder: str) -> "Command | None":
        """Parse the words that follow ``python``.

        Return None if they name neither a script nor a module, as with ``-c``.
        """
        options, rest = list[str](), iter(words)
        for word in rest:
            if not (option := _OPTION.fullmatch(word)):
                return cls(options, [word], list(rest), folder)
            flags, letter, attached = option.groups()
            if letter == "c" or not (flags or letter):
                break
            value = [f"-{letter}", attached or next(rest, "")] if letter else []
            options += [f"-{flags}"] if flags else []
            if letter == "m":
                return cls(options, value, list(rest), folder)
            options += value
        return None

    @property
    def words(self) -> list[str]:
        return [*self.options, *self.program, *self.arguments]

    @property
    def target(self) -> list[str]:
        """Return the program with a script's path made absolute, as Lightning gives it to the ranks that it starts."""
        return self.program if self.program[0] == "-m" else [os.path.normpath(os.path.join(self.folder, *self.program))]

    @property
    def shared_by_ranks(self) -> list[str]:
        """Return the program and the arguments, as all ranks of a launch have them."""
        return [*self.target, *(word for word in self.arguments if not _RANK.fullmatch(word))]
