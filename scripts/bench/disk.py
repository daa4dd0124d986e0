"""Saving to and loading from a disk."""

import ctypes
import gc
import itertools
import mmap
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import lightning
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

import expmgr
from expmgr.engine.checkpointer import SaveRequest
from expmgr.runs.format.manifest import Position
from expmgr.state.training import Saving
from expmgr.state.trees import tensors_in
from scripts.bench.subject import QUIET, Done, Subject, at_a_boundary, batches, manager_in, stock_trainer
from scripts.bench.table import Results

_libc = ctypes.CDLL(None)
_CHUNK = 8 << 20


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def fsync(path: Path) -> None:
    for each in (path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def write_raw(path: Path, data: memoryview, mode: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if mode == "direct" else 0))
    for start in range(0, len(data), _CHUNK):
        os.write(descriptor, data[start : start + _CHUNK])
        if mode == "early write-back":
            _libc.sync_file_range(descriptor, ctypes.c_int64(start), ctypes.c_int64(_CHUNK), 2)
    os.close(descriptor)
    fsync(path)


def payload(size: int) -> memoryview:
    """Page-aligned, for direct I/O, and not compressible."""
    data = mmap.mmap(-1, -(-size // 4096) * 4096, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    torch.frombuffer(data, dtype=torch.float32).normal_()
    return memoryview(data)


def extra_memory(work: Callable[[], object]) -> float:
    """By how many MB the peak of resident memory exceeds what was resident before."""

    def status(field: str) -> int:
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    _libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return (status("VmHWM") - before) * 1024 / 1e6


def saves(results: Results, scratch: Path, size: str, rounds: int) -> None:
    def measure(trainer, checkpointer) -> None:
        state = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        saver, steps, target = checkpointer._role._writer, itertools.count(2), scratch / "peer"
        nbytes = checkpointer._role._attempt.kept[-1].size
        data = payload(nbytes)
        sharded = {"model": state["state_dict"], "optimizer": state["optimizer_states"][0]["state"]}
        sharded["optimizer"] = {str(index): value for index, value in sharded["optimizer"].items()}

        def lightning_async() -> None:
            plugin = AsyncCheckpointIO(TorchCheckpointIO())
            plugin.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(weights_only=False), target)
            plugin.teardown()
            fsync(target)

        rows = {
            "raw write, early write-back": lambda: write_raw(target, data, "early write-back"),
            "raw write, direct": lambda: write_raw(target, data, "direct"),
            "raw write, buffered": lambda: write_raw(target, data, "buffered"),
            "expmgr, on notice": lambda: checkpointer.save_for_certain(SaveRequest(Position(next(steps)), "notice")),
            "torch.save": lambda: (torch.save(state, target), fsync(target)),
            "Lightning save_checkpoint": lambda: (trainer.save_checkpoint(target, weights_only=False), fsync(target)),
            "Lightning AsyncCheckpointIO": lightning_async,
            "DCP save": lambda: dcp.save(sharded, checkpoint_id=target, no_dist=True),
            "DCP async_save": lambda: dcp.async_save(sharded, checkpoint_id=target, no_dist=True).result(),
        }

        def alone(meter: Callable, name: str) -> float:
            """No row pays for removing an earlier file, so expmgr's row ends at its durable commit."""
            attempt = checkpointer._role._attempt
            attempt._prune = lambda: None
            measured = meter(rows[name])
            del attempt._prune
            attempt._prune()
            shutil.rmtree(target) if target.is_dir() else target.unlink(missing_ok=True)
            os.sync()
            assert saver.failures == 0
            return measured

        title = f"{size} ({nbytes / 1e6:.0f} MB in {len(tensors_in(state))} tensors)"
        results.interleave(f"Durable save, {title}", "s", rounds, {n: lambda n=n: alone(timed, n) for n in rows})
        auditor, saving = checkpointer.state.auditor, Saving(state, ranks=1)
        audit = {"expmgr, the audit alone": lambda: timed(lambda: auditor.capture(None, saving))}
        results.interleave(f"Within that save, {title}", "s", rounds, audit)
        verifier = trainer.fit_loop.driver.session.now.engine.verifier
        proof = {"expmgr, recording the proof": lambda: timed(lambda: verifier.record_proof(1))}
        results.interleave(f"After the next step, {title}", "s", rounds, proof)
        memory = {n: lambda n=n: alone(extra_memory, n) for n in ("Lightning save_checkpoint", "expmgr, on notice")}
        results.interleave(f"Extra memory for a save, {title}", "MB", 1, memory)

    at_a_boundary(Subject(size), scratch / "runs", measure)


class Stopwatch(lightning.Callback):
    """From just before the checkpoint is opened until the weights are in the model, and until the first batch."""

    def setup(self, *_, **__) -> None:
        self.began = time.perf_counter()

    def weights_loaded(self, *_) -> None:
        self.to_weights = time.perf_counter() - self.began

    def on_train_batch_start(self, *_) -> None:
        self.seconds = time.perf_counter() - self.began
        raise Done


def resume_rows(size: str, root, stock_file: str, before: Callable[[str], None] = lambda _: None) -> dict:
    """After ``at_a_boundary`` has left a run in ``root``, and Lightning a file."""

    def resume(ours: bool) -> dict[str, float]:
        model, watch = Subject(size), Stopwatch()
        model.register_load_state_dict_post_hook(watch.weights_loaded)
        gc.collect()
        with suppress(Done):
            if ours:
                # Other code has made the run, and has left no proof.
                manager = manager_in(root, checkpoint={"keep": {"last": 1}}, resume={"on_mismatch": "warn"})
                trainer = manager.trainer(max_steps=100, callbacks=[watch], **QUIET)
                before(expmgr.open_run(f"{root}/bench/run").latest_checkpoint.path)
                manager.fit(trainer, model, batches())
            else:
                before(stock_file)
                stock_trainer(max_steps=100, callbacks=[watch]).fit(model, batches(), ckpt_path=stock_file)
        return {", to the weights": watch.to_weights, ", to the first batch": watch.seconds}

    return {"Lightning, unverified": partial(resume, False), "expmgr, verified": partial(resume, True)}


def evict(path: str | Path) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def loads(results: Results, scratch: Path, size: str, rounds: int) -> None:
    stock_file = str(scratch / "stock.ckpt")
    at_a_boundary(
        Subject(size), scratch / "runs", lambda trainer, _: trainer.save_checkpoint(stock_file, weights_only=False)
    )
    os.sync()

    def warm(path: str) -> None:
        with open(path, "rb") as file:
            while file.read(_CHUNK):
                pass

    for cache, before in (("warm", warm), ("cold", evict)):
        rows = resume_rows(size, scratch / "runs", stock_file, before)
        results.interleave(f"Resume from disk, {cache} cache, {size}", "s", rounds, rows)
