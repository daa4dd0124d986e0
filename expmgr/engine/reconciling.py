"""Takes a loaded checkpoint through its checks, and applies the settings that the launch changes on purpose."""

from expmgr.engine.checks import Checks
from expmgr.engine.core import Engine
from expmgr.engine.opening import Opening
from expmgr.runs.identity.spec import RunSpec
from expmgr.state.audit import Rules
from expmgr.state.capture import TrainingState
from expmgr.state.optimizer_settings import ConfiguredSettings
from expmgr.state.training import Loaded


class Reconciler:
    """Compares the launch with the checkpoint that it goes on from. Its methods are collectives."""

    def __init__(self, state: TrainingState, rules: Rules, opening: Opening, checks: Checks) -> None:
        self._state, self._training, self._rules = state, state.training, rules
        self._opening, self._checks = opening, checks
        self._edited: dict[str, str] = {}
        self.note_built()

    def note_built(self) -> None:
        """Note the optimizers' and schedulers' settings as the script has built them, before any are loaded."""
        training = self._training
        self.built = ConfiguredSettings(training.optimizers, training.schedulers, states=self._checks.only_warn)
        self._state.optimizer_states.note_built()

    def after_loading(self, engine: Engine, loaded: Loaded, spec: RunSpec) -> None:
        """Compare the settings, once the state dicts are loaded for the first time."""
        self._edited = self._opening.edited_settings(engine.plan, self.built)
        if self._edited and not loaded.extends:
            self._checks.mismatch(f"the script has built other settings ({', '.join([*self._edited.values()][:3])})")
        if not loaded.is_finished:  # the code that starts the saved epoch may read its optimizer's settings
            self.built.start_afresh(self._edited)
        if loaded.load == "all":
            engine.departure.keep_loaded_settings(self.built, spec.identity)
        if loaded.stage is None:  # nothing more will be restored
            self._take_new_settings(engine, loaded)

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
        self._take_new_settings(engine, loaded)
        if self.built.is_among({*misfits, *self._edited}):
            engine.departure.take_new_objects(self.built, self._edited, self._training.scheduler_steps(loaded))
        elif loaded.extends or self._edited:
            engine.departure.take_edited_settings(self.built, self._edited)
        if not loaded.forks:
            engine.verifier.expect(extends=loaded.extends)

    def _take_new_settings(self, engine: Engine, loaded: Loaded) -> None:
        if loaded.load == "state":
            engine.departure.take_new_settings(self.built, self._training.scheduler_steps(loaded))

    def _is_no_data(self, name: str) -> bool:
        """Tell whether a variable of the script has turned out to be state, or is listed as unchecked."""
        path = f"{self._training.variables}.{name}"
        return self._rules.is_unchecked(path) or self._state.auditor.was_changed(path)
