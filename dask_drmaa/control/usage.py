"""A cluster's usage as plain data, and its copy in the log directory."""

import contextlib
from collections import Counter
from pathlib import Path
from time import monotonic
from typing import Any

from ..backends.jobs import Reason
from ..state import meter
from ..state.cluster import ClusterState
from ..state.pool import DEFAULT_POOL
from ..utils import report_files

_FILE, _FORMAT = "usage.json", 1


def report(state: ClusterState) -> dict[str, Any]:
    """Return the usage of the whole cluster and of each pool, with advice for next time."""
    sums = state.meter.totals(monotonic())
    pools = {
        name: {**meter.figures(sums[name]), "advice": meter.advise(pool, sums[name])}
        for name, pool in state.pools.items()
    }
    whole = meter.figures(meter.combine(sums.values()))
    whole.update(stored_results=state.meter.stored_results, stored_bytes=state.meter.stored_bytes)
    return {**whole, "advice": pools[DEFAULT_POOL]["advice"], "pools": pools}


def save(directory: Path, usage: dict[str, Any]) -> None:
    """Write usage.json. A cluster that has cost nothing leaves no file."""
    with contextlib.suppress(OSError):  # a directory that has gone or is full must stop no job
        if usage["core_hours"]:
            report_files.write(directory / _FILE, _FORMAT, usage)


def read(directory: str) -> dict[str, Any] | None:
    """Return the usage that is saved in a cluster's log directory, if it can be read."""
    return report_files.read(Path(directory, _FILE), _FORMAT)


def latest(directory: str, known: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the usage that is saved in a log directory, or ``known`` if that is more recent."""
    return max(filter(None, [read(directory), known]), key=_recency, default=None)


def after_stop(usage: dict[str, Any]) -> dict[str, Any]:
    """Return a cluster's last usage, with the jobs that were still live counted as stopped."""
    live = usage["jobs"] - sum(usage["endings"].values())
    endings = Counter(usage["endings"]) + Counter({str(Reason.STOPPED): live})
    pools = {name: after_stop(figures) for name, figures in usage.get("pools", {}).items()}
    return {**usage, "endings": dict(endings), **({"pools": pools} if pools else {})}


def _recency(usage: dict[str, Any]) -> tuple[float, ...]:
    """Return a key that is larger for a later report of the same cluster's usage."""
    return usage["jobs"], sum(usage["endings"].values()), usage["core_hours"]
