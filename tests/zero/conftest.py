import multiprocessing
import os

import pytest

# Asking the CUDA runtime whether there is a GPU would spoil it for the launches that are forked later.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", HF_HUB_OFFLINE="1")


@pytest.fixture(scope="session", autouse=True)
def warm_libraries():
    import torch

    if not torch.cuda.is_available():
        os.environ["DS_ACCELERATOR"] = "cpu"
        multiprocessing.set_forkserver_preload(["tests.helpers.warm", "tests.zero.warm"])
