"""A cluster's usage as plain data, and its copy in the log directory."""

import contextlib
import json
from pathlib import Path
from time import monotonic
from typing import Any

from distributed import SchedulerPlugin

from ..config.job import Needs
from ..dask_ext.scheduler import Scheduler
from ..dask_ext.worker import PEAK
from ..state import meter
from ..state.cluster import ClusterState
from ..state.pool import DEFAULT_POOL
from ..utils import atomic
from .backlog import needs_of
from .presence import job_of

_FILE, _FORMAT = "usage.json", 1


def report(state: ClusterState) -> dict[str, Any]:
    sums = state.meter.sums(monotonic())
    pools = {
        name: {**meter.figures(sums[name]), "advice": meter.keywords(pool, sums[name])}
        for name, pool in state.pools.items()
    }
    whole = meter.figures(meter.total(sums.values()))
    return {**whole, "advice": pools[DEFAULT_POOL]["advice"], "pools": pools}


def save(directory: Path, usage: dict[str, Any]) -> None:
    """A cluster that has cost nothing leaves no file."""
    with contextlib.suppress(OSError):  # a directory that has gone or is full must stop no job
        if usage["core_hours"]:
            text = json.dumps({"format": _FORMAT, **usage}, indent=2) + "\n"
            # Whoever may list the logs may read this, too.
            atomic.write(directory / _FILE, text.encode(), mode=directory.stat().st_mode & 0o666)


def read(directory: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError):
        saved: dict[str, Any] = json.loads(Path(directory, _FILE).read_bytes())
        if saved.pop("format", None) == _FORMAT:
            return saved
    return None


class Activity(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, state
        #: Since the last look: the pools that have run a task, and the needs of new tasks.
        self._used: set[str] = set()
        self._needs: set[Needs] = set()

    def transition(self, key: Any, start: str, finish: str, *_: Any, **details: Any) -> None:
        if start == "waiting" and finish == "processing":
            self._needs.add(needs_of(self._scheduler.tasks[key]))
        if start != "processing":
            return
        # Of a task that was interrupted or cancelled, only its last heartbeat tells.
        (pool, seconds), at_a_time = self._state.meter.tasks.pop(key, ("", 0)), 0
        if worker := self._scheduler.workers.get(details.get("worker", "")):
            steps = [it for it in details.get("startstops", ()) if it["action"] == "compute"]
            pool = worker.extra.get("pool", "")
            seconds = steps[-1]["stop"] - steps[-1]["start"] if steps else seconds
            at_a_time = min(worker.nthreads, len(worker.processing) + 1)
        if pool:
            self._used.add(pool)
            self._state.meter.note_task(pool, seconds, at_a_time)

    def log_event(self, topic: str, msg: Any) -> None:
        worker = self._scheduler.workers.get(msg["worker"]) if topic == PEAK else None
        if worker and (job := job_of(worker, self._state)):
            node = worker.extra.get("job_node", 0)
            self._state.meter.note_memory(job.job_id, node, worker.name, msg["bytes"])
            self._state.meter.note_task(job.array.pool, 0, msg["threads"])

    def look(self) -> tuple[set[str], set[Needs]]:
        """The pools that have run a task since the last look, and the needs of those that came."""
        for worker in self._scheduler.workers.values():
            if worker.processing and (pool := worker.extra.get("pool")):
                self._used.add(pool)
                at_a_time = min(worker.nthreads, len(worker.processing))
                self._state.meter.note_task(pool, 0, at_a_time)
                for task in worker.executing.keys() & worker.processing:
                    self._state.meter.tasks[task.key] = pool, worker.executing[task]
        found, self._used, self._needs = (self._used, self._needs), set(), set()
        return found
