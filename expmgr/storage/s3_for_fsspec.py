"""Lightning opens ``s3://`` through fsspec, which needs s3fs. Without that, this reads a checkpoint in its place."""

import posixpath
from importlib.util import find_spec
from typing import IO, Any

import fsspec

from expmgr.storage import open_storage


class ReadOnlyS3(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol = "s3"

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        folder, name = posixpath.split(path := self._strip_protocol(path))
        if (size := open_storage(f"s3://{folder}").size(name)) is None:
            raise FileNotFoundError(f"s3://{path}")
        return {"name": path, "size": size, "type": "file"}

    def _open(self, path: str, mode: str = "rb", **_: Any) -> IO[bytes]:
        if mode != "rb":
            raise OSError(f"s3://{path} cannot be written through fsspec without s3fs. Run `pip install s3fs`.")
        folder, name = posixpath.split(path)
        with open_storage(f"s3://{folder}").local_copy("", {name: self.size(path)}, lambda _: None) as copy:
            return (copy / name).open("rb")  # it stays readable once its folder is removed


def stand_in_for_s3fs() -> None:
    if not find_spec("s3fs") and "s3" not in fsspec.registry:
        fsspec.register_implementation("s3", ReadOnlyS3, clobber=True)
