"""Every workload and measure, by name."""

from benchmarks import packing
from benchmarks.cifar import CIFAR
from benchmarks.clicks import CLICKS, CLICKS_GZIP
from benchmarks.jpeg import JPEG
from benchmarks.measures import control_bytes, resume, scaling, shuffle_quality, trainer_cost, trainer_share
from benchmarks.python import PYTHON
from benchmarks.tables import CSV, PARQUET
from benchmarks.tokens import TOKENS

WORKLOADS = {workload.name: workload for workload in [CLICKS, TOKENS, CSV, PARQUET, CIFAR, JPEG, CLICKS_GZIP]}
WORKLOADS |= {workload.name: workload for workload in [PYTHON]}
MEASURES = {
    "trainer-share": trainer_share.measure,
    "trainer-cost": trainer_cost.measure,
    "shuffle-quality": shuffle_quality.measure,
    "resume": resume.measure,
    "scaling": scaling.measure,
    "packing": packing.measure,
    "control-bytes": control_bytes.measure,
}
