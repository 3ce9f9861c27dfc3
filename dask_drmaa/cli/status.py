"""``dask-drmaa status NAME``: a detached cluster's size, jobs, usage and latest warnings."""

import json
import logging
import math
import textwrap
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from ..cluster import DRMAACluster
from ..control.history import JobRecord
from ..control.interface import PoolStatus
from ..detached import health, records
from ..display import overview
from ..display.usage import Usage
from . import list as listing

_WARNINGS = 5
_OF_A_JOB = ("job_id", "pool", "state", "host", "exit_status", "reason", "detail", "stderr")


def run(_keywords: object, cluster: str, as_json: bool) -> int:
    record = health.examined(records.read(cluster))
    if record.ending:
        raise ValueError(health.tell(record))
    if record.state != "running":
        lacking: Any = {
            "jobs": [],
            "pools": {},
            "usage": None,
            "max_core_hours": None,
            "warnings": [],
        }
        known: dict[str, Any] = {**listing.facts(record), **lacking}
        print(json.dumps(known, indent=2) if as_json else next(heading(known)))
        return 0
    logging.getLogger("dask_drmaa").addFilter(lambda line: not hasattr(line, "drmaa_event"))
    with DRMAACluster.from_name(cluster) as handle:
        known, table = facts(handle), handle.jobs
    if as_json:
        print(json.dumps(known, indent=2))
        return 0
    print(*heading(known), "", table, sep="\n")
    if known["usage"]["jobs"]:
        print(f"\n{Usage(known['usage'])}")
    if known["warnings"]:
        print("\nLatest warnings:", textwrap.indent("\n".join(known["warnings"]), "  "), sep="\n")
    return 0


def facts(handle: DRMAACluster) -> dict[str, Any]:
    warnings = handle.history.warnings.copy()
    return {
        **listing.facts(records.read(handle.name)),
        "workers": len(handle.observed),
        "dashboard": handle.dashboard_link,
        "pools": {name: _size(pool) for name, pool in handle.controller.snapshot().pools.items()},
        "jobs": [_job(job) for job in handle.jobs.values()],
        "usage": handle.usage().to_dict(),
        "max_core_hours": handle.max_core_hours,
        "warnings": [*warnings][-_WARNINGS:],
    }


def _size(pool: PoolStatus) -> dict[str, Any]:
    size: dict[str, Any] = {"wanted": pool.wanted, "adapts": pool.adapts, "idle": pool.idle}
    if bounds := pool.settings:
        maximum = bounds.maximum if bounds.maximum < math.inf else None  # JSON has no infinity
        size |= {"minimum": bounds.minimum, "maximum": maximum}
    return {**size, "description": overview.size(pool)}


def _job(job: JobRecord) -> dict[str, Any]:
    return {name: getattr(job, name) for name in _OF_A_JOB}


def heading(known: dict[str, Any]) -> Iterator[str]:
    yield f"The cluster {known['name']!r} is {known['state']} in {known['scheduler']}."
    yield f"Scheduler at {known['address']}, with {known['workers']} worker(s)"
    yield f"Log at {known['log']}"
    yield f"Dashboard at {known['dashboard']}"
    if port := urlsplit(known["dashboard"]).port:
        jump = "-J LOGIN_NODE " if known["job_id"] else ""
        inner = urlsplit(known["dashboard"]).hostname
        yield f"    from your computer: ssh -N -L {port}:{inner}:{port} {jump}{known['host']}"
    for name, size in known["pools"].items():
        yield f"Pool {name!r} {size['description']}"
