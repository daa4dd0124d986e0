"""Makes all ranks start from the same state, or leave together."""

import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from expmgr.errors import ConfigError, DamagedCheckpointError, ExpmgrError, RankError, explained_io_errors
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.claim import open_checkpoint
from expmgr.lifecycle.downloading import fetch_shards, is_fetched_together, once_per_machine
from expmgr.lifecycle.group import Group
from expmgr.platforms.monitor import PreemptionMonitor
from expmgr.platforms.notices import Notice, NoticeReceived
from expmgr.runs.format.manifest import Manifest
from expmgr.runs.identity.forks import open_origin
from expmgr.runs.identity.spec import RunSpec
from expmgr.storage.downloads import is_download


def agree_on_plan(
    spec: RunSpec, group: Group, monitor: PreemptionMonitor, decide: Callable[[], StartPlan], copies: ExitStack
) -> StartPlan:
    """Have rank 0 call ``decide``. Every rank gets the plan and its own copy of the state, or raises the refusal."""
    _leave_if_noticed(group, monitor)
    labels = group.gather(spec.label)
    decision: StartPlan | BaseException | None = None
    fetched: Path | None = None
    if group.is_leader:
        try:
            if len(set(labels)) > 1:
                raise ExpmgrError(
                    f"The ranks name different runs: {', '.join(sorted(set(labels)))}. Give the manager the same "
                    "seed and identity on every rank, and seed a rank's own generators afterwards."
                )
            decision = decide()
        except (ExpmgrError, NoticeReceived) as error:
            decision = error
    while isinstance(plan := group.broadcast(decision), Manifest):  # rank 0 is trying a checkpoint of shards
        with suppress(ExpmgrError, OSError):  # rank 0 raises it too, and decides what follows
            fetched = fetch_shards(spec, plan, group, copies)
    if isinstance(plan, Exception):
        raise plan
    _leave_if_noticed(group, monitor)
    assert isinstance(plan, StartPlan)
    if plan.checkpoint and is_fetched_together(spec, plan.checkpoint, group):
        return replace(plan, state=fetched or plan.state)
    return replace(plan, state=_state_for_rank(spec, plan, group, copies)) if plan.state else plan


def check_shared_root(spec: RunSpec, group: Group) -> None:
    """Refuse a root that the ranks do not all share.

    Each rank writes a file for rank 0 to find. Its name is new, so no cache can have it as missing.
    """
    runs, token, problem = spec.root.child(spec.name), group.broadcast(secrets.token_hex(4)), None
    names = [f".rank-{rank}.{token}.expmgr-partial" for rank in range(group.size)]
    with explained_io_errors(runs.url):
        runs.write(names[group.rank], b"here")
        try:
            places = group.gather(f"{runs.url} on {socket.gethostname()}")
            unseen = (rank for rank, name in enumerate(names) if group.is_leader and not runs.exists(name))
            if (rank := next(unseen, None)) is not None:
                problem = f"rank {rank}'s {places[rank]} is not the same place as rank 0's {places[0]}"
            problem = group.broadcast(problem)
        finally:
            runs.delete(names[group.rank])
    group.all_reduce_max([0])  # a delete takes an emptied folder along, so none may come after the claim
    if problem:
        fix = "Choose a folder that all machines share, or a bucket"
        raise ConfigError("run.root", f"{problem}, so this run could not be resumed. {fix}.")


def agree_on_notice(group: Group, monitor: PreemptionMonitor) -> Notice:
    """Once some rank is known to have a notice, give every rank the earliest."""
    notices = filter(None, group.gather(monitor.inbox.notice))
    notice = group.broadcast(min(notices, key=lambda notice: notice.received, default=None))
    assert notice
    monitor.inbox.notice = notice
    return notice


def _leave_if_noticed(group: Group, monitor: PreemptionMonitor) -> None:
    if group.all_reduce_max([monitor.inbox.notice is not None])[0]:
        agree_on_notice(group, monitor)
        raise NoticeReceived


def _state_for_rank(spec: RunSpec, plan: StartPlan, group: Group, copies: ExitStack) -> Path:
    """Return this rank's copy of the state, given rank 0's in ``plan.state``. This is a collective."""
    leaders = plan.state
    assert leaders

    def fetch() -> Path:
        if group.is_leader:
            return leaders
        if plan.checkpoint is None:
            return open_origin(str(plan.source), spec.settings.resume.load, spec, copies)[1]
        try:
            return open_checkpoint(spec, plan.checkpoint, copies).state
        except DamagedCheckpointError as error:
            problem = f"Rank {group.rank} fetched {plan.checkpoint.name}, and {error}"
            raise ExpmgrError(f"{problem}. Launch again.") from None

    if is_download(leaders):
        return once_per_machine(lambda _: fetch(), group, copies)
    if group.is_leader or plan.checkpoint is None:
        return fetch()
    # Rank 0 has checked the checkpoint where it lies.
    assert spec.storage.local_path
    path = spec.storage.local_path.joinpath(*leaders.parts[-3:])
    if not path.exists():
        raise RankError(f"Rank {group.rank} cannot see {path} yet. Launch the same command again.")
    return path
