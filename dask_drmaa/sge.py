"""A cluster for Grid Engine, whose adaptive mode sizes jobs for tasks that need much memory."""

from typing import Any

from .cluster import DRMAACluster
from .config import hints
from .control.interface import DEFAULT_POOL


class SGECluster(DRMAACluster):
    """A ``DRMAACluster`` for Grid Engine.

    Under ``adapt()``, a task with ``resources={"memory": bytes}`` that no pool can serve gets a
    job that is large enough.
    """

    _fixed = {"backend": "drmaa", "dialect": "gridengine"}
    _fits_large_tasks = True

    def start_workers(self, n: int = 1, *legacy: Any, **overrides: Any) -> Any:
        processes = self.controller.snapshot().pools[DEFAULT_POOL].spec.processes
        return super().start_workers(n, **hints.sge_overrides(legacy, overrides, processes))
