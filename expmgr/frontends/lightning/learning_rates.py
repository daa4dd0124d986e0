"""Where a checkpoint's optimizer settings and the config's part ways: in a fork, and in an extended run."""

import copy
import logging
import warnings
from typing import Any

from expmgr.frontends.lightning.compat import Trainer
from expmgr.state.rollback import group_settings

log = logging.getLogger(__name__)


class Configured:
    """The optimizers' settings and the schedules as the config built them, before a checkpoint is loaded."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._groups = [copy.deepcopy(group_settings(group)) for group in self._live_groups()]
        self._schedules = [copy.deepcopy(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs]

    def warn_if_replaced(self) -> None:
        loaded, configured = (
            ", ".join(str(group.get("initial_lr", group.get("lr"))) for group in groups)
            for groups in (self._live_groups(), self._groups)
        )
        if loaded != configured:
            log.warning(
                "The checkpoint's optimizer settings replace the config's: learning rate %s instead of %s. "
                "With resume.load=weights the config's apply.",
                loaded,
                configured,
            )

    def follow_new_schedules(self) -> None:
        """A saved schedule holds the old length, past which it would climb again or fail. Step the new one to here."""
        configs, groups = self._trainer.lr_scheduler_configs, self._live_groups()
        steps = [getattr(config.scheduler, "last_epoch", None) for config in configs]
        if not configs:
            return
        if any(config.reduce_on_plateau for config in configs) or None in steps or len(groups) != len(self._groups):
            log.warning("The learning rate schedule cannot be replayed, so it keeps the length that it was saved with.")
            return
        for group, settings in zip(groups, self._groups, strict=True):
            group.update(settings)
        with warnings.catch_warnings(action="ignore"):  # torch's, of a schedule that steps without its optimizer
            for config, fresh, done in zip(configs, self._schedules, steps, strict=True):
                config.scheduler.load_state_dict(fresh)
                for _ in range(done or 0):
                    config.scheduler.step()  # type: ignore[call-arg]

    def _live_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
