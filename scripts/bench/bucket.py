"""Saving to and loading from MinIO on this machine."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import botocore.config
import botocore.session

import expmgr
from expmgr.engine.checkpointer import SaveRequest
from expmgr.runs.folder import open_folder
from expmgr.runs.format.digests import verified_copy
from expmgr.runs.format.manifest import Position
from scripts.bench.disk import payload, resume_rows, timed
from scripts.bench.subject import Subject, at_a_boundary
from scripts.bench.table import Results
from tests.helpers.servers import running_s3

_PART, _STREAMS = 16 << 20, 8


def run(results: Results, scratch: Path, size: str, rounds: int) -> None:
    if not shutil.which("minio"):
        print("Skipping the S3 rows: minio is not on PATH.")
        return
    with running_s3(scratch) as server, ThreadPoolExecutor(_STREAMS) as pool:
        os.environ.update(server.environment)
        url = server.new_bucket()
        raw = {"Bucket": url.removeprefix("s3://"), "Key": "raw"}
        # The raw transfer does no hashing of its own at all.
        options = botocore.config.Config(
            s3={"payload_signing_enabled": False},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        client = botocore.session.get_session().create_client("s3", config=options)

        def upload(data: memoryview) -> None:
            upload = raw | {"UploadId": client.create_multipart_upload(**raw)["UploadId"]}

            def send(number: int) -> dict:
                body = bytes(data[(number - 1) * _PART : number * _PART])
                return {
                    "PartNumber": number,
                    "ETag": client.upload_part(**upload, PartNumber=number, Body=body)["ETag"],
                }

            parts = list(pool.map(send, range(1, -(-len(data) // _PART) + 1)))
            client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})

        def download(keep: Callable[[bytes, int], object]) -> None:
            def fetch(start: int) -> object:
                return keep(client.get_object(**raw, Range=f"bytes={start}-{start + _PART - 1}")["Body"].read(), start)

            list(pool.map(fetch, range(0, client.head_object(**raw)["ContentLength"], _PART)))

        def download_to_file() -> None:
            with tempfile.TemporaryFile() as file:
                download(partial(os.pwrite, file.fileno()))

        def measure(trainer, checkpointer) -> None:
            data, steps = payload(checkpointer._role._attempt.kept[-1].size), itertools.count(2)
            rows = {
                "raw, 8 parallel parts": lambda: upload(data),
                "expmgr, on notice": lambda: checkpointer.save_for_certain(
                    SaveRequest(Position(next(steps)), "notice")
                ),
                "Lightning save_checkpoint": lambda: trainer.save_checkpoint(f"{url}/stock.ckpt", weights_only=False),
            }
            results.interleave(
                f"Save to MinIO, {size}", "s", rounds, {n: lambda w=w: timed(w) for n, w in rows.items()}
            )

        at_a_boundary(Subject(size), f"{url}/runs", measure)
        run = expmgr.open_run(f"{url}/runs/bench/run")
        newest = open_folder(run.path).catalog.accepted[-1]

        def fetch_and_verify() -> None:
            with verified_copy(open_folder(run.path).storage.child(f"checkpoints/{newest.name}"), newest):
                pass

        rows = {
            "raw, 8 parallel ranges, into memory": lambda: timed(lambda: download(lambda data, _: data)),
            "raw, 8 parallel ranges, into a file": lambda: timed(download_to_file),
            "expmgr, fetched and verified": lambda: timed(fetch_and_verify),
        }
        resumes = {
            f"resume: {name}": row for name, row in resume_rows(size, f"{url}/runs", f"{url}/stock.ckpt").items()
        }
        results.interleave(f"Load from MinIO, {size}", "s", rounds, rows | resumes)
