"""Real servers on loopback, for the tests and the benchmark: MinIO (or moto in its place), Postgres and Slurm."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil
import pytest

REPOSITORY = Path(__file__).parents[2]


def require(*programs: str) -> None:
    """Skip where one is not installed, unless EXPMGR_NO_SKIP is set."""
    missing = [name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]
    if missing:
        unavailable(f"needs {', '.join(missing)}, which .ci/run installs")


def unavailable(reason: str) -> None:
    (pytest.fail if os.environ.get("EXPMGR_NO_SKIP") else pytest.skip)(reason)


def eventually(condition: Callable[[], object], what: str, seconds: float = 120, every: float = 0.05):
    """Wait until ``condition`` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(every)
    return found


def has_ended(process: psutil.Process) -> bool:
    """Whether or not it has been reaped. A process closes its output a little before this is true."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def free_port(consecutive: int = 1) -> int:
    """Below the range that the kernel hands out, so that no outgoing connection takes it meanwhile."""
    while True:
        first = 15_000 + secrets.randbelow(15_000)
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + consecutive):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


@dataclass
class S3Server:
    kind: str  # "minio" or "moto"
    port: int
    user: str = "expmgr-test"
    password: str = "expmgr-test-password"

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        """Settings that lead to this server alone, whatever the user's own are."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.user,
            "AWS_SECRET_ACCESS_KEY": self.password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }

    @cached_property
    def client(self):
        """A boto3 client, to see the bucket without expmgr."""
        import boto3
        from botocore.config import Config

        return boto3.Session(self.user, self.password, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, config=Config(proxies={}, max_pool_connections=16)
        )

    def new_bucket(self) -> str:
        name = f"test-{secrets.token_hex(6)}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def keys(self, url: str) -> list[str]:
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def unfinished_uploads(self, url: str) -> list[str]:
        """Of one file: MinIO does not list them by folder."""
        bucket, _, key = url.removeprefix("s3://").partition("/")
        uploads = self.client.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads", [])
        return [upload["UploadId"] for upload in uploads]


@contextmanager
def running_s3(folder: Path) -> Iterator[S3Server]:
    """MinIO where it is on PATH, with its data in ``folder``, and else moto."""
    server = S3Server("minio" if shutil.which("minio") else "moto", free_port(2))
    if server.kind == "minio":
        addresses = ["--address", f"127.0.0.1:{server.port}", "--console-address", f"127.0.0.1:{server.port + 1}"]
        command, health = (
            ["minio", "server", "--quiet", "--certs-dir", "certs", *addresses, "data"],
            "minio/health/cluster",
        )
    else:
        command, health = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(server.port)], "moto-api/"
    settings = {"MINIO_ROOT_USER": server.user, "MINIO_ROOT_PASSWORD": server.password}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | settings, stdout=output, stderr=output)

    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{server.kind} did not start:\n{log.read_text()}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"{server.endpoint}/{health}", timeout=5):
            return True
        return False

    try:
        eventually(is_ready, server.kind)
        yield server
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder / "data", ignore_errors=True)


@contextmanager
def running_postgres() -> Iterator[str]:
    """Yield the URI of an empty database."""
    require("postgres", "initdb")
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        port, options = free_port(), {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **user}
        initdb, postgres = (os.path.realpath(shutil.which(name)) for name in ("initdb", "postgres"))
        made = subprocess.run([initdb, "-D", "data", "-U", "test", "-E", "UTF8", "--no-sync", "--no-locale"], **options)
        assert made.returncode == 0, made.stdout
        with subprocess.Popen(
            [postgres, "-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""], **options
        ) as server:
            try:
                assert any(b"ready to accept connections" in line for line in server.stdout)
                threading.Thread(target=server.stdout.read, daemon=True).start()
                yield f"postgresql+psycopg2://test@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGQUIT)
                server.wait()


@contextmanager
def running_slurm(**knobs: object) -> Iterator[dict[str, str]]:
    """Yield the variables that lead Slurm's commands to a private cluster. scripts/slurm-up.sh lists the knobs."""
    require("slurmctld", "slurmd", "munged", "sbatch")
    if os.geteuid():
        unavailable("the test cluster's slurmd has to run as root")
    # Not pytest's folder: a socket's path must be short, and munge wants every folder on it open to all.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        script = ["bash", str(REPOSITORY / "scripts/slurm-up.sh")]
        environment = os.environ | {"PORT": str(free_port(2))} | {name: str(value) for name, value in knobs.items()}
        subprocess.run([*script, "start", folder], env=environment, check=True)
        try:
            yield {"SLURM_CONF": f"{folder}/slurm.conf"}
        finally:
            subprocess.run([*script, "stop", folder], env=environment, check=True)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[S3Server]:
    if os.environ.get("EXPMGR_NO_SKIP"):
        require("minio")
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket_url(s3_server: S3Server, monkeypatch: pytest.MonkeyPatch) -> str:
    """An empty bucket, with the environment of this process and its children aimed at it."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_bucket()
