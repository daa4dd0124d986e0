"""Reads what an attempt has recorded of the run's first step, and of the step after each of its checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from expmgr.runs.format.manifest import Manifest, Stage
from expmgr.runs.format.records import FIRST_STEP_FILE, PROOFS_FILE, attempt_folder, checked, read_object
from expmgr.storage import Storage


@dataclass(frozen=True)
class Proof:
    """Holds digests and samples of the weights and optimizer state after one step, for a resume to compare with."""

    step: int
    ranks: list[str]  # each rank's digest of its weights and optimizers
    attributes: list[dict[str, str]]  # each rank's fingerprints of what the checkpoint could not store
    tensors: list[str]  # rank 0's digest of each tensor, in the order of their names, to name the one that differs
    buffers: dict[str, str]  # rank 0's, which DDP gives to the others
    samples: dict[str, str]  # some of rank 0's values of each kind, as float32 in base64
    others: dict[str, dict[str, str]] = field(default_factory=dict)  # fewer, of each rank that is unlike rank 0
    draws: list[float] = field(default_factory=list)  # random numbers from a fixed seed
    may_round: bool = False  # it was taken over from an attempt on other hardware or libraries


def proof_of(run: Storage, checkpoint: Manifest) -> Proof | None:
    return _among(_read_proofs(run, checkpoint.attempt), checkpoint)


def newest_with_a_proof(run: Storage, checkpoints: Sequence[Manifest]) -> Manifest | None:
    """Return the newest of these checkpoints, given oldest first, that has a proof.

    Checkpoints before format 3 have none.
    """
    read = cache(partial(_read_proofs, run))
    return next((each for each in reversed(checkpoints) if each.format >= 3 and _among(read(each.attempt), each)), None)


def first_step_of(run: Storage, attempt: int) -> Proof | None:
    """Read the run's first step, if this attempt took it."""
    return checked(read_object(run, f"{attempt_folder(attempt)}/{FIRST_STEP_FILE}"), Proof)


def _read_proofs(run: Storage, attempt: int) -> dict[str, Any]:
    return read_object(run, f"{attempt_folder(attempt)}/{PROOFS_FILE}") or {}


def _among(proofs: dict[str, Any], checkpoint: Manifest) -> Proof | None:
    """Look up a checkpoint's proof by its step alone.

    The next step is the same whether it was saved before or after a validation.
    """
    return None if checkpoint.position.stage is Stage.FINAL else checked(proofs.get(str(checkpoint.step)), Proof)
