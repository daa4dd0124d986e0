"""Polls a cloud's metadata service, off the training thread, for a warning that it will take the machine back."""

import json
import logging
import os
import threading
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException
from urllib.error import HTTPError

from expmgr.errors import ExpmgrError
from expmgr.platforms.notices import Inbox, Notice

log = logging.getLogger(__name__)

ENDPOINT_VARIABLE = "EXPMGR_METADATA_URL"

_LINK_LOCAL = "http://169.254.169.254"  # the same on all three clouds
_POLL_SECONDS = 1.0
_FAILURES_TO_WARN = 3


class _Service:
    """Polls one cloud's metadata service."""

    timeout = 2.0

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        # A proxy would answer for its own machine, if at all.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def poll(self) -> Notice | list[str]:
        """Return the notice if there is one, and otherwise the names of any warnings that the machine is at risk."""
        raise NotImplementedError

    def _fetch(self, path: str, headers: Mapping[str, str], method: str = "GET") -> str:
        request = urllib.request.Request(self.endpoint + path, headers=dict(headers), method=method)
        with self._opener.open(request, timeout=self.timeout) as reply:
            return str(reply.read().decode()).strip()


class _Ec2(_Service):
    """Reads EC2's spot interruptions and rebalance recommendations, and owns the session token."""

    _token: str | None = None

    def poll(self) -> Notice | list[str]:
        if action := self._item("spot/instance-action"):
            return Notice("EC2 spot interruption", kill_time=_timestamp(json.loads(action).get("time")))
        if rebalance := self._item("events/recommendations/rebalance"):
            return [f"EC2 rebalance recommendation of {json.loads(rebalance)['noticeTime']}"]
        return []

    def _item(self, path: str) -> str | None:
        fresh = self._token is None
        if self._token is None:
            self._token = self._fetch("/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}, "PUT")
        try:
            return self._fetch(f"/latest/meta-data/{path}", {"X-aws-ec2-metadata-token": self._token})
        except HTTPError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return None
            if error.code == HTTPStatus.UNAUTHORIZED:  # expired
                self._token = None
                if not fresh:
                    return self._item(path)
            raise


class _Gcp(_Service):
    """Reads GCP's preemption flag."""

    def poll(self) -> Notice | list[str]:
        preempted = self._fetch("/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        if preempted not in ("TRUE", "FALSE"):
            raise ValueError(f"unexpected reply {preempted[:40]!r}")
        return Notice("GCP preemption") if preempted == "TRUE" else []


class _Azure(_Service):
    """Reads Azure's scheduled events for this machine."""

    timeout = 150.0  # the first request switches the service on, which can take two minutes

    def poll(self) -> Notice | list[str]:
        headers = {"Metadata": "true"}
        events = json.loads(self._fetch("/metadata/scheduledevents?api-version=2020-07-01", headers))["Events"]
        self.timeout = _Service.timeout
        if not events:
            return []
        # Those of the other machines in a scale set are listed too.
        machine = self._fetch("/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers).lower()
        ours = [event for event in events if machine in map(str.lower, event["Resources"])]
        for event in ours:
            if event["EventType"] in ("Preempt", "Terminate"):
                return Notice(f"Azure {event['EventType']} event", kill_time=_timestamp(event.get("NotBefore")))
        return [
            f"Azure {e['EventType']} event {e['EventId']}" for e in ours if e["EventType"] in ("Reboot", "Redeploy")
        ]


_SERVICES = {"aws": _Ec2, "gcp": _Gcp, "azure": _Azure}


@contextmanager
def watching(provider: str, inbox: Inbox) -> Iterator[None]:
    """Poll for the length of the block. Leaving it does not wait for a request that is under way."""
    endpoint = os.environ.get(ENDPOINT_VARIABLE) or _LINK_LOCAL
    if not endpoint.startswith(("http://", "https://")):
        raise ExpmgrError(
            f"{ENDPOINT_VARIABLE} is {endpoint!r}. Give a URL such as http://127.0.0.1:1338, or unset it."
        )
    service, left = _SERVICES[provider](endpoint.rstrip("/")), threading.Event()
    threading.Thread(target=_watch, args=[provider, service, inbox, left], name="expmgr-cloud", daemon=True).start()
    try:
        yield
    finally:
        left.set()


def _watch(provider: str, service: _Service, inbox: Inbox, left: threading.Event) -> None:
    heeded: set[str] = set()
    failures = 0
    while not left.is_set():
        try:
            found = service.poll()
        except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
            failures += 1
            if failures == _FAILURES_TO_WARN:
                log.warning(
                    "preemption.cloud is %s, but its metadata service at %s gives no usable answer (%s). "
                    "Until it does, only signals give notice.",
                    *(provider, service.endpoint, error),
                )
        else:
            failures = 0
            if left.is_set():
                return
            if isinstance(found, Notice):
                inbox.post(found)
                return
            for warning in set(found) - heeded:
                log.info("%s: saving, and going on.", warning)
                inbox.save_requested = True
            heeded.update(found)
        left.wait(_POLL_SECONDS)


def _timestamp(text: str | None) -> float | None:
    """Parse an event's time: ISO 8601 from EC2, RFC 1123 from Azure. Azure gives none once the event has begun."""
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        with suppress(ValueError, TypeError):
            return parse(text or "").timestamp()
    return None
