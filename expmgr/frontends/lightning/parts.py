"""Defines the components of a Trainer's state that Lightning does not save, or does not restore exactly."""

from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import torch

from expmgr.data.feed import Loaders
from expmgr.frontends.lightning import progress, versions
from expmgr.frontends.lightning.compat import ResultMetadata, Trainer, package_of, reloads_loaders
from expmgr.frontends.patching import extended
from expmgr.session import Session
from expmgr.state.training import Loaded, Part, Saving, Stage, Training
from expmgr.state.trees import Copy, Tree, copied, map_leaves

_SUMS = ("value", "cumulated_batch_size")
_BOOKKEEPING = ("_forward_cache", "_computed", "_update_count", "has_reset")
_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")


class LoopCounters(Part):
    """Saves whether training was told to stop, and restores the loops' counters without Lightning's restart logic."""

    name = "should_stop"

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def mark(self, keep: Copy) -> bool:
        return self._trainer.should_stop

    def prepare(self, saved: bool, loaded: Loaded) -> None:
        versions.switch_off_restart(self._trainer.fit_loop)

    def restore(self, saved: bool, loaded: Loaded) -> None:
        self._trainer.fit_loop.load_state_dict(loaded.checkpoint["loops"]["fit_loop"])
        versions.switch_off_restart(self._trainer.fit_loop)
        self._trainer.should_stop = saved and loaded.stage is not Stage.FINAL


class LoggedValues(Part):
    """Saves what ``self.log`` has summed so far in the epoch, and the latest value of each metric."""

    name = "logging"

    def __init__(self, trainer: Trainer, training: Training) -> None:
        self._trainer, self._index, self._loop = trainer, training.index, trainer.fit_loop.epoch_loop
        self.validation_metrics: set[str] = set()

    def latest(self) -> dict[str, float]:
        """Return the latest values. Unlike ``trainer.callback_metrics`` it computes nothing, so one rank may ask."""
        metrics = self._trainer._logger_connector._callback_metrics.items()
        return {name: float(value) for name, value in metrics if torch.as_tensor(value).numel() == 1}

    def note_validation(self) -> None:
        results = self._loop.val_loop._results
        self.validation_metrics |= {name for each in results.values() for name in results._forked_name(each, False)}

    def mark(self, keep: Copy) -> Tree:
        connector = self._trainer._logger_connector
        return {
            "connector": {name: map_leaves(getattr(connector, name), keep) for name in _CONNECTOR},
            "results": {key: _capture_result(result, keep) for key, result in self._loop._results.items()},
            "validation_batches": dict(self._loop.val_loop._seen_batches_per_dataloader),
        }

    def restore(self, saved: Tree, loaded: Loaded) -> None:
        trainer, loop, state = self._trainer, self._loop, copied(saved)
        results = package_of(trainer).trainer.connectors.logger_connector.result
        self.validation_metrics = set(loaded.header["validation_metrics"])
        vars(trainer._logger_connector).update(state["connector"])
        loop.val_loop._seen_batches_per_dataloader.update(state["validation_batches"])
        loop._results.clear()
        for key, entry in state["results"].items():
            meta = extended(results._Metadata, _RestoredMetadata)(**entry["meta"], reduce_fx=entry["reduce_fx"])
            meta.sync = results._Sync(trainer.strategy.reduce, entry["sync"], entry["rank_zero_only"])
            result = results._ResultMetric(meta, entry["is_tensor"]).to(trainer.strategy.root_device)
            vars(result).update(entry["values"])
            if not result.is_tensor:  # it is one of the model's torchmetrics
                result.value = self._index.metrics.get(meta.metric_attribute or "")
            if result.value is not None:
                loop._results[key] = result


class DataPlace(Part):
    """Saves the loaders' position. Under ``resume.exact=false``, ``loaders`` is None and the user's are not wrapped."""

    name = "loaders"

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer, self._session, self._seed = trainer, session, torch.initial_seed()
        self.loaders: Loaders | None = None
        self.is_restored = False

    def open(self) -> None:
        self.close()
        self.loaders = self._session.loaders(self._seed) if self._session.spec.settings.resume.exact else None

    def close(self) -> None:
        if self.loaders:
            self.loaders.close()

    def mark(self, keep: Copy) -> Tree | None:
        return self.loaders.state() if self.loaders else None

    def capture(self, marked: Tree | None, saving: Saving) -> Tree | None:
        return self.loaders.with_next_batches(marked) if self.loaders and marked else None

    def prepare(self, saved: Tree | None, loaded: Loaded) -> None:
        if self.loaders and saved and loaded.has_same_seed:
            self.loaders.adopt_seeds(saved)
        if not loaded.is_finished:
            progress.ask_for_loaders_as_before(self._trainer, *loaded.parts["loader_epochs"])

    def restore(self, saved: Tree | None, loaded: Loaded) -> None:
        if self.loaders and self.loaders.feed and saved and saved["feed"]:
            self.loaders.feed.load(copied(saved["feed"]), loaded.replicas, loaded.configured_ranks)
            self.loaders.load_validation(
                copied(saved.get("validation", [])), may_wait=not reloads_loaders(self._trainer)
            )
            self.is_restored = True
            if loaded.replicas != self._session.ranks.replicas:
                progress.move_to_batch(self._trainer, self.loaders.feed, loaded.replicas, self._session.ranks.replicas)
        elif self.loaders:
            self._session.checks.inexact("the checkpoint does not record the loaders' place", is_expected=True)


class _RestoredMetadata(ResultMetadata):
    """Stands in for a restored metric's metadata, and copies the real one from the next ``self.log`` call.

    That happens in ``__eq__``, as Lightning compares the two. A custom ``sync_dist_fn`` or group cannot be saved, so
    this is how it comes back.
    """

    def __eq__(self, other: object) -> bool:
        if is_dataclass(other):
            vars(self).update(vars(other))
        return True


def _capture_result(result: Any, copy: Copy) -> dict[str, Any]:
    names = (*_SUMS, *_BOOKKEEPING) if result.is_tensor else _BOOKKEEPING
    return {
        "meta": {name: getattr(result.meta, name) for name in _plain_fields(result.meta.__class__)},
        "reduce_fx": result.meta.reduce_fx.__name__,
        "sync": result.meta.sync.should,
        "rank_zero_only": result.meta.sync.rank_zero_only,
        "is_tensor": result.is_tensor,
        "values": {name: map_leaves(vars(result)[name], copy) for name in names if name in vars(result)},
    }


@cache
def _plain_fields(metadata: type) -> list[str]:
    return [field.name for field in fields(metadata) if field.name not in ("reduce_fx", "_sync")]
