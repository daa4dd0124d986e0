"""Turns on the settings that bit-identical results need on an accelerator, and names those that prevent them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
import torch.distributed as dist

from expmgr.state.modules import ModuleIndex

# NCCL's order of summation follows the GPUs that the ranks get. With two terms the order changes nothing.
_FEWEST_RANKS_WITH_AN_ORDER = 3


@contextmanager
def held() -> Iterator[None]:
    """Use deterministic algorithms in this block, whatever a trainer has set.

    torch's flag is restored afterwards, since it can be part of a run's identity.
    """
    was = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)  # from torch 2.10 on, this also stops Inductor from choosing by timing
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was, warn_only=only_warned)


def why_kernels_may_differ(device: torch.device, index: ModuleIndex) -> str | None:
    """Describe the settings by which two undisturbed runs may round differently, if there are any."""
    if device.type == "cpu":
        return None
    is_compiled = any(module._compiled_call_impl or "_orig_mod" in module._modules for module in index.modules.values())
    inductor = getattr(getattr(torch, "_inductor", None), "config", None)
    causes = {
        f"{device.type}'s default kernels": not torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "Inductor's autotuning": is_compiled and not getattr(inductor, "deterministic", False),
    }
    named = " and ".join(cause for cause, applies in causes.items() if applies)
    fix = "run.deterministic=true turns that off"
    return f"with {named}, even two undisturbed runs may differ. {fix}" if named else None


def sums_may_be_reordered() -> bool:
    """Tell whether other GPUs of the same kind could sum the ranks' gradients in another order."""
    is_large = dist.is_initialized() and dist.get_world_size() >= _FEWEST_RANKS_WITH_AN_ORDER
    return is_large and "nccl" in str(dist.get_backend())


@cache
def fixed_draws(device: torch.device) -> list[float]:
    """Return a few numbers drawn from a fixed seed, to tell whether another machine's generators give the same.

    Training's own generators are not touched.
    """
    generator = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(0)
    # How a GPU deals out a large draw depends on its number of processors.
    values = torch.empty(1 << 22 if device.type == "cuda" else 256, device=generator.device, dtype=torch.float32)
    draws = values.uniform_(generator=generator)[-4:].tolist() + values.normal_(generator=generator)[-4:].tolist()
    draws.append(values.bernoulli_(0.5, generator=generator)[-256:].nonzero().sum().item())
    draws += torch.randperm(256, generator=torch.Generator().manual_seed(0), device="cpu")[:4].tolist()
    numpys = np.random.default_rng(0)
    draws += [numpys.normal(), numpys.integers(256), np.random.RandomState(0).normal(), random.Random(0).randrange(256)]
    return list(map(float, draws))


def draws_are_as_before(before: list[float], device: torch.device) -> bool:
    """Tell whether a seed gives the same draws as before. If none were recorded, assume so only on a CPU."""
    now = fixed_draws(device)
    return len(before) == len(now) and np.allclose(before, now, rtol=0, atol=1e-3) if before else device.type == "cpu"
