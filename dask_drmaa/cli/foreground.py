"""``dask-drmaa 10`` and ``dask-drmaa demo``, whose clusters run in the command's own process."""

import asyncio
import contextlib
import logging
import math
import os
import queue
import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from distributed import Status, get_worker

from ..cluster import DRMAACluster
from ..config import defaults
from ..control.interface import Event, WarningEvent
from ..display.jobs import Changes
from ..errors import BatchSystemError
from ..utils import checks, tuning
from ..utils.output import echo

#: The demo counts the primes below this limit, in this many tasks.
_PRIME_LIMIT, _PARTS = 20_000_000, 40


def serve(keywords: dict[str, Any], workers: int | None, bounds: dict[str, Any]) -> None:
    """Run a cluster until it is interrupted. Without ``workers``, it adapts within ``bounds``."""
    settings = defaults.combine(keywords)
    path = keywords["connection_file"] = settings.get("connection_file") or "dask-drmaa.json"
    if settings.get("security") is False and "port" not in settings["scheduler_options"]:
        keywords["scheduler_options"]["port"] = 8786
    sys.path.append(os.getcwd())  # the scheduler unpickles the tasks of scripts that attach
    hide_pause_warnings()
    tuning.collect_garbage_rarely()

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
        echo(f"Scheduler at {snapshot.address}, jobs on {snapshot.site.system}")
        echo(f"Dashboard at {snapshot.dashboard_link}")
        line = f"import dask_drmaa; client = dask_drmaa.connect({checks.path(path)!r})"
        echo(f"Connect with:\n    {line}")
        _print_job_changes(cluster, events)


def _print_usage(cluster: DRMAACluster) -> None:
    if (usage := cluster.usage()).core_hours:
        echo(f"\n{usage}")


def hide_pause_warnings() -> None:
    """Keep warnings about paused submission out of the log.

    They advise calling ``scale()``, which a shell cannot do. The commands print the cause instead.
    """

    def is_shown(record: logging.LogRecord) -> bool:
        event = getattr(record, "drmaa_event", None)
        return not (event and event.is_pause)

    logging.getLogger("dask_drmaa").addFilter(is_shown)


def last_pause(events: Iterable[Event]) -> str:
    """Return why submission last paused among these events, or an empty string."""
    pauses = [event.text for event in events if isinstance(event, WarningEvent) and event.is_pause]
    return pauses[-1] if pauses else ""


def _print_job_changes(cluster: DRMAACluster, events: queue.SimpleQueue[Event]) -> None:
    """Print each change of a job until the cluster closes. Raise if it can have no more jobs."""
    changes, pause = Changes(), ""
    while cluster.status == Status.running:
        time.sleep(0.2)
        new_events = [events.get() for _ in range(events.qsize())]
        for line in changes.lines(new_events):
            echo(f"{time.strftime('%X')}  {line}")
        new_pause = last_pause(new_events)
        pause = new_pause or pause
        # The user cannot resume submission from here, so a cluster without jobs is of no more use.
        snapshot = cluster.controller.snapshot()
        if snapshot.over_budget and not cluster.workers:
            raise BatchSystemError(snapshot.over_budget)
        if pause and any(pool.paused for pool in snapshot.pools.values()) and not cluster.workers:
            raise BatchSystemError(pause)
        if new_pause:
            echo(new_pause, is_error=True)


def demo(keywords: dict[str, Any], timeout: str) -> None:
    """Count primes on two workers, and print where that ran."""
    with _demo_cluster(keywords) as cluster, cluster.get_client() as client:
        site = cluster.controller.snapshot().site
        echo(f"Starting two workers on {site.system} (backend {site.backend!r}).")
        cluster.scale(2)
        try:
            cluster.wait_for_workers(2, timeout)
        except asyncio.TimeoutError:
            echo(cluster.jobs)
            raise TimeoutError(f"The workers did not come in {timeout}. See --timeout.") from None
        edges = range(0, _PRIME_LIMIT + 1, _PRIME_LIMIT // _PARTS)
        results = client.gather(client.map(count_primes, edges[:-1], edges[1:]))
        echo(f"\nThere are {sum(count for _, count in results):,} primes below {_PRIME_LIMIT:,}.")
        for name, parts in sorted(Counter(name for name, _ in results).items()):
            echo(f"Worker {name} counted {parts} of the {_PARTS} parts.")
        echo(f"\n{cluster.jobs}")


def _demo_cluster(keywords: dict[str, Any]) -> DRMAACluster:
    """Start a cluster on the batch system, or on local processes if none can be used."""
    keywords["connection_file"] = None  # a configured one may be in use
    try:
        return DRMAACluster(**keywords)
    except BatchSystemError:
        if keywords.get("backend", "auto") != "auto":
            raise
        echo("No batch system can be used from here; `dask-drmaa doctor` says why.")
    keywords["scheduler_options"].setdefault("host", "127.0.0.1")
    return DRMAACluster(**{**keywords, "backend": "local"})


def count_primes(start: int, stop: int) -> tuple[str, int]:
    """Return the worker's name, and the number of primes from ``start`` to below ``stop``."""
    start = max(start, 2)
    is_prime = bytearray([1]) * (stop - start)
    for factor in range(2, math.isqrt(stop) + 1):
        first = max(factor * factor, math.ceil(start / factor) * factor)
        is_prime[first - start :: factor] = bytes(len(range(first, stop, factor)))
    return str(get_worker().name), sum(is_prime)
