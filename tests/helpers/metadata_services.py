"""Loopback stand-ins for the clouds' metadata services, as strict about headers as the vendors' docs say they are."""

import json
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.helpers.servers import eventually

MACHINE = "trainers_3"


class MetadataService(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ec2: dict[str, dict] = {}  # by path under meta-data
        self.tokens: set[str] = set()
        self.gcp_preempted = False
        self.azure_events: list[dict] = []
        self.forced: tuple[int, str] | None = None
        self.answering = threading.Event()
        self.answering.set()
        self.asked = 0

    def wait_for_polls(self) -> None:
        """Long enough for a whole poll to have begun and been acted on."""
        enough = self.asked + 8
        eventually(lambda: self.asked >= enough, "more polls")

    def preempt(self, provider: str) -> None:
        """With a kill time of 2040-01-01, where the vendor names one."""
        if provider == "aws":
            self.ec2["spot/instance-action"] = {"action": "terminate", "time": "2040-01-01T00:00:00Z"}
        elif provider == "gcp":
            self.gcp_preempted = True
        else:
            self.schedule("Preempt")

    def schedule(self, kind: str, machine: str = MACHINE, not_before: str = "Sun, 01 Jan 2040 00:00:00 GMT") -> None:
        event = {"EventId": secrets.token_hex(8), "EventType": kind, "ResourceType": "VirtualMachine"}
        status = "Scheduled" if not_before else "Started"
        self.azure_events.append(event | {"Resources": [machine], "EventStatus": status, "NotBefore": not_before})


class _Handler(BaseHTTPRequestHandler):
    server: MetadataService

    def serve(self) -> None:
        self.server.asked += 1
        self.server.answering.wait()
        status, text = self.server.forced or self._answer()
        with suppress(ConnectionError):
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(text.encode())

    do_GET = do_PUT = serve

    def _answer(self) -> tuple[int, str]:
        service, url = self.server, urlsplit(self.path)
        if (self.command, url.path) == ("PUT", "/latest/api/token"):
            if not 1 <= int(self.headers.get("X-aws-ec2-metadata-token-ttl-seconds", 0)) <= 21600:
                return 400, ""
            service.tokens.add(token := secrets.token_urlsafe())
            return 200, token
        if url.path.startswith("/latest/meta-data/"):
            if self.headers["X-aws-ec2-metadata-token"] not in service.tokens:
                return 401, ""
            item = service.ec2.get(url.path.removeprefix("/latest/meta-data/"))
            return (200, json.dumps(item)) if item else (404, "Not Found")
        if url.path == "/computeMetadata/v1/instance/preempted":
            allowed = self.headers["Metadata-Flavor"] == "Google"
            return (200, str(service.gcp_preempted).upper()) if allowed else (403, "")
        if url.path.startswith("/metadata/"):
            query = parse_qs(url.query)
            if self.headers["Metadata"] != "true" or "api-version" not in query:
                return 400, ""
            if url.path == "/metadata/instance/compute/name":
                return (200, MACHINE) if query.get("format") == ["text"] else (400, "")
            if url.path == "/metadata/scheduledevents":
                return 200, json.dumps({"DocumentIncarnation": 1, "Events": service.azure_events})
        return 404, ""


@contextmanager
def metadata_service() -> Iterator[MetadataService]:
    with MetadataService() as service:
        threading.Thread(target=service.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield service
        finally:
            service.answering.set()
            service.shutdown()
