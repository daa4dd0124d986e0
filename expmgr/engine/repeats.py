"""Detects a second, different fit under the same run in one process, as in a k-fold loop that names no fold."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from expmgr.errors import ExpmgrError
from expmgr.state.audit import Rules
from expmgr.state.audit.describe import INCIDENTAL, Describer, is_same
from expmgr.state.audit.walk import Walk

_COMPARED = 8  # of a model's parameters, from its end, where even a pretrained one has new ones


@dataclass(frozen=True)
class Subject:
    """A summary of the models, settings and data that one fit was given."""

    given: dict[str, str]  # the models' classes and shapes, their settings and the data, by path
    weights: list[str]
    models: list["weakref.ref[torch.nn.Module]"]
    launch: "weakref.ref[object]"  # whatever set the seed

    @classmethod
    def of(
        cls, models: Mapping[str, torch.nn.Module], rest: Mapping[str, object], rules: Rules, launch: object
    ) -> "Subject":
        given = {path: entry.text for path, entry in Walk(rest, rules).entries.items()}
        given = {p: t for p, t in given.items() if _tells_apart(t) and not rules.settings.intersection(p.split("."))}
        given |= {name: type(model).__qualname__ for name, model in models.items()}
        weights = [
            Describer().tensor(p, whole=False) for model in models.values() for p in [*model.parameters()][-_COMPARED:]
        ]
        return cls(given, weights, [weakref.ref(model) for model in models.values()], weakref.ref(launch))

    def difference_from(self, earlier: "Subject") -> str | None:
        for path in self.given.keys() & earlier.given.keys():
            if not is_same(self.given[path], earlier.given[path]):
                return f"{path} differs"
        # Under another manager the seed has been set again, and other first weights may only mean an unseeded model.
        is_new = any(ours() is not theirs() for ours, theirs in zip(self.models, earlier.models, strict=False))
        if is_new and self.launch() is earlier.launch() and self.weights != earlier.weights:
            return "the model has other first weights"
        return None


def _tells_apart(text: str) -> bool:
    """Whether a difference in this text means another fit. One path may be temporary, but a list of them is a fold."""
    return not text.startswith(INCIDENTAL) or text.startswith(f"{INCIDENTAL}list")


_fitted: dict[str, list[Subject]] = {}  # by the run's uid


def check(run_uid: str, subject: Subject, *, finished: bool) -> str | None:
    """Remember what a run is trained on. For a finished run, tell how this subject differs from that."""
    if not finished or run_uid not in _fitted:
        _fitted[run_uid] = [subject]
    differences = [subject.difference_from(earlier) for earlier in _fitted[run_uid]]
    return differences[0] if all(differences) else None


def allow(run_uid: str, subject: Subject) -> None:
    _fitted[run_uid].append(subject)


def refusal(label: str, difference: str) -> ExpmgrError:
    return ExpmgrError(
        f"Run {label} has already finished in this process, and this fit is of something else: {difference}. "
        'Give each fit a run of its own, as with identity={"fold": fold} or a tag.'
    )
