"""Does the work of Fabric's and accelerate's loader wrappers, since expmgr reads the loader inside them directly."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any


class Wrapper:
    """Handles a loader that no library has wrapped. Subclasses handle Fabric's and accelerate's wrappers."""

    deals_out_one_order = False  # each rank takes its batches from an order that all must draw alike

    def __init__(self, loader: Any) -> None:
        self._loader = self.inner = loader
        self._library: Any = sys.modules.get(type(loader).__module__)

    def set_epoch(self, epoch: int) -> None: ...

    @contextmanager
    def being_read(self) -> Iterator[None]:
        yield

    def placed(self, batch: Any, *, is_last: bool) -> Any:
        return batch


class _Fabrics(Wrapper):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.inner = loader._dataloader

    def set_epoch(self, epoch: int) -> None:
        self._library._set_sampler_epoch(self.inner, epoch)

    def placed(self, batch: Any, *, is_last: bool) -> Any:
        return self._library.move_data_to_device(batch, self._loader.device) if self._loader.device else batch


class _Accelerates(Wrapper):
    """Handles accelerate's loader wrapper. It flags the last batch, so that ``accumulate`` steps there too."""

    deals_out_one_order = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.inner = loader.base_dataloader
        if (generator := getattr(loader, "synchronized_generator", None)) is not None:
            self._library.synchronize_rng_states(["generator"], generator)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    @contextmanager
    def being_read(self) -> Iterator[None]:
        self._loader.begin()
        try:
            yield
        finally:
            self._loader.end()

    def placed(self, batch: Any, *, is_last: bool) -> Any:
        self._loader.end_of_dataloader, device = is_last, self._loader.device
        return self._library.send_to_device(batch, device, self._loader._non_blocking) if device else batch


class _Dispatchers(_Accelerates):
    """Reads accelerate's dispatching loader, in which rank 0 fetches for all ranks, as a stream without a state."""

    deals_out_one_order = False

    def __init__(self, loader: Any) -> None:
        Wrapper.__init__(self, loader)
        self.inner = PreparedStream(loader)

    @contextmanager
    def being_read(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._loader.end()

    def placed(self, batch: Any, *, is_last: bool) -> Any:
        loader = self._loader
        if is_last and loader.gradient_state.active_dataloader is not loader:  # looking ahead has ended its pass
            loader.begin()
        loader.end_of_dataloader = is_last
        return batch


class PreparedStream:
    """Wraps a loader and exposes only ``__iter__``, so that it is read as a stream without a ``state_dict``."""

    def __init__(self, loader: Any) -> None:
        self._read: Callable[[], Iterator[Any]] = lambda: iter(loader)  # which hides its state_dict

    def __iter__(self) -> Iterator[Any]:
        return self._read()


_KINDS = {"_FabricDataLoader": _Fabrics, "DataLoaderShard": _Accelerates, "DataLoaderDispatcher": _Dispatchers}


class Wrappers:
    """Holds the wrappers of the loaders that one call of ``loop.batches`` is given."""

    def __init__(self, given: Sequence[Any]) -> None:
        self._each = [_KINDS.get(type(loader).__name__, Wrapper)(loader) for loader in given]
        self.inner = [each.inner for each in self._each]
        self.deal_out_one_order = any(each.deals_out_one_order for each in self._each)

    def set_epoch(self, epoch: int) -> None:
        for each in self._each:
            each.set_epoch(epoch)

    @contextmanager
    def being_read(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self._each:
                stack.enter_context(each.being_read())
            yield

    def as_the_script_expects(self, batches: Sequence[Any], *, is_last: bool) -> Any:
        """Return one loader's batch, or a tuple of several, each on the device that its wrapper would choose."""
        if len(batches) == 1:
            return self._each[0].placed(batches[0], is_last=is_last)
        return tuple(each.placed(batch, is_last=is_last) for each, batch in zip(self._each, batches, strict=True))
