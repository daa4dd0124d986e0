"""From a checkpoint to a script's objects. That is done twice: as the loop opens, and at the place of the save."""

from torch.optim.lr_scheduler import ReduceLROnPlateau

from expmgr.engine.adapter import KEY, Tree
from expmgr.engine.core import Engine
from expmgr.engine.forking import Fork
from expmgr.errors import ConfigError
from expmgr.frontends.loop.adapter import LoopAdapter, LoopRankState
from expmgr.frontends.loop.objects import StatefulObjects
from expmgr.state.optimizer_settings import ConfiguredSettings


class Restorer:
    """Owns the settings that the script built its optimizers with, which a fork may go back to."""

    def __init__(self, objects: StatefulObjects, adapter: LoopAdapter, engine: Engine, fork: Fork) -> None:
        self._objects, self._adapter, self._engine, self._fork = objects, adapter, engine, fork
        forked = ([*objects.optimizers.values()], [*objects.schedulers.values()]) if fork.load else ([], [])
        self._configured = ConfiguredSettings(*forked)

    def load(self) -> LoopRankState | None:
        """All that the script needs to find its way back. None where there is no place to go back to."""
        plan, source = self._engine.plan, self._engine.state_name
        if plan.state is None:
            return None
        checkpoint = self._read()
        if self._fork.load == "weights":
            self._objects.load(checkpoint, source, only_modules=True)
            return None
        if "lengths" not in checkpoint.get(KEY, {}):
            fix = "Add resume.load=weights." if plan.forks else "Set a tag, so that this loop names a run of its own."
            raise ConfigError("resume.checkpoint" if plan.forks else "run", f"{source} is not a loop's. {fix}")
        own = self._load_objects(checkpoint)
        if self._fork.load == "all":
            self._fork.keep_loaded_settings(self._configured)
        self._adapter.load_places(checkpoint[KEY], own)
        self._adapter.cursor = own.cursor
        return own

    def finish(self) -> None:
        """Lay the saved state over whatever the script has done on its way back."""
        checkpoint = self._read()
        own = self._load_objects(checkpoint)
        self._adapter.restore(checkpoint[KEY], own, forks=self._engine.plan.forks)
        if self._fork.load == "state":
            steps = [self._steps_of(name, checkpoint) for name in self._objects.schedulers]
            self._fork.take_new_settings(self._configured, steps)

    def _load_objects(self, checkpoint: Tree) -> LoopRankState:
        return self._adapter.load(checkpoint, self._engine.state_name, schedules=self._fork.load != "state")

    def _steps_of(self, scheduler: str, checkpoint: Tree) -> int:
        """As often as the source's of that name had stepped. One that is new is taken to step with the optimizer."""
        if isinstance(self._objects.schedulers[scheduler], ReduceLROnPlateau):  # its scores are no longer known
            return 0
        return int(checkpoint.get(scheduler, {}).get("last_epoch", self._adapter.step))

    def _read(self) -> Tree:
        engine = self._engine
        assert engine.plan.state
        trust = engine.spec.settings.resume.trust_pickle
        return self._objects.read(engine.plan.state, engine.group, source=engine.state_name, trust_pickle=trust)
