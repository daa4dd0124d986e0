"""Implements ``expmgr export``."""

import os
import sys
from pathlib import Path

import click

from expmgr.cli.options import runs_command
from expmgr.cli.output import print_json, say, working
from expmgr.errors import DamagedCheckpointError, ExpmgrError
from expmgr.reports import wording
from expmgr.runs import finding
from expmgr.runs.folder import RESERVED_NAMES, RunFolder
from expmgr.runs.format.catalog import CHECKPOINTS, read_manifest
from expmgr.runs.format.digests import verified_copy
from expmgr.runs.format.manifest import MANIFEST_FILE, STATE_FILE, parse_name
from expmgr.runs.format.records import RUN_FILE
from expmgr.runs.history.history import Checkpoint
from expmgr.storage import Storage


@runs_command
@click.argument("name", metavar="RUN[@WHICH]")
@click.argument("file", type=Path)
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@click.option("--trust-pickle", is_flag=True, help="Load objects, which can run code.")
def export(name: str, file: Path, force: bool, trust_pickle: bool, root: Storage, as_json: bool) -> None:
    """Write one whole, verified file or model folder from any checkpoint.

    WHICH is latest (the default), best or a step. FILE is a checkpoint, with .safetensors the weights alone, or for a
    transformers Trainer's run a folder.
    """
    run, checkpoint = finding.find_checkpoint(name, root)
    target = target_file(file, force=force)
    with working(f"Exporting {checkpoint.name}"):
        write(run, checkpoint, target, trust_pickle=trust_pickle, force=force)
    size = sum(each.stat().st_size for each in (target, *target.rglob("*")) if each.is_file())
    if as_json:
        print_json(
            {"id": run.id, "checkpoint": checkpoint.name, "step": checkpoint.step, "path": str(target), "bytes": size}
        )
    else:
        say(f"Wrote {checkpoint.name} of {run.label} to {file} ({wording.size(size)}), and checked it.")


def target_file(given: Path, *, force: bool) -> Path:
    """Return the absolute path to write, or raise. A link at that path is replaced, and not followed."""
    if given.parts and given.parts[0].endswith(":"):
        raise ExpmgrError("An export is written to this machine. Name a local file, and upload that.")
    typed = given.expanduser().absolute()
    if typed.is_dir() and (typed.is_symlink() or any(typed.iterdir())):
        raise ExpmgrError(f"{given} is a folder that holds files. Name a file, such as model.ckpt, or a new folder.")
    file = typed.parent.resolve() / typed.name
    for path in (Path(os.path.abspath(typed)), file):
        for folder in path.parents:
            is_record = os.path.isfile(folder / RUN_FILE) and path.relative_to(folder).parts[0] in RESERVED_NAMES
            if is_record or (parse_name(folder.name) and os.path.isfile(folder / MANIFEST_FILE)):
                raise ExpmgrError(f"{given} is among the run's own checkpoints and records. Name a file elsewhere.")
    if os.path.lexists(file) and not (force or file.is_dir()):
        raise ExpmgrError(f"{given} exists. Name another file, or pass --force to replace it.")
    return file


def write(run: RunFolder, checkpoint: Checkpoint, file: Path, *, trust_pickle: bool, force: bool) -> None:
    from expmgr.checkpoints.export import export
    from expmgr.checkpoints.reading import CheckpointFile

    if trust_pickle:  # the objects' classes are found as `python -m` would find them
        sys.path.insert(0, os.getcwd())
    folder = run.storage.child(f"{CHECKPOINTS}/{checkpoint.name}")
    try:
        with verified_copy(folder, read_manifest(folder)) as copy:
            state = CheckpointFile(copy / STATE_FILE, checkpoint.name, trust_pickle).read_whole()
            export(state, file, force=force, trust_pickle=trust_pickle)
    except DamagedCheckpointError as error:
        raise ExpmgrError(
            f"{checkpoint.name} is damaged: {error}. `expmgr verify {run.id}` lists the good ones."
        ) from None
    except (ImportError, AttributeError) as error:
        problem = f"{checkpoint.name} holds an object whose class cannot be imported: {error}."
        raise ExpmgrError(f"{problem} Run this in your project's folder and environment.") from None
    except ExpmgrError as error:
        raise ExpmgrError(str(error).replace("set resume.trust_pickle=true", "pass --trust-pickle")) from None
