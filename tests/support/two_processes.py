"""Runs a script twice at once for `jax_jobs.join`, with none of the variables that a launcher sets."""

import os
import socket
import subprocess
import sys

with socket.create_server(("127.0.0.1", 0)) as free:
    place = os.environ | {"TEST_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}"}
jobs = [subprocess.Popen([sys.executable, *sys.argv[1:]], env=place | {"TEST_PROCESS": str(rank)}) for rank in (0, 1)]
sys.exit(any([job.wait() for job in jobs]))
