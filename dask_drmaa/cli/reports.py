"""The commands that report on a detached cluster, whether or not its scheduler is running."""

import json
import logging
import math
import os
import textwrap
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from ..cluster import DRMAACluster, attach_without_resuming
from ..control import usage
from ..control.interface import PoolStatus, TaskCounts
from ..detached import health, records, saved
from ..detached.records import Phase
from ..display import overview, tasks
from ..display.usage import Usage
from ..utils.output import counted, echo

_WARNINGS_SHOWN = 5
_JOB_FIELDS = ("job_id", "pool", "state", "host", "exit_status", "reason", "detail", "stderr")
#: The parts of a status that a cluster has only while its scheduler runs, or once it has had tasks.
_EMPTY: dict[str, Any] = {
    "tasks": {"done": 0, "failed": 0, "running": 0, "pending": 0},
    "seconds_left": None,
    "jobs": [],
    "pools": {},
    "usage": None,
    "max_core_hours": None,
    "warnings": [],
}


def status(name: str, as_json: bool) -> None:
    """Print a cluster's tasks, size, jobs, usage and latest warnings."""
    if from_disk := _read_unless_running(name):
        report, state_lines = from_disk, [_describe_state(from_disk)]
    else:
        with _attach_quietly(name) as handle:
            report = {**status_of(handle), "failures": handle.failures()}
            state_lines = [*heading(report), "", str(handle.jobs)]
    if as_json:
        echo(json.dumps({key: report[key] for key in report if key != "failures"}, indent=2))
        return
    lines = [tasks.summary(TaskCounts(**report["tasks"], seconds_left=report["seconds_left"]))]
    if report["failures"]:
        lines += [f"To see why tasks have failed: dask-drmaa failures {name}"]
    lines += ["", *state_lines]
    if report["usage"] and report["usage"]["jobs"]:
        lines += ["", str(Usage(report["usage"]))]
    if report["warnings"]:
        lines += ["", "Latest warnings:", textwrap.indent("\n".join(report["warnings"]), "  ")]
    echo("\n".join(lines))


def failures(name: str, as_json: bool) -> None:
    """Print the failed tasks that nobody has collected."""
    if from_disk := _read_unless_running(name):
        failed = from_disk["failures"]
    else:
        with _attach_quietly(name) as handle:
            failed = handle.failures()
    if as_json:
        echo(json.dumps(failed, indent=2))
    elif failed:
        can_retry = not from_disk or from_disk["state"] not in ("ended", "stopped")
        advice = f" To retry: dask-drmaa retry {name}" if can_retry else ""
        echo(f"{tasks.failure_list(failed)}\n\n{counted(len(failed), 'task')} failed.{advice}")
    else:
        echo("No task that was published or given to fire_and_forget has failed.")


def _attach_quietly(name: str) -> DRMAACluster:
    """Attach without logging the cluster's warnings, since they are part of the report."""
    logging.getLogger("dask_drmaa").addFilter(lambda line: not hasattr(line, "drmaa_event"))
    return attach_without_resuming(name)


def _read_unless_running(name: str) -> dict[str, Any] | None:
    """Return the report of a cluster that has no scheduler to ask, or None if it has one."""
    try:
        record = health.check(records.read(name))
    except records.NoRecordError:
        if last := saved.last_report(name):
            figures = _last_usage(os.path.dirname(last["log"]), last["usage"])
            return {**_EMPTY, **last, "usage": figures, "state": "stopped"}
        raise
    if record.phase is Phase.RUNNING:
        return None
    report = saved.report(record)
    if record.ending and not report:
        raise ValueError(health.report_ending(record))
    report = {**saved.summary(record), **_EMPTY, "failures": [], **(report or {})}
    report["usage"] = _last_usage(record.log_directory, report["usage"])
    return {**report, "ending": record.ending and health.report_ending(record)}


def _last_usage(directory: str, known: dict[str, Any] | None) -> dict[str, Any] | None:
    figures = usage.latest(directory, known)
    return figures and usage.after_stop(figures)


def _describe_state(report: dict[str, Any]) -> str:
    if report["state"] == "stopped":
        ended = f"The cluster {report['name']!r} ended at {report['time']}"
        return f"{ended}, and {saved.describe(report)} were dropped. Its log is {report['log']}"
    return str(report["ending"] or next(heading(report)))


def status_of(handle: DRMAACluster) -> dict[str, Any]:
    """Return what ``status --json`` prints of a running cluster."""
    warnings, snapshot = handle.history.warnings.copy(), handle.controller.snapshot()
    *counts, seconds_left = snapshot.tasks
    return {
        **saved.summary(records.read(handle.name)),
        "tasks": dict(zip(TaskCounts._fields, counts, strict=False)),
        "seconds_left": seconds_left,
        "workers": len(handle.observed),
        "dashboard": handle.dashboard_link,
        "pools": {
            name: _pool_size(pool, handle.history.workers(name))
            for name, pool in snapshot.pools.items()
        },
        "jobs": [{key: getattr(job, key) for key in _JOB_FIELDS} for job in handle.jobs.values()],
        "usage": handle.usage().to_dict(),
        "max_core_hours": handle.max_core_hours,
        "warnings": [*warnings][-_WARNINGS_SHOWN:],
    }


def _pool_size(pool: PoolStatus, connected: int) -> dict[str, Any]:
    size: dict[str, Any] = {"wanted": pool.wanted, "adapts": pool.adapts, "idle": pool.idle}
    if bounds := pool.settings:
        maximum = bounds.maximum if bounds.maximum < math.inf else None  # JSON has no infinity
        size |= {"minimum": bounds.minimum, "maximum": maximum}
    return {**size, "description": overview.size(pool, connected)}


def heading(report: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that say where a running cluster is, and what size it has."""
    yield f"The cluster {report['name']!r} is {report['state']} in {report['scheduler']}."
    yield f"Scheduler at {report['address']}, with {counted(report['workers'], 'worker')}"
    yield f"Log at {report['log']}"
    yield f"Dashboard at {report['dashboard']}"
    dashboard = urlsplit(report["dashboard"])
    if port := dashboard.port:
        jump = "-J LOGIN_NODE " if report["job_id"] else ""
        tunnel = f"{port}:{dashboard.hostname}:{port}"
        yield f"    from your computer: ssh -N -L {tunnel} {jump}{report['host']}"
    for name, size in report["pools"].items():
        yield f"Pool {name!r}: {size['description']}"
