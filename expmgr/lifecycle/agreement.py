"""How all ranks come to start from the same state, or to leave together."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from expmgr.errors import ExpmgrError
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.fetching import state_for_rank
from expmgr.lifecycle.group import Group
from expmgr.platforms.monitor import PreemptionMonitor
from expmgr.platforms.notices import Notice, NoticeReceived
from expmgr.runs.identity.spec import RunSpec


def agree_on_plan(
    spec: RunSpec, group: Group, monitor: PreemptionMonitor, decide: Callable[[], StartPlan], copies: ExitStack
) -> StartPlan:
    """Rank 0 calls ``decide``. Every rank gets the plan with a copy of the state of its own, or the refusal."""
    _leave_if_noticed(group, monitor)
    labels = group.gather(spec.label)
    decision: StartPlan | BaseException | None = None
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
    plan = group.broadcast(decision)
    if isinstance(plan, Exception):
        raise plan
    _leave_if_noticed(group, monitor)
    assert isinstance(plan, StartPlan)
    return replace(plan, state=state_for_rank(spec, plan, group, copies)) if plan.state else plan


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
