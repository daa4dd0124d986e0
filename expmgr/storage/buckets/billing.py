"""Finds out whether a bucket goes on billing for what retention has deleted."""

import json

from expmgr.storage.buckets.client import Client
from expmgr.storage.buckets.connection import Request
from expmgr.storage.buckets.provider import Body

_checked: set[str] = set()  # the roots of this process's launches, of which a sweep has many


def warning_about(client: Client, prefix: str, probe: str) -> str | None:
    """Write and delete ``probe``, and warn if the bucket keeps it. A training role can seldom read its settings."""

    def is_known(request: Request[bool]) -> bool:
        try:
            return client.call(probe, request)
        except OSError:  # a bucket without the feature may refuse the question
            return False

    if (root := f"{client.url}/{prefix}") in _checked:
        return None
    _checked.add(root)
    try:
        client.put(probe, Body(b"probe"))
        client.delete(probe)
    except OSError:  # the first save reports this
        return None
    if is_known(lambda provider: provider.is_versioned(probe)):
        if is_known(lambda provider: provider.expires_versions(prefix)):
            return None
        return (
            f"{client.url} keeps old versions, so every checkpoint that is deleted there is still billed. Unless it "
            f"has a lifecycle rule for them, add this one: {json.dumps(client.kind.expiry_rule(client.bucket, prefix))}"
        )
    if is_known(lambda provider: provider.is_soft_deleted(probe)):
        return (
            f"{client.url} has soft delete on, so every checkpoint that is deleted there is billed until it expires. "
            f"To turn that off: {client.kind.soft_delete_off.format(url=client.url)}"
        )
    return None
