"""``ExperimentManager``: resolve the run, build the trainer, fit, settle the outcome."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from omegaconf import DictConfig, OmegaConf

from expmgr import console
from expmgr.config import hydra_job, plain
from expmgr.errors import ConfigError, ExpmgrError, explained_io_errors
from expmgr.platforms import detect_platform
from expmgr.platforms.lookout import Lookout, remember_peers
from expmgr.platforms.notices import Notice, NoticeReceived
from expmgr.runs import provenance, resolution, start
from expmgr.runs.opening import Opening, Surroundings, announce_finished
from expmgr.runs.records import Owner
from expmgr.runs.run import Run, find_run, open_run
from expmgr.runs.spec import RunSpec
from expmgr.tracking.publisher import Publisher

if TYPE_CHECKING:
    from lightning import LightningDataModule, LightningModule, Trainer


class ExperimentManager:
    """Gives a script a run that survives interruption. Make it before the model and the data: it sets the seed.

    ``identity`` holds the values that decide the result, beside the trainer's arguments. Together they name the run,
    unless ``id`` does. ``seed`` defaults to the one that the script has already set, and else to 0. The last four
    arguments take the config's sections of the same names, as in ``checkpoint={"every_steps": 100}``.
    """

    _configured: RunSpec  # as the config has it
    _spec: RunSpec  # with the arguments of the last trainer
    _trainer: Trainer | None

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
        from expmgr.training.session import Session
        from expmgr.training.settlement import Settlement

        if trainer is not self._trainer:
            raise ExpmgrError("The trainer's arguments help to name the run, so give fit the last manager.trainer().")
        lookout = Lookout(self._spec.settings.preemption, self._platform, self._started)
        publisher = Publisher(self._spec.storage.url, self._spec.settings.mlflow.tracking_uri)
        parts = [model, datamodule or train_dataloaders, getattr(train_dataloaders, "dataset", None)]
        opening = self._opening(trainer, lookout, publisher, parts)
        session = Session(trainer, self._spec, lookout, opening)
        settlement = Settlement(self._spec, self._platform, lookout.inbox, opening, session, publisher)
        if not (alone := trainer.world_size == 1):
            remember_peers()
        with lookout.watching(first_on_machine=trainer.local_rank == 0):
            try:
                # While nothing could be lost a lone process leaves at once. Ranks must first agree.
                with lookout.reacting(lookout.check if alone else None):
                    self._find_run(trainer)
                    session.fit(model, datamodule, train_dataloaders, val_dataloaders)
            except BaseException as error:
                # Code whose set-up a notice has cut short may turn that into an error of its own.
                if isinstance(error, NoticeReceived) or (lookout.inbox.notice and alone and not session.boundaries):
                    raise settlement.noticed() from None
                settlement.failed(error)
                raise
            settlement.finished()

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
        self._trainer = None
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

        by_rank = os.environ.get("PL_SEED_WORKERS") == "1"  # the script has asked Lightning for that
        lightning.seed_everything(int(self._spec.config["seed"]), workers=by_rank, verbose=False)

    def _find_run(self, trainer: Trainer) -> Run | None:
        with explained_io_errors(self._spec.storage.url):
            run = find_run(self._spec.storage)
            resolution.check_launch(self._spec, run, trainer.world_size)
        return run

    def _is_done(self, trainer: Trainer) -> bool:
        """Lets an entry point skip a finished run without building its model. Every rank finds the same."""
        run = self._find_run(trainer)
        with explained_io_errors(self._spec.storage.url):
            if run is None or not start.is_complete(self._spec, run, thorough=False):
                return False
        if trainer.is_global_zero:
            trained = resolution.last_trained(run)
            announce_finished(run, provenance.module_digests(trained.owner.code if trained else ()))
        return True

    def _opening(self, trainer: Trainer, lookout: Lookout, publisher: Publisher, parts: list[Any]) -> Opening:
        from expmgr.training.building import describe_hardware

        spec, platform = self._spec, self._platform

        def describe_owner() -> Owner:
            code = provenance.code_digests([*parts, *vars(trainer)["callbacks"]])
            place = {"platform": platform.name, "job_id": platform.job_id, "world_size": trainer.world_size}
            place["hardware"] = describe_hardware(trainer)
            return provenance.describe_launch(spec, started=self._started, code=code, sweep=self._sweep, **place)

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
