"""Finding, starting and leaving Ray clusters, from processes with none of the suite's Ray settings."""

import ast
import contextlib
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from hosts import require_namespaces

import raydata_feed
from raydata_feed.errors import FeedError
from raydata_feed.protocol.coordinator import Calls
from raydata_feed.runtimes.ray.announcements import announce, announced
from raydata_feed.runtimes.ray.cluster import attach
from raydata_feed.runtimes.ray.runtime import RayLink

# Loaded by every Python process of a test: it records and blocks what would leave the machine, before it is sent.
SITECUSTOMIZE = """
import os, sys

def note(file, text):
    with open(os.path.join(os.path.dirname(__file__), file), "a") as out:
        print(text, file=out)

def watch(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = args[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        note("outside", f"{event} {host} {sys.orig_argv[:3]}")
        raise OSError(f"blocked: {host}")

sys.addaudithook(watch)
note("watched", " ".join(sys.orig_argv[:4]).replace(chr(10), " "))
"""

# A script that runs the lines it is sent, and answers each on a line of its own.
SCRIPT = """
import os, signal, sys, threading
import raydata_feed as rf
from raydata_feed.runtimes.ray.announcements import announce, announced
from raydata_feed.runtimes.ray.cluster import attach
for line in sys.stdin:
    answer = None
    try:
        exec(eval(line))
    except Exception as error:
        answer = f"{type(error).__name__}: {error}"
    print(f"\\nanswer {answer!r}", flush=True)
"""


