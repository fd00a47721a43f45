"""Builds a copy of the package with AddressSanitizer and UBSan, and runs the fuzzer on it. Needs Linux and GCC."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
FOLDER = ROOT / "build" / "fuzz"
FLAGS = "-g -fno-omit-frame-pointer -fno-wrapv -fsanitize=address,undefined -fno-sanitize-recover=all"


def library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def main():
    copy, case = FOLDER / "lib", FOLDER / "case"
    shutil.rmtree(FOLDER, ignore_errors=True)
    case.mkdir(parents=True)
    build = [sys.executable, "setup.py", "-q", "build", "--build-base", FOLDER, "--build-lib", copy]
    subprocess.run(build, cwd=ROOT, env=os.environ | {"CC": "gcc", "CFLAGS": FLAGS, "LDFLAGS": FLAGS}, check=True)
    environment = {
        # AddressSanitizer must find the C++ library at its start, or Arrow's first exception ends the process.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=64:malloc_context_size=4",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        # A pool would hide the end of each allocation.
        "PYTHONMALLOC": "malloc",
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        "PYTHONPATH": f"{copy}{os.pathsep}{ROOT / 'tests' / 'support'}",
    }
    command = ["nice", sys.executable, "-m", "fuzz", case, "--sanitized", copy, *sys.argv[1:]]
    status = subprocess.run(command, cwd=FOLDER, env=os.environ | environment).returncode
    if status and (case / "seed").exists():
        options = (case / "seed").read_text().strip()
        sys.exit(f"The failing input is in {case}. To repeat it:\n    python tests/support/fuzz/sanitize.py {options}")
    sys.exit(status)


if __name__ == "__main__":
    main()
