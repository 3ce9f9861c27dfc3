"""Track which workers are alive, and tell their jobs when they connect or disconnect."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

import distributed
from distributed import SchedulerPlugin
from distributed.metrics import time
from distributed.scheduler import WorkerState

from ..config.job import JobSpec
from ..dask_ext import retirement
from ..dask_ext.scheduler import NO_ANSWER, Scheduler
from ..state import workers
from ..state.cluster import ClusterState
from ..state.job_set import JobSet
from ..state.jobs import Job
from ..utils import background

#: How long a lost worker's nanny gets to answer, before we stop expecting a restart.
_RESTART_CHECK_SECONDS = 5


def find_job(worker: WorkerState, state: ClusterState) -> tuple[JobSet, Job] | None:
    """Return a worker's job set and live job, or None for a worker from elsewhere."""
    return state.find(worker.extra.get("job_id", worker.name))


def job_of(worker: WorkerState, state: ClusterState) -> Job | None:
    """Return the live job that a worker is in, or None for a worker from elsewhere."""
    found = find_job(worker, state)
    return found[1] if found else None


def spec_of(worker: WorkerState, state: ClusterState) -> JobSpec | None:
    """Return the description of a worker's job, or None for a worker from elsewhere."""
    found = find_job(worker, state)
    return found[0].spec if found else None


def workers_of(job: Job, scheduler: Scheduler) -> list[WorkerState]:
    """Return a job's connected workers."""
    return [scheduler.workers[address] for address in job.addresses]


def host_of(worker: WorkerState) -> str:
    """Return the batch system's name for a worker's host."""
    return str(worker.extra.get("job_host", worker.host))


class WorkerTracker(SchedulerPlugin):
    """Matches workers to their jobs, and finds out whether a lost worker is being restarted."""

    def __init__(
        self, scheduler: Scheduler, state: ClusterState, on_loss: Callable[[], None]
    ) -> None:
        self._scheduler, self._state, self._on_loss = scheduler, state, on_loss
        #: Each connected worker's job, host and nanny, by its address.
        self._job_ids: dict[str, str] = {}
        self._hosts: dict[str, str] = {}
        self._nannies: dict[str, str | None] = {}
        #: By worker address: when it connected, ahead of the answer to its submission.
        self._early: dict[str, float] = {}
        self.last_arrival = -math.inf
        self._checks: set[asyncio.Task[None]] = set()

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        self._early[worker] = self.last_arrival = monotonic()
        self._attach(scheduler.workers[worker])

    def attach_early(self) -> None:
        """Match the workers that connected before their submission was answered."""
        for address in list(self._early):
            self._attach(self._scheduler.workers[address])

    def _attach(self, worker: WorkerState) -> None:
        if found := find_job(worker, self._state):
            job_set, job = found
            now = monotonic()
            age = worker.extra.get("job_age", 0) + now - self._early.pop(worker.address)
            self._job_ids[worker.address], worker.extra["pool"] = job.job_id, job.array.pool
            self._nannies[worker.address] = worker.nanny
            host = self._hosts[worker.address] = host_of(worker)
            workers.connected(
                job_set, job, worker.address, host, age, now, worker.extra.get("job_node", 0)
            )

    def remove_worker(
        self, scheduler: distributed.Scheduler, worker: str, *, stimulus_id: str = "", **_: Any
    ) -> None:
        self._early.pop(worker, None)
        job_id, nanny = self._job_ids.pop(worker, ""), self._nannies.pop(worker, None)
        host = self._hosts.pop(worker, "")
        if not (found := self._state.find(job_id)):
            return
        job_set, job = found
        retired = stimulus_id.startswith(retirement.STIMULUS)  # on purpose, so it is not replaced
        if retired and job.addresses == (worker,):
            job_set.stop([job], monotonic())
        workers.disconnected(job_set, job, worker, monotonic())
        self._on_loss()
        if job.reason is None and not retired:
            background.start(self._look_for_restart(job, nanny, host), self._checks)

    async def _look_for_restart(self, job: Job, nanny: str | None, host: str) -> None:
        """Ask a lost worker's nanny until the worker is back, or the nanny has gone too.

        A batch system can take minutes to notice a dead node, but a live nanny answers at once.
        """
        while nanny and await self._answers(nanny):
            if found := self._state.find(job.job_id):
                workers.restarting(found[0], job)
            await asyncio.sleep(1)
            if job.reason or nanny in self._nannies.values():
                return
        if job.addresses:
            await asyncio.sleep(workers.SILENCE_SECONDS)  # its other workers may be about to follow
        if found := self._state.find(job.job_id):
            workers.nanny_unreachable(found[0], job, monotonic(), host)

    async def _answers(self, address: str) -> bool:
        try:
            await asyncio.wait_for(self._scheduler.rpc(address).identity(), _RESTART_CHECK_SECONDS)
        except NO_ANSWER:
            return False
        return True

    def forget_all(self) -> None:
        """Treat all workers as removed. A closing scheduler does not report each of them."""
        for check in self._checks:
            check.cancel()
        for address in list(self._job_ids):
            self.remove_worker(self._scheduler, address)


#: ``discount_stall`` is called several times a second, so a longer gap is a stall.
_STALL_SECONDS = 2


class StallDetector:
    """Keeps workers and jobs from being blamed for time in which this process did not run.

    That happens after Ctrl-Z, on a login node that swaps, or while another thread holds the GIL.
    """

    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, state
        self._ran_at = monotonic()

    def discount_stall(self) -> None:
        """Extend every deadline by the time for which this process did not run.

        Call it before deciding that a worker is silent. After a stall, timers run before the
        waiting heartbeats are read.
        """
        before, self._ran_at = self._ran_at, monotonic()
        if (seconds := self._ran_at - before) > _STALL_SECONDS:
            for worker in self._scheduler.workers.values():
                worker.last_seen = min(worker.last_seen + seconds, time())
            for job_set in self._state.sets:
                workers.scheduler_stalled(job_set, seconds, self._ran_at)
