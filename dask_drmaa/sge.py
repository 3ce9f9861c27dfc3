"""A cluster for Grid Engine, whose adaptive mode sizes jobs for tasks that need much memory."""

from __future__ import annotations

from typing import Any

from . import compat
from .cluster import DRMAACluster
from .kinds import Needs
from .scaling import WorkerPool


class SGECluster(DRMAACluster):
    """A ``DRMAACluster`` for Grid Engine.

    Under ``adapt()``, a task with ``resources={"memory": bytes}`` that no pool can serve gets a
    job that is large enough.
    """

    _fixed = {"backend": "drmaa", "dialect": "gridengine"}

    def start_workers(self, n: int = 1, *legacy: Any, **overrides: Any) -> Any:
        return super().start_workers(n, **compat.sge_overrides(legacy, overrides))

    def _provide_for(self, every_need: set[Needs], group: WorkerPool) -> None:
        if group is not self._main:
            return
        for needs in sorted(every_need, key=lambda needs: -dict(needs).get("memory", 0)):
            memory = dict(needs).get("memory")
            pools = [pool for each in self._groups.values() if each.adapts for pool in each.pools]
            if not memory or any(pool.kind.slots(needs) for pool in pools):
                continue
            # Half is for the tasks' working memory, and half for the results that Dask keeps.
            total = max(4 * memory, group.kind.options.memory or 0, 2**30)
            resources = group.kind.options.worker_resources
            overrides = {"memory": total, "processes": 1, "resources": resources}
            kind = group.kind.changed(compat.sge_overrides((), overrides))
            if kind.slots(needs):
                self._fleet.add(kind)
