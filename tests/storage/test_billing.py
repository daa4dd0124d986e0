"""Buckets that go on billing for what is deleted."""

import json

import pytest

from expmgr.storage import open_storage
from expmgr.storage.buckets import transfer
from expmgr.storage.buckets.bucket import _billing_checked
from tests.helpers.clouds import ask_google, azure_connection
from tests.helpers.faulty_proxy import Handler, faulty_proxy
from tests.helpers.servers import require
from tests.storage.test_s3 import TWO_PARTS, upload


def warning(url):
    """As a new process hears it."""
    _billing_checked.clear()
    return open_storage(f"{url}/runs").billing_warning("demo")


def rule_in(text):
    return json.loads(text.partition("add this one: ")[2])


@pytest.mark.parametrize(("parts", "most", "lost"), [(2, 32, 1), (33, 32, 1), (11, 2, 1), (11, 2, 9)])
def test_google_keeps_no_part_though_replies_are_lost(google_url, google_server, monkeypatch, parts, most, lost):
    from expmgr.storage.buckets import google

    monkeypatch.setattr(transfer, "_PART_BYTES", 100)
    monkeypatch.setattr(google, "_MOST_COMPOSED", most)
    content, objects = TWO_PARTS[: 100 * parts], f"b/{google_url.removeprefix('gs://')}/o"
    with faulty_proxy(int(google_server.rpartition(":")[2])) as proxy:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.endpoint)
        faults = proxy.inject("lose reply", "/state/compose", times=1), proxy.inject("lose reply", "compose", lost)
        upload(storage := open_storage(google_url), "state", content)
        assert storage.read("state") == content and faults[0].hits and faults[1].hits >= (parts > most)
    live, deleted = (ask_google(google_server, "GET", objects + query)["items"] for query in ("", "?softDeleted=true"))
    assert sum(int(each["size"]) for each in live + deleted) == len(content)


def test_an_upload_whose_parts_were_cleared_is_not_taken_for_an_older_object(google_url, monkeypatch):
    monkeypatch.setattr(transfer, "_PART_BYTES", 100)
    upload(storage := open_storage(google_url), "state", b"old" * 50)
    with pytest.raises(OSError), storage.stream("state") as sink:
        sink.write(b"new" * 50)
        sink._parts[0].result()
        storage.clear_partial("")
    assert storage.read("state") == b"old" * 50


def test_s3s_versions_are_named_once_until_the_printed_rule_is_added(s3_server, bucket_url):
    require("minio")
    bucket = {"Bucket": bucket_url.removeprefix("s3://")}

    def warning_under(rule):
        s3_server.client.put_bucket_lifecycle_configuration(**bucket, LifecycleConfiguration={"Rules": [rule]})
        return warning(bucket_url)

    assert warning(bucket_url) is None
    s3_server.client.put_bucket_versioning(**bucket, VersioningConfiguration={"Status": "Enabled"})
    text = warning(bucket_url)
    assert text.startswith(f"{bucket_url} keeps old versions") and rule_in(text)["Filter"] == {"Prefix": "runs/"}
    assert open_storage(f"{bucket_url}/runs").billing_warning("other") is None
    keeps_some = {"NoncurrentVersionExpiration": {"NoncurrentDays": 1, "NewerNoncurrentVersions": 3}}
    for flaw in ({"Status": "Disabled"}, {"Filter": {"Prefix": "logs/"}}, keeps_some):
        assert warning_under(rule_in(text) | flaw) == text
    assert warning_under(rule_in(text)) is None
    with faulty_proxy(s3_server.port) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.inject("deny", "lifecycle")
        assert warning(bucket_url) == text
    s3_server.client.delete_bucket_lifecycle(**bucket)
    s3_server.client.put_bucket_versioning(**bucket, VersioningConfiguration={"Status": "Suspended"})
    assert (warning(bucket_url), s3_server.keys(bucket_url)) == (None, [])


def test_googles_soft_delete_and_versions_are_named(google_url, google_server):
    def warning_under(**settings):
        ask_google(google_server, "PATCH", f"b/{google_url.removeprefix('gs://')}", settings)
        return warning(google_url)

    assert warning(google_url).endswith(f"gcloud storage buckets update {google_url} --clear-soft-delete")
    rule = rule_in(warning_under(versioning={"enabled": True}))
    assert rule["condition"] == {"daysSinceNoncurrentTime": 1, "matchesPrefix": ["runs/"]}
    assert warning_under(lifecycle={"rule": [rule | {"condition": {"isLive": False, "numNewerVersions": 3}}]})
    assert warning_under(lifecycle={"rule": [rule]}) is None
    off = {"versioning": {"enabled": False}, "softDeletePolicy": {"retentionDurationSeconds": "0"}}
    assert warning_under(**off, lifecycle={"rule": []}) is None


@pytest.mark.parametrize(
    ("kept", "mark", "advice"),
    [
        ("versions", "<VersionId>2026-01-01T00:00:00Z</VersionId>", '"prefixMatch": ["{}/runs/"]'),
        ("deleted", "<Deleted>true</Deleted>", "delete-policy update --enable false"),
    ],
)
def test_azures_versions_and_soft_delete_are_named(azure_url, azure_server, monkeypatch, kept, mark, advice):
    class Keeping(Handler):
        """Azurite has neither, so the deleted blob is put into its listing."""

        def _reply(self, status, headers, content, cut=False):
            if f"include={kept}" in self.path:
                properties = "<Properties><BlobType>BlockBlob</BlobType></Properties>"
                blobs = f"<Blobs><Blob><Name>probe</Name>{mark}{properties}</Blob></Blobs>"
                content = content.replace(b"<Blobs/>", blobs.encode())
            super()._reply(status, headers, content, cut)

    assert warning(azure_url) is None
    with faulty_proxy(int(azure_server.rpartition(":")[2]), Keeping) as proxy:
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_connection(proxy.endpoint))
        assert advice.format(azure_url.removeprefix("az://")) in warning(azure_url)


def test_a_launch_on_two_ranks_says_it_once(lab, google_url):
    launch = lab.train(f"run.root={google_url}/runs", "trainer.devices=2", "trainer.strategy=ddp", expect=0)
    assert launch.output.count("has soft delete on") == 1
