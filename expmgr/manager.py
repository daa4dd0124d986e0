"""``ExperimentManager``: resolve the run, build the trainer, fit, settle the outcome."""

from __future__ import annotations

import logging
import os
import socket
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

from omegaconf import DictConfig, OmegaConf

from expmgr import console
from expmgr.config import hydra_job, plain
from expmgr.errors import ConfigError, ExpmgrError, Interrupted, Preempted
from expmgr.platforms import detect_platform, ending
from expmgr.platforms.lookout import Lookout
from expmgr.platforms.notices import Notice, NoticeReceived
from expmgr.runs import history, ownership, provenance, resolution, start
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.opening import Opening, Surroundings, announce_finished
from expmgr.runs.records import Owner
from expmgr.runs.run import Run, find_run, open_run
from expmgr.runs.spec import RunSpec
from expmgr.tracking.publisher import Publisher

if TYPE_CHECKING:
    from lightning import LightningDataModule, LightningModule, Trainer

    from expmgr.training.session import Session

log = logging.getLogger(__name__)

_MOST_FRUITLESS_ATTEMPTS = 3
_MLFLOW_SECONDS_AFTER_NOTICE, _MLFLOW_SECONDS = 5.0, 30.0


class ExperimentManager:
    """Gives a script a run that survives interruption. Make it before the model and the data: it sets the seed.

    ``identity`` holds the values that decide the result, beside the trainer's arguments. Together they name the run,
    unless ``id`` does. ``seed`` defaults to the one that the script has already set, and else to 0. The last four
    arguments take the config's sections of the same names, as in ``checkpoint={"every_steps": 100}``.
    """

    def __init__(
        self,
        name: str = "default",
        *,
        identity: Mapping[str, Any] | None = None,
        id: str | None = None,
        tag: str | None = None,
        root: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        resume: Mapping[str, Any] | None = None,
        preemption: Mapping[str, Any] | None = None,
        checkpoint: Mapping[str, Any] | None = None,
        mlflow: Mapping[str, Any] | None = None,
    ) -> None:
        run = {"name": name, "id": id, "tag": tag, "root": root}
        sections = {"run": run, "resume": resume, "preemption": preemption, "checkpoint": checkpoint, "mlflow": mlflow}
        seed = provenance.seed_in_effect() if seed is None else seed
        config = plain.values({"seed": seed, "identity": identity or {}} | sections)
        self._configure(config, {}, OmegaConf.create())
        self._seed()

    @classmethod
    def from_config(cls, config: DictConfig | Mapping[str, Any]) -> Self:
        """For an app with its own ``@hydra.main``. Top-level keys that expmgr does not know help to name the run."""
        manager = cls._unseeded(config if isinstance(config, DictConfig) else OmegaConf.create(plain.values(config)))
        hydra_job.mask_dumps(manager._spec.secrets, manager._spec.config)
        manager._seed()
        return manager

    def trainer(self, **arguments: Any) -> Trainer:
        """A ``lightning.Trainer`` from the config and these arguments. The plain values among them name the run too."""
        from expmgr.training.building import build_trainer

        self._spec = self._configured.with_trainer(plain.trainer_arguments(arguments))
        folder = self._spec.storage.local_path
        self._trainer = build_trainer(self._config, arguments, str(folder / "files") if folder else None)
        return self._trainer

    def fit(
        self,
        trainer: Trainer,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
    ) -> None:
        """Train, from wherever the run stands. If this returns, the model holds the run's final weights.

        Raises ``Preempted`` or ``Interrupted`` once a notice's checkpoint is safe, and ``ExpmgrError`` on a refusal.
        """
        from expmgr.training import children
        from expmgr.training.session import Session

        if trainer is not self._trainer:
            raise ExpmgrError(
                "The trainer's arguments help to name the run, so pass fit the last manager.trainer(...)."
            )
        lookout = Lookout(self._spec.settings.preemption, self._platform, self._started)
        publisher = Publisher(self._spec.storage.url, self._spec.settings.mlflow.tracking_uri)
        opening = self._opening(trainer, lookout, publisher, [model, datamodule or train_dataloaders])
        session = Session(trainer, self._spec, lookout, opening, lambda why: _fail(opening.attempt, why))
        with lookout.watching(first_on_machine=trainer.local_rank == 0):
            try:
                # While nothing could be lost a lone process leaves at once. Ranks must first agree.
                with lookout.reacting(lookout.check) if trainer.world_size == 1 else nullcontext():
                    self._find_run(trainer)
                    session.fit(model, datamodule, train_dataloaders, val_dataloaders)
            except NoticeReceived:
                pass
            except BaseException as error:
                if not (lookout.inbox.notice and trainer.world_size == 1 and session.boundaries is None):
                    self._settle_failure(opening.attempt, session, error, publisher)
                    children.dismiss(patience=5)
                    raise
                # Otherwise the notice cut a set-up short, and some code turned that into an error of its own.
            else:
                return self._settle_finish(opening.attempt, session, lookout, publisher)
            assert lookout.inbox.notice
            outcome = self._settle_notice(opening.attempt, session, lookout.inbox.notice, publisher)
            children.dismiss(patience=30)
        leave = Preempted if outcome == "preempted" else Interrupted
        # The launch's status is rank 0's.
        raise leave(0) if children.is_child() else leave()

    @property
    def run(self) -> Run:
        """The run's history and checkpoints, as they stand now."""
        return open_run(self._spec.storage.url)

    @property
    def best_checkpoint(self) -> str:
        """The path of the best checkpoint, for ``trainer.test(ckpt_path=...)`` or ``load_from_checkpoint``."""
        if (best := self.run.best_checkpoint) is None or best.path is None:
            monitor = self._spec.settings.checkpoint.keep.monitor
            problem = (
                f"no checkpoint has a value for {monitor!r}" if monitor else "is not set, so no checkpoint is best"
            )
            raise ConfigError("checkpoint.keep.monitor", f"{problem}. Set it to a metric that the model logs.")
        return best.path

    @classmethod
    def _unseeded(cls, config: DictConfig, variables: tuple[str, ...] = (), sweep: str | None = None) -> Self:
        """Checks the config without importing torch."""
        manager = cls.__new__(cls)
        manager._configure(*plain.resolved_and_not(config), config, variables, sweep)
        return manager

    def _configure(
        self,
        resolved: dict[str, Any],
        unresolved: dict[str, Any],
        config: DictConfig,
        variables: tuple[str, ...] = (),
        sweep: str | None = None,
    ) -> None:
        console.show_log()
        self._started, self._platform, self._config, self._sweep = time.time(), detect_platform(), config, sweep
        self._trainer: Trainer | None = None
        self._spec = self._configured = RunSpec.of(
            {"seed": 0} | resolved,
            unresolved,
            default_root=self._platform.default_root,
            default_name=hydra_job.experiment_choice() or "default",
            variables=variables,
        )
        try:
            self._spec.root.child(self._spec.name).check_writable()
        except OSError as error:
            raise ConfigError("run.root", f"{str(error).rstrip('.')}. Choose a root that you can write to.") from None

    def _seed(self) -> None:
        import lightning

        lightning.seed_everything(int(self._spec.config["seed"]), verbose=False)

    def _find_run(self, trainer: Trainer) -> Run | None:
        run = find_run(self._spec.storage)
        resolution.check_launch(self._spec, run, trainer.world_size)
        return run

    def _is_done(self, trainer: Trainer) -> bool:
        """Lets an entry point skip a finished run without building its model. Every rank finds the same."""
        run = self._find_run(trainer)
        if run is None or not start.is_complete(self._spec, run, thorough=False):
            return False
        if trainer.is_global_zero:
            trained = resolution.last_trained(run)
            announce_finished(run, provenance.module_digests(trained.owner.code if trained else ()))
        return True

    def _opening(self, trainer: Trainer, lookout: Lookout, publisher: Publisher, parts: list[Any]) -> Opening:
        spec, platform = self._spec, self._platform

        def describe_owner() -> Owner:
            datasets = [getattr(part, "dataset", None) for part in parts]
            return Owner(
                started=self._started,
                host=socket.gethostname(),
                pid=os.getpid(),
                process=ownership.process_mark(os.getpid()),
                platform=platform.name,
                job_id=platform.job_id,
                command=spec.secrets.mask_command(provenance.command()),
                git_commit=provenance.git_commit(),
                versions=provenance.versions(),
                world_size=trainer.world_size,
                identity=spec.identity,
                settings=spec.operating_settings,
                code=provenance.code_digests([*parts, *datasets, *trainer.callbacks]),  # type: ignore[attr-defined]
                sweep=self._sweep,
            )

        surroundings = Surroundings(
            patience=lookout.grace_seconds,
            upload_seconds=platform.upload_seconds if spec.storage.local_path else 0.0,
            requeued_job=platform.job_id if platform.restarted else None,
            check_notice=lookout.check,
            uninterrupted=lambda: lookout.reacting(None),
            on_stop_request=lambda: lookout.inbox.post(Notice("expmgr stop", deliberate=True)),
            on_claim=publisher.start if spec.settings.mlflow.enabled else lambda: None,
        )
        return Opening(spec, describe_owner, surroundings)

    def _settle_finish(
        self, attempt: ActiveAttempt | None, session: Session, lookout: Lookout, publisher: Publisher
    ) -> None:
        if attempt:
            attempt.end("finished")
            log.info("Run %s has finished at step %s.", self._spec.label, attempt.journal.step)
            attempt.close()
        session.ranks.share(None)  # no rank goes on to ask about this run before it is on record as finished
        session.part(failed=False)
        publisher.close(_MLFLOW_SECONDS_AFTER_NOTICE if lookout.inbox.notice else _MLFLOW_SECONDS)

    def _settle_notice(
        self, attempt: ActiveAttempt | None, session: Session, notice: Notice, publisher: Publisher
    ) -> str:
        outcome = ""
        if session.ranks.is_leader:
            outcome = ending.outcome_of(notice, self._platform)
            if attempt:
                attempt.note_notice(notice.source, notice.received)
                attempt.end(outcome)
            again = outcome == "preempted" and self._makes_progress(attempt)
            requeued = again and ending.requeue(
                self._platform, self._spec.settings, attempt.warn if attempt else log.warning
            )
            saved = f"step {attempt.kept[-1].step} is saved" if attempt and attempt.kept else "nothing new to save"
            follows = "The job is requeued." if requeued else "Launch the same command to go on."
            log.info("%s (%s): %s. %s", outcome.capitalize(), notice.source, saved, follows)
            if attempt:
                attempt.close()
            publisher.close(_MLFLOW_SECONDS_AFTER_NOTICE)
        # A launcher may kill every rank when the first one leaves, so none does before rank 0 is done.
        outcome = session.ranks.share(outcome)
        session.part(failed=False)
        self._spec.storage.give_up_at(None)
        return outcome

    def _settle_failure(
        self, attempt: ActiveAttempt | None, session: Session, error: BaseException, publisher: Publisher
    ) -> None:
        if attempt:
            # An error in a hook after the final checkpoint does not undo the training.
            message = str(error) if isinstance(error, ExpmgrError) else f"{type(error).__name__}: {error}"
            attempt.end("finished" if session.finished else "failed", message)
            self._makes_progress(attempt)
            attempt.close()
        session.part(failed=True)
        publisher.close(_MLFLOW_SECONDS_AFTER_NOTICE)
        self._spec.storage.give_up_at(None)

    def _makes_progress(self, attempt: ActiveAttempt | None) -> bool:
        """False, with a warning, once several attempts in a row have trained and kept nothing."""
        if attempt is None or not self._spec.settings.checkpoint.enabled:
            return True
        try:
            streak = history.fruitless_streak(self.run.attempts)
        except (OSError, ExpmgrError):  # the storage may be what has failed
            return True
        if streak >= _MOST_FRUITLESS_ATTEMPTS:
            attempt.warn(
                f"{streak} attempts in a row began training and made no progress, so this one is not requeued. "
                "`expmgr show` tells how each ended."
            )
        return streak < _MOST_FRUITLESS_ATTEMPTS


def _fail(attempt: ActiveAttempt | None, reason: str) -> None:
    if attempt:
        attempt.end("failed", reason)
