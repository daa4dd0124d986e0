"""How all ranks come to start from the same state, or to leave together."""

from contextlib import ExitStack
from pathlib import Path

from expmgr.errors import DamagedCheckpointError, ExpmgrError, explained_io_errors
from expmgr.platforms.lookout import Lookout
from expmgr.platforms.notices import Notice, NoticeReceived
from expmgr.runs.catalog import CHECKPOINTS
from expmgr.runs.forks import open_origin
from expmgr.runs.manifest import STATE_FILE, Manifest
from expmgr.runs.opening import Opening, Plan
from expmgr.runs.spec import RunSpec
from expmgr.runs.start import open_checkpoint
from expmgr.training.ranks import Ranks


def open_together(
    spec: RunSpec, ranks: Ranks, lookout: Lookout, opening: Opening, copies: ExitStack
) -> tuple[Plan, Path | None]:
    """Rank 0's plan, and this rank's copy of the state that it starts from. A refusal is raised on every rank."""
    _leave_if_noticed(ranks, lookout)
    labels = ranks.gather(spec.label)
    decision: Plan | BaseException | None = None
    path = None
    if ranks.is_leader:
        try:
            if len(set(labels)) > 1:
                raise ExpmgrError(
                    f"The ranks name different runs: {', '.join(sorted(set(labels)))}. Give the manager the same "
                    "seed and identity on every rank, and seed a rank's own generators afterwards."
                )
            lookout.learn_deadline()
            with explained_io_errors(spec.storage.url):
                decision, path = opening.open(copies)
        except (ExpmgrError, NoticeReceived) as error:
            decision = error
    decision = ranks.share(decision)
    if isinstance(decision, Exception):
        raise decision
    _leave_if_noticed(ranks, lookout)
    assert isinstance(decision, Plan)
    if not ranks.is_leader and decision.checkpoint:
        path = _fetch(spec, decision.checkpoint, ranks.rank, copies)
    elif not ranks.is_leader and decision.forks:
        path = open_origin(str(spec.settings.resume.checkpoint), spec.settings.resume.load, copies)[1]
    return decision, path


def agree_on_notice(ranks: Ranks, lookout: Lookout) -> Notice:
    """Once some rank is known to have a notice, give every rank the earliest."""
    notices = filter(None, ranks.gather(lookout.inbox.notice))
    notice = ranks.share(min(notices, key=lambda notice: notice.received, default=None))
    assert notice
    lookout.inbox.notice = notice
    return notice


def _leave_if_noticed(ranks: Ranks, lookout: Lookout) -> None:
    if ranks.highest([lookout.inbox.notice is not None])[0]:
        agree_on_notice(ranks, lookout)
        raise NoticeReceived


def _fetch(spec: RunSpec, checkpoint: Manifest, rank: int, copies: ExitStack) -> Path:
    """Rank 0 has checked the checkpoint where it lies. Only a download is checked again."""
    if (folder := spec.storage.local_path) is None:
        try:
            return open_checkpoint(spec, checkpoint, copies).state
        except DamagedCheckpointError as error:
            raise ExpmgrError(f"Rank {rank} fetched {checkpoint.name}, and {error}. Launch again.") from None
    if not (path := folder / CHECKPOINTS / checkpoint.name / STATE_FILE).exists():
        raise ExpmgrError(f"Rank {rank} cannot see {path}. Choose a run.root that all machines share.")
    return path
