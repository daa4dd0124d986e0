"""Digests the weights and the optimizers' state after a step, and tells how far two such states are apart."""

import base64
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from expmgr.distributed.zero import own_values
from expmgr.state.arrays import sample
from expmgr.state.digests import checksums, local_values
from expmgr.state.optimizers import group_settings, labelled_parameters, labelled_state, own_table
from expmgr.state.training import Training
from expmgr.state.trees import leaves_by_path

SETTINGS = "the optimizer's settings"
# Each kind of tensor is sampled in at most this many tensors.
_MOST_TENSORS = 256
# The weights of an optimizer that has state. Any other kind is "weights", "buffers" or a key of that state.
_STEERED = "steered weights"
_BUFFERS = "buffers"

Samples = dict[str, dict[str, torch.Tensor]]  # by kind and name


class Distance(NamedTuple):
    """Measures how far apart two results of one step are, relative to the size of the update."""

    share: float
    kind: str


class Measurement:
    """Reads this rank's weights, buffers and optimizer state as they are now, on the device where they lie."""

    def __init__(self, training: Training) -> None:
        training.index.refresh()
        names, self._settings = training.index.names(), list[object]()
        self._kinds: dict[str, tuple[str, torch.Tensor]] = {
            name: ("weights", own_values(weights)) for name, weights in sorted(training.index.parameters.items())
        }
        for name, optimizer in training.inner_optimizers().items():
            parameters = labelled_parameters(optimizer, names)
            for label, entry in labelled_state(optimizer, names).items():
                for path, leaf in sorted(leaves_by_path(entry).items(), key=lambda item: str(item[0])):
                    if torch.is_tensor(leaf):
                        key = ".".join(map(str, path))
                        self._kinds[f"{key} of {label} in {name}"] = (f"{name}.{key}", leaf)
                        if label in self._kinds and label in parameters and leaf.numel() > 1:
                            self._kinds[label] = (_STEERED, parameters[label])
            for group in own_table(optimizer, "param_groups", list):
                numbers = group_settings(group).items()
                self._settings.append(sorted((key, float(value)) for key, value in numbers if _is_a_number(value)))
        self._buffers = dict(sorted(training.index.persistent_buffers().items()))

    @property
    def names(self) -> list[str]:
        return [*self._kinds, SETTINGS]

    @property
    def gradient_carriers(self) -> set[str]:
        """The names of the tensors in which any rounding of a gradient would show."""
        states = {
            name for name, (kind, t) in self._kinds.items() if kind not in ("weights", _STEERED) and t.numel() > 1
        }
        return states or {name for name, (_, tensor) in self._kinds.items() if tensor.requires_grad}

    def digests(self) -> list[str]:
        """Return a short digest for each of ``names``."""
        sums = checksums([tensor for _, tensor in self._kinds.values()])
        return [digest[:12] for digest in (*sums, xxhash.xxh3_64_hexdigest(repr(self._settings).encode()))]

    def buffer_digests(self) -> dict[str, str]:
        return dict(zip(self._buffers, checksums(list(self._buffers.values())), strict=True))

    def samples(self, count: int) -> Samples:
        """Copy about this many values of each kind of tensor to the host."""
        by_kind = defaultdict[str, dict[str, torch.Tensor]](dict)
        for name, (kind, tensor) in (self._kinds | {n: (_BUFFERS, b) for n, b in self._buffers.items()}).items():
            if tensor.is_floating_point() and (parts := local_values(tensor)) and tensor.layout == torch.strided:
                by_kind[kind][name] = parts[0]
        found = {}
        for kind, tensors in by_kind.items():
            names = list(tensors)[:: math.ceil(len(tensors) / _MOST_TENSORS)]
            values = count // len(names)
            found[kind] = {name: sample(tensors[name], values).flatten().to("cpu", copy=True) for name in names}
        return found


def digest_of(digests: list[str]) -> str:
    return xxhash.xxh3_64_hexdigest("".join(digests).encode())


def encode(samples: Samples) -> dict[str, str]:
    joined = {kind: torch.cat([values.float() for values in tensors.values()]) for kind, tensors in samples.items()}
    return {kind: base64.b64encode(values.numpy().tobytes()).decode() for kind, values in joined.items()}


def distance(
    before: Samples, now: Samples, then: dict[str, str], *, is_low_precision: bool, is_unchecked: Callable[[str], bool]
) -> Distance:
    """Compare the step from ``before`` to ``now`` with the recorded one that led to ``then``.

    Return the distance of the kind of tensor that is furthest off. One rounding error in each value is forgiven: that
    of the value's own dtype if ``is_low_precision``, and otherwise that of float32.
    """
    earlier = {name: values for tensors in before.values() for name, values in tensors.items()}

    def shares() -> Iterator[Distance]:
        for kind in now.keys() | then.keys():
            tensors, theirs = now.get(kind, {}), np.frombuffer(base64.b64decode(then.get(kind, "")), np.float32)
            if not tensors or sum(map(len, tensors.values())) != len(theirs):
                yield Distance(math.inf, kind)
                continue
            errors, changes = [], []
            pieces = torch.tensor(theirs).split([len(values) for values in tensors.values()])
            for (name, values), expected in zip(tensors.items(), pieces, strict=True):
                if kind != _BUFFERS or not is_unchecked(name):
                    rounding = torch.finfo(values.dtype if is_low_precision else torch.float32).eps
                    ours = values.float()
                    start = earlier[name] if name in earlier and len(earlier[name]) == len(ours) else 0
                    is_same = (ours == expected) | (ours.isnan() & expected.isnan())  # a mask holds infinities
                    error = ((ours - expected).abs() - rounding * ours.abs()).clamp(min=0)
                    errors.append(error.masked_fill(is_same, 0))
                    changes.append((expected - start).abs().nan_to_num(0.0, 0.0))
            if errors:
                yield Distance(_share(torch.cat(errors), torch.cat(changes), is_robust=kind == _STEERED), kind)

    return max(shares(), default=Distance(0.0, ""))


def _share(errors: torch.Tensor, changes: torch.Tensor, *, is_robust: bool) -> float:
    """Return the size of the errors relative to that of the update.

    With ``is_robust``, take the median of the ratios. Adam can turn a gradient that is only rounding noise into a
    full-size step, so the weights that it updates are judged that way.
    """
    errors, changes = errors.double(), changes.double()
    if not errors.isfinite().all():
        return math.inf
    if is_robust and changes.any():
        return float((errors / changes)[changes > 0].median())
    return float(errors.norm() / changes.norm()) if errors.any() else 0.0


def _is_a_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) or (isinstance(value, torch.Tensor) and value.numel() == 1)
