"""The commands that start, show, scale and stop a detached cluster."""

import json
import logging
import math
import os
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from .. import adaptive
from ..cluster import DRMAACluster
from ..config import defaults
from ..control import usage
from ..control.interface import DEFAULT_POOL, Event, PoolStatus, State
from ..detached import health, launch, records, stopping
from ..display import overview
from ..display.usage import Usage
from ..errors import BatchSystemError, suggestion
from .foreground import hide_pause_warnings, last_pause

#: How long ``start`` and ``scale`` wait for the submission, and for warnings such as that results
#: will be lost.
_SHORTEST_WAIT, _LONGEST_WAIT = 1, 10
_WARNINGS_SHOWN = 5
_JOB_FIELDS = ("job_id", "pool", "state", "host", "exit_status", "reason", "detail", "stderr")


def start(name: str, keywords: dict[str, Any], workers: int | None, bounds: dict[str, Any]) -> None:
    """Start a detached cluster unless it is running, set its size, and print how to attach."""
    sys.path.append(os.getcwd())  # the scheduler unpickles the tasks of scripts that attach
    hide_pause_warnings()
    # The keywords are spelt as in Python, so that detached() with the same ones attaches.
    keywords = {key: value for key, value in keywords.items() if value != {}}
    if given := keywords.get("scheduler_job"):
        keywords["scheduler_job"] = {key.replace("-", "_"): value for key, value in given.items()}
    options, job = defaults.parse({**keywords, "name": records.checked(name)})
    # The size is part of the launch, as this command may be gone when the scheduler's job starts.
    size = adaptive.settings_for(bounds) if bounds else workers
    is_new = launch.ensure(options, job, keywords, size).token == options.token
    with DRMAACluster.from_name(name) as handle:
        try:
            if size is not None:
                _resize(handle, DEFAULT_POOL, workers, bounds)
        except BatchSystemError:
            if is_new:  # its keywords cannot be corrected, so it is of no use
                handle.shutdown()
            raise
        print(*_heading(_status_of(handle)), sep="\n")
    line = f"import dask_drmaa; cluster = dask_drmaa.DRMAACluster.from_name({name!r})"
    print(f"Attach with:\n    {line}")


def scale(
    name: str,
    workers: int | None,
    bounds: dict[str, Any],
    pool: str = DEFAULT_POOL,
    max_core_hours: Any = None,
) -> None:
    """Set a pool's size or bounds, the cluster's limit on spending, or both."""
    hide_pause_warnings()
    with DRMAACluster.from_name(name) as handle:
        if pool not in handle.pools:
            raise ValueError(f"There is no pool {pool!r}. {suggestion(pool, handle.pools)}")
        if max_core_hours is not None:
            handle.max_core_hours = max_core_hours
        if workers is not None or bounds:
            _resize(handle, pool, workers, bounds)


def _resize(handle: DRMAACluster, pool: str, workers: int | None, bounds: dict[str, Any]) -> None:
    """Scale a pool or let it adapt, and raise if the batch system refuses the jobs."""
    events: list[Event] = []
    handle.controller.subscribe(events.append)
    if workers is None:
        handle.pools[pool].adapt(**bounds)
    else:
        handle.pools[pool].scale(workers)
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _LONGEST_WAIT:
        if pause := last_pause(events):
            raise BatchSystemError(pause)
        draining = any(job.state is State.DRAINING for job in handle.pools[pool].workers.values())
        unsubmitted = handle.controller.snapshot().pools[pool].unsubmitted
        if waited > _SHORTEST_WAIT and not (draining or unsubmitted):
            return
        time.sleep(0.05)


def status(name: str, as_json: bool) -> None:
    """Print a cluster's size, jobs, usage and latest warnings."""
    record = health.check(records.read(name))
    if record.ending:
        raise ValueError(health.report_ending(record))
    if record.phase is not records.Phase.RUNNING:
        report = record.summary()
        report.update(jobs=[], pools={}, usage=None, max_core_hours=None, warnings=[])
        print(json.dumps(report, indent=2) if as_json else next(_heading(report)))
        return
    # The cluster's warnings are part of the report, so they are not logged as well.
    logging.getLogger("dask_drmaa").addFilter(lambda line: not hasattr(line, "drmaa_event"))
    with DRMAACluster.from_name(name) as handle:
        report, table = _status_of(handle), handle.jobs
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print(*_heading(report), "", table, sep="\n")
    if report["usage"]["jobs"]:
        print(f"\n{Usage(report['usage'])}")
    if report["warnings"]:
        print("\nLatest warnings:", textwrap.indent("\n".join(report["warnings"]), "  "), sep="\n")


def _status_of(handle: DRMAACluster) -> dict[str, Any]:
    """Return what ``status --json`` prints of a running cluster."""
    warnings, pools = handle.history.warnings.copy(), handle.controller.snapshot().pools
    return {
        **records.read(handle.name).summary(),
        "workers": len(handle.observed),
        "dashboard": handle.dashboard_link,
        "pools": {name: _pool_size(pool) for name, pool in pools.items()},
        "jobs": [{key: getattr(job, key) for key in _JOB_FIELDS} for job in handle.jobs.values()],
        "usage": handle.usage().to_dict(),
        "max_core_hours": handle.max_core_hours,
        "warnings": [*warnings][-_WARNINGS_SHOWN:],
    }


def _pool_size(pool: PoolStatus) -> dict[str, Any]:
    size: dict[str, Any] = {"wanted": pool.wanted, "adapts": pool.adapts, "idle": pool.idle}
    if bounds := pool.settings:
        maximum = bounds.maximum if bounds.maximum < math.inf else None  # JSON has no infinity
        size |= {"minimum": bounds.minimum, "maximum": maximum}
    return {**size, "description": overview.size(pool)}


def _heading(report: dict[str, Any]) -> Iterator[str]:
    """Yield the first lines of a status. Only the very first needs no running cluster."""
    yield f"The cluster {report['name']!r} is {report['state']} in {report['scheduler']}."
    yield f"Scheduler at {report['address']}, with {report['workers']} worker(s)"
    yield f"Log at {report['log']}"
    yield f"Dashboard at {report['dashboard']}"
    dashboard = urlsplit(report["dashboard"])
    if port := dashboard.port:
        jump = "-J LOGIN_NODE " if report["job_id"] else ""
        tunnel = f"{port}:{dashboard.hostname}:{port}"
        yield f"    from your computer: ssh -N -L {tunnel} {jump}{report['host']}"
    for name, size in report["pools"].items():
        yield f"Pool {name!r} {size['description']}"


def stop(name: str) -> None:
    """End a cluster, or clear what is left of one, and print its usage."""
    try:
        record = health.check(records.read(name))
    except records.DamagedRecordError:
        _clear_damaged(name)
        return
    stopping.stop(record)
    if record.ending:
        print(health.report_ending(record))
    log = f" Its log stays in {record.log}" if os.path.exists(record.log) else ""
    print(f"The cluster {name!r} is gone, and none of its jobs is left.{log}")
    if saved := usage.read(record.log_directory):
        print(f"\n{Usage(saved)}")


def _clear_damaged(name: str) -> None:
    """Cancel the jobs that can be found without an intact record, and free the name."""
    for record in stopping.salvage(name):
        try:
            print(stopping.kill(record, "Its record was damaged.").ending)
        except BatchSystemError as error:
            print(error)
    records.clear(name)
    print(f"The damaged record of {name!r} is cleared. Look in the queue for any jobs it has left.")
