"""The commands and their options. MLflow and torch are imported only by those that need them."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from expmgr.cli import checking, exporting, listing, pruning, publishing, removal, tables
from expmgr.cli.output import complain, print_json, print_table, say, working
from expmgr.console import count
from expmgr.errors import EXIT_FAILED, ExpmgrError
from expmgr.platforms import detect_platform
from expmgr.reports import comparison, report, wording
from expmgr.runs import finding, ownership
from expmgr.runs.folder import RunFolder
from expmgr.runs.records import STOP_FILE, attempt_folder, encode
from expmgr.storage import Storage, open_storage

app = typer.Typer(
    help="Look at and look after runs. Train with `python -m expmgr.train`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_RUN_HELP = "A run's folder, its id, NAME/ID, or the start of an id."

RunName = Annotated[str, typer.Argument(metavar="RUN", help=_RUN_HELP)]
Root = Annotated[str | None, typer.Option(help="The runs' folder or s3://bucket/prefix, as in run.root.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def ls(
    metric: Annotated[list[str] | None, typer.Option(help="Show this metric, in place of the monitored one.")] = None,
    sort: Annotated[
        str, typer.Option(help="A metric, a setting, best or step. -KEY puts the highest first.")
    ] = "updated",
    name: Annotated[str | None, typer.Option(help="Only runs of this name, or pattern.")] = None,
    state: Annotated[str | None, typer.Option(help="Only runs in this state.")] = None,
    where: Annotated[list[str] | None, typer.Option(help="As in model.lr=1e-3 or 'val_loss<0.5'.")] = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """List and compare the runs, the last active at the bottom."""
    runs, all_read = _readable_runs(_open_root(root))
    conditions = [*(where or []), *(f"{key}={value}" for key, value in (("name", name), ("state", state)) if value)]
    entries = listing.select(runs, conditions, sort, metric or [])
    keys = comparison.differing_keys([entry.run for entry in entries])
    settings = [
        {key: values[key] for key in keys if key in values} for values in (e.run.settings_in_effect for e in entries)
    ]
    if as_json:
        print_json(
            [e.facts | {"metrics": e.metrics, "settings": own} for e, own in zip(entries, settings, strict=True)]
        )
    elif entries:
        sorted_by = [key for key in [sort.removeprefix("-")] if any(key in entry.metrics for entry in entries)]
        tables.print_runs(entries, settings, list(dict.fromkeys([*(metric or []), *sorted_by])))
    elif runs:
        complain(f"None of the {count(len(runs), 'run')} matches.")
    _exit(all_read)


@app.command()
def diff(first: RunName, second: RunName, root: Root = None, as_json: AsJson = False) -> None:
    """Compare two runs' config, code, versions and results."""
    one, other = (finding.find(name, _open_root(root)) for name in (first, second))
    if as_json:
        print_json({"runs": [report.overview(one), report.overview(other)]} | comparison.compare(one, other))
    else:
        tables.print_comparison(one, other)


@app.command()
def show(name: RunName, root: Root = None, as_json: AsJson = False) -> None:
    """Show a run's attempts and checkpoints."""
    run = finding.find(name, _open_root(root))
    if as_json:
        print_json(report.full_report(run))
    else:
        tables.print_run(run)


@app.command()
def verify(name: RunName, root: Root = None, as_json: AsJson = False) -> None:
    """Check every checkpoint against its digests.

    Exits with 1 if any is damaged.
    """
    run = finding.find(name, _open_root(root))
    problems = checking.check_all(run)
    good = [checkpoint for checkpoint, problem in problems.items() if problem is None]
    ok = len(good) == len(problems)
    if as_json:
        checkpoints = [{"name": key, "ok": not problem, "problem": problem} for key, problem in problems.items()]
        print_json({"id": run.id, "ok": ok, "resume_from": good[-1] if good else None, "checkpoints": checkpoints})
    elif problems:
        rows = [(key, "damaged" if problem else "good", problem or "") for key, problem in sorted(problems.items())]
        print_table(("CHECKPOINT", "RESULT", "PROBLEM"), rows)
        say(
            f"The newest good one is {good[-1]}."
            if good
            else "None is good. Restore one, or set run.tag to start anew."
        )
    else:
        say(f"{run.name}/{run.id} has no checkpoints.")
    _exit(ok)


