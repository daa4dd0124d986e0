"""``resume.checkpoint``: a new run that starts from another run's checkpoint, or from any Lightning file."""

import posixpath
from contextlib import ExitStack
from pathlib import Path

import xxhash

from expmgr.console import byte_progress
from expmgr.errors import ConfigError, DamagedCheckpointError, ExpmgrError
from expmgr.runs.catalog import CHECKPOINTS, read_manifest
from expmgr.runs.digests import digest_file, verified_copy
from expmgr.runs.folder import find_folder
from expmgr.runs.manifest import MANIFEST_FILE, STATE_FILE, parse_name
from expmgr.runs.records import Origin
from expmgr.runs.run_record import read_run_record
from expmgr.storage import open_storage

_KEY = "resume.checkpoint"


def open_origin(location: str, load: str, copies: ExitStack) -> tuple[Origin, Path]:
    """Where the state comes from, and a local copy of it that lasts as long as ``copies``."""
    try:
        url = open_storage(location).url
    except ExpmgrError as error:
        raise ConfigError(_KEY, str(error)) from None
    folder = posixpath.dirname(url) if posixpath.basename(url) in (STATE_FILE, MANIFEST_FILE) else url
    if parse_name(posixpath.basename(folder)) is None:
        return _open_plain_file(url, load, copies)
    checkpoint = open_storage(folder)
    try:
        manifest = read_manifest(checkpoint)
        state = copies.enter_context(verified_copy(checkpoint, manifest)) / STATE_FILE
    except FileNotFoundError:
        raise ConfigError(
            _KEY, f"{folder} is not there, or was never committed. `expmgr show RUN` lists the kept checkpoints."
        ) from None
    except DamagedCheckpointError as error:
        raise ConfigError(_KEY, f"{folder} is damaged: {error}. Choose another checkpoint.") from None
    run = read_run_record(open_storage(folder.rpartition(f"/{CHECKPOINTS}/")[0] or folder))
    files = (manifest.files | manifest.packs).values()
    digest = xxhash.xxh3_128_hexdigest(repr(sorted(file.digest for file in files)).encode())
    name, run_id = (run.name, run.id) if run else (None, None)
    return Origin(folder, load, digest, name, run_id, manifest.run_uid, manifest.name, manifest.step), state


def _open_plain_file(url: str, load: str, copies: ExitStack) -> tuple[Origin, Path]:
    if run := find_folder(open_storage(url)):
        latest = run.latest_checkpoint
        example = f", such as {latest.path}" if latest else ""
        raise ConfigError(_KEY, f"{url} is a run, whose newest checkpoint changes. Name one checkpoint{example}.")
    parent, name = open_storage(posixpath.dirname(url)), posixpath.basename(url)
    size = parent.size(name)
    if size is None:
        raise ConfigError(_KEY, f"there is no file {url}. Give the path of a .ckpt file or of a checkpoint folder.")
    with byte_progress(f"Fetching {name}", size) as advance:
        path = copies.enter_context(parent.local_copy("", {name: size}, advance)) / name
    return Origin(url, load, digest_file(path).digest), path
