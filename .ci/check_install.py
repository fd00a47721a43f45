"""Runs the example in a README against the installed package, in an empty folder."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

(example,) = re.findall(r"^```python\n(.*?)^```", Path(sys.argv[1]).read_text(encoding="utf-8"), re.M | re.S)
with tempfile.TemporaryDirectory() as folder:
    subprocess.run([sys.executable, "-I", "-c", example], cwd=folder, check=True)
