"""Opens ``resume.checkpoint``, from which a new run starts: another run's checkpoint, or one that a framework wrote."""

import posixpath
from contextlib import ExitStack, suppress
from pathlib import Path

import xxhash

from expmgr.console import byte_progress
from expmgr.errors import ConfigError, DamagedCheckpointError, ExpmgrError
from expmgr.runs.finding import find_checkpoint
from expmgr.runs.format.catalog import CHECKPOINTS, read_manifest
from expmgr.runs.format.digests import digest_file, verified_copy
from expmgr.runs.format.manifest import MANIFEST_FILE, STATE_FILE, parse_name
from expmgr.runs.format.records import Origin
from expmgr.runs.format.run_record import read_run_record
from expmgr.runs.identity.ids import differences
from expmgr.runs.identity.spec import RunSpec
from expmgr.storage import Storage, open_storage

_KEY = "resume.checkpoint"


def open_origin(wanted: str, load: str, spec: RunSpec, copies: ExitStack) -> tuple[Origin, Path]:
    """Return where a fork's state comes from, and a local copy of it that lasts as long as ``copies``."""
    if spec.folder_marker and (given := open_storage(wanted)).size(spec.folder_marker) is not None:
        return _open_plain_folder(given, load, copies)
    try:
        url = _locate(wanted, spec.root)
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
    run = None
    with suppress(ExpmgrError):  # a good checkpoint can be used whatever has become of its run's record
        run = read_run_record(open_storage(folder.rpartition(f"/{CHECKPOINTS}/")[0] or folder))
    files = (manifest.files | manifest.packs).values()
    digest = xxhash.xxh3_128_hexdigest(repr(sorted(file.digest for file in files)).encode())
    name, run_id = (run.name, run.id) if run else (None, None)
    changed = [change.key for change in differences(run.identity, spec.identity)] if run else []
    return Origin(folder, load, digest, name, run_id, manifest.run_uid, manifest.name, manifest.step, changed), state


def _locate(wanted: str, root: Storage) -> str:
    """Return the path or URL of the checkpoint that ``wanted`` names.

    ``wanted`` is the path of a file or of a checkpoint's folder, or else a run under ``root``, as in ``RUN@best``.
    """
    url = open_storage(wanted).url
    folder, name = posixpath.split(url)
    if parse_name(name) or name.endswith((".ckpt", MANIFEST_FILE)) or open_storage(folder).size(name) is not None:
        return url
    return str(find_checkpoint(wanted, root)[1].path)


def _open_plain_file(url: str, load: str, copies: ExitStack) -> tuple[Origin, Path]:
    parent, name = open_storage(posixpath.dirname(url)), posixpath.basename(url)
    size = parent.size(name)
    if size is None:
        fix = "Give the path of a .ckpt file or of a checkpoint folder. Join another program's shards into a file first"
        raise ConfigError(_KEY, f"there is no file {url}. {fix}.")
    with byte_progress(f"Fetching {name}", size) as advance:
        path = copies.enter_context(parent.local_copy("", {name: size}, advance)) / name
    return Origin(url, load, digest_file(path).digest), path


def _open_plain_folder(folder: Storage, load: str, copies: ExitStack) -> tuple[Origin, Path]:
    sizes = dict(sorted(folder.files("").items()))
    with byte_progress(f"Fetching {folder.url}", sum(sizes.values())) as advance:
        path = copies.enter_context(folder.local_copy("", sizes, advance))
    digest = xxhash.xxh3_128_hexdigest(repr([digest_file(path / name).digest for name in sizes]).encode())
    return Origin(folder.url, load, digest), path