class Script:
    def __init__(self, environment, folder, wrapper):
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, "-c", SCRIPT],
            env=environment,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.printed = ""

    def attempt(self, code):
        print(repr(code), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("answer "):
                return ast.literal_eval(line.removeprefix("answer "))
            self.printed += line.lstrip("\n")
        pytest.fail(f"the script ended:\n{self.printed}")

    def run(self, code):
        assert self.attempt(code) is None

    def get(self, expression):
        return self.attempt(f"answer = {expression}")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def end(self):
        self.process.stdin.close()
        self.printed += self.process.stdout.read()
        self.process.stdout.close()
        return self.process.wait()


class Machine:
    """A user who has never run Ray: an empty home and temporary folder."""

    def __init__(self, root):
        self.home, self.tmp, self.site = (root / name for name in ("home", "tmp", "site"))
        for folder in (self.home, self.tmp, self.site):
            folder.mkdir()
        (self.site / "sitecustomize.py").write_text(SITECUSTOMIZE)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        path = f"{self.site}{os.pathsep}{Path(raydata_feed.__file__).parents[1]}"  # the package that is under test
        self.environment.update(HOME=str(self.home), TMPDIR=str(self.tmp), PYTHONPATH=path)
        self.scripts = []

    def script(self, *wrapper, **variables):
        self.scripts.append(Script(self.environment | variables, self.home, wrapper))
        return self.scripts[-1]

    def record_address(self, address):
        (self.tmp / "ray").mkdir(exist_ok=True)
        (self.tmp / "ray" / "ray_current_cluster").write_text(address)


@contextlib.contextmanager
def new_machine():
    with tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp") as root:
        machine = Machine(Path(root))
        try:
            yield machine
        finally:
            for script in reversed(machine.scripts):
                if not script.process.stdin.closed:
                    script.end()
        outside = machine.site / "outside"
        assert not outside.exists(), outside.read_text()


@pytest.fixture
def machine():
    with new_machine() as machine:
        yield machine


@pytest.fixture(scope="module")
def job():
    """A script that imported Ray and set its handlers, and then started an embedded cluster."""
    with new_machine() as machine:
        (machine.home / "lib").mkdir()
        (machine.home / "lib" / "users_module.py").write_text("VALUE = 7")
        script = machine.script()
        script.run("import ray; sys.path.append('lib'); before = dict(os.environ); caught = []")
        script.run("for each in (signal.SIGTERM, signal.SIGINT): signal.signal(each, lambda n, _: caught.append(n))")
        # Ray probes for a route in C++, where the audit hook cannot see it.
        script.run("del ray._private.services.node_ip_address_from_perspective")
        script.run("held = attach(); announce('train', held.address)")
        script.run("def work(function): return ray.get(ray.remote(function).remote())")
        script.machine, script.address, script.printed_at_start = machine, script.get("held.address"), script.printed
        yield script


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def listening(script):
    found = []
    for process in [psutil.Process(script.process.pid), *script.descendants()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [each.laddr.ip for each in process.net_connections() if not each.raddr]
    return [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in found]


def test_start_is_quiet_and_leaves_the_environment_alone(job):
    assert job.printed_at_start == ""
    assert job.get("held.embedded") is True
    assert job.get("set(before.items()) ^ set(os.environ.items())") == set()


def test_workers_have_the_users_home_path_and_terminal(job):
    assert job.get("work(lambda: os.environ['HOME'])") == str(job.machine.home)
    assert job.get("work(lambda: __import__('users_module').VALUE)") == 7
    job.run("work(lambda: print('from a worker'))")
    wait_until(lambda: job.run("pass") or "from a worker" in job.printed)


def test_a_second_process_joins_by_name_and_everything_stays_on_loopback(job):
    trainer = job.machine.script()
    trainer.run("import ray; del ray._private.services.node_ip_address_from_perspective")
    trainer.run("held = attach(announced('train'), start=False)")
    assert trainer.get("held.address, held.embedded") == (job.address, False)
    assert trainer.get("ray.get(ray.remote(lambda: 1).remote())") == 1
    for script in (job, trainer):
        addresses = listening(script)
        assert addresses
        assert all(address.is_loopback for address in addresses), addresses
    trainer.run("held.release()")
    assert trainer.get("ray.is_initialized()") is False
    assert job.get("work(lambda: 2)") == 2

    watched = (job.machine.site / "watched").read_text()
    assert all(program in watched for program in ("head.py", "agent.py", "worker.py"))
    assert "dashboard.py" not in watched
    assert not (job.machine.site / "outside").exists()


def test_a_client_without_the_token_is_refused(job, machine):
    for variables in ({}, {"RAY_AUTH_TOKEN": "0" * 64}):
        answer = machine.script(**variables).attempt(f"attach({job.address!r})")
        assert answer.startswith("FeedError: Could not join")
        assert "token" in answer.lower()


def test_an_unrelated_process_does_not_join(job):
    assert job.machine.script().attempt("attach(start=False)").startswith("NoCluster")
    assert job.machine.script(RAY_ADDRESS="auto").attempt("attach()").startswith("NoCluster")


def test_configured_and_recorded_clusters_are_joined(job, machine):
    home = str(job.machine.home)
    assert machine.script(HOME=home, RAY_ADDRESS=job.address).get("attach().address") == job.address
    machine.record_address(job.address)
    assert machine.script(HOME=home).get("attach().address") == job.address


def test_a_connection_that_the_user_made_is_theirs_to_end(job):
    script = job.machine.script(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    script.run(f"import ray; ray.init({job.address!r}); held = attach(); held.release()")
    assert script.get("held.address, held.embedded, ray.is_initialized()") == (job.address, False, True)

    script.run("first, second = (rf.Feed(rf.range(4), mode='ray', readers=1) for _ in range(2)); ray.shutdown()")
    assert "has called ray.shutdown()" in script.attempt("first.join()")
    assert script.get("first.close(), ray.is_initialized()") == (None, False)  # no new cluster was started
    script.run(f"ray.init({job.address!r}); second.close()")


def test_exit_closes_everything_even_if_one_close_raises(machine):
    script = machine.script()
    script.run("from raydata_feed.runtimes.cleanup import Closer")
    script.run("Closer(rf, lambda: print('closed too')); Closer(rf, lambda: 1 / 0)")
    script.end()
    assert "closed too" in script.printed and "ZeroDivisionError" in script.printed


def test_signals_reach_the_script_and_spare_ray(job):
    os.killpg(job.process.pid, signal.SIGINT)  # as a terminal sends it
    job.process.terminate()
    wait_until(lambda: job.get("sorted(caught)") == [signal.SIGINT, signal.SIGTERM])
    assert job.get("work(lambda: 3)") == 3
    assert "SIGTERM" not in job.printed


def test_clusters_that_are_gone_are_reported(machine):
    script = machine.script()
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        address = f"127.0.0.1:{other_program.getsockname()[1]}"
        machine.record_address(address)
        assert script.attempt("attach(start=False)").startswith("NoCluster: No Ray cluster was found")
    assert script.attempt(f"attach({address!r})").startswith(f"NoCluster: No Ray cluster answers at {address}")
    assert "is not host:port" in script.attempt("attach('http://127.0.0.1:8265')")


def test_a_failed_start_gives_its_cause(machine):
    (machine.tmp / "not-a-folder").touch()
    script = machine.script(RAY_TMPDIR=str(machine.tmp / "not-a-folder"))
    assert script.get("'ray' in sys.modules") is False
    answer = script.attempt("attach()")
    assert answer.startswith("FeedError: The embedded Ray cluster did not start")
    assert "not-a-folder" in answer


@pytest.mark.slow
def test_a_long_temporary_folder_works_and_is_left_empty(machine):
    (folder := machine.tmp / ("é" * 100)).mkdir()
    creator, trainer = (machine.script(TMPDIR=str(folder)) for _ in range(2))
    creator.run("feed = rf.Feed(rf.range(10).batch(5), mode='ray', name='train', readers=1, epochs=1); import ray")
    sockets = Path(creator.get("ray.nodes()[0]['RayletSocketName']")).parents[1]
    assert sockets.stat().st_mode & 0o077 == 0
    assert trainer.get("[batch['id'][0].item() for batch in rf.connect('train')]") == [0, 5]
    assert trainer.end() == creator.end() == 0
    wait_until(lambda: not sockets.exists() and not list(folder.glob("rf-ray-*")))


@pytest.mark.parametrize(
    ("variable", "limit", "lack"),
    [("TMPDIR", "size=8k", "8 KiB free"), ("RAY_TMPDIR", "nr_inodes=11", "room for 10 more files")],
)
def test_a_full_temporary_folder_is_named(machine, variable, limit, lack):
    require_namespaces()
    (folder := machine.tmp / "small").mkdir()
    wrapper = ["unshare", "--mount", "sh", "-ec", f'mount -t tmpfs -o {limit} tmpfs {folder}; exec "$@"', "-"]
    answer = machine.script(*wrapper, **{variable: str(folder)}).attempt("rf.Feed(rf.range(4), mode='ray')")
    assert answer.startswith("FeedError") and f"{folder} is full: it has {lack}" in answer
    assert f"set {variable} to another folder" in answer


@pytest.mark.slow
def test_the_last_release_and_exit_leave_nothing(machine):
    script = machine.script()
    script.run("before = dict(os.environ)")
    script.run("held = []; threads = [threading.Thread(target=lambda: held.append(attach())) for _ in range(2)]")
    script.run("[each.start() for each in threads]; [each.join() for each in threads]; import ray")
    assert script.get("len(held), len({each.address for each in held})") == (2, 1)
    script.run("held[0].release(); held[0].release()")
    assert script.get("ray.get(ray.remote(lambda: 1).remote())") == 1
    processes = script.descendants()
    script.run("held[1].release()")
    assert script.get("set(before.items()) ^ set(os.environ.items())") == set()
    assert processes
    assert living(processes) == []

    script.run("attach(); held[1].release()")
    assert script.get("ray.get(ray.remote(lambda: 2).remote())") == 2
    processes = script.descendants()
    assert script.end() == 0
    assert living(processes) == []
    assert list(machine.tmp.iterdir()) == []
    assert script.printed == ""


@pytest.mark.slow
def test_nothing_outlives_a_killed_creator(machine):
    script = machine.script()
    script.run("announce('train', attach().address); import ray, time")
    script.run("busy = ray.remote(lambda: time.sleep(600)).remote()")
    processes = script.descendants()
    # Like a DataLoader's worker, this child holds all of its parent's descriptors.
    child = psutil.Process(script.get("os.fork() or time.sleep(600)"))
    try:
        script.process.kill()
        wait_until(lambda: not living(processes))
        assert machine.script().get("announced('train')") is None
    finally:
        child.kill()
    assert [path.name for path in machine.tmp.rglob("*")] == [f"raydata-feed-{os.getuid()}"]


@pytest.mark.parametrize("ending", ["killed", pytest.param("released", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_cluster_stays_until_the_last_process_has_left_it(machine, ending):
    """Ray ends, without a word, any process that touches an object store that has gone."""
    creator, trainer = machine.script(), machine.script()
    creator.run("held = attach()")
    trainer.run(f"held = attach({creator.get('held.address')!r}); import ray")
    processes = creator.descendants()
    if ending == "killed":
        creator.process.kill()
    else:
        creator.run("held.release()")
    assert trainer.get("{len(ray.get(ray.put(bytes(1 << 20)))) for _ in range(500)}") == {1 << 20}
    trainer.run("held.release()")
    wait_until(lambda: not living(processes))
    assert trainer.end() == 0


def test_the_suites_cluster_imports_from_tests(ray_cluster):
    import ray

    attachment = attach(start=False)
    assert attachment.address == ray_cluster
    attachment.release()
    assert ray.get(ray.remote(lambda: __import__("test_embedded_ray").SCRIPT).remote()) == SCRIPT


def test_a_loader_from_another_cluster_names_both(ray_cluster):
    with contextlib.closing(RayLink("127.0.0.1:1", "elsewhere", "")) as link:
        assert link.call(Calls.spec).exception().args[0].endswith(f"{ray_cluster}. Use one cluster for both")


@pytest.fixture
def board(machine, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(machine.tmp))
    return machine.tmp / f"raydata-feed-{os.getuid()}"


@pytest.mark.parametrize("name", ["train", "", "../a b/*", "x" * 5000, "é\0\udcff"], ids=range(5))
def test_any_text_is_a_name(board, name):
    withdraw = announce(name, "127.0.0.1:1")
    assert (announced(name), announced(name + "2")) == ("127.0.0.1:1", None)
    withdraw()
    withdraw()
    assert announced(name) is None
    assert list(board.iterdir()) == []


def test_jobs_that_share_a_name_are_told_apart(machine, board):
    first, second = machine.script(), machine.script()
    first.run("announce('train', '127.0.0.1:1')")
    second.run("announce('train', '127.0.0.1:2')")
    trainer = "from raydata_feed.runtimes.ray.announcements import announced; print(announced('train'))"
    for script, address in ((first, "127.0.0.1:1"), (second, "127.0.0.1:2")):
        script.run("import subprocess")
        assert script.get(f"subprocess.check_output([sys.executable, '-c', {trainer!r}], text=True)") == address + "\n"
    with pytest.raises(FeedError, match=r"Several jobs.*127.0.0.1:1.*127.0.0.1:2"):
        announced("train")


def test_a_folder_that_others_can_write_is_refused(board):
    board.mkdir()
    board.chmod(0o777)
    with pytest.raises(FeedError, match="mode 0700"):
        announced("train")
    board.rmdir()
    board.symlink_to(board.parent.parent)
    with pytest.raises(FeedError, match="mode 0700"):
        announce("train", "127.0.0.1:1")
