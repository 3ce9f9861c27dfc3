"""``dask-drmaa scale NAME N``: set the size of a detached cluster, or its bounds."""

import time
from typing import Any

from ..cluster import DRMAACluster
from ..control.interface import DEFAULT_POOL, Event, State, WarningEvent
from ..errors import BatchSystemError, suggestion
from .serve import hide_pause_warnings

#: How long to stay for a submission, and for warnings such as that results will be lost.
_SHORTEST_STAY, _LONGEST_STAY = 1, 10


def run(keywords: dict[str, Any], cluster: str, pool: str = DEFAULT_POOL, **size: Any) -> int:
    hide_pause_warnings()
    with DRMAACluster.from_name(cluster) as handle:
        if pool not in handle.pools:
            raise ValueError(f"There is no pool {pool!r}. {suggestion(pool, handle.pools)}")
        if "max_core_hours" in keywords:
            handle.max_core_hours = keywords["max_core_hours"]
        if size:
            resize(handle, pool, **size)
    return 0


def resize(handle: DRMAACluster, pool: str, workers: int | None = None, **bounds: Any) -> None:
    """Raises if the batch system refuses the jobs."""
    events: list[Event] = []
    handle.controller.subscribe(events.append)
    if workers is None:
        handle.pools[pool].adapt(**bounds)
    else:
        handle.pools[pool].scale(workers)
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _LONGEST_STAY:
        if causes := [it.text for it in events if isinstance(it, WarningEvent) and it.is_pause]:
            raise BatchSystemError(causes[-1])
        draining = any(job.state is State.DRAINING for job in handle.pools[pool].workers.values())
        unsubmitted = handle.controller.snapshot().pools[pool].unsubmitted
        if waited > _SHORTEST_STAY and not (draining or unsubmitted):
            return
        time.sleep(0.05)
