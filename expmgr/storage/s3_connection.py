"""S3 requests that can be watched and cancelled: botocore signs and parses, and aiohttp moves the bytes.

aiobotocore does much the same, but each of its releases holds botocore to a few days' versions, and so boto3 too.
"""

import asyncio
import atexit
import os
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import aiohttp
import botocore.session
import fsspec.config
from botocore.awsrequest import AWSPreparedRequest, AWSResponse
from botocore.config import Config
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies
from yarl import URL

_CHUNK_BYTES = 1 << 20
_MOST_CONNECTIONS = 64
_IDLE_SECONDS = 12  # S3 closes a connection after about 20

# By process and settings. A fork keeps its parent's entries unused: finalizing them would close the parent's sockets.
_connections: dict[tuple[int, frozenset[tuple[str, str]]], "Connection"] = {}
_of_thread = threading.local()


class Exchange:
    """One try of one request. ``put(data, offset)`` takes the body of a good reply, in place of the reply itself."""

    def __init__(self, put: Callable[[bytes, int], object] | None = None) -> None:
        self.put = put
        self.moved = self.received = 0  # bytes in both directions, and those given to `put`
        self.endpoint = "the S3 endpoint"
        self.sending: Future[AWSResponse] | None = None
        self.is_over = False


class Connection:
    """Holds a thread with an event loop, the open sockets, and botocore's client."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._making, self._s3 = threading.Lock(), None
        self._http: aiohttp.ClientSession | None = None
        self._verify: str | bool = True  # a bundle of certificates, or whether to check any
        threading.Thread(target=self.loop.run_forever, name="expmgr-s3", daemon=True).start()
        atexit.register(self._close, os.getpid())

    async def request(self, exchange: Exchange, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """botocore blocks, as when it asks a server for credentials. So it gets a thread that can be left behind."""
        reply = Future[dict[str, Any]]()
        reply.set_running_or_notify_cancel()

        def call() -> None:
            _of_thread.exchange = exchange
            try:
                s3 = self.client()
                exchange.endpoint = s3.meta.endpoint_url
                reply.set_result(getattr(s3, operation)(**arguments))
            except Exception as error:
                reply.set_exception(error)

        threading.Thread(target=call, name="expmgr-s3-request", daemon=True).start()
        try:
            return await asyncio.wrap_future(reply)
        finally:
            exchange.is_over = True
            if exchange.sending:
                exchange.sending.cancel()

    def client(self) -> Any:
        """From the usual AWS settings, and from fsspec's, by which Lightning opens the same bucket."""
        with self._making:
            if self._s3 is None:
                given = fsspec.config.conf.get("s3", {})
                session = botocore.session.Session(profile=given.get("profile"))
                names = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}
                options = {ours: given.get(theirs) for theirs, ours in names.items()}
                options |= {"endpoint_url": given.get("endpoint_url")} | given.get("client_kwargs", {})
                bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
                self._verify = options.get("verify", bundle or True)
                s3 = session.create_client("s3", config=_config(given.get("config_kwargs", {})), **options)
                s3.meta.events.register("before-send.s3", self._hand_over)
                self._s3 = s3
        return self._s3

    def _hand_over(self, request: AWSPreparedRequest, **_: Any) -> AWSResponse:
        exchange: Exchange = _of_thread.exchange
        exchange.sending = asyncio.run_coroutine_threadsafe(self._send(exchange, request), self.loop)
        return exchange.sending.result()

    async def _send(self, exchange: Exchange, request: AWSPreparedRequest) -> AWSResponse:
        if exchange.is_over:
            raise TimeoutError
        url = URL(request.url, encoded=True)
        headers = {name: v.decode() if isinstance(v, bytes) else v for name, v in request.headers.items()}
        headers.pop("Transfer-Encoding", None)  # aiohttp adds it to a body without a length
        body = _StreamedBody(request, exchange) if hasattr(request.body, "read") else request.body
        proxies = self.client().meta.config.proxies
        proxy = (get_environ_proxies(request.url) if proxies is None else proxies).get(url.scheme)
        proxy = proxy and (proxy if "://" in proxy else f"http://{proxy}")
        session = self._session()
        async with session.request(
            request.method, url, headers=headers, data=body, proxy=proxy, allow_redirects=False
        ) as reply:
            exchange.moved, parts = exchange.moved + 1, []
            while data := await reply.content.read(_CHUNK_BYTES):
                exchange.moved += len(data)
                if exchange.put and reply.status < 300 and not exchange.is_over:
                    exchange.put(data, exchange.received)
                    exchange.received += len(data)
                else:
                    parts.append(data)
        return AWSResponse(request.url, reply.status, dict(reply.headers), SimpleNamespace(stream=lambda: parts))

    def _session(self) -> aiohttp.ClientSession:
        if self._http is None:
            trusted = self._verify and get_cert_path(self._verify)
            kind = "capath" if trusted and os.path.isdir(trusted) else "cafile"
            context = ssl.create_default_context(**{kind: trusted}) if trusted else False
            self._http = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=_MOST_CONNECTIONS, keepalive_timeout=_IDLE_SECONDS, ssl=context),
                timeout=aiohttp.ClientTimeout(),  # none: the caller watches the bytes move
                skip_auto_headers=("Content-Type", "Accept-Encoding"),
                auto_decompress=False,
            )
        return self._http

    def _close(self, pid: int) -> None:
        if self._http and pid == os.getpid():
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(self._http.close(), self.loop).result(1)


def connection() -> Connection:
    key = os.getpid(), frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    return _connections.get(key) or _connections.setdefault(key, Connection())


def _config(given: dict[str, Any]) -> Config:
    # The manifest's digests cover a checkpoint from end to end, at a fraction of SHA-256's cost.
    options: dict[str, Any] = {"s3": {"payload_signing_enabled": False}}
    if "request_checksum_calculation" in Config.OPTION_DEFAULTS:  # from botocore 1.36 on
        options["request_checksum_calculation"] = os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    return Config(**options | given | {"retries": {"total_max_attempts": 1}})


class _StreamedBody(aiohttp.Payload):
    """aiohttp would close a file that it has sent, and ours is a buffer that is used again."""

    def __init__(self, request: AWSPreparedRequest, exchange: Exchange) -> None:
        super().__init__(request)
        self._exchange = exchange

    async def write(self, writer: Any) -> None:
        self._value.reset_stream()  # it is sent again where an idle connection turns out to be closed
        while data := self._value.body.read(_CHUNK_BYTES):
            await writer.write(data)
            self._exchange.moved += len(data)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("it is no text")
