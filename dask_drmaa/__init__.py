"""Run Dask on HPC batch systems."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import (
    BatchSystemError,
    LibraryLoadError,
    LibraryNotFoundError,
    SubmissionError,
    TaskTimeoutError,
    UnreachableError,
    WorkerStartError,
)

if TYPE_CHECKING:
    from .adaptive import Adaptive
    from .cluster import DRMAACluster, SGECluster
    from .dask_ext.client import connect
    from .dask_ext.runs import time_left

__version__ = "2.0.0"

__all__ = [
    "Adaptive",
    "BatchSystemError",
    "DRMAACluster",
    "LibraryLoadError",
    "LibraryNotFoundError",
    "SGECluster",
    "SubmissionError",
    "TaskTimeoutError",
    "UnreachableError",
    "WorkerStartError",
    "connect",
    "time_left",
]

# The module of each name that is imported on first use. These modules import Dask, which would slow
# down the keeper, a starting job and `--help`.
_LAZY = {
    "Adaptive": "adaptive",
    "DRMAACluster": "cluster",
    "SGECluster": "cluster",
    "connect": "dask_ext.client",
    "time_left": "dask_ext.runs",
}

if not TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any name

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with import_module(".dask_ext.internals", __name__).checking_imports():
            return getattr(import_module(f".{_LAZY[name]}", __name__), name)

    def __dir__():
        return [*__all__, "__version__"]
