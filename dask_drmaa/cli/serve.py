"""``dask-drmaa 10``: run a cluster until interrupted."""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import Any

from distributed import Status

from .. import config, display
from ..cluster import DRMAACluster
from ..errors import BatchSystemError
from ..jobs import Job


def run(keywords: dict[str, Any], workers: int | None = None, **bounds: str) -> int:
    settings = config.combine(keywords)
    keywords["connection_file"] = settings.get("connection_file") or "dask-drmaa.json"
    if settings.get("security") is False and "port" not in settings["scheduler_options"]:
        keywords["scheduler_options"]["port"] = 8786

    with DRMAACluster(**keywords) as cluster, contextlib.suppress(KeyboardInterrupt):
        if workers is None:
            cluster.adapt(**dict[str, Any](bounds))
        else:
            cluster.scale(workers)
        runtime = cluster._runtime
        print(f"Scheduler at {runtime.addresses.advertised}, jobs on {runtime.site.system}")
        print(f"Dashboard at {cluster.dashboard_link}")
        path = cluster._options.connection_file
        print(
            f"Connect with:\n    import dask_drmaa; client = dask_drmaa.connect({path!r})",
            flush=True,
        )
        return _follow(cluster)
    return 0


def _follow(cluster: DRMAACluster) -> int:
    shown: dict[str, str] = {}
    while cluster.status == Status.running:
        jobs = cluster.jobs
        now = {job_id: _status(job) for job_id, job in jobs.items()}
        changed = [job_id for job_id in now if now[job_id] != shown.get(job_id)]
        for status, group in itertools.groupby(changed, now.get):
            first, *others = group
            label = f"{first} to {others[-1]} ({1 + len(others)} jobs)" if others else first
            print(f"{time.strftime('%X')}  {label}  {status}", flush=True)
        shown = now
        # Nobody can resume the pool from here, so it is of no use once its jobs are gone.
        if any(pool.stuck() for pool in cluster._fleet.pools) and not cluster.workers:
            cluster._notices.muted = True
            try:
                cluster.wait_for_workers(len(cluster.plan))
            except BatchSystemError as error:  # its last line tells how to resume
                raise BatchSystemError(str(error).rpartition("\n")[0]) from None
        time.sleep(0.2)
    return 0


def _status(job: Job) -> str:
    where = f" on {job.host}" if job.host else ""
    return ": ".join(filter(None, [f"{job.state}{where}", display.note(job)]))
