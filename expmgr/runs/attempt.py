"""Writes to a run folder for the attempt that owns the run. No other code adds to its journal or checkpoints."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import yaml

from expmgr.config.schema import KeepConfig
from expmgr.config.secrets import Secrets
from expmgr.errors import RunDeletedError, TakenOverError
from expmgr.runs import ownership
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.catalog import CHECKPOINTS, remove_checkpoint
from expmgr.runs.format.journal import Journal
from expmgr.runs.format.manifest import MANIFEST_FILE, Manifest
from expmgr.runs.format.packs import PACKS, remove_packs, unused_packs
from expmgr.runs.format.proofs import Proof, newest_with_a_proof
from expmgr.runs.format.records import (
    ACCEPTS_FILE,
    CONFIG_FILE,
    FORMAT_VERSION,
    HEARTBEAT_FILE,
    OWNER_FILE,
    PROOFS_FILE,
    STOP_FILE,
    attempt_folder,
    encode,
    read_json,
    read_owner,
)
from expmgr.runs.format.run_record import amend_run_record
from expmgr.runs.identity.spec import RunSpec
from expmgr.runs.retention import keep_proven, keep_uploaded, rules_for, superseded
from expmgr.storage import Log

log = logging.getLogger(__name__)

_BEATS_PER_SYNC = 3
_SUMMARY = ("name", "step", "epoch", "reason", "parent", "metrics", "exact", "finite", "size")


class ActiveAttempt:
    def __init__(self, spec: RunSpec, run_uid: str, number: int, upload_seconds: float = 0.0) -> None:
        """Open the attempt's journal and log. The caller has already created its owner file."""
        self.storage, self.run_uid, self.number = spec.storage, run_uid, number
        self.journal = Journal(self.storage, number)
        self.kept: list[Manifest] = []
        # All of those but the ones that stay only as milestones, of which a long run has thousands.
        self.contenders: list[Manifest] = []
        self._last_packs: Collection[str] = ()  # the next incremental save builds on them
        self._has_packs, self._format = False, FORMAT_VERSION
        self._owner = read_owner(self.storage, number)
        self._superseded = self._deleted = self._noticed = False
        self.trained_to_the_end = False  # and the final checkpoint, if there is to be one, is committed
        self.inexact_reasons: list[str] = []
        self._spec, self._upload_seconds = spec, upload_seconds
        self._folder = attempt_folder(number)
        self._damaged: list[str] = []
        self._earlier_keep: list[KeepConfig] = []
        self._proofs: dict[int, Proof] = {}  # this attempt's, by the checkpoint's step
        self._proven: set[tuple[int, int]] = set()  # the attempts and steps of checkpoints that have a proof
        self._log = _LogFile(self.storage.open_log(f"{self._folder}/log", ".txt"), spec.secrets)
        self._closing = threading.Event()
        self._heartbeat: threading.Thread | None = None

    @property
    def taken_over(self) -> bool:
        """Whether a later attempt is known to own the run, or it is known to be deleted. This reads no storage."""
        return self._superseded or self._deleted

    @property
    def has_committed(self) -> bool:
        return bool(self.kept) and self.kept[-1].attempt == self.number

    def open(self, on_stop_request: Callable[[], None]) -> None:
        self._log.attach()
        self._heartbeat = threading.Thread(target=self._beat, args=[on_stop_request], name="expmgr-beat", daemon=True)
        self._heartbeat.start()
        config = yaml.safe_dump(self._spec.config, sort_keys=False, allow_unicode=True)
        self.storage.write(f"{self._folder}/{CONFIG_FILE}", config.encode())

    def accept(self, run: RunFolder, damaged: Iterable[str]) -> None:
        """Record which checkpoints this attempt builds on. Damaged ones stay until a commit supersedes them."""
        catalog, self._damaged, self._earlier_keep = run.catalog, sorted(damaged), run.keep_history
        self.kept = [manifest for manifest in catalog.accepted if manifest.name not in self._damaged]
        self.contenders = list(self.kept)
        self._last_packs = self.kept[-1].packs if self.kept else ()
        if proven := newest_with_a_proof(self.storage, self.kept):
            self._proven = {(proven.attempt, proven.step)}
        self.check_still_owner()
        names = [manifest.name for manifest in self.kept]
        self.storage.write(f"{self._folder}/{ACCEPTS_FILE}", encode({"checkpoints": names}))
        self.storage.clear_partial(CHECKPOINTS)
        for name in catalog.debris:
            remove_checkpoint(self.storage, name)
        if target := self.storage.link_target(CHECKPOINTS):
            log.warning("%s is outside the run, so the checkpoints that earlier attempts left there stay.", target)
        self._format = run.record.format
        self._has_packs = any(files.owner.settings.get("checkpoint.incremental") for files in run.files)
        if self._has_packs and self.number > 1:
            self.storage.clear_partial(PACKS)

    def upgrade_format(self) -> None:
        """Mark the run with the present format before a save, or an earlier release would misread it."""
        if self._format < FORMAT_VERSION:
            amend_run_record(self.storage, format=FORMAT_VERSION)
            self._format = FORMAT_VERSION

    def store(self, name: str, content: dict[str, Any]) -> bool:
        """Write a small file into the attempt's folder. Training does not depend on it, so a failure only warns."""
        try:
            if not (self.taken_over or ownership.is_claim_gone(self.storage, self.number, self._owner)):
                self.storage.write(f"{self._folder}/{name}", encode(content))
                return True
        except OSError as error:
            log.warning("%s could not be written: %s", name, error)
        return False

    def store_proof(self, step: int, proof: Proof) -> None:
        """Store the proof of the step after ``step``, and delete a checkpoint that was kept only for its proof."""
        saved = {each.step for each in self.contenders if each.attempt == self.number}
        earlier = [(each, older) for each, older in self._proofs.items() if each in saved and each != step]
        self._proofs = dict([*earlier[-1:], (step, proof)])
        if self.store(PROOFS_FILE, {str(each): asdict(older) for each, older in self._proofs.items()}):
            others = {each for each in self._proven if each[0] != self.number}
            self._proven = others | {(self.number, each) for each in self._proofs}
            if step in saved and self._beaten():
                with suppress(TakenOverError, OSError):  # the next save finds that too
                    self.check_still_owner()
                    self._prune()

    def commit(self, manifest: Manifest, *, seconds: float, trained: float) -> None:
        """Commit a checkpoint whose files are already durable by writing its manifest, then apply retention."""
        self.check_still_owner()
        # The steps that a checkpoint holds are never trained again, so their metrics must not be lost.
        self.journal.sync()
        self.storage.write(f"{CHECKPOINTS}/{manifest.name}/{MANIFEST_FILE}", manifest.to_bytes())
        # A new owner claims first and lists afterwards. So if none has claimed yet, any will see this commit.
        self.check_still_owner()
        self.kept.append(manifest)
        self.contenders = [*self.contenders, manifest]
        self._last_packs = () if manifest.reason == "final" else manifest.packs or self._last_packs
        summary = {key: getattr(manifest, key) for key in _SUMMARY}
        self.journal.event("checkpoint", **summary, seconds=seconds, trained=trained)
        try:
            self._prune()
        except OSError as error:
            self.warn(f"Older checkpoints could not be removed, and will be after the next save: {error}")

    def discard(self, name: str) -> None:
        """Remove what a failed or abandoned save has left, unless another owner may be using that name."""
        self._look_for_loss()
        if not self.taken_over or self._is_deleted_and_unclaimed():
            remove_checkpoint(self.storage, name, written_by_us=True)

    def check_still_owner(self) -> None:
        self._look_for_loss()
        if self._deleted:
            raise RunDeletedError(
                f"{self.storage.url} was deleted or moved while this attempt was training, so it stops and saves "
                "nothing. Put the folder back to resume the run; without it, the same command starts a new one."
            )
        if self._superseded:
            raise TakenOverError(
                f"Attempt {self.number + 1} has taken {self._spec.label} over while this one was silent. "
                "This one stops, and what it trained since is dropped."
            )

    def warn(self, message: str, error: BaseException | None = None) -> None:
        """Log a warning and record it in the journal. The error's traceback goes to stderr and the attempt's log."""
        scrub = self._spec.secrets.scrub
        self.journal.event("warning", message=scrub(message))
        # Not as exc_info, which other handlers would print with its secrets.
        lines = [message, "".join(traceback.format_exception(error)).rstrip()] if error else [message]
        log.warning("%s", scrub("\n".join(lines)))

    def inexact(self, reason: str, *, quietly: bool = False) -> None:
        """Record, once, a reason why this run may end differently from an uninterrupted one."""
        if reason not in self.inexact_reasons:
            self.inexact_reasons.append(reason)
            if not quietly:
                log.warning("A resume is not exact: %s.", reason)
            self.journal.event("inexact", reason=self._spec.secrets.scrub(reason))

    def note_notice(self, source: str, received: float) -> None:
        if not self._noticed:
            self._noticed = True
            self.journal.event("notice", source=source, received=received)

    def end(self, outcome: str, error: str | None = None) -> None:
        error = error and self._spec.secrets.scrub(error)
        progress = {"step": self.journal.step, "trained": self.journal.training_seconds}
        self.journal.event("ended", outcome=outcome, error=error, **progress)
        self._sync()

    def close(self) -> None:
        self._closing.set()
        if self._heartbeat:
            self._heartbeat.join()
        self._sync()
        self._log.detach()
        self.journal.close()
        with suppress(OSError):
            if self._is_deleted_and_unclaimed():  # a heartbeat that crossed the deletion has made folders again
                self._spec.root.child(self._spec.name).delete(f"{self._spec.id}/{self._folder}/{HEARTBEAT_FILE}")

    def _look_for_loss(self) -> None:
        """Check whether the run was deleted or taken over. Several threads call this, so it only sets a flag."""
        if not self.taken_over:
            if ownership.is_claim_gone(self.storage, self.number, self._owner):
                self._deleted = True
            elif ownership.is_taken_over(self.storage, self.number):
                self._superseded = True

    def _is_deleted_and_unclaimed(self) -> bool:
        claims = (f"{attempt_folder(number)}/{OWNER_FILE}" for number in (self.number, self.number + 1))
        return self._deleted and not any(map(self.storage.exists, claims))

    def _beaten(self) -> dict[str, Manifest]:
        rules = rules_for(self._spec.settings.checkpoint.keep, self._earlier_keep, milestones=False)
        rules.append(keep_proven(self._proven))
        if self._upload_seconds:
            rules.append(keep_uploaded(time.time() - self._upload_seconds))
        return {manifest.name: manifest for manifest in superseded(self.contenders, rules)}

    def _prune(self) -> None:
        beaten = self._beaten()
        own = {name for name, manifest in beaten.items() if manifest.attempt == self.number}
        if self.storage.link_target(CHECKPOINTS):
            self._damaged, beaten = [], {name: manifest for name, manifest in beaten.items() if name in own}
        names = [*self._damaged, *(name for name, manifest in beaten.items() if not manifest.milestone)]
        if names:
            self.journal.event("pruned", names=names)
        self.journal.sync()
        for name in names:
            listed = beaten[name].files if name in beaten else ()
            remove_checkpoint(self.storage, name, listed, written_by_us=name in own)
        self._damaged, self.contenders = [], [each for each in self.contenders if each.name not in beaten]
        if gone := {id(manifest) for manifest in beaten.values() if not manifest.milestone}:
            self.kept = [manifest for manifest in self.kept if id(manifest) not in gone]
        if self._has_packs:  # a milestone has none
            used = {*self._last_packs, *(name for manifest in self.contenders for name in manifest.packs)}
            remove_packs(self.storage, unused_packs(self.storage, used, self.number))

    def _beat(self, on_stop_request: Callable[[], None]) -> None:
        beats = 0
        while not self._closing.wait(ownership.heartbeat_seconds(self.storage)) and not self.taken_over:
            beats += 1
            try:
                self._look_for_loss()
                if self._deleted:
                    return
                if read_json(self.storage, f"{self._folder}/{STOP_FILE}") is not None:
                    on_stop_request()
                self.storage.write(f"{self._folder}/{HEARTBEAT_FILE}", encode({"time": time.time()}))
                if beats % _BEATS_PER_SYNC == 0:
                    self.journal.sync()
                    self._log.file.sync()
            except OSError as error:  # the next save fails loudly if this lasts
                log.debug("Missed a heartbeat: %s", error)

    def _sync(self) -> None:
        try:
            # In a bucket each sync makes a file, which would bring a part of a deleted run back.
            if not (self._deleted or ownership.is_claim_gone(self.storage, self.number, self._owner)):
                self.journal.sync()
                self._log.file.sync()
        except OSError as error:
            log.warning("The journal of attempt %d is incomplete: %s", self.number, error)


class _LogFile(logging.Handler):
    """Copies the program's log into the attempt's folder."""

    def __init__(self, file: Log, secrets: Secrets) -> None:
        super().__init__(logging.INFO)
        self.file, self._secrets = file, secrets
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        cut_off = [
            logger
            for name in ("expmgr", "lightning.pytorch", "pytorch_lightning")
            if not (logger := logging.getLogger(name)).propagate
        ]
        # A handler on a root that has none would silence Python's last-resort output of warnings.
        self._loggers = [*cut_off, logging.root] if logging.root.handlers else cut_off or [logging.getLogger("expmgr")]

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.file.append(self._secrets.scrub(self.format(record)).encode(errors="replace") + b"\n")
        except Exception:
            self.handleError(record)

    def attach(self) -> None:
        for logger in self._loggers:
            logger.addHandler(self)

    def detach(self) -> None:
        for logger in self._loggers:
            logger.removeHandler(self)
        self.file.close()
