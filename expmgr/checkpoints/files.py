"""Writes a checkpoint to an ordinary ``torch.save`` file, and reads it back."""

import gc
import io
import mmap
import pickle
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from expmgr.checkpoints.devices import StandIns
from expmgr.checkpoints.pickled import IN_PLACE_OF_LOADS, Pickled
from expmgr.console import Advance
from expmgr.errors import ExpmgrError
from expmgr.runs.format.digests import HashingSink
from expmgr.runs.format.manifest import FileDigest
from expmgr.runs.identity.code import definitions_behind
from expmgr.state.safe_pickle import DataUnpickler
from expmgr.state.trees import portable
from expmgr.storage import Storage

_GATHERED_BYTES = 1 << 18
_USUAL = frozenset({int, float, bool, str, bytes, type(None), torch.Tensor, torch.nn.Parameter, Pickled})
# These are data and run no code. Users' own states (a NumPy generator's, say) are full of arrays.
_DATA: list[Any] = [
    bytes,  # how pickle writes an empty one
    deque,
    IN_PLACE_OF_LOADS,
    torch.nn.UninitializedParameter,
    torch.nn.UninitializedBuffer,
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float32(0).__reduce__()[0],
    *(type(np.dtype(code)) for code in "?bhilBHILefdFDSU"),
]


class UnsafeStateError(ExpmgrError):
    """The state can be saved, and will load only under ``resume.trust_pickle``."""


def write_state(storage: Storage, key: str, checkpoint: dict[str, Any], size: int, advance: Advance) -> FileDigest:
    """Stream a checkpoint to storage without a second copy of it. ``advance`` may raise to abandon the file."""
    stand_ins = StandIns(checkpoint)
    with storage.stream(key, size) as sink:
        file = StreamFile(HashingSink(sink, advance), stand_ins.real_bytes if stand_ins else None)
        # The zip format has three writes for each tensor. A stand-in is known by its address, which gathering hides.
        target: Any = file if stand_ins else io.BufferedWriter(file, _GATHERED_BYTES)
        computes_crc = torch.serialization.get_crc32_options()
        # The digest covers the whole file, and the zip format's CRC would cost as much as the write.
        torch.serialization.set_crc32_options(False)
        try:
            torch.save(stand_ins.checkpoint, target)
        finally:
            torch.serialization.set_crc32_options(computes_crc)
        target.flush()
        digest = file.finish()
        stand_ins.check_all_written()
        return digest


def read_file(path: Path, *, trust_pickle: bool, name: str, objects: Iterable[object] = ()) -> dict[str, Any]:
    """Load one file as it is. It is memory-mapped, so tensors are read only as they are copied into place.

    ``objects`` are this launch's own, whose classes and functions the file may use.
    """
    try:
        # Whatever the script has set, a write to a loaded tensor must not reach the file.
        with collector_paused(), torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
            load = partial(torch.load, path, map_location="cpu", mmap=True)
            state = load(weights_only=False) if trust_pickle else _load_data(load, objects)
    except pickle.UnpicklingError as error:
        if trust_pickle:
            raise
        raise ExpmgrError(
            f"{name} holds {error}, and loading that could run code. "
            "If you trust the file, set resume.trust_pickle=true."
        ) from error
    except RuntimeError as error:
        if zipfile.is_zipfile(path):
            raise
        raise ExpmgrError(f"{name} is not a checkpoint, or is cut short. Name a whole .ckpt file.") from error
    if not isinstance(state, dict):
        raise ExpmgrError(f"{name} is not a Lightning checkpoint. Name a .ckpt file that Lightning or expmgr wrote.")
    return state


def unusual_parts(checkpoint: dict[str, Any]) -> list[Any]:
    """List the values in a checkpoint that may fail to save or load: all but tensors, plain values and containers."""
    found, pending = [], [portable(checkpoint)]
    while pending:
        item = pending.pop()
        if type(item) in (dict, OrderedDict, Counter):
            pending += (*item, *item.values())
        elif type(item) in (list, tuple):
            pending += item
        elif type(item) not in _USUAL and not hasattr(item, "to_local"):
            found.append(item[:1] if type(item) is np.ndarray and item.ndim and not item.dtype.hasobject else item)
    return found


def check_loadable(parts: list[Any], *, trust_pickle: bool, objects: Iterable[object] = ()) -> None:
    """Save and load the result of ``unusual_parts`` in memory, and raise if that fails.

    Otherwise the problem would show only when the run has to resume.
    """
    file = io.BytesIO()
    try:
        torch.save(parts, file)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ExpmgrError(
            f"The training state cannot be saved: {error}. Have each state_dict return tensors and plain values."
        ) from error
    if trust_pickle:
        return
    try:
        _load_data(lambda **options: torch.load(io.BytesIO(file.getvalue()), **options), objects)
    except pickle.UnpicklingError as error:
        raise UnsafeStateError(
            f"The training state holds {error}, which a safe load refuses, so "
            "the run could not be resumed. Have each state_dict return tensors and plain values, "
            "or set resume.trust_pickle=true."
        ) from error


class StreamFile(io.RawIOBase):
    """Presents a storage sink as a file for ``torch.save``.

    A write error is raised only by ``finish``, since torch would garble it or abort.
    """

    def __init__(self, sink: HashingSink, replace: Callable[[memoryview], Iterable[memoryview]] | None = None) -> None:
        """Wrap ``sink``. If ``replace`` is given, each write stores the blocks that it returns for the data."""
        self._sink, self._replace = sink, replace
        self._error: BaseException | None = None

    def write(self, data: Any, /) -> int:
        if self._error is None:
            try:
                for block in self._replace(memoryview(data)) if self._replace else [data]:
                    self._sink.write(block)
            except BaseException as error:
                self._error = error
        return memoryview(data).nbytes

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._sink.size

    def finish(self) -> FileDigest:
        if self._error:
            raise self._error
        return self._sink.digest()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause garbage collection. Making thousands of containers sets off full collections, which are slow with torch."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def loading(*, trust_pickle: bool) -> Iterator[None]:
    """Make another library's calls of ``torch.load`` in this block as safe as expmgr's own."""
    if trust_pickle:
        yield
        return
    load: Callable[..., Any] = torch.load
    with _safe_load(), mock.patch.object(torch, "load", lambda *args, **kw: load(*args, **kw | {"weights_only": True})):
        yield


def _safe_load() -> AbstractContextManager[None]:
    """Let ``torch.load(weights_only=True)`` accept plain data types in this block. A ``Pickled`` stays as bytes."""
    # Leaving the block withdraws these, so those that the user allowed are not named again.
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([item for item in _DATA if item not in allowed])


def _load_data(load: Callable[..., Any], objects: Iterable[object]) -> Any:
    """Load with torch's own safe unpickler or, if that refuses, with ``DataUnpickler``."""
    with suppress(pickle.UnpicklingError), _safe_load():
        return load(weights_only=True)
    held = list(definitions_behind(objects))

    class Unpickler(DataUnpickler):
        def __init__(self, file: Any, **options: Any) -> None:
            super().__init__(file, held, **options)
            self.constructors[id(Pickled)] = Pickled

        def find_class(self, module: str, name: str) -> Any:
            return Pickled if (module, name) == ("pickle", "loads") else super().find_class(module, name)

    def load_one(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    return load(weights_only=False, pickle_module=SimpleNamespace(__name__="data", Unpickler=Unpickler, load=load_one))
