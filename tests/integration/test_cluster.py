"""The files in cluster/, and jobs submitted to a real cluster whose Python lacks this package."""

import contextlib
import json
import os
import re
import shlex
import site
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import venv
import zipfile
from pathlib import Path

import jsonschema
import psutil
import pytest
import ray
import yaml
from places import ROOT
from prometheus_client.parser import text_string_to_metric_families

LAUNCHER = yaml.safe_load((ROOT / "cluster" / "launcher.yaml").read_text())
RAYJOB = yaml.safe_load((ROOT / "cluster" / "rayjob.yaml").read_text())
SUBMIT = [sys.executable, ROOT / "cluster" / "submit.py"]
AWKWARD = ["two words", "it's", '"quoted"', "$HOME `id` ;*", "", "--", "--address", "naïve\\"]

# Holds a feed in mid-epoch until its figures have been read, then fails.
HELD_JOB = """
import json, os, pathlib, sys, time
import raydata_feed as rf
from raydata_feed import _native

folder = pathlib.Path(os.environ["FOLDER"])
(folder / "seen.json").write_text(json.dumps({"arguments": sys.argv[1:], "native": _native.__file__}))
def größe(row):
    return row
data = rf.range(1000).map(größe).batch(10)
with rf.Feed(data, mode="ray", name='données "a"', readers=1, epochs=1) as feed, feed.loader() as loader:
    for batch in loader.steps(30):
        pass
    while not (folder / "scraped").exists():
        time.sleep(0.1)
sys.exit(7)
"""


def test_launcher_file_fits_rays_schema():
    schema = json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(LAUNCHER, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**LAUNCHER, "auth_mode": "tokens"}, schema)


def closed(schema):
    """Kubernetes refuses fields that a schema does not name, which JSON Schema allows."""
    if "properties" in schema:
        fields = {name: closed(field) for name, field in schema["properties"].items()}
        return {**schema, "properties": fields, "additionalProperties": False}
    return {**schema, "items": closed(schema["items"])} if "items" in schema else schema


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="KUBERAY_CRD does not name KubeRay's ray.io_rayjobs.yaml")
def test_rayjob_fits_kuberays_schema():
    definition = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]
    (version,) = [one for one in definition["versions"] if f"{definition['group']}/{one['name']}" == "ray.io/v1"]
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    validator.validate(RAYJOB)
    assert not validator.is_valid({**RAYJOB, "spec": {**RAYJOB["spec"], "entryPoint": "misspelt"}})


def test_both_clusters_start_with_the_nodes_that_the_job_asks_for():
    arguments = shlex.split(RAYJOB["spec"]["entrypoint"])
    asked = dict(zip(arguments[2::2], map(json.loads, arguments[3::2]), strict=True))
    (resource,) = asked["--reader-resources"]
    cluster = RAYJOB["spec"]["rayClusterSpec"]
    head, (readers, trainers) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    (offered,) = shlex.split(readers["rayStartParams"]["resources"])  # KubeRay writes it into a shell command
    assert resource in json.loads(offered) and "resources" not in trainers["rayStartParams"]
    assert readers["minReplicas"] > 0 and trainers["minReplicas"] >= asked["--trainers"]
    assert head["rayStartParams"]["num-cpus"] == "0"
    for group in (head, readers, trainers):
        (memory,) = [one["emptyDir"] for one in group["template"]["spec"]["volumes"] if "emptyDir" in one]
        assert int(memory["sizeLimit"].removesuffix("Gi")) << 30 > int(group["rayStartParams"]["object-store-memory"])

    types = LAUNCHER["available_node_types"]
    assert [name for name, kind in types.items() if resource in kind["resources"]] == ["readers"]
    assert types["readers"]["min_workers"] > 0 and types["trainers"]["min_workers"] >= asked["--trainers"]
    assert types["head"]["resources"]["CPU"] == 0
    assert LAUNCHER["auth_mode"] == cluster["authOptions"]["mode"] == "token"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def get(url):
    """The page's text, or None while it is not served."""
    token = (Path.home() / ".ray" / "auth_token").read_text()
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), opener.open(request, timeout=20) as reply:
        return reply.read().decode()


def wait_for(look, process, log):
    deadline = time.monotonic() + 100
    while not (found := look()):
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.2)
    return found


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        for child in [process, *children]:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait()


