"""Several hosts on this machine, each in Linux namespaces of its own, and joined by a switch that is in another.

Nothing here touches the machine's own network, and no host has a route to it.
"""

import contextlib
import json
import os
import queue
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

HOST = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
PORT = 6379
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def require_namespaces(*tools):
    if missing := [tool for tool in ("unshare", "nsenter", "mount", *tools) if not shutil.which(tool)]:
        pytest.skip(f"{', '.join(missing)} not installed")
    if subprocess.run(["unshare", *HOST, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make namespaces")


@contextlib.contextmanager
def namespaces(kinds, setup):
    """The id of a process in new namespaces. It waits on a pipe, so it ends with this one however that ends."""
    with subprocess.Popen(["unshare", *kinds, "sh", "-ec", f"{setup}; echo ready; exec cat"], **PIPES) as holder:
        assert (line := holder.stdout.readline()) == "ready\n", line
        yield psutil.Process(holder.pid).children()[0].pid if "--fork" in kinds else holder.pid


def configure(pid, command):
    """Runs `ip` or `tc` in that process's network."""
    return subprocess.check_output(["nsenter", f"--target={pid}", "--net", *command.split()], text=True)


class Program:
    """A Python program on a host. It says what happens in lines of JSON, and ends when its input does."""

    def __init__(self, command, environment):
        self._process = subprocess.Popen(command, env=environment, **PIPES)
        self._said, self.printed = queue.Queue(), ""
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        with self._process.stdout:
            for line in self._process.stdout:
                self.printed += line
                if line.startswith("said "):
                    self._said.put(line.removeprefix("said "))
        self._said.put("")

    def hear(self, seconds=120):
        with contextlib.suppress(queue.Empty):
            if line := self._said.get(timeout=seconds):
                return json.loads(line)
        pytest.fail(f"the program said no more:\n{self.printed[-5000:]}")

    def tell(self):
        print(file=self._process.stdin, flush=True)

    def end(self, seconds=60):
        self._process.stdin.close()
        return self._process.wait(seconds)


class Host:
    def __init__(self, stack, switch, folder, name, ip):
        self.ip, self._switch, self._port = ip, switch, f"to-{name}"
        self._folder = folder / name
        self._folder.mkdir()
        (names := self._folder / "hosts").write_text(f"127.0.0.1 localhost\n{ip} {name}\n")
        setup = (
            f"echo {name} >/proc/sys/kernel/hostname; mount --bind {names} /etc/hosts; mount -t tmpfs tmpfs /dev/shm"
        )
        self._pid = stack.enter_context(namespaces(HOST, setup))
        configure(switch, f"ip link add {self._port} type veth peer name eth0 netns {self._pid}")
        configure(switch, f"ip link set {self._port} master switch up")
        for command in (f"address add {ip}/24 dev eth0", "link set eth0 up", "link set lo up"):
            configure(self._pid, f"ip {command}")
        own = dict.fromkeys(["RAY_TMPDIR", "TMPDIR"], str(self._folder))
        self._environment = os.environ | own | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "OMP_NUM_THREADS": "1"}

    def python(self, *arguments, **variables):
        enter = ["nsenter", f"--target={self._pid}", "--net", "--uts", "--mount", "--pid", f"--wd={Path.cwd()}"]
        return Program([*enter, sys.executable, *map(str, arguments)], self._environment | variables)

    def start_ray(self, *options):
        """Its processes end with the host."""
        common = [f"--node-ip-address={self.ip}", "--object-store-memory=1000000000", f"--temp-dir={self._folder}"]
        start = self.python("-m", "ray.scripts.scripts", "start", *common, *options)
        assert start.end(120) == 0, start.printed + "".join(map(Path.read_text, self._folder.glob("*/logs/raylet.err")))

    def received(self):
        """The bytes that have come over its link, with their headers."""
        (link,) = json.loads(configure(self._switch, f"ip -json -stats link show {self._port}"))
        return link["stats64"]["tx"]["bytes"]

    @contextlib.contextmanager
    def slowed(self, megabits):
        ends = [(self._switch, self._port), (self._pid, "eth0")]
        for pid, device in ends:
            configure(pid, f"tc qdisc add dev {device} root tbf rate {megabits}mbit burst 256kb latency 200ms")
        try:
            yield
        finally:
            for pid, device in ends:
                configure(pid, f"tc qdisc delete dev {device} root")

    @contextlib.contextmanager
    def frozen(self, kind):
        """Stops its actors of a class. Calls to them still arrive, and are answered afterwards."""
        found = []
        try:
            for process in psutil.Process(self._pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "".join(process.cmdline()).startswith(f"ray::{kind}"):
                        process.suspend()
                        found.append(process)
            assert found
            yield
        finally:
            for process in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    def cut(self):
        configure(self._switch, f"ip link set {self._port} down")

    def mend(self):
        configure(self._switch, f"ip link set {self._port} up")


@contextlib.contextmanager
def network(folder, names):
    """A host for each name."""
    require_namespaces("ip", "tc")
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(namespaces(["--net"], "ip link add switch type bridge; ip link set switch up"))
        yield [Host(stack, switch, folder, name, f"10.77.0.{number}") for number, name in enumerate(names, 1)]
