"""Several ranks on this machine: what their agreement costs a short step, and the pause for a save of shards."""

import logging
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from expmgr.engine.ballot import Ballot
from scripts.bench.disk import timed
from scripts.bench.subject import Subject, manager_in
from scripts.bench.table import Results
from tests.helpers.servers import free_port

STEP_SECONDS, WARM_UP, STEPS, EVERY = 0.01, 40, 200, 3


def agreement(results: Results, scratch: Path, rounds: int) -> None:
    for ranks in (2, 4):
        shares = _on_ranks(ranks, _agreeing, scratch / str(ranks), rounds)
        results.add(f"Share of a 10 ms step that rank 0 spends agreeing, {ranks} ranks", "%", shares)


def shards(results: Results, scratch: Path, size: str, rounds: int) -> None:
    results.add(
        f"Pause for a periodic save, FSDP2 on 2 ranks, {size}", "s", _on_ranks(2, _saving, scratch, size, rounds)
    )


def _agreeing(root: Path, rounds: int) -> dict:
    """The host sleeps through the step, as beside a GPU, and a small all-reduce stands for the gradients'."""
    shares, cast, spent = defaultdict(list), Ballot.cast, [0.0]

    def timed_cast(ballot, vote, *, at_once):
        began = time.perf_counter()
        agreed = cast(ballot, vote, at_once=at_once or blocking)
        spent[0] += time.perf_counter() - began
        return agreed

    Ballot.cast = timed_cast
    for turn in range(2 * rounds):
        blocking = turn % 2 == 1
        with manager_in(root / str(turn)).loop(model=torch.nn.Linear(1, 1)) as loop:
            for step in range(loop.global_step, STEPS):
                if step == WARM_UP:
                    spent[0] = 0.0
                dist.all_reduce(torch.zeros(1))
                time.sleep(STEP_SECONDS)
                loop.step()
            share = 100 * spent[0] / ((STEPS - WARM_UP) * STEP_SECONDS)
        shares["a blocking all-reduce in every step" if blocking else "expmgr"].append(share)
    return dict(shares)


def _saving(root: Path, size: str, rounds: int) -> dict:
    """Each save is left to finish before the next, and the first of each tool, which allocates, is left out."""
    model, pauses = Subject(size), defaultdict(list)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer, group = torch.optim.AdamW(model.parameters()), dist.new_group(backend="gloo")
    pending = []

    def step() -> None:
        model(torch.zeros(1, 8, dtype=torch.long)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()

    def async_save() -> None:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        pending.append(dcp.async_save(state, checkpoint_id=root / "peer", process_group=group))

    manager = manager_in(root / "runs", checkpoint={"every_steps": 1, "keep": {"last": 1}})
    with manager.loop(model=model, optimizer=optimizer) as loop:
        for _ in range(loop.global_step, rounds + 1):
            step()
            pauses["DCP async_save"].append(timed(async_save))
            pending.pop().result()
            step()
            pauses["expmgr"].append(timed(loop.step))
            loop._session.now.engine.role.wait_until_written()
    return {name: samples[1:] for name, samples in pauses.items()}


def _on_ranks(ranks: int, work, *arguments) -> dict:
    """What ``work`` returns on rank 0."""
    answers = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_rank, (ranks, free_port(), answers, work, arguments), ranks)
    return answers.get()


def _rank(rank: int, ranks: int, port: int, answers, work, arguments) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
    answer = work(*arguments)
    if rank == 0:
        answers.put(answer)
    dist.destroy_process_group()
