"""What a fork does beside loading its source: it settles whose optimizer settings hold, and passes over batches."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from expmgr.console import count
from expmgr.data.feed import BatchFeed
from expmgr.data.source import END
from expmgr.engine.core import Engine
from expmgr.state.optimizer_settings import ConfiguredSettings, Replaced

log = logging.getLogger(__name__)

_OTHER_NAMES = {"lr": ("learning_rate", "max_lr", "base_lr"), "weight_decay": ("wd",)}


class Fork:
    """Owns the batches that are still to be skipped. No boundary comes before the last, so no checkpoint has any."""

    def __init__(self, engine: Engine) -> None:
        self._engine, resume = engine, engine.spec.settings.resume
        self.load = resume.load if engine.plan.forks else None
        self.to_skip = resume.skip_batches if engine.plan.forks else 0

    def skip(self, feed: BatchFeed, most: float = math.inf) -> int:
        """As far as this epoch goes. Returns how many. They are read, so that any loader moves on as in training."""
        first = feed.done
        while self.to_skip and feed.done - first < most and feed.next() is not END:
            self.to_skip -= 1
            self._engine.timer.activity.beat()
        if (skipped := feed.done - first) and self._engine.group.is_leader:
            log.info("Skipped %s, from number %d of this epoch.", count(skipped, "batch", "batches"), first)
        return skipped

    def keep_loaded_settings(self, configured: ConfiguredSettings) -> None:
        """Under ``resume.load=all``. Lists and comparisons would otherwise show values that were never used."""
        identity, changes = self._engine.spec.identity, dict[str, Replaced]()
        for replaced in configured.replaced():
            for key in _keys_of(replaced, identity):
                changes.setdefault(key, replaced)
        if changes and self._engine.group.is_leader:
            self._engine.role.record_in_effect({key: each.loaded for key, each in changes.items()})
            log.warning(
                "The checkpoint's optimizer settings replace the config's: %s. "
                "With resume.load=state the config's apply.",
                "; ".join(f"{key} is {each.loaded} instead of {each.configured}" for key, each in changes.items()),
            )

    def take_new_settings(self, configured: ConfiguredSettings, steps: Sequence[int]) -> None:
        """Under ``resume.load=state``. ``steps`` is how often each schedule would have stepped by now."""
        configured.check_kind()
        configured.put_back(steps)
        if self._engine.group.is_leader and configured.optimizers:
            rates = dict.fromkeys(
                f"{float(g.get('lr') or 0):.4g}" for o in configured.optimizers for g in o.param_groups
            )
            log.info("The optimizer keeps its state, and goes on at the config's learning rate: %s.", ", ".join(rates))
            if not configured.has_the_same_groups:
                log.warning("The optimizer's groups that training has added keep the checkpoint's settings.")


def _keys_of(replaced: Replaced, identity: Mapping[str, Any]) -> list[str]:
    """The config's keys that gave the setting its value. A schedule's entry that none gave is only its progress."""
    names = (replaced.name, *_OTHER_NAMES.get(replaced.name, ()))
    keys = [key for key, value in identity.items() if key.rpartition(".")[2] in names and value == replaced.configured]
    return keys or [f"optimizer.{replaced.name}"] * (replaced.owner == "optimizer")