def python_without_the_package(folder):
    """An environment of links to all else that is installed here, so it needs no download."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for place in site.getsitepackages():
        for entry in Path(place).glob("*"):
            if "raydata_feed" not in entry.name and not (packages / entry.name).exists():
                (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def cluster():
    """The URLs of the dashboard and the metrics of a `ray start --head`."""
    with tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        python = python_without_the_package(folder / "env")
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {
            "PATH": f"{python.parent}{os.pathsep}{os.defpath}",
            "RAY_TMPDIR": name,
            "RAY_AUTH_MODE": "token",
            "RAY_metrics_report_interval_ms": "1000",
        }
        lacking = subprocess.run([python, "-c", "import raydata_feed"], env=environment, cwd=name, capture_output=True)
        assert b"No module named 'raydata_feed'" in lacking.stderr

        kinds = ["", "dashboard-", "metrics-export-", "dashboard-agent-listen-", "ray-client-server-"]
        ports = free_ports(len(kinds))
        command = [python, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=2"]
        command += [f"--{kind}port={port}" for kind, port in zip(kinds, ports, strict=True)]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--object-store-memory=200000000"]
        command += ['--resources={"feed_reader": 1}']
        dashboard, metrics = (f"http://127.0.0.1:{port}" for port in ports[1:3])
        with running(command, folder / "log", env=environment, cwd=name) as head:
            wait_for(lambda: get(f"{dashboard}/api/version") and get(metrics), head, folder / "log")
            yield dashboard, metrics


@pytest.mark.slow
def test_job_trains_to_the_end_from_the_checkout(cluster):
    job = ["python", "examples/job.py", "--epochs", "2", "--reader-resources", '{"feed_reader": 1}']
    command = [*SUBMIT, "--address", cluster[0], "--", *job]
    quick_build = os.environ | {"CFLAGS": "-g0"}  # debug information takes a good part of the compiler's time
    result = subprocess.run(command, cwd=ROOT, env=quick_build, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    epochs = re.findall(r"epoch (\d): (\d+) rows, accuracy (\S+)", result.stdout)
    assert [epoch[:2] for epoch in epochs] == [("0", "20000"), ("1", "20000")]
    assert float(epochs[-1][2]) > 0.97


def samples(url):
    families = text_string_to_metric_families(get(url) or "")
    return [sample for family in families if family.name.startswith("ray_raydata_feed_") for sample in family.samples]


def figures(url, feed):
    return {one.name.removeprefix("ray_raydata_feed_"): one for one in samples(url) if one.labels["feed"] == feed}


@pytest.mark.slow
def test_arguments_metrics_and_exit_status_of_a_job(cluster, tmp_path):
    work, wheel, log = tmp_path / "my work", tmp_path / "a.whl", tmp_path / "log"
    work.mkdir()
    (work / "held job.py").write_text(HELD_JOB, encoding="utf-8")
    with zipfile.ZipFile(wheel, "w") as archive:
        for path in [*ROOT.glob("raydata_feed/**/*.py"), *ROOT.glob("raydata_feed/*.so")]:
            archive.write(path, path.relative_to(ROOT))
    options = ["--address", cluster[0], "--working-dir", work, "--wheel", wheel, "--env", f"FOLDER={tmp_path}"]
    documented = set(re.findall(r"`ray_raydata_feed_(\w+)`", (ROOT / "docs" / "cluster.md").read_text()))

    def settled():
        found = figures(cluster[1], r'donn\xe9es "a"')
        return set(found) >= documented and found["rows_delivered"].value == 300 and found

    with running([*SUBMIT, *options, "--", "python", "held job.py", *AWKWARD], log) as job:
        found = wait_for(settled, job, log)
        stages = {sample.labels.get("stage") for sample in samples(cluster[1])}
        (tmp_path / "scraped").touch()
        assert job.wait() == 7, log.read_text()
    assert set(found) == documented
    assert found["readers"].value == 1 and 0 < found["prefetch_bytes"].value <= 128 << 20
    assert found["waiting_share"].labels["rank"] == "0"
    assert r"map(gr\xf6\xdfe)" in stages
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["arguments"] == AWKWARD
    assert "py_modules" in seen["native"]


def refusal(*options, **variables):
    command = [*SUBMIT, *options, "--", "true"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


@pytest.mark.slow
def test_wrong_token_is_named(cluster):
    assert "token is invalid" in refusal("--address", cluster[0], RAY_AUTH_TOKEN="wrong")


def test_bad_options_are_refused_with_their_cause(tmp_path):
    address = ["--address", f"http://127.0.0.1:{free_ports(1)[0]}"]
    assert "no Ray dashboard answers" in refusal(*address)
    assert "URL of Ray's dashboard" in refusal("--address", address[1].removeprefix("http://"))
    assert "is not a folder" in refusal(*address, "--working-dir", tmp_path / "absent")
    assert "NAME=VALUE" in refusal(*address, "--env", "NAME")
    assert "cannot be read as a wheel" in refusal(*address, "--wheel", tmp_path / "absent.whl")
    for member, cause in [("__init__.py", "lacks the compiled module"), ("_native.abi3.so", "not for Linux")]:
        with zipfile.ZipFile(tmp_path / "a.whl", "w") as archive:
            archive.writestr(f"raydata_feed/{member}", "")
        assert cause in refusal(*address, "--wheel", tmp_path / "a.whl")
