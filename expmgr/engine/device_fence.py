"""Tells whether the GPU has reached a boundary. On CUDA the host runs ahead, and may take its snapshot earlier."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from expmgr.checkpoints.devices import copy_stream
from expmgr.state.rollback import CannotRollBackError

_PATIENCE_SECONDS = 10.0


class DeviceFence:
    """Records a CUDA event that fires once the work before the last snapshot is done. It does nothing without CUDA."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._event = device, None
        if device.type == "cuda":
            self._event = torch.cuda.Event()
            self._stream = copy_stream(torch.empty(0, device=device).device)  # which has its index

    def record(self) -> None:
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(self._device))

    def check_reached(self) -> None:
        """Raise unless the GPU reaches the last boundary soon. It polls, since a blocking wait might never return."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._event is not None and not self._event.query():
            if time.monotonic() > deadline:
                raise CannotRollBackError("the GPU has not finished the previous step")
            time.sleep(0.01)

    @contextmanager
    def beside_training(self) -> Iterator[None]:
        """Use another CUDA stream in this block. Training's may be stuck in a collective that a rank has left."""
        if self._event is None:
            yield
        else:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
