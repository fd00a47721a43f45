#!/usr/bin/env python3
"""Runs a command on a Ray cluster through `ray job submit`, with this package shipped beside it.

    python cluster/submit.py --address http://127.0.0.1:8265 -- python examples/job.py --epochs 3

The exit status is the job's own. It is 1 for a job that was stopped or never ran, and 2 if nothing was submitted.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGE = "raydata_feed"


class Refused(Exception):
    """The job cannot be submitted."""


def build_wheel(folder: Path) -> Path:
    """Builds from a copy, so that nothing of an earlier build gets in and the checkout stays as it is."""
    source = folder / "source"
    shutil.copytree(CHECKOUT / PACKAGE, source / PACKAGE, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--disable-pip-version-check", "-w", str(folder)]
    if any(int(found.version.split(".")[0]) >= 77 for found in metadata.distributions(name="setuptools")):
        command.append("--no-build-isolation")  # nothing to download
    print("Building the wheel", file=sys.stderr)
    built = subprocess.run([*command, str(source)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if built.returncode:
        raise Refused(f"the wheel did not build. It needs pip and a C compiler; or pass --wheel.\n{built.stdout}")
    return next(folder.glob("*.whl"))


def unpack(wheel: Path, folder: Path) -> Path:
    """Returns the package's folder, which Ray knows by its content.

    Given the wheel itself, Ray would have every node download its dependencies, a second Ray among them, and would take
    a changed wheel for the last one of that name.
    """
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    except (OSError, zipfile.BadZipFile) as error:
        raise Refused(f"{wheel} cannot be read as a wheel: {error}. `make dist` builds one") from None
    modules = list(folder.glob(f"{PACKAGE}/_native*.so"))
    if not modules:
        raise Refused(f"{wheel} lacks the compiled module {PACKAGE}/_native. `make dist` builds a complete wheel")
    if not modules[0].read_bytes().startswith(b"\x7fELF"):
        raise Refused(f"{wheel.name} is not for Linux. Run `make dist` on a machine like the nodes, and pass --wheel")
    return folder / PACKAGE


def connect(address: str) -> Any:
    if not address.startswith(("http://", "https://")):
        raise Refused(f"the address {address!r} must be the URL of Ray's dashboard, such as http://127.0.0.1:8265")
    os.environ["RAY_API_SERVER_ADDRESS"] = address  # Ray prefers its variables to an address that it is given
    try:
        from ray.job_submission import JobSubmissionClient

        return JobSubmissionClient(address)
    except ImportError as error:
        raise Refused(f"{error}. Submitting needs `pip install 'ray[default]'`") from None
    except Exception as error:
        if type(error) is ConnectionError:  # a refused token is a subclass, with a good message of its own
            raise Refused(
                f"no Ray dashboard answers at {address}. Start the cluster, and forward its port with `ray dashboard` "
                "or `kubectl port-forward`"
            ) from None
        raise Refused(f"the cluster at {address} cannot be used: {error}") from None


def submit(options: argparse.Namespace, scratch: Path) -> int:
    if not options.working_dir.is_dir():
        raise Refused(f"--working-dir {options.working_dir} is not a folder")
    if wrong := [pair for pair in options.env if not all(pair.partition("=")[:2])]:
        raise Refused(f"--env {wrong[0]!r} must be NAME=VALUE")
    package = unpack(options.wheel, scratch / "wheel") if options.wheel else None
    client = connect(options.address)
    environment = {
        "working_dir": str(options.working_dir.resolve()),
        "py_modules": [str(package or unpack(build_wheel(scratch), scratch / "wheel"))],
        # In a checkout these sources, which Ray uploads without the compiled module, would be imported first.
        "excludes": [f"/{PACKAGE}/"],
        "env_vars": dict(pair.split("=", 1) for pair in options.env),
        **({"pip": options.pip} if options.pip else {}),
    }
    (scratch / "environment.json").write_text(json.dumps(environment))

    job = f"feed-job-{uuid.uuid4().hex[:12]}"
    ray = [sys.executable, "-u", "-m", "ray.scripts.scripts", "job", "submit", "--submission-id", job]
    try:
        subprocess.run([*ray, "--runtime-env", str(scratch / "environment.json"), "--", *options.command])
    except KeyboardInterrupt:
        print(f"The job may still run. To end it: ray job stop --address {options.address} {job}", file=sys.stderr)
        return 130

    # `ray job submit` itself exits with 1 for any failure, and with 0 for a job that was stopped.
    try:
        info = client.get_job_info(job)
    except RuntimeError:
        raise Refused("the cluster did not take the job; Ray's reason is above") from None
    except OSError:
        print(f"The connection to {options.address} was lost. The job {job} may still run.", file=sys.stderr)
        return 1
    if info.status == "SUCCEEDED":
        return 0
    print(f"The job {job} is {info.status}.", file=sys.stderr)
    code = int(info.driver_exit_code or 1)
    return code if code > 0 else 128 - code


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = os.environ.get("RAY_API_SERVER_ADDRESS") or "http://127.0.0.1:8265"
    parser.add_argument("--address", default=default, help="the URL of Ray's dashboard (default: %(default)s)")
    parser.add_argument("--working-dir", type=Path, default=Path(), help="the folder to upload and run in (default: .)")
    parser.add_argument("--wheel", type=Path, help="a wheel to ship, in place of one built from this checkout")
    parser.add_argument("--pip", action="append", default=[], metavar="PACKAGE", help="one more package for the job")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="a variable for the job")
    parser.add_argument("command", nargs="+", help="the job's command and its arguments, after --")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="raydata-feed-") as scratch:
        try:
            return submit(options, Path(scratch))
        except Refused as error:
            print(f"{parser.prog}: {error}", file=sys.stderr)
            return 2


if __name__ == "__main__":
    sys.exit(main())
