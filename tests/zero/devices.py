"""Makes a GPU's kernels deterministic, or has the libraries take on a CPU the paths that they take on GPUs."""

import os

import torch

# NCCL allows one rank on each GPU.
RANKS = min(torch.cuda.device_count() or 2, 2)


def cases(usual, further):
    """The further cases run on a GPU, and with EVERY_CASE set."""
    return [*usual, *further] if torch.cuda.is_available() or os.environ.get("EVERY_CASE") else usual


def prepare():
    """Return the kind of device."""
    import accelerate
    import deepspeed
    from torch.distributed.fsdp import FullyShardedDataParallel

    if torch.cuda.is_available():
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        return "cuda"
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # so that nothing is compiled
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch has it on any CPU
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    accelerate.state.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)
    wrap, on_the_cpu = FullyShardedDataParallel.__init__, {"device_id": torch.device("cpu")}
    FullyShardedDataParallel.__init__ = lambda *args, **kwargs: wrap(*args, **kwargs | on_the_cpu)
    return "cpu"
