"""``dask-drmaa scale NAME N``: set the size of a detached cluster, or its bounds."""

from typing import Any

from ..cluster import DRMAACluster
from ..control.interface import DEFAULT_POOL
from ..errors import suggestion
from ..pool import Pool


def run(_keywords: object, cluster: str, pool: str = DEFAULT_POOL, **size: Any) -> int:
    with DRMAACluster.from_name(cluster) as handle:
        if pool not in handle.pools:
            raise ValueError(f"There is no pool {pool!r}. {suggestion(pool, handle.pools)}")
        resize(handle.pools[pool], **size)
    return 0


def resize(pool: Pool, workers: int | None = None, **bounds: Any) -> None:
    if workers is None:
        pool.adapt(**bounds)
    else:
        pool.scale(workers)
