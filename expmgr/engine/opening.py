"""Takes a launch from its built objects to the run that it belongs to, and checks that it is the same launch."""

import weakref
from dataclasses import asdict, replace
from functools import cached_property
from typing import NamedTuple

import torch

from expmgr.engine import same_launch
from expmgr.engine.core import describe_hardware
from expmgr.engine.role import Role
from expmgr.engine.same_launch import LaunchDescriber
from expmgr.errors import ExpmgrError, explained_io_errors
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.scope import AttemptScope
from expmgr.runs.folder import find_folder
from expmgr.runs.format.records import LAUNCH_FILE, Owner
from expmgr.runs.identity import resolution
from expmgr.runs.identity.ids import Change
from expmgr.runs.identity.launches import Launch, read_launch
from expmgr.runs.identity.provenance import describe_processor
from expmgr.state.optimizer_settings import ConfiguredSettings
from expmgr.state.rollback import sample_digests
from expmgr.state.training import Training


class _Fitted(NamedTuple):
    """Remembers a fit that this process has finished, since its objects are no longer as they were built."""

    named: str
    data: list[int]
    launch: Launch


_fitted = weakref.WeakKeyDictionary[torch.nn.Module, _Fitted]()


class Opening:
    """Chooses and claims the run. Make it before anything is loaded. Its public methods are collectives."""

    def __init__(self, scope: AttemptScope, training: Training, group: Group) -> None:
        self._scope, self._training, self._group, self._named = scope, training, group, scope.spec.label
        self._hardware = ", ".join(sorted(set(group.all_gather(describe_hardware(training.device)))))
        self._describer = LaunchDescriber(training, scope.spec) if group.is_leader else None
        self._sources = training.sources()
        self._launch: Launch | None = None
        self.raised_counts: list[Change] = []
        # Of the last layers, where even a pretrained model has new weights.
        last = [p for p in training.index.parameters.values() if not torch.nn.parameter.is_lazy(p)][-8:]
        self._first_weights = "".join(sample_digests(last))

    def claim_if_clear(self) -> StartPlan | None:
        """Claim the run that the config names, unless only the built optimizers and data can tell which is meant."""
        scope = self._scope
        with explained_io_errors(scope.spec.root.url):
            is_in_doubt = self._group.is_leader and same_launch.is_in_doubt(scope.spec, scope.experiment.last_seen)
            seen = scope.experiment.last_seen if self._group.is_leader else None
            changes = resolution.changes_from(scope.spec, seen) if seen and scope.spec.counts_may_rise else []
        is_in_doubt, self.raised_counts = self._group.broadcast((is_in_doubt, changes))
        if is_in_doubt:
            return None
        plan = self.claim()
        # Another launch may have finished it while this one waited.
        return plan if plan.attempt else None

    def choose_and_claim(self, built: ConfiguredSettings) -> StartPlan:
        scope = self._scope
        chosen: str | ExpmgrError = ""
        if self._describer:
            try:
                with explained_io_errors(scope.spec.root.url):
                    named = scope.experiment.check_launch(self._group.size)
                    self._launch = self._as_fitted_before() or self._describer.with_data(self._describe(built))
                    chosen = same_launch.choose_run(scope.spec, named, self._launch, self._owner)
            except ExpmgrError as error:
                chosen = error
        if isinstance(chosen := self._group.broadcast(chosen), ExpmgrError):
            raise chosen
        if chosen != scope.spec.id:
            scope.move_to(chosen)
        return self.claim()

    def claim(self) -> StartPlan:
        return self._scope.acquire(lambda: self._owner)

    def edited_settings(self, plan: StartPlan, built: ConfiguredSettings) -> dict[str, str]:
        """Compare the settings as built with those of the launch that saved the checkpoint, once that is loaded."""
        edited = {}
        if self._describer and plan.checkpoint and (run := find_folder(self._scope.spec.storage)):
            then, now = read_launch(run, plan.checkpoint.attempt), self._describe(built)
            loaded = ConfiguredSettings(self._training.optimizers, self._training.schedulers).described()
            if then and plan.checkpoint.world_size == self._group.size:
                edited = same_launch.edited_settings(then, now, loaded)
            # By now the data is that of a later epoch, so the description from the run's start is passed on.
            datasets = {
                name: text for name, text in (then.arguments if then else {}).items() if name.endswith(".dataset")
            }
            self._launch = self._launch or replace(
                now, data=then.data if then else None, arguments=now.arguments | datasets
            )
        return self._group.broadcast(edited)

    def describe(self, built: ConfiguredSettings) -> None:
        """Describe the launch, unless that has been done. Call it once the loaders exist, and before any start hook."""
        if self._describer and not self._launch:
            self._launch = self._describer.with_data(self._describe(built))

    def record(self, role: Role) -> None:
        if self._launch:
            role.store(LAUNCH_FILE, asdict(self._launch))

    def note_finished(self) -> None:
        models = self._training.modules.values()
        if self._describer and self._launch:
            if not any(model in _fitted and _fitted[model].named == self._named for model in models):
                self._scope.experiment.first_weights.setdefault(self._named, []).append(self._first_weights)
            for model in models:
                _fitted[model] = _Fitted(self._named, self._describer.data_ids(), self._launch)

    @cached_property
    def _owner(self) -> Owner:
        processor = describe_processor() if self._training.device.type == "cpu" else ""
        return self._scope.describe_owner(self._sources, self._hardware, processor)

    def _describe(self, built: ConfiguredSettings) -> Launch:
        assert self._describer
        earlier = list(dict.fromkeys([*self._scope.experiment.first_weights.get(self._named, ()), self._first_weights]))
        return self._describer.launch(built.described(), earlier.index(self._first_weights))

    def _as_fitted_before(self) -> Launch | None:
        """Describe a second fit of the very same models as the first, as when a notebook's cell is run twice."""
        fits = [_fitted.get(model) for model in self._training.modules.values()]
        if not (self._describer and fits and fits[0] and all(fit and fit.named == self._named for fit in fits)):
            return None
        has_same_data = fits[0].data == self._describer.data_ids()
        return fits[0].launch if has_same_data else self._describer.with_data(fits[0].launch)
