"""Reaches Azure Blob Storage through adlfs. A large blob is sent as blocks, which appear as they are committed."""

import secrets
import weakref
from contextlib import suppress
from typing import Any

from adlfs import AzureBlobFileSystem
from adlfs.utils import close_credential
from azure.core import exceptions as azure
from azure.storage.blob import BlobBlock, BlobProperties

from expmgr.storage.buckets.provider import CHUNK_BYTES, WRITER, Body, Fault, Page, Provider, Put, usual_fault

_ONCE = {"retry_total": 0}
_BROKEN_TRANSFER = (azure.ServiceRequestError, azure.ServiceResponseError, azure.IncompleteReadError)
_FAULTS = {
    "BlobNotFound": Fault.NO_OBJECT,
    "BlobAlreadyExists": Fault.EXISTS,
    "InvalidBlockList": Fault.NO_UPLOAD,
    "ContainerNotFound": Fault.NO_BUCKET,
    "AuthenticationFailed": Fault.BAD_CREDENTIALS,
}


class Azure(Provider):
    cloud, variables, endpoint_setting = "Azure", ("AZURE_",), "AZURE_STORAGE_ACCOUNT_NAME"
    credentials_hint = "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with a key or an identity."
    soft_delete_off = "az storage blob service-properties delete-policy update --enable false"
    keeps_folders = True  # in an account with a hierarchical namespace

    def __init__(self, bucket: str, **options: Any) -> None:
        self._files = AzureBlobFileSystem(**options)
        for reference in weakref.getweakrefs(self._files):  # its finalizers need a loop of its own, and fail at exit
            if isinstance(reference.__callback__, weakref.finalize):
                reference.__callback__.detach()
        self._container = self._files.service_client.get_container_client(bucket)
        # The SDK reads a whole reply before it gives any of it, and a long one would look like a stall.
        self._container._config.max_single_get_size = self._container._config.max_chunk_get_size = 2 * CHUNK_BYTES
        self.endpoint = self._files.service_client.url.partition("?")[0].rstrip("/")

    async def page(self, prefix: str, token: str | None, *, delimited: bool, after: str, most: int) -> Page:
        listing = self._container.walk_blobs if delimited else self._container.list_blobs
        pages = listing(prefix or None, include=["metadata"], results_per_page=most, **_ONCE).by_page(token)
        items = [item async for item in await anext(pages)]
        blobs = (item for item in items if isinstance(item, BlobProperties))
        objects = {blob.name + ("/" if _is_folder(blob) else ""): blob.size for blob in blobs}
        folders = [item.name for item in items if not isinstance(item, BlobProperties)]
        return Page(objects, folders, pages.continuation_token)

    async def get(self, key: str, start: int, end: int | None, put: Put) -> None:
        span = {"offset": start, "length": end and end - start} if start or end else {}
        download = await self._container.download_blob(key, **span, **_ONCE)
        if _is_folder(download.properties):
            raise IsADirectoryError(key)
        async for data in download.chunks():
            put(data)

    async def put(self, key: str, body: Body, signature: str | None) -> None:
        if not signature and len(body.getvalue()) > CHUNK_BYTES:  # only a block is read as it is sent
            upload = secrets.token_hex(4)
            await self.complete(key, upload, [await self.put_part(key, upload, 1, body)], upload)
            return
        metadata = {WRITER: signature} if signature else None
        await self._container.upload_blob(key, body.read(), overwrite=not signature, metadata=metadata, **_ONCE)

    async def signature_of(self, key: str) -> str | None:
        metadata: dict[str, str] = (await self._container.get_blob_client(key).get_blob_properties(**_ONCE)).metadata
        return metadata.get(WRITER)

    async def delete(self, key: str) -> None:
        await self._container.delete_blob(key, **_ONCE)

    async def delete_folder(self, prefix: str) -> None:
        """Delete an empty folder. Without a hierarchical namespace a file may have its name, and is left alone."""
        blob = self._container.get_blob_client(prefix.removesuffix("/"))
        if not _is_folder(await blob.get_blob_properties(**_ONCE)):
            raise NotADirectoryError(prefix)
        await blob.delete_blob(**_ONCE)

    async def put_part(self, key: str, upload: str, number: int, body: Body) -> str:
        block = f"{upload}-{number:05d}"  # all of a blob's must be equally long
        await self._container.get_blob_client(key).stage_block(block, body, **_ONCE)
        return block

    async def complete(self, key: str, upload: str, parts: list[str], signature: str) -> None:
        blocks = list(map(BlobBlock, parts))
        await self._container.get_blob_client(key).commit_block_list(blocks, metadata={WRITER: signature}, **_ONCE)

    async def clear_uploads(self, key: str) -> None:
        """Delete the blob if it has only uncommitted blocks.

        Those of an existing blob are left, and Azure drops them after a week.
        """
        if not await self._container.get_blob_client(key).exists(**_ONCE):
            with suppress(azure.ResourceNotFoundError):
                await self.delete(key)

    async def is_versioned(self, deleted: str) -> bool:
        return any([blob.version_id async for blob in self._container.list_blobs(deleted, ["versions"], **_ONCE)])

    async def is_soft_deleted(self, deleted: str) -> bool:
        return any([blob.deleted async for blob in self._container.list_blobs(deleted, ["deleted"], **_ONCE)])

    @staticmethod
    def expiry_rule(bucket: str, prefix: str) -> dict[str, Any]:
        definition = {
            "filters": {"blobTypes": ["blockBlob"], "prefixMatch": [f"{bucket}/{prefix}"]},
            "actions": {"version": {"delete": {"daysAfterCreationGreaterThan": 1}}},
        }
        return {"name": "expmgr", "enabled": True, "type": "Lifecycle", "definition": definition}

    async def close(self) -> None:
        await self._files.service_client.close()
        await close_credential(self._files)

    @classmethod
    def fault_of(cls, error: BaseException) -> Fault:
        status, code = getattr(error, "status_code", None), getattr(error, "error_code", None)
        if isinstance(error, azure.ClientAuthenticationError) and status is None:
            return Fault.NO_CREDENTIALS
        if isinstance(error, IsADirectoryError):
            return Fault.NO_OBJECT
        if isinstance(error, _BROKEN_TRANSFER):
            return Fault.PASSING
        return _FAULTS.get(getattr(code, "value", code) or "") or usual_fault(error, status)


def _is_folder(blob: BlobProperties) -> bool:
    """Tell whether a blob is a folder. An account with a hierarchical namespace shows each as a flagged empty blob."""
    return any(name.lower() == "hdi_isfolder" for name in blob.metadata or ())
