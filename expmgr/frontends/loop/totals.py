"""Keeps a running sum correct when the number of ranks changes, if each rank holds its share in a variable.

Such a share, like the sum of one rank's losses, must be told from a count that every rank keeps. The step after the
checkpoint shows which it is. If all the new ranks together add to the variable what all the old ones added in that
step, it is a share. If each new rank adds what each old one did, it is not.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from expmgr.frontends.loop.variables import ROOT, Variables
from expmgr.session import Session
from expmgr.state.training import Loaded, Part, Saving

Numbers = Mapping[str, float]


class Totals(Part):
    """Saves the script's numbers on every rank, and redistributes the sums among them when the ranks change."""

    name = "numbers"

    def __init__(self, variables: Variables, session: Session) -> None:
        self._variables, self._session = variables, session
        self._saved: list[Numbers] = []  # by old rank, until the first step
        self._handed: Numbers = {}  # those of them that this rank was given

    def numbers(self) -> dict[str, float]:
        values = ((name, _as_number(value)) for name, value in self._variables.values.items())
        return {name: value for name, value in values if value is not None}

    def texts_after_a_step(self) -> dict[str, str]:
        return {f"{ROOT}.{name}": repr(value) for name, value in self.numbers().items()}

    def capture(self, marked: None, saving: Saving) -> dict[str, float]:
        return {} if saving.from_mark else self.numbers()

    def restore(self, saved: Numbers | None, loaded: Loaded) -> None:
        if not (loaded.forks or loaded.is_finished) and loaded.world_size != self._session.ranks.group.size:
            self._saved, self._handed = [parts.get(self.name, {}) for parts in loaded.header["ranks"]], saved or {}

    def settle(self) -> None:
        """Correct the per-rank sums after the first step on another number of ranks. This is a collective.

        A variable that may or may not be such a sum is reported as a reason for inexactness.
        """
        if not self._saved:
            return
        group, saved, self._saved = self._session.ranks.group, self._saved, []
        self._variables.read()
        now, recorded, unknown = group.all_gather(self.numbers()), self._session.start.fingerprints, []
        restored, given = self._variables.restored_numbers(), group.all_gather(self._handed)
        with self._variables.restored():
            for name in sorted({*restored, *saved[0]} & self._variables.values.keys()):
                then = [float(texts.get(f"{ROOT}.{name}", "nan")) for texts in recorded] or [math.nan] * len(saved)
                old = [numbers.get(name, math.nan) for numbers in saved]
                handed = [numbers.get(name, math.nan) for numbers in given]
                added, adds = _differences(then, old), _differences([each.get(name, math.nan) for each in now], handed)
                if sum(added) and math.isclose(sum(adds), sum(added), rel_tol=1e-4):
                    self._deal_out(name, sum(old) - sum(handed))
                elif name in restored and not (len({*old}) == len({*added, *adds}) == 1 and all(adds)):
                    unknown.append(f"{ROOT}.{name}")
        if unknown:
            listed = ", ".join(unknown[:5])
            self._session.checks.inexact(
                f"each new rank takes {listed} from one old rank, so a sum over the ranks will be off"
            )

    def _deal_out(self, name: str, amount: float) -> None:
        values, group = self._variables.values, self._session.ranks.group
        is_whole = isinstance(_as_number(values[name]), int)
        values[name] = values[name] + ((int(amount) + group.rank) // group.size if is_whole else amount / group.size)


def _as_number(value: Any) -> Any:
    if type(value) is torch.Tensor and value.dim() == 0 and not value.is_meta:
        value = value.item()
    return value if type(value) is float or (type(value) is int and value.bit_length() < 64) else None


def _differences(after: Sequence[float], before: Sequence[float]) -> list[float]:
    return [one - other for one, other in zip(after, before, strict=True)]
