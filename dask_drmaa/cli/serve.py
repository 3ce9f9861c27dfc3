"""``dask-drmaa 10``: run a cluster until interrupted."""

import contextlib
import logging
import os
import queue
import sys
import time
from typing import Any

from distributed import Status

from ..cluster import DRMAACluster
from ..config import defaults
from ..control.interface import Event, WarningEvent
from ..display.jobs import Changes
from ..errors import BatchSystemError
from ..utils import checks


def run(keywords: dict[str, Any], workers: int | None = None, **bounds: Any) -> int:
    settings = defaults.combine(keywords)
    path = keywords["connection_file"] = settings.get("connection_file") or "dask-drmaa.json"
    if settings.get("security") is False and "port" not in settings["scheduler_options"]:
        keywords["scheduler_options"]["port"] = 8786
    sys.path.append(os.getcwd())  # the scheduler unpickles the tasks of scripts that attach
    hide_pause_warnings()

    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        cluster = DRMAACluster(**keywords)
        stack.callback(_print_usage, cluster)
        stack.enter_context(cluster)
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        cluster.controller.subscribe(events.put)
        if workers is None:
            cluster.adapt(**bounds)
        else:
            cluster.scale(workers)
        snapshot = cluster.controller.snapshot()
        print(f"Scheduler at {snapshot.address}, jobs on {snapshot.site.system}")
        print(f"Dashboard at {snapshot.dashboard_link}")
        line = f"import dask_drmaa; client = dask_drmaa.connect({checks.path(path)!r})"
        print(f"Connect with:\n    {line}", flush=True)
        _follow(cluster, events)
    return 0


def _print_usage(cluster: DRMAACluster) -> None:
    if (usage := cluster.usage()).core_hours:
        print(f"\n{usage}", flush=True)


def hide_pause_warnings() -> None:
    """They say to call ``scale()``, which nobody can do here."""

    def is_shown(record: logging.LogRecord) -> bool:
        event = getattr(record, "drmaa_event", None)
        return not (event and event.is_pause)

    logging.getLogger("dask_drmaa").addFilter(is_shown)


def _follow(cluster: DRMAACluster, events: queue.SimpleQueue[Event]) -> None:
    changes, cause = Changes(), ""
    while cluster.status == Status.running:
        time.sleep(0.2)
        news = [events.get() for _ in range(events.qsize())]
        for line in changes.lines(news):
            print(f"{time.strftime('%X')}  {line}", flush=True)
        causes = [each.text for each in news if isinstance(each, WarningEvent) and each.is_pause]
        cause = causes[-1] if causes else cause
        # Nobody can resume submission from here, so the cluster is of no use without its jobs.
        snapshot = cluster.controller.snapshot()
        if snapshot.over_budget and not cluster.workers:
            raise BatchSystemError(snapshot.over_budget)
        paused = any(pool.paused for pool in snapshot.pools.values())
        if cause and paused and not cluster.workers:
            raise BatchSystemError(cause)
        if causes:
            print(cause, file=sys.stderr)
