"""Every workload and measure, by name."""

from benchmarks import arrays, packing, tokenizing
from benchmarks.cifar import CIFAR
from benchmarks.clicks import CLICKS, CLICKS_GZIP
from benchmarks.documents import CHAT, CHAT_MAP, JSONL, PARQUET_TEXT
from benchmarks.flat_tokens import FLAT_TOKENS
from benchmarks.folder import FOLDER
from benchmarks.jpeg import JPEG
from benchmarks.mapping import MAP
from benchmarks.measures import control_bytes, features, resume, scaling, shuffle_quality, trainer_cost, trainer_share
from benchmarks.png import PNG
from benchmarks.python import PYTHON
from benchmarks.tables import CSV, PARQUET
from benchmarks.tar_samples import WEBDATASET
from benchmarks.tokens import TOKENS

WORKLOADS = {workload.name: workload for workload in [CLICKS, TOKENS, CSV, PARQUET, CIFAR, JPEG, CLICKS_GZIP]}
WORKLOADS |= {workload.name: workload for workload in [MAP, JSONL, CHAT, CHAT_MAP, PARQUET_TEXT]}
WORKLOADS |= {workload.name: workload for workload in [PYTHON, PNG, FLAT_TOKENS, WEBDATASET, FOLDER]}
WORKLOADS |= {workload.name: workload for workload in arrays.WORKLOADS}
MEASURES = {
    "trainer-share": trainer_share.measure,
    "trainer-cost": trainer_cost.measure,
    "shuffle-quality": shuffle_quality.measure,
    "resume": resume.measure,
    "scaling": scaling.measure,
    "packing": packing.measure,
    "tokenize": tokenizing.measure,
    "features": features.measure,
    "control-bytes": control_bytes.measure,
}
