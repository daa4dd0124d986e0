"""Checks a launch against the checkpoint that it has loaded, and applies the settings that it changes on purpose."""

import logging
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from expmgr.engine.checks import Checks
from expmgr.engine.core import Engine
from expmgr.engine.opening import Opening
from expmgr.engine.role import Role
from expmgr.runs.identity.spec import RunSpec
from expmgr.state.audit import Rules
from expmgr.state.capture import TrainingState
from expmgr.state.optimizer_settings import ConfiguredSettings, Replaced
from expmgr.state.training import Loaded

log = logging.getLogger(__name__)

_OTHER_NAMES = {"lr": ("learning_rate", "max_lr", "base_lr"), "weight_decay": ("wd",)}


class Reconciler:
    """Compares the launch with the checkpoint that it goes on from. Its methods are collectives."""

    def __init__(
        self, state: TrainingState, rules: Rules, opening: Opening, checks: Checks, *, is_leader: bool
    ) -> None:
        self._state, self._training, self._rules = state, state.training, rules
        self._opening, self._checks, self._is_leader = opening, checks, is_leader
        self._edited: dict[str, str] = {}
        self.note_built()

    def note_built(self) -> None:
        """Note the optimizers' and schedulers' settings as the script has built them, before any are loaded."""
        training = self._training
        self.built = ConfiguredSettings(training.optimizers, training.schedulers, states=self._checks.only_warn)
        self._state.optimizer_states.note_built()

    def after_loading(self, engine: Engine, loaded: Loaded, spec: RunSpec) -> None:
        """Check for edits to the optimizers' and schedulers' settings, once the state dicts are first loaded."""
        self._edited = self._opening.edited_settings(engine.plan, self.built)
        if self._edited and not loaded.extends:
            self._checks.mismatch(f"the script has built other settings ({', '.join([*self._edited.values()][:3])})")
        if not loaded.is_finished:  # the code that starts the saved epoch may read its optimizer's settings
            self.built.start_afresh(self._edited)
        if loaded.load == "all":
            self._record_loaded_settings(engine.role, spec.identity)
        if loaded.load == "state" and loaded.stage is None:  # nothing more will be restored
            self._take_new_settings(loaded)

    def after_restoring(self, engine: Engine, loaded: Loaded) -> None:
        """Apply the settings that this launch changes on purpose, and check everything else against the checkpoint."""
        checks, misfits = self._checks, self._training.misfits
        checks.mismatch(*misfits.values())
        if loaded.is_finished:
            return
        if not loaded.forks:
            other_data = self._opening.other_data(engine.plan, self._is_no_data)
            checks.mismatch(*other_data)
            if self._opening.other_config:
                checks.refuse_config(self._opening.other_config)
            engine.verifier.audit()
            has_changes = bool(engine.plan.edits or self._edited or other_data or misfits)
            checks.has_departed |= loaded.extends or (has_changes and checks.only_warn)
        if loaded.load == "state":
            self._take_new_settings(loaded)
        if self.built.is_among({*misfits, *self._edited}):
            self._take_new_objects(loaded)
        elif loaded.extends or self._edited:
            self._take_edited_settings()
        if not loaded.forks:
            engine.verifier.expect(extends=loaded.extends)

    def _record_loaded_settings(self, role: Role, identity: Mapping[str, Any]) -> None:
        """Record the optimizer settings that ``resume.load=all`` took from the source run.

        Otherwise a list of runs would show the config's values, which were never used.
        """
        changes = dict[str, Replaced]()
        for replaced in self.built.replaced():
            for key in _keys_of(replaced, identity):
                changes.setdefault(key, replaced)
        if changes and self._is_leader:
            role.record("in_effect", settings={key: each.loaded for key, each in changes.items()})
            log.warning(
                "The checkpoint's optimizer settings replace the config's: %s. "
                "With resume.load=state the config's apply.",
                "; ".join(f"{key} is {each.loaded} instead of {each.configured}" for key, each in changes.items()),
            )

    def _take_new_settings(self, loaded: Loaded) -> None:
        """Apply the config's optimizer settings, for ``resume.load=state``, and step each schedule to its position."""
        self.built.check_kind()
        self.built.put_back(self._training.scheduler_steps(loaded))
        if self._is_leader and self.built.optimizers:
            groups = (group for optimizer in self.built.optimizers.values() for group in optimizer.param_groups)
            rates = dict.fromkeys(f"{float(group.get('lr') or 0):.4g}" for group in groups)
            log.info("The optimizer keeps its state, and goes on at the config's learning rate: %s.", ", ".join(rates))
            if not self.built.has_the_same_groups:
                log.warning("The optimizer's groups that training has added keep the checkpoint's settings.")

    def _take_new_objects(self, loaded: Loaded) -> None:
        """Use this launch's optimizers or schedulers, where they do not fit the saved ones.

        An optimizer of the same class keeps its state, which has been restored by its parameters' names.
        """
        self.built.start_afresh(self._edited)
        self.built.put_back(self._training.scheduler_steps(loaded))
        if self._is_leader and (emptied := sorted(self.built.optimizers.keys() & self._edited.keys())):
            log.warning("%s is of another class than the saved one, so it starts without state.", ", ".join(emptied))

    def _take_edited_settings(self) -> None:
        """Apply the settings that were edited, and step each new schedule to where the saved one stood.

        A saved schedule holds its old length, past which it would climb again or fail.
        """
        schedulers = self.built.schedulers.values()
        steps = [getattr(scheduler, "last_epoch", None) for scheduler in schedulers]
        goes_by_scores = any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers)
        if steps and None not in steps and self.built.has_the_same_groups and not goes_by_scores:
            self.built.put_back([done or 0 for done in steps])
            return
        self.built.put_back_only(self._edited)
        if steps and self._is_leader:
            log.warning("The learning rate schedule cannot be replayed, so it keeps the length that it was saved with.")

    def _is_no_data(self, name: str) -> bool:
        """Tell whether to leave a script variable out of the data check, as training changes it or it is unchecked."""
        path = f"{self._training.variables}.{name}"
        return self._rules.is_unchecked(path) or self._state.auditor.was_changed(path)


def _keys_of(replaced: Replaced, identity: Mapping[str, Any]) -> list[str]:
    """Find the config keys that gave a setting its value.

    A scheduler's entry that matches no key is only its progress, so it gets none.
    """
    names = (replaced.name, *_OTHER_NAMES.get(replaced.name, ()))
    keys = [key for key, value in identity.items() if key.rpartition(".")[2] in names and value == replaced.configured]
    return keys or ([f"optimizer.{replaced.name}"] if replaced.owner == "optimizer" else [])
