"""Keeps one event loop for each process, and on it one provider for each bucket and set of settings."""

import asyncio
import atexit
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module

from expmgr.errors import ExpmgrError
from expmgr.storage.buckets.provider import Provider

# By scheme: the provider's module and class, and the extra that installs its file system.
PROVIDERS = {"s3": ("s3", "S3", None), "gs": ("google", "Google", "gcs"), "az": ("azure", "Azure", "azure")}

# A fork keeps its parent's entries unused, since finalizing them would close the parent's sockets.
_providers: dict[tuple[object, ...], Future[Provider]] = {}
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def provider_class(scheme: str) -> type[Provider]:
    module, name, extra = PROVIDERS[scheme]
    try:
        kind: type[Provider] = getattr(import_module(f"{__package__}.{module}"), name)
    except ImportError as error:
        install = f"expmgr[{extra}]" if extra else "expmgr"
        raise ExpmgrError(f"{scheme}:// needs a package that is missing ({error}). pip install '{install}'") from None
    return kind


def event_loop() -> asyncio.AbstractEventLoop:
    if os.getpid() not in _loops:
        made = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), made) is made:
            threading.Thread(target=made.run_forever, name="expmgr-bucket", daemon=True).start()
    return _loops[os.getpid()]


async def provider_for(kind: type[Provider], bucket: str) -> Provider:
    """Return the provider, which is made in a thread that can be left behind if the search for credentials hangs."""
    settings = frozenset((name, os.environ[name]) for name in os.environ if name.startswith(kind.variables))
    key, loop = (os.getpid(), kind, bucket, settings), asyncio.get_running_loop()

    def make(made: Future[Provider]) -> None:
        try:
            made.set_result(kind(bucket, asynchronous=True, loop=loop, skip_instance_cache=True))
            atexit.register(_close, made.result(), loop, key[0])
        except Exception as error:
            del _providers[key]
            made.set_exception(error)

    if (made := _providers.get(key)) is None:
        made = _providers[key] = Future()
        made.set_running_or_notify_cancel()
        threading.Thread(target=make, args=[made], name="expmgr-bucket-start", daemon=True).start()
    return made.result() if made.done() else await asyncio.wrap_future(made)


def _close(provider: Provider, loop: asyncio.AbstractEventLoop, pid: int) -> None:
    if pid == os.getpid():
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(provider.close(), loop).result(1)
