"""The software configuration that a run's timings depend on."""

import importlib.metadata
import platform
from typing import Any

import llvmlite.binding
import threadpoolctl

import fastlin
from benchmarks import r_process
from benchmarks.jobs import JOBS
from fastlin.parallel import threads

_CORE_MODULES = "numba", "numpy", "scipy", "sklearn", "pandas", "polars", "pyarrow"
_INSTRUCTION_SETS = {"avx512f": "AVX-512", "avx2": "AVX2", "neon": "NEON"}


def describe_setup() -> dict[str, Any]:
    """Return the threads, the instruction set, the BLAS, and the version of each library."""
    blas = {
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture')} kernels)"
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    }
    features = llvmlite.binding.get_host_cpu_features()
    supported = (name for feature, name in _INSTRUCTION_SETS.items() if features.get(feature))
    return {
        "threads": threads.count_threads(),
        "instruction_set": next(supported, platform.machine()),
        "blas": sorted(blas),
        "versions": _read_versions(),
    }


def _read_versions() -> dict[str, str]:
    versions = {"Python": platform.python_version(), "fastlin": fastlin.__version__}
    distributions = importlib.metadata.packages_distributions()
    required = [entry.requires for job in JOBS for entry in job.entries if entry.is_installed]
    for module in dict.fromkeys([*_CORE_MODULES, *required]):
        if module.startswith("R:"):
            versions[f"{module[2:]} (R)"] = r_process.read_versions()[module[2:]]
        for name in distributions.get(module, []):
            versions[name] = importlib.metadata.version(name)
    return versions
