"""Adapts a transformers Trainer to the ``Training`` interface, and saves and loads its objects' state dicts."""

import inspect
import logging
import os
import re
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from expmgr.data.feed import VerbatimReader, is_stateful, is_table
from expmgr.errors import ExpmgrError
from expmgr.frontends.settings import TrainerSettings, is_a_setting
from expmgr.frontends.transformers.models import MODEL, BaseWeights, export_layout, load_state, models_of, state_of
from expmgr.frontends.transformers.progress import Progress
from expmgr.frontends.transformers.reporters import reports
from expmgr.session import Session
from expmgr.state.randomness import derive_seed
from expmgr.state.training import KEY, Loaded, Part, Training, Zero
from expmgr.state.trees import Copy, Tree, copied, local_part, map_leaves

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 64
_INTERVALS = ("max_steps", "eval_steps", "logging_steps", "save_steps")  # which the Trainer reads from its state


class TrainerTraining(Training):
    """Implements ``Training``, the session's view of the objects to save and restore, for one ``trainer.train``.

    Make it once the Trainer has built all its objects.
    """

    frontend = "transformers"
    draws_as_its_framework = True
    services = (
        r"accelerate|deepspeed|datasets|tokenizers|huggingface_hub|[\w.]+\.model_card"
        r"|transformers\.(tokenization\w+|processing_utils|training_args|modeling_utils|integrations\.integration_utils)"
    )
    loaders: VerbatimReader
    is_validating = False  # which the driver sets

    def __init__(
        self, trainer: Trainer, session: Session, parts: tuple[Progress, Part], pretrained: torch.Tensor | None
    ) -> None:
        zero = Zero(trainer.model_wrapped, "deepspeed") if trainer.is_deepspeed_enabled else None
        super().__init__(models_of(trainer), trainer.args.device, zero)
        self._trainer, self._session, self._pretrained = trainer, session, pretrained
        arguments = [name for name, value in vars(trainer.args).items() if is_a_setting(value)]
        self._settings = TrainerSettings({"args": (trainer.args, arguments), "state": (trainer.state, _INTERVALS)})
        self._parts, self.progress = (*parts, self._settings), parts[0]
        prepared: Any = trainer.optimizer
        self._optimizer = zero.optimizer if zero else getattr(prepared, "optimizer", prepared)  # inside accelerate's
        trained = {id(weights) for group in self._optimizer.param_groups for weights in group["params"]}
        if zero:  # whose optimizer holds flat copies
            trained = {id(weights) for weights in self.modules[MODEL].parameters() if weights.requires_grad}
        self._base = BaseWeights(self.modules, trained)
        self._layout: Tree = {"sources": []}
        # The Trainer clears only the model's gradients.
        self._uncleared = {
            n: p for n, p in self.index.parameters.items() if id(p) in trained and not n.startswith(f"{MODEL}.")
        }
        self.sees_updates = not hasattr(self._optimizer, "train")  # a schedule-free one moves the weights in that
        self._is_sharded = self.is_sharded
        self._attributes = Namespace()  # the trainer's, which has expmgr's mixin and so would count as a service
        self._attributes.__dict__ = vars(trainer)
        self.callbacks = named_callbacks(trainer.callback_handler.callbacks)

    @property
    def step(self) -> int:
        return self._trainer.state.global_step

    @property
    def epoch(self) -> int:
        return max(0, self.progress.place.epoch)

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"optimizer": self._optimizer}

    @property
    def schedulers(self) -> dict[str, Any]:
        return {"scheduler": self._trainer.lr_scheduler}

    @property
    def weight_keys(self) -> dict[str, str]:
        return {name: name for name in self.modules}

    @property
    def optimizer_keys(self) -> list[str]:
        return ["optimizer"]

    def metrics(self, *, scored: bool = True) -> dict[str, float]:
        return {name: value for name, (step, value) in self.progress.latest.items() if scored or step == self.step}

    def audited(self) -> dict[str, object]:
        trainer = self._trainer
        data = {"datasets.train": trainer.train_dataset, "collator": trainer.data_collator}
        objects = {**self.modules, "trainer": self._attributes, **data, "compute_loss_func": trainer.compute_loss_func}
        objects |= {**self.optimizers, **self.schedulers, **self.callbacks, **self.hook_states()}
        return {name: item for name, item in objects.items() if item is not None}

    def sources(self) -> list[object]:
        return [*super().sources(), type(self._trainer)]

    def unchecked(self) -> list[str]:
        """List the Trainer's own attributes, which the audit skips, so that only those of a subclass are audited."""
        seeded_collators = "collator.generator", "collator._generator_pid"  # the reader restores that generator
        return [*(f"trainer.{name}" for name in (*_own_attributes(), *self.modules)), *seeded_collators]

    def wrappers(self) -> list[object]:
        return [self._trainer.model_wrapped]

    def others(self) -> dict[str, Any]:
        objects = {**self.schedulers, "scaler": self._trainer.accelerator.scaler, **self.callbacks}
        return {name: item for name, item in objects.items() if is_stateful(item)}

    def states_of_others(self, checkpoint: Tree) -> Tree:
        return {name: checkpoint[name] for name in self.others() if name in checkpoint}

    def parts(self) -> Sequence[Part]:
        return self._parts

    def data(self) -> dict[str, object]:
        train, held_out = self._trainer.train_dataset, self._trainer.eval_dataset
        found = dict(self.training_data)
        for name, given in {"train_dataset": train, "eval_dataset": held_out}.items():
            splits = given if isinstance(given, dict) else {"": given}
            for split, dataset in splits.items():
                if is_table(dataset) or (dataset is not None and given is not train):
                    found[f"{name}.{split or 'rows'}"] = dataset
        return found

    @cached_property
    def training_data(self) -> dict[str, object]:
        """The training dataset and the pretrained model, of which each checkpoint holds a digest."""
        found = {"train_dataset": _comparable(self._trainer.train_dataset), "the pretrained model": self._pretrained}
        return {name: item for name, item in found.items() if item is not None}

    def dump(self) -> Tree:
        states = {name: state_of(model, self.flattening) for name, model in self.modules.items()}
        weights = self._base.without_them(states, self._layout["sources"])
        return weights | {
            name: self.flattening.state_of(item) for name, item in (self.optimizers | self.others()).items()
        }

    def left_out(self) -> Collection[torch.Tensor]:
        return self._base.left_out.values()

    def header(self, checkpoint: Tree) -> Tree:
        return {
            "max_steps": self._settings.built["state.max_steps"],
            "base": self._base.digests(),
            "export": self._layout,
        }

    def describe_export(self) -> None:
        """Record which files ``trainer.save_model`` would write, for ``expmgr export``.

        All ranks call this together.
        """
        group, secrets = self._session.ranks.group, self._session.spec.secrets
        if self._session.spec.settings.checkpoint.enabled and not self._session.start.is_finished:
            # The saving code of a sharded model may wait for the other ranks.
            own = export_layout(self._trainer, self.flattening, secrets) if group.is_leader or self._is_sharded else {}
            if group.is_leader and "problem" in own and "problem" not in self._layout:
                log.warning(
                    "The model's own saving code fails, so `expmgr export` cannot write a model folder for this run. "
                    "Fix that code, or export to a file such as model.safetensors. %s",
                    own["problem"],
                )
            self._layout = group.broadcast(own)

    @property
    def saving_may_draw(self) -> bool:
        """Whether the model's saving code may move the generators, as dropout in a prompt encoder does."""
        return bool(self._layout.get("draws", True))

    def keys_at_rest(self) -> list[str]:
        return ["optimizer"] if type(self._optimizer).__module__.startswith("torch.optim.") else []

    def pending_gradients(self, *, from_mark: bool) -> dict[str, torch.Tensor]:
        return {name: local_part(p.grad) for name, p in self._uncleared.items() if p.grad is not None and not from_mark}

    def why_no_mark(self, *, validating: bool) -> str | None:
        if self._is_sharded and self._session.ranks.group.size > 1:
            return "the state is sharded"
        return "the Trainer leaves gradients outside the model" if self.pending_gradients(from_mark=False) else None

    def mark(self, keep: Copy, *, validating: bool) -> Tree:
        return {name: map_leaves(item.state_dict(), keep) for name, item in self.others().items()}

    def is_extended(self, header: Tree) -> bool:
        max_steps = self._settings.to_compare_with(header)["state.max_steps"]
        return bool(self._session.start.raised_counts) or header["max_steps"] < max_steps

    def rebuilds_data(self, loaded: Loaded) -> bool:
        """Tell whether attributes must be restored early.

        They must if ``Mirrors`` has code to run again, which may read them.
        """
        return bool(loaded.parts[self.progress.name].get("mirrors"))

    def load(self, loaded: Loaded) -> None:
        if folder := loaded.header.get("folder"):
            return self._load_folder(folder, weights_only=loaded.load == "weights")
        self.load_weights(loaded.checkpoint, loaded.name)
        if loaded.load == "weights":
            return None
        self.regroup(loaded)
        with self.loading_optimizers([loaded.checkpoint["optimizer"]]), self.fitting("optimizer", loaded):
            self.flattening.load(self._optimizer, loaded.checkpoint["optimizer"])
        for name, state in copied(self.states_of_others(loaded.checkpoint)).items():
            if not (loaded.load == "state" and name in self.schedulers):  # the new one may be of another kind
                with self.fitting(name, loaded):
                    self.others()[name].load_state_dict(state)
        return None

    def load_weights(self, checkpoint: Tree, name: str) -> None:
        header = checkpoint[KEY]
        for owner, model in self.modules.items():
            if owner not in checkpoint and owner != MODEL:
                continue
            try:
                missing, unexpected = load_state(model, checkpoint[owner], self.flattening)
                lacking = [key for key in missing if f"{owner}.{key}" not in header.get("base", ())]
                problem = f"They differ in {', '.join([*lacking, *unexpected][:3])}." if lacking or unexpected else ""
            except (RuntimeError, KeyError) as error:
                problem = str(error)
            if problem:
                fix = "Build it as it was when that was saved, or set a tag for a new run"
                raise ExpmgrError(f"The {owner} in {name} does not fit the script's. {fix}. {problem}")

    def other_base_weights(self, loaded: Loaded) -> Iterator[str]:
        """Yield a reason if the weights that the checkpoint left out are not those that this launch has built."""
        group, names = self._session.ranks.group, self._base.differing(loaded.header.get("base", {}))
        if self._is_sharded:  # the digests are those of rank 0's shards
            names = group.broadcast(names) if tuple(loaded.replica_of) == group.replica_of else []
        if names:
            yield f"{names[0]}, which checkpoints leave out as it is not trained, has other values than it had"

    def scheduler_steps(self, loaded: Loaded) -> list[int]:
        return [0 if "metrics" in inspect.signature(self.schedulers["scheduler"].step).parameters else self.step]

    def _load_folder(self, folder: str, *, weights_only: bool) -> None:
        model = self.modules[MODEL]
        through_the_engine = {"load_state_dict": partial(self.zero.load, model)} if self.zero else {}
        with mock.patch.dict(vars(model), through_the_engine):
            self._trainer._load_from_checkpoint(folder)
        if not weights_only:
            self._trainer._load_optimizer_and_scheduler(folder)
            self._trainer._load_scaler(folder)
            self.progress.take_over(os.path.join(folder, TRAINER_STATE_NAME))


