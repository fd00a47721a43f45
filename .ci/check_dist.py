"""Checks that the sdist and the wheel in a folder hold what users need. Run from the top of the checkout."""

import sys
import tarfile
import zipfile
from pathlib import Path


def files(*patterns):
    return {path.as_posix() for pattern in patterns for path in Path("raydata_feed").rglob(pattern)}


(sdist,) = Path(sys.argv[1]).glob("*.tar.gz")
(wheel,) = Path(sys.argv[1]).glob("*.whl")
with tarfile.open(sdist) as tar, zipfile.ZipFile(wheel) as archive:
    in_sdist = {name.partition("/")[2] for name in tar.getnames()}
    in_wheel = set(archive.namelist())

python = files("*.py") | {"raydata_feed/py.typed", "raydata_feed/_native.pyi"}
missing = [f"{sdist.name} lacks {name}" for name in sorted((python | files("*.c", "*.h")) - in_sdist)]
missing += [f"{wheel.name} lacks {name}" for name in sorted((python | {"raydata_feed/_native.abi3.so"}) - in_wheel)]
if missing:
    sys.exit("\n".join(missing))
print(f"{sdist.name} and {wheel.name} are complete")
