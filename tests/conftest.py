import compileall
import os
import secrets
import site
import tempfile
from pathlib import Path

import pytest

import raydata_feed
from raydata_feed.runtimes.ray.cluster import CLOSED_ENVIRONMENT, attach

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"


def pytest_configure(config):
    """Keeps every Ray that a test starts, in any way, on loopback, behind a token, and apart from the user's own."""
    # Where Python writes no bytecode itself, every Ray worker would compile the package again.
    compileall.compile_dir(Path(raydata_feed.__file__).parent, quiet=1)
    # Under /tmp, because Ray's socket paths must be short.
    folder = tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    home = Path(folder.name)
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, a head asks cloud metadata addresses
    (home / ".ray").mkdir(mode=0o700)
    (home / ".ray" / "auth_token").touch(mode=0o600)
    (home / ".ray" / "auth_token").write_text(secrets.token_hex(32))  # `ray start` does not make one

    for name in [name for name in os.environ if name.startswith(("RAY_", "AWS_"))]:
        del os.environ[name]
    os.environ.update(
        CLOSED_ENVIRONMENT,
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(home),
        RAY_TMPDIR=str(home),
        AWS_EC2_METADATA_DISABLED="true",
        GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
    )


@pytest.fixture(scope="session")
def ray_cluster():
    """The address of an embedded cluster that this process is attached to. Its workers can import from tests/."""
    attachment = attach()
    yield attachment.address
    attachment.release()


@pytest.fixture(params=["local", "ray"])
def mode(request):
    """Runs a test once in each mode."""
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return request.param


@pytest.fixture
def samples():
    """The folder of real public files, which is kept beside the checkout."""
    if not SAMPLES.is_dir():
        pytest.skip(f"no sample files in {SAMPLES}")
    return SAMPLES
