from pathlib import Path

import pytest

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"


@pytest.fixture
def samples():
    """The folder of real public files, which is kept beside the checkout."""
    if not SAMPLES.is_dir():
        pytest.skip(f"no sample files in {SAMPLES}")
    return SAMPLES
