"""Implements ``expmgr prune``, which applies retention from outside an attempt.

It removes only checkpoints that a good, newer one has superseded.
"""

import logging
import time
import uuid
from dataclasses import dataclass, replace

import click

from expmgr.cli.checking import problem_with, without_pruned
from expmgr.cli.options import confirm, run_argument, runs_command
from expmgr.cli.output import print_json, print_table, say
from expmgr.cli.publishing import refresh_mlflow
from expmgr.console import count
from expmgr.errors import ExpmgrError
from expmgr.platforms import detect_platform
from expmgr.reports import wording
from expmgr.runs import finding, ownership
from expmgr.runs.folder import PRUNES, RunFolder
from expmgr.runs.format.catalog import CHECKPOINTS, remove_checkpoint
from expmgr.runs.format.manifest import MANIFEST_FILE, STATE_FILE, Manifest, parse_name
from expmgr.runs.format.packs import remove_packs, unused_packs
from expmgr.runs.format.proofs import newest_with_a_proof
from expmgr.runs.format.records import ACCEPTS_FILE, attempt_folder, encode
from expmgr.runs.history import history
from expmgr.runs.retention import keep_proven, keep_uploaded, rules_for, superseded
from expmgr.storage import NO_ROOM, Storage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrunePlan:
    remove: list[Manifest]
    keep: list[Manifest]
    damaged: dict[str, str]  # left for the next attempt, which reports them
    debris: list[str]
    packs: dict[str, int]  # that nothing kept needs, with their sizes


@runs_command
@run_argument
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@click.option("--keep-last", "last", type=click.IntRange(min=1), help="In place of checkpoint.keep.last.")
@click.option("--keep-best", "best", type=click.IntRange(min=0), help="In place of checkpoint.keep.best.")
@click.option("--drop-milestones", is_flag=True, help="Delete milestones too.")
def prune(
    name: str, dry_run: bool, last: int | None, best: int | None, drop_milestones: bool, root: Storage, as_json: bool
) -> None:
    """Remove the checkpoints that retention does not keep.

    The newest good one always stays. Safe while the run trains.
    """
    run = finding.find(name, root)
    if target := run.storage.link_target(CHECKPOINTS):
        raise ExpmgrError(f"The checkpoints of {run.label} are in {target}, and expmgr deletes nothing outside a run.")
    chosen = plan(run, last=last, best=best, milestones=not drop_milestones, uploads=detect_platform().upload_seconds)
    if not dry_run:
        doomed = [*(manifest.name for manifest in chosen.remove), *chosen.debris, *chosen.packs]
        if doomed and not finding.is_named_exactly(run, name, root):
            confirm(f"Delete {', '.join(doomed)} from {run.path}?", "give the run's whole id")
        carry_out(run, chosen)
        if chosen.remove and run.state != "running":
            refresh_mlflow(run)
    freed = sum(manifest.size for manifest in chosen.remove) + sum(chosen.packs.values())
    if as_json:
        names = {"removed": [m.name for m in chosen.remove], "kept": [m.name for m in chosen.keep]}
        left = {"debris": chosen.debris, "damaged": chosen.damaged}
        print_json({"id": run.id, "dry_run": dry_run, **names, **left, "bytes": freed})
        return
    verb = "would remove" if dry_run else "removed"
    rows = [(m.name, verb, wording.size(m.size), f"saved as {m.reason}") for m in chosen.remove]
    rows += [(m.name, "kept", wording.size(m.size), f"saved as {m.reason}") for m in chosen.keep]
    rows += [(folder, verb, "", "left by an unfinished save") for folder in chosen.debris]
    rows += [(pack, verb, wording.size(size), "tensors that nothing kept needs") for pack, size in chosen.packs.items()]
    rows += [(folder, "damaged", "", problem) for folder, problem in chosen.damaged.items()]
    if rows:
        print_table(("CHECKPOINT", "ACTION", "SIZE", "NOTE"), sorted(rows), right=["SIZE"])
    say(f"{verb.capitalize()} {count(len(chosen.remove), 'checkpoint')}, {wording.size(freed)}.")


