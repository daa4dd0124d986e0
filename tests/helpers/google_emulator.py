"""Runs gcp-storage-emulator with the create-only writes and empty objects that it lacks: ``python -m ... PORT``."""

import sys
import threading
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects

_upload, _lock = objects._multipart_upload, threading.Lock()


def upload_if_absent(request, response, storage):
    with _lock:
        try:
            if request.query.get("ifGenerationMatch") == ["0"]:
                storage.get_file_obj(request.params["bucket_name"], request.data["meta"]["name"])
                response.status = HTTPStatus.PRECONDITION_FAILED
                return
        except NotFound:
            pass
        _upload(request, response, storage)


if __name__ == "__main__":
    objects._multipart_upload = upload_if_absent
    read = server._read_data
    server._read_data = lambda *arguments: read(*arguments) or b""
    server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True).run()
