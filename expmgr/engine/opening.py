"""Finds a launch's run from the optimizers and data that the script has built, and checks that the two match."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property

import torch

from expmgr.console import count
from expmgr.engine import same_launch
from expmgr.engine.facts import Facts
from expmgr.engine.judge import Judge
from expmgr.engine.role import Role
from expmgr.engine.same_launch import Choice, RunChooser
from expmgr.errors import ExpmgrError, explained_io_errors
from expmgr.lifecycle import trials
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.scope import AttemptScope
from expmgr.runs.folder import find_folder
from expmgr.runs.format.proofs import Proof
from expmgr.runs.format.records import LAUNCH_FILE, Owner
from expmgr.runs.identity import resolution
from expmgr.runs.identity.ids import Change, is_extension, raises_counts
from expmgr.runs.identity.launches import Launch, read_launch
from expmgr.runs.identity.provenance import describe_processor
from expmgr.runs.identity.script import Script
from expmgr.state.optimizer_settings import ConfiguredSettings
from expmgr.state.training import Training

log = logging.getLogger(__name__)


class Opening:
    """Chooses and claims the run. Make it before anything is loaded. Its public methods are collectives."""

    def __init__(self, scope: AttemptScope, training: Training, group: Group) -> None:
        self._scope, self._training, self._group, self._script = scope, training, group, Script.current()
        self._hardware = ", ".join(sorted(set(group.all_gather(_describe_hardware(training.device)))))
        self._named, self._taken = scope.spec, self._script.finished_runs(scope.spec)
        self._facts = Facts(training, scope.spec, self._script) if group.is_leader else None
        self._sources = [*training.sources(), *(self._facts.modules if self._facts else ())]
        if self._facts:
            scope.spec = replace(scope.spec, program=self._facts.program)
        self._launch: Launch | None = None
        self._earlier: Launch | None = None  # the one that saved the checkpoint
        self._first_steps: Mapping[str, Proof] = {}
        self.refusal: ExpmgrError | None = None  # of a finished run, unless the script turns out to extend it
        self.raised_counts: list[Change] = []
        self.other_config: list[Change] = []  # which only resume.on_mismatch=warn lets through

    def claim_if_clear(self) -> StartPlan | None:
        """Claim the run that the config names. Return None if the choice must wait for the optimizers and the data."""
        scope = self._scope
        with explained_io_errors(scope.spec.root.url):
            seen = scope.experiment.last_seen if self._group.is_leader else None
            is_in_doubt = self._group.is_leader and scope.experiment.is_in_doubt(seen)
            changes = resolution.changes_from(scope.spec, seen) if seen else []
        is_in_doubt, changes = self._group.broadcast((is_in_doubt, changes))
        self.raised_counts = [each for each in changes if scope.spec.counts_may_rise and raises_counts([each])]
        if not is_extension(changes, scope.spec.unresolved):
            self.other_config = [each for each in changes if each not in self.raised_counts]
        if is_in_doubt:
            return None
        plan = self.claim()
        if plan.attempt:  # otherwise another launch has finished it while this one waited
            scope.experiment.note_choice(self._named, moves_files=self._group.is_leader)
        return plan if plan.attempt else None

    def choose_and_claim(self) -> StartPlan | None:
        """Choose the run by the launch's code, settings and data, and claim it.

        Return None if the launch must first take a step, to compare it with the first step of a finished run.
        """
        scope = self._scope

        def choose() -> Choice:
            assert self._facts and self._launch
            named = scope.experiment.check_launch(self._group.size)
            if self._facts.only_loads:
                return Choice(self._taken[-1] if self._taken else scope.spec.id)
            self._chooser = RunChooser(scope.spec, named, self._launch, self._owner, self._taken)
            is_a_script = not (self._script.is_a_whole_config or scope.drill)
            choice = self._chooser.choose(repeats_first_step=is_a_script, may_extend=bool(self._training.block))
            if choice.first_steps:
                log.info(
                    "Run %s/%s has finished. Repeating its first step, to check that this launch is the same run.",
                    scope.spec.name,
                    choice.id,
                )
                scope.experiment.watch_files()
            return choice

        choice = self._agree(choose)
        self._first_steps = choice.first_steps
        return None if choice.first_steps else self._claim_chosen(choice)

    def claim_by_first_step(self, judge: Judge) -> StartPlan:
        """Claim the finished run whose first step this launch has just repeated, or else a new one."""
        steps, self._first_steps = self._first_steps, {}
        found = {run_id: judge.compare(step, may_round=step.may_round) for run_id, step in steps.items()}
        run_id = min(found, key=lambda each: (found[each].verdict == "differs", found[each].share))
        best, choice, why_not = found[run_id], Choice(run_id), found[run_id].why_not_comparable
        if self._group.all_reduce_max([self._scope.experiment.has_drawn_unseeded])[0]:
            why_not = "the script draws random numbers before it sets a seed"
        if best.verdict == "differs" and not why_not:
            step = judge.record({})
            digest = "".join(step.ranks) if step else ""
            choice = self._agree(lambda: self._chooser.after_another_first_step(best.difference, digest))
        elif best.verdict == "differs" and self._group.is_leader:
            log.warning(
                "The first step cannot be compared with the finished run's, since %s. "
                "This launch is taken to be that run. Set run.tag for a new one.",
                why_not,
            )
        plan = self._claim_chosen(choice)
        if plan.attempt and plan.checkpoint:
            raise ExpmgrError(f"Another launch has saved run {self._scope.spec.label} meanwhile. Launch it again.")
        return plan

    def claim(self) -> StartPlan:
        self.refusal = None
        return self._scope.acquire(lambda: self._owner)

    def describe(self, built: ConfiguredSettings) -> None:
        """Record the launch's code, settings and data, unless that has been done.

        Call it once the loaders exist, and before any start hook.
        """
        if self._facts and not self._launch:
            self._launch = replace(self._without_data(built), data=self._facts.data())

    def edited_settings(self, plan: StartPlan, built: ConfiguredSettings) -> dict[str, str]:
        """Describe each optimizer, scheduler or trainer setting that was edited since the checkpoint's launch.

        ``built`` holds the values that the script made, before any were loaded. Call this after the load.
        """
        edited = {}
        if self._facts and plan.checkpoint and (run := find_folder(self._scope.spec.storage)):
            self._earlier = read_launch(run, plan.checkpoint.attempt)
            loaded = ConfiguredSettings(self._training.optimizers, self._training.schedulers).described()
            if self._earlier and plan.checkpoint.world_size == self._group.size:
                edited = same_launch.edited_settings(self._earlier, self._without_data(built), loaded)
        return self._group.broadcast(edited)

    def other_data(self, plan: StartPlan, is_exempt: Callable[[str], bool]) -> list[str]:
        """Describe how this launch's data differs from that of the launch which saved the checkpoint."""
        found = {}
        if self._earlier and self._launch and plan.checkpoint and plan.checkpoint.world_size == self._group.size:
            # A dataset may have written its files since, and an earlier fit may have filled its caches.
            without = ["files", *(("content", "outline", "rows") if self._script.has_finished_a_fit else ())]
            rounds, spec = bool(plan.departures), self._scope.spec
            found = same_launch.data_changes(self._earlier, self._launch, spec, rounds=rounds, without=without)
        return self._group.broadcast([what for name, what in found.items() if not is_exempt(name)])

    def record(self, role: Role, *, has_departed: bool) -> None:
        if launch := self._launch:
            earlier = self._earlier or launch
            has_departed = has_departed or earlier.has_departed
            launch = replace(launch, data=launch.data or earlier.data, has_departed=has_departed)
            role.store(LAUNCH_FILE, asdict(launch))

    def note_finished(self) -> None:
        if self.refusal:
            raise self.refusal
        if not self._group.broadcast(bool(self._facts and self._facts.only_loads)):
            self.note_taken()

    def note_taken(self) -> None:
        """Note that this fit has used the run, so that the script's next fit gets another. This is not a collective."""
        self._taken.append(self._scope.spec.id)

    @cached_property
    def _owner(self) -> Owner:
        processor = describe_processor() if self._training.device.type == "cpu" else ""
        return self._scope.describe_owner(self._sources, self._hardware, processor)

    def _without_data(self, built: ConfiguredSettings) -> Launch:
        spec = self._scope.spec
        return Launch(
            {**built.described(), **spec.deciding, **trials.parameters()}, None, spec.program, len(self._taken)
        )

    def _agree(self, choose: Callable[[], Choice]) -> Choice:
        """Have rank 0 choose, and give every rank its choice or its refusal."""
        choice: Choice | ExpmgrError | None = None
        if self._group.is_leader:
            try:
                with explained_io_errors(self._scope.spec.root.url):
                    choice = choose()
            except ExpmgrError as error:
                choice = error
        if isinstance(choice := self._group.broadcast(choice), ExpmgrError):
            raise choice
        assert choice
        return choice

    def _claim_chosen(self, choice: Choice) -> StartPlan:
        scope = self._scope
        if choice.id != scope.spec.id:
            scope.move_to(choice.id)
        scope.experiment.note_choice(self._named, moves_files=self._group.is_leader)
        if choice.is_pruned:
            trials.prune_again(scope.spec, announce=self._group.is_leader)
        plan, self.refusal = self.claim(), choice.refusal
        return plan


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} CPU with {count(torch.get_num_threads(), 'thread')}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
