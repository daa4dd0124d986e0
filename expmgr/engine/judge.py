"""Records what a step gave on every rank, and compares a repeated step with such a record."""

import logging
import math
from typing import Literal, NamedTuple

import torch

from expmgr.lifecycle.group import Group
from expmgr.runs.format.proofs import Proof
from expmgr.state.audit import Rules
from expmgr.state.capture import TrainingState
from expmgr.state.determinism import draws_are_as_before, fixed_draws, sums_may_be_reordered
from expmgr.state.proof import SETTINGS, Measurement, Samples, digest_of, distance, encode

log = logging.getLogger(__name__)

# How far two results of a step may be apart, as a share of what the step changed, before rounding cannot be the cause.
# docs/reference/performance.md has the measurements. The second is for other hardware, and for kernels that vary from
# run to run.
TOLERANCE, WIDE_TOLERANCE = 1e-3, 0.1
# Of each kind of tensor, rank 0 samples about the first number of values, and any other rank the second.
_VALUES, _FEWER_VALUES = 4096, 512
_OTHER_DRAWS = "this machine draws other random numbers from a seed"


class Comparison(NamedTuple):
    """Tells how a repeated step compares with its record."""

    verdict: Literal["exact", "close", "differs"]
    share: float = 0.0
    difference: str = ""  # as in "model.weight is off by 3 times the size of the update"
    has_other_settings: bool = False  # the optimizer's, after the step
    why_not_comparable: str | None = None  # a cause for which the same code would not give the same step


class _Finding(NamedTuple):
    digest: str
    is_finite: bool
    share: float | None  # None where the record has no samples of this rank


class Judge:
    """Measures the weights and optimizers around a step. Every public method is a collective."""

    def __init__(self, state: TrainingState, rules: Rules, group: Group) -> None:
        self._state, self._training, self._rules, self._group = state, state.training, rules, group
        self._values = _VALUES if group.is_leader else _FEWER_VALUES
        self._before: Samples = {}

    def before_step(self) -> None:
        self._before = Measurement(self._training).samples(self._values)

    def record(self, attributes: dict[str, str]) -> Proof | None:
        """Return the proof record of the step just taken, on rank 0.

        It is None on other ranks, and if the weights are not finite.
        """
        digests, samples, buffers = list[str](), dict[str, str](), dict[str, str]()
        try:
            if self._state.is_finite():
                measured = Measurement(self._training)
                samples, buffers = encode(measured.samples(self._values)), measured.buffer_digests()
                digests = measured.digests()
        except (RuntimeError, NotImplementedError) as error:  # an unusual tensor must not end the training
            log.warning(
                "No proof is recorded for step %d, since the weights or the optimizer's state could not be read (%s). "
                "Training goes on. To test a resume, run `expmgr drill`.",
                self._training.step,
                error,
            )
        own = digest_of(digests) if digests else ""
        is_like_the_leader = self._group.broadcast(own) == own
        ranks = self._group.gather((own, attributes, {} if is_like_the_leader else samples))
        if not (self._group.is_leader and all(digest for digest, _, _ in ranks)):
            return None
        return Proof(
            step=self._training.step,
            ranks=[digest for digest, _, _ in ranks],
            attributes=[texts for _, texts, _ in ranks],
            tensors=digests,
            buffers=buffers,
            samples=samples,
            others={str(rank): theirs for rank, (_, _, theirs) in enumerate(ranks) if theirs},
            draws=fixed_draws(self._training.device),
        )

    def compare(self, expected: Proof, *, may_round: bool) -> Comparison:
        """Compare the step just taken with its record. Set ``may_round`` if hardware, threads or libraries differ."""
        training, measured, rank = self._training, Measurement(self._training), self._group.rank
        is_wide = may_round or sums_may_be_reordered()
        is_wide |= training.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled()
        digests, share = measured.digests(), None
        if theirs := (expected.samples if self._group.is_leader else expected.others.get(str(rank))):
            now, is_unchecked = measured.samples(self._values), self._is_unchecked
            share = distance(self._before, now, theirs, is_low_precision=is_wide, is_unchecked=is_unchecked).share
        ranks = self._group.gather(_Finding(digest_of(digests), self._state.is_finite(), share))
        found = Comparison("exact")
        if self._group.is_leader:
            pairs = zip(measured.names, digests, expected.tensors, strict=False)
            differing = [name for name, ours, then in pairs if ours != then]
            buffers = measured.buffer_digests().items()
            differing += [n for n, d in buffers if d != expected.buffers.get(n, d) and not self._is_unchecked(n)]
            if differing or [each.digest for each in ranks] != expected.ranks:
                # One kernel's rounding shows in the gradients first. Other hardware may round the update too.
                is_rounding = may_round or not differing or not measured.gradient_carriers.isdisjoint(differing)
                tolerance = (WIDE_TOLERANCE if is_wide else TOLERANCE) if is_rounding else -1.0
                has_other_draws = may_round and not draws_are_as_before(expected.draws, training.device)
                found = self._weigh(expected, ranks, differing, tolerance)._replace(
                    has_other_settings=SETTINGS in differing,
                    why_not_comparable=_OTHER_DRAWS if has_other_draws else None,
                )
        return self._group.broadcast(found)

    def _weigh(self, expected: Proof, ranks: list[_Finding], differing: list[str], tolerance: float) -> Comparison:
        shares = []
        for own, then in zip(ranks, expected.ranks, strict=True):
            # A rank without samples was a copy of rank 0, and has to be one still. Format 3 has none of any shard.
            is_covered = own.digest in (then, ranks[0].digest) or (self._training.is_sharded and not expected.draws)
            share = own.share if own.share is not None else 0.0 if is_covered else math.inf
            shares.append(share if own.is_finite else math.inf)
        rank = shares.index(share := max(shares))
        where = differing[0] if differing and not rank else f"the state of rank {rank}"
        amount = f"is off by {share:.2g} times the size of the update" if 0 < share < math.inf else "differs"
        difference = f"{where} {amount if ranks[rank].is_finite else 'is not finite'}"
        return Comparison("close" if share <= tolerance else "differs", share, difference)

    def _is_unchecked(self, buffer: str) -> bool:
        return self._rules.is_unchecked(buffer) or self._rules.is_unchecked(f"model.{buffer}")
