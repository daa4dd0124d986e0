"""Hosts as network namespaces with their own names, joined by a switch that has MinIO and no way out."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.helpers.harness import environment
from tests.helpers.servers import S3Server, eventually, require, unavailable

ADDRESSES = {"switch": "10.77.0.1", "ash": "10.77.0.2", "birch": "10.77.0.3"}


class Network:
    """The namespaces have no names on this machine, and go with the processes that hold them."""

    def __init__(self, folder):
        require("ip", "unshare", "nsenter", "minio")
        if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
            unavailable("needs the right to make namespaces")
        self.folder, self._processes, self._holders = folder, [], {}
        self._variables = environment() | S3Server("minio", 9000).environment | {"GLOO_SOCKET_IFNAME": "wire"}
        self._variables |= {"AWS_ENDPOINT_URL": f"http://{ADDRESSES['switch']}:9000", "no_proxy": "*"}

    def __enter__(self):
        names = "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        (self.folder / "hosts").write_text(names)
        for name, address in ADDRESSES.items():
            (self.folder / name).mkdir()
            script = f"hostname {name} && mount --bind hosts /etc/hosts && echo ready && exec sleep infinity"
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script]
            holder = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE)
            self._processes.append(holder)
            self._holders[name] = holder.pid
            assert holder.stdout.readline() == b"ready\n"
            if name == "switch":
                self.ip(name, "link add wire type bridge")
            else:
                self.ip("switch", f"link add {name} type veth peer name wire netns {holder.pid}")
                self.ip("switch", f"link set {name} master wire up")
            self.ip(name, f"address add {address}/24 dev wire", "link set wire up", "link set lo up")
        (self.folder / "switch/data/bucket").mkdir(parents=True)
        keys = {"MINIO_ROOT_USER": S3Server.user, "MINIO_ROOT_PASSWORD": S3Server.password}
        self.start("switch", "minio", "server", "data", **keys, MINIO_UPDATE="off", MINIO_BROWSER="off")
        eventually(lambda: "API:" in self.output("switch"), "MinIO")
        return self

    def __exit__(self, *_):
        for process in self._processes:
            self.kill(process)

    def ip(self, host, *commands):
        for command in commands:
            subprocess.run([*self._inside(host), "ip", *command.split()], check=True)

    def start(self, host, *command, **variables):
        with (self.folder / f"{host}.log").open("a") as log:
            command = [*self._inside(host), *map(str, command)]
            self._processes.append(subprocess.Popen(command, env=self._variables | variables, stdout=log, stderr=log))
        return self._processes[-1]

    def output(self, host):
        return (self.folder / f"{host}.log").read_text()

    def show(self, run):
        command = [*self._inside("switch"), sys.executable, "-m", "expmgr.cli", "show", "--json", run]
        return json.loads(subprocess.check_output(command, env=self._variables))

    def kill(self, process):
        """With all that it has started, since torchrun gives each worker a session of its own."""
        with suppress(psutil.NoSuchProcess):
            for each in (
                (*psutil.Process(process.pid).children(recursive=True), process) if process.poll() is None else ()
            ):
                with suppress(ProcessLookupError):
                    os.kill(each.pid, signal.SIGKILL)
        process.wait()

    def _inside(self, host):
        return [
            "nsenter",
            f"--target={self._holders[host]}",
            "--net",
            "--uts",
            "--mount",
            f"--wdns={self.folder / host}",
        ]
