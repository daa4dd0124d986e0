"""Turns on what bit-identical results need on an accelerator, and names what stands in their way."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from expmgr.state.modules import ModuleIndex

# NCCL's order of summation follows the GPUs that the ranks get. With two terms the order changes nothing.
_FEWEST_RANKS_WITH_AN_ORDER = 3


@contextmanager
def held() -> Iterator[None]:
    """Be deterministic in this block, whatever a trainer has set. The flag goes back, since it helps to name a run."""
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