def plan(run: RunFolder, *, last: int | None, best: int | None, milestones: bool, uploads: float) -> PrunePlan:
    """Decide which of a run's checkpoints to remove.

    ``last`` and ``best`` override the run's retention settings. ``uploads`` is the seconds that the platform needs to
    upload a checkpoint, or 0.
    """
    if run.state == "running":
        _refuse_while_starting(run)
    keep = replace(run.keep, last=last or run.keep.last, best=run.keep.best if best is None else best)
    earlier = run.keep_history if best is None else []
    checked_rules, rules = rules_for(keep, earlier, milestones=False), rules_for(keep, earlier, milestones=milestones)
    if proven := newest_with_a_proof(run.storage, run.catalog.accepted):
        rules.append(keep_proven([(proven.attempt, proven.step)]))
    if uploads:
        rules.append(keep_uploaded(time.time() - uploads))

    # A checkpoint may push out an older one only once it has been found good.
    candidates, problems = list(run.catalog.accepted), dict[str, str | None]()
    while remove := superseded(candidates, rules):
        relied_on = {manifest.name: manifest for rule in checked_rules for manifest in rule(candidates)}
        problems |= {name: problem_with(run, manifest) for name, manifest in relied_on.items() if name not in problems}
        if not any(problems[name] for name in relied_on):
            break
        candidates = [manifest for manifest in candidates if not problems.get(manifest.name)]
    damaged = {
        name: problem for name, problem in without_pruned(run, run.catalog.damaged | problems).items() if problem
    }
    removed = {manifest.name for manifest in remove}
    kept = [manifest for manifest in candidates if manifest.name not in removed]
    return PrunePlan(remove, kept, damaged, _dead_debris(run), {} if damaged else _dead_packs(run, removed))


def carry_out(run: RunFolder, plan: PrunePlan) -> None:
    for name in plan.debris:
        run.storage.clear_partial(f"{CHECKPOINTS}/{name}")
        remove_checkpoint(run.storage, name)
    names = [manifest.name for manifest in plan.remove]
    # The record comes first, so that a kill leaves nothing that looks like damage. On a full disk it comes as soon as
    # there is room for it.
    recorded = not names or _record(run, names)
    for manifest in plan.remove:
        remove_checkpoint(run.storage, manifest.name, manifest.files)
        recorded = recorded or _record(run, names)
    remove_packs(run.storage, plan.packs)
    if not (recorded or _record(run, names)):
        log.warning(
            "%s still has no room for a record of what was removed, so `expmgr verify` will call these checkpoints "
            "gone until the run's next save. Free more space before you launch it.",
            run.storage.url,
        )


def _record(run: RunFolder, names: list[str]) -> bool:
    """Record that these checkpoints are being removed. Return False if there is no room for the record."""
    try:
        run.storage.write(f"{PRUNES}/{uuid.uuid4().hex}.json", encode({"time": time.time(), "names": names}))
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        return False
    return True


def _refuse_while_starting(run: RunFolder) -> None:
    number = run.attempts[-1].number
    if run.storage.size(f"{attempt_folder(number)}/{ACCEPTS_FILE}") is None:
        raise ExpmgrError(f"Attempt {number} is choosing the checkpoint to resume from. Try again in a moment.")


def _dead_debris(run: RunFolder) -> list[str]:
    """List the uncommitted checkpoint folders that ended attempts have left.

    An attempt that has only gone silent is skipped, since it may still commit what it is writing.
    """
    over = {files.number for files in run.files if _is_over(files)}
    debris = run.reopened().catalog.debris  # listed after that, or it could hold a last commit
    return [name for name in debris if (parsed := parse_name(name)) and parsed[1] in over and _has_data(run, name)]


def _dead_packs(run: RunFolder, removed: set[str]) -> dict[str, int]:
    """Return the size of each shared tensor file (pack) that no kept checkpoint uses.

    While an attempt may be alive it returns none, since that attempt may still use them.
    """
    if not (run.files and _is_over(run.files[-1])):
        return {}
    used = {pack for each in run.reopened().catalog.accepted if each.name not in removed for pack in each.packs}
    return unused_packs(run.storage, used, run.files[-1].number)


def _is_over(files: history.AttemptFiles) -> bool:
    return bool(history.last_event(files, "ended")) or ownership.is_known_dead(files.owner)


def _has_data(run: RunFolder, name: str) -> bool:
    """Tell whether a leftover folder is empty or holds checkpoint files, and not only someone's notes."""
    files = run.storage.files(f"{CHECKPOINTS}/{name}")  # which leaves out a partial one
    return not files or any(key.partition("/")[0] in (STATE_FILE, MANIFEST_FILE) for key in files)