@app.command()
def stop(
    name: RunName,
    wait: Annotated[bool, typer.Option("--wait", help="Return once the attempt has ended.")] = False,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Have a running attempt save and leave.

    It exits with 130 and is not requeued. The same command resumes it.
    """
    run = finding.find(name, _open_root(root))
    if run.state != "running":
        raise ExpmgrError(f"{run.name}/{run.id} is not running, so there is nothing to stop. Its state is {run.state}.")
    index, attempt = len(run.attempts) - 1, run.attempts[-1]
    run.storage.write(f"{attempt_folder(attempt.number)}/{STOP_FILE}", encode({"time": time.time()}))
    if not as_json:
        say(f"Asked attempt {attempt.number} of {run.name}/{run.id}, on {wording.place(attempt)}, to save and leave.")
    while wait and attempt.outcome == "running":
        time.sleep(ownership.heartbeat_seconds(run.storage) / 4)
        run = run.reopened()
        attempt = run.attempts[index]
    if as_json:
        print_json({"id": run.id, "attempt": attempt.number, "outcome": attempt.outcome, "step": run.step})
    elif wait:
        say(wording.headline(run))


@app.command()
def sync(
    name: Annotated[str | None, typer.Argument(metavar="[RUN]", help=f"{_RUN_HELP} All runs if left out.")] = None,
    tracking_uri: Annotated[str | None, typer.Option(help="Where to publish, if not where the run did.")] = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Bring MLflow up to date, without doubling anything."""
    from expmgr.tracking.projection import Projection

    storage = _open_root(root)
    runs, ok = _readable_runs(storage) if name is None else ([finding.find(name, storage)], True)
    results = []
    for run in runs:
        label = f"{run.name}/{run.id}"
        result: dict[str, Any] = {"name": run.name, "id": run.id, "tracking_uri": None, "mlflow_run_id": None}
        try:
            with working(f"Publishing {label}"):
                projection = Projection(run.path, tracking_uri or publishing.configured_uri(run))
                result["tracking_uri"] = projection.destination
                result |= {"mlflow_run_id": projection.publish(), "error": None}
        except ExpmgrError as error:
            ok, result["error"] = False, str(error)
            complain(
                f"{label}: {str(error).rstrip('.')}. Run this again once that is put right, or pass --tracking-uri."
            )
        else:
            if not as_json:
                say(f"{label} is up to date in {result['tracking_uri']}, as run {result['mlflow_run_id']}.")
        results.append(result)
    if as_json:
        print_json(results)
    _exit(ok)


@app.command()
def prune(
    name: RunName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    keep_last: Annotated[int | None, typer.Option(min=1, help="In place of checkpoint.keep.last.")] = None,
    keep_best: Annotated[int | None, typer.Option(min=0, help="In place of checkpoint.keep.best.")] = None,
    drop_milestones: Annotated[bool, typer.Option("--drop-milestones", help="Give milestones no place.")] = False,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Remove the checkpoints that retention does not keep.

    The newest good one always stays. Safe while the run trains.
    """
    run = finding.find(name, _open_root(root))
    upload_seconds = detect_platform().upload_seconds
    plan = pruning.plan(run, last=keep_last, best=keep_best, milestones=not drop_milestones, uploads=upload_seconds)
    if not dry_run:
        pruning.carry_out(run, plan)
        if plan.remove and run.state != "running":
            _refresh_mlflow(run)
    freed = sum(manifest.size for manifest in plan.remove) + sum(plan.packs.values())
    if as_json:
        names = {"removed": [m.name for m in plan.remove], "kept": [m.name for m in plan.keep]}
        print_json(
            {"id": run.id, "dry_run": dry_run, **names, "debris": plan.debris, "damaged": plan.damaged, "bytes": freed}
        )
        return
    verb = "would remove" if dry_run else "removed"
    rows = [(m.name, verb, wording.size(m.size), f"saved as {m.reason}") for m in plan.remove]
    rows += [(m.name, "kept", wording.size(m.size), f"saved as {m.reason}") for m in plan.keep]
    rows += [(folder, verb, "", "left by an unfinished save") for folder in plan.debris]
    rows += [(pack, verb, wording.size(size), "tensors that nothing kept needs") for pack, size in plan.packs.items()]
    rows += [(folder, "damaged", "", problem) for folder, problem in plan.damaged.items()]
    if rows:
        print_table(("CHECKPOINT", "ACTION", "SIZE", "NOTE"), sorted(rows), right=["SIZE"])
    say(f"{verb.capitalize()} {count(len(plan.remove), 'checkpoint')}, {wording.size(freed)}.")


@app.command()
def rm(
    name: RunName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    keep_mlflow: Annotated[bool, typer.Option("--keep-mlflow", help="Leave the MLflow run as it is.")] = False,
    tracking_uri: Annotated[
        str | None, typer.Option(help="The store that has the run, if not the one it names.")
    ] = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Delete a run's folder and its MLflow run.

    Asks first, and refuses a run that is training.
    """
    from expmgr.tracking.projection import Projection

    run = finding.find(name, _open_root(root))
    removal.refuse_if_live(run)
    label, forks, size = (
        f"{run.name}/{run.id}",
        removal.forks_of(run, _open_root(root)),
        sum(run.storage.files("").values()),
    )
    if not (as_json and yes):
        tables.print_removal(run, size, forks, stderr=as_json)
    try:
        agreed = yes or typer.confirm(f"Delete {label} for good?", err=True)
    except typer.Abort:
        raise ExpmgrError("Nothing was deleted. Where nobody can answer, pass --yes.") from None
    if not agreed:
        raise ExpmgrError("Nothing was deleted.")
    removal.refuse_if_live(run := run.reopened())
    try:
        uri = None if keep_mlflow else tracking_uri or publishing.published_uri(run)
        with working("Removing it from MLflow"):
            run_id = uri and Projection(run.path, uri).remove()
    except ExpmgrError as error:
        fix = "Run this again once that is put right, or pass --keep-mlflow."
        raise ExpmgrError(f"{label} was not deleted: {str(error).rstrip('.')}. {fix}") from None
    removal.refuse_if_live(run.reopened())
    removal.remove(run)
    if as_json:
        print_json({"id": run.id, "bytes": size, "mlflow_run_id": run_id, "forks": [fork.path for fork in forks]})
    else:
        say(f"Deleted {label}" + f", and its MLflow run {run_id}" * bool(run_id) + ".")


@app.command()
def export(
    name: Annotated[str, typer.Argument(metavar="RUN[@WHICH]", help="WHICH is latest (the default), best or a step.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A checkpoint, or with .safetensors the weights alone.")],
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    trust_pickle: Annotated[bool, typer.Option("--trust-pickle", help="Load objects, which can run code.")] = False,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Write one whole, verified file from any checkpoint."""
    run, checkpoint = finding.find_checkpoint(name, _open_root(root))
    target = exporting.target_file(file, run, force=force)
    with working(f"Exporting {checkpoint.name}"):
        exporting.write(run, checkpoint, target, trust_pickle=trust_pickle)
    size = target.stat().st_size
    if as_json:
        print_json(
            {"id": run.id, "checkpoint": checkpoint.name, "step": checkpoint.step, "path": str(target), "bytes": size}
        )
    else:
        say(f"Wrote {checkpoint.name} of {run.name}/{run.id} to {file} ({wording.size(size)}), and checked it.")


@app.command(context_settings={"ignore_unknown_options": True})
def drill(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- COMMAND | OVERRIDES",
            help="Any command that trains with expmgr, or what follows `python -m expmgr.train`.",
        ),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="How many optimizer steps to train.")] = None,
    root: Annotated[str | None, typer.Option(help="Where to put the drill's runs.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check that an experiment resumes exactly."""
    from expmgr.drill import command

    raise typer.Exit(command(arguments or [], as_json=as_json, steps=steps, root=root))


def _readable_runs(root: Storage) -> tuple[list[RunFolder], bool]:
    """Also tells whether those are all."""
    found = list(finding.all_runs(root))
    errors = [error for error in found if isinstance(error, ExpmgrError)]
    for error in errors:
        complain(str(error))
    if not found:
        complain(f"No runs in {root.url}. --root names another root.")
    return [run for run in found if isinstance(run, RunFolder)], not errors


def _open_root(root: str | None) -> Storage:
    return open_storage(root or detect_platform().default_root)


def _refresh_mlflow(run: RunFolder) -> None:
    from expmgr.tracking.projection import Projection

    try:
        if uri := publishing.published_uri(run):
            with working("Updating MLflow"):
                Projection(run.path, uri, thorough=False).publish()
    except ExpmgrError as error:
        complain(f"MLflow is behind: {str(error).rstrip('.')}. `expmgr sync {run.id}` catches up.")


def _exit(ok: bool) -> None:
    if not ok:
        raise typer.Exit(EXIT_FAILED)