def named_callbacks(callbacks: Sequence[TrainerCallback]) -> dict[str, Any]:
    """Name the callbacks that can affect training. The Trainer's bars and reporters come and go with the arguments."""
    named: dict[str, Any] = {}
    # Format 3 passed these over. They are numbered last, so that the others have the names that its runs have stored.
    were_passed_over = ("model_card", "notebook", ".results")
    for callback in sorted(callbacks, key=lambda each: type(each).__module__.endswith(were_passed_over)):
        module = type(callback).__module__
        if not (reports(callback) or module == "transformers.utils.notebook" or module.endswith(".model_card")):
            name = f"callbacks.{type(callback).__name__}"
            named[f"{name}_{len(named)}" if name in named else name] = callback
    return named


@cache
def _own_attributes() -> frozenset[str]:
    assigned = r"self\.(\w+)(?=(?:, self\.\w+)*(?::[^=\n]+)? [-+]?= )"
    return frozenset(re.findall(assigned, inspect.getsource(transformers.trainer)))


def _comparable(dataset: Any) -> Any:
    """Replace an Arrow table by a digest of some of its rows, since its arrays cannot be inspected."""
    if isinstance(dataset, dict):
        return [_comparable(each) for each in dataset.values()]
    if not is_table(dataset):
        return dataset
    rows = dataset.with_format("arrow")[:: max(1, len(dataset) // _SAMPLED_ROWS)].to_pydict()
    without_folders = re.sub(r"'(/|\w+://)[^' ]*/", "'", repr(sorted(rows.items())))  # data may have moved
    return np.array([len(dataset), derive_seed(without_folders)])
