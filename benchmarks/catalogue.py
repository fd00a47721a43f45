"""Every workload, by name."""

from benchmarks.clicks import CLICKS

WORKLOADS = {workload.name: workload for workload in [CLICKS]}
