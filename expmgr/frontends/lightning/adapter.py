"""A Trainer as the engine sees it. Its state is Lightning's checkpoint, and beside that what Lightning leaves out."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch

from expmgr.data.feed import Loaders
from expmgr.engine.adapter import CapturedState, Tree
from expmgr.engine.audit import Audit
from expmgr.engine.core import Engine
from expmgr.frontends.lightning import connectors, hyperparameters, own_loggers, progress
from expmgr.frontends.lightning.audited import audited_objects
from expmgr.frontends.lightning.compat import Trainer, callbacks_of, datamodule_of, is_a, overrides
from expmgr.lifecycle.group import Group
from expmgr.runs.format.manifest import Position, Stage
from expmgr.state.divergence import DivergenceCheck
from expmgr.state.modules import ModuleIndex
from expmgr.state.randomness import capture_rng
from expmgr.state.rank_state import RankState, maybe_unlike
from expmgr.state.rollback import CannotRollBackError, Rollback, sample
from expmgr.state.trees import Copy, copy_leaf, first_unequal_path, map_leaves, paths_off_the_cpu, tensors_in

# Loading copies their tensors to wherever the live ones are.
_PLACED_BY_TORCH = ("state_dict", "optimizer_states")
_LIGHTNINGS_KEYS = {
    *("epoch", "global_step", "pytorch-lightning_version", "state_dict", "loops", "callbacks", "optimizer_states"),
    *("lr_schedulers", "hparams_name", "datamodule_hparams_name", *hyperparameters.KEYS, *hyperparameters.TYPE_KEYS),
}


@dataclass(kw_only=True)
class LightningRankState(RankState):
    loaders: Tree | None
    loader_epochs: tuple[float, float]  # when the training and the validation loaders were last asked for
    logging: Tree
    should_stop: bool
    # Lightning gives every rank what rank 0 saved, so the others keep their own here.
    callbacks: Tree = field(default_factory=dict)
    datamodule: Tree | None = None
    collections: dict[str, list[Any]] = field(default_factory=dict)  # release 0.1's, of what `attributes` now holds

    def without_shared(self, group: Group) -> Self:
        own, callbacks = super().without_shared(group), maybe_unlike(self.callbacks, group)
        return replace(own, callbacks={}, datamodule=None) if group.is_leader else replace(own, callbacks=callbacks)


class LightningAdapter:
    """Implements ``TrainerAdapter``. Owns the index of the model, and the way back to the last boundary."""

    def __init__(self, trainer: Trainer, engine: Engine, loaders: Loaders | None) -> None:
        self.trainer, self.group, self.loaders = trainer, engine.group, loaders
        self.seed, settings = engine.spec.config["seed"], engine.spec.settings
        self.index = ModuleIndex({"": trainer.lightning_module})
        self._divergence = DivergenceCheck(self.index)
        self.audit = Audit(engine, self.index, partial(audited_objects, trainer))
        self.validation_metrics: set[str] = set()
        self._rollback = Rollback[tuple[LightningRankState, Tree]](self.index)
        self._epoch_rng: Tree = {}
        self._hparams = hyperparameters.StoredHyperparameters(trainer.lightning_module, settings, engine.spec.secrets)
        saves = self.group.is_leader and engine.plan.attempt and settings.checkpoint.enabled
        if saves and not settings.checkpoint.keep_objects:
            for owner in (trainer.lightning_module, datamodule_of(trainer)):
                hyperparameters.warn_of_objects(owner)
        self._hook_state: Tree = {}  # a sample of what the save hooks added at the last ordinary save
        self._hook_state_may_have_moved = self._hook_state_is_marked = False

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def epoch(self) -> int:
        return self.trainer.current_epoch

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @property
    def limits(self) -> tuple[int, int | None]:
        return self.trainer.max_steps, self.trainer.max_epochs

    @property
    def marked(self) -> Position | None:
        return self._rollback.position

    @property
    def last_marked(self) -> Position | None:
        return self._rollback.last_position

    @property
    def is_validating(self) -> bool:
        return self.trainer.validating

    @property
    def is_sharded(self) -> bool:
        return self.index.is_sharded(self.trainer.optimizers)

    def metrics(self, *, scored: bool = True) -> dict[str, float]:
        latest = progress.latest_metrics(self.trainer).items()
        return {name: value for name, value in latest if scored or name not in self.validation_metrics}

    def epoch_starts(self) -> None:
        self._epoch_rng = capture_rng(self.device)
        self.index.refresh()

    def batch_begins(self) -> None:
        self._hook_state_may_have_moved = not self._hook_state_is_marked

    def is_finite(self) -> bool:
        self.index.refresh()
        return self._divergence.is_finite()

    def capture(self) -> CapturedState:
        own_loggers.flush(self.trainer)
        self.index.refresh()
        checkpoint = self._dump()
        self._hook_state = self._sample_hook_state(checkpoint)
        captured = self._complete(checkpoint, self._rank_state(), self.audit.attributes.capture(tensors_in(checkpoint)))
        return captured._replace(finite=self._divergence.is_finite())

    def keys_at_rest(self) -> list[str]:
        """Torch's own optimizers wait for the gradients. Another might touch its state before it calls the closure."""
        known = all(type(optimizer).__module__.startswith("torch.optim.") for optimizer in self.trainer.optimizers)
        return ["optimizer_states"] if known and self._steps_predictably() else []

    def split_shards(self, checkpoint: Tree) -> tuple[Tree, Tree] | None:
        """In Lightning's own layout for shards."""
        if not is_a(self.trainer.strategy, "ModelParallelStrategy"):
            return None
        if not self.group.broadcast(any(hasattr(value, "to_local") for value in checkpoint["state_dict"].values())):
            return None
        rest = dict(checkpoint)
        optimizers = {f"optimizer_{index}": state for index, state in enumerate(rest.pop("optimizer_states"))}
        return {"state_dict": rest.pop("state_dict")} | optimizers, rest

    def mark(self, position: Position) -> None:
        trainer, validating = self.trainer, position.stage is Stage.PREVAL
        self._rollback.clear()
        if not (validating or self._steps_predictably()):
            return self.unmark("with manual optimization or LBFGS the weights can move at any time")
        if not self._rollback.is_possible():
            return None
        states: Tree = {"callbacks": {c.state_key: state for c in callbacks_of(trainer) if (state := c.state_dict())}}
        if (datamodule := datamodule_of(trainer)) and (data_state := datamodule.state_dict()):
            states[type(datamodule).__qualname__] = data_state
        # Save hooks can be slow and have effects of their own, so they are not called at every step.
        self._hook_state_is_marked = validating and self._has_save_hooks()
        self._hook_state_may_have_moved = False
        if self._hook_state_is_marked:
            states |= self._added_by_hooks(self._dump())
        self.audit.attributes.mark(thorough=validating)
        own = self._rank_state(self._rollback.keep), progress.capture_loop(trainer.fit_loop)
        return self._rollback.mark(position, own, states, trainer.optimizers)

    def unmark(self, why: str) -> None:
        self._rollback.forget(why)

    def capture_marked(self, *, only_own: bool = False) -> CapturedState:
        with self._rollback.rolled_back(only_own=only_own) as mark:
            checkpoint, finite = self._dump(), only_own or self._divergence.is_finite()
        if (
            self._hook_state_may_have_moved
            and not only_own
            and (key := first_unequal_path(self._hook_state, self._sample_hook_state(checkpoint)))
        ):
            raise CannotRollBackError(f"{key!r}, which on_save_checkpoint adds, may have changed since the boundary")
        own, checkpoint["loops"]["fit_loop"] = mark.own
        own = replace(own, logging=mark.as_marked(own.logging))
        mark.put_back_settings(checkpoint["optimizer_states"])
        captured = self._complete(checkpoint | mark.states, own, self.audit.attributes.capture_marked())
        return captured._replace(finite=finite)

    def _steps_predictably(self) -> bool:
        """Whether weights and optimizer are known to rest from a boundary until ``on_before_optimizer_step``."""
        automatic = self.trainer.lightning_module.automatic_optimization
        return automatic and not any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self.trainer.optimizers)

    def _dump(self) -> Tree:
        """Lightning's own part."""
        return self._hparams.put_into(connectors.unmasked_checkpoint(self.trainer))

    def _rank_state(self, copy: Copy = copy_leaf) -> LightningRankState:
        """Copies of all that a batch or a validation can change."""
        return LightningRankState(
            rng=capture_rng(self.device),
            epoch_rng=self._epoch_rng,
            eval_mode=self.index.eval_mode(),
            loaders=self.loaders.state() if self.loaders else None,
            loader_epochs=progress.loader_epochs(self.trainer),
            logging=progress.capture_logging(self.trainer, copy) | {"metrics": self.index.capture_metrics(copy)},
            should_stop=self.trainer.should_stop,
        )

    def _complete(self, checkpoint: Tree, own: LightningRankState, attributes: Tree) -> CapturedState:
        weights, own = checkpoint["state_dict"], replace(own, attributes=attributes)
        if not self.trainer.lightning_module.automatic_optimization:  # the user decides when gradients are cleared
            own.gradients = {name: p.grad for name, p in self.index.parameters.items() if type(p.grad) is torch.Tensor}
        if self.group.size > 1:
            own.buffers = {
                name: weights[name] for name in self.index.buffers() if type(weights.get(name)) is torch.Tensor
            }
            own.callbacks = checkpoint["callbacks"]
            own.datamodule = checkpoint.get(type(datamodule_of(self.trainer)).__qualname__)
        if self.loaders and own.loaders:
            own.loaders = self.loaders.with_next_batches(own.loaders)
        header = {"seed": self.seed, "limits": self.limits, "validation_metrics": sorted(self.validation_metrics)}
        header["left_out"] = [name for name in self.index.state_names() if name not in weights]
        header["on_device"] = paths_off_the_cpu({k: v for k, v in checkpoint.items() if k not in _PLACED_BY_TORCH})
        return CapturedState(checkpoint, header | self.audit.describe_structure(self.trainer.optimizers), own)

    def _has_save_hooks(self) -> bool:
        owners = (self.trainer.lightning_module, *callbacks_of(self.trainer))
        return any(overrides(owner, "on_save_checkpoint") for owner in owners)

    def _added_by_hooks(self, checkpoint: Tree) -> Tree:
        others = {type(datamodule_of(self.trainer)).__qualname__, type(self.trainer.precision_plugin).__qualname__}
        return {key: value for key, value in checkpoint.items() if key not in _LIGHTNINGS_KEYS | others}

    def _sample_hook_state(self, checkpoint: Tree) -> Tree:
        added = self._added_by_hooks(checkpoint)
        return dict(map_leaves(added, lambda leaf: sample(leaf) if torch.is_tensor(leaf) else copy_leaf(leaf)))
