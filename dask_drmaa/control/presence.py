"""Tell the job sets when the workers of their jobs connect and disconnect."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

import distributed
from distributed import SchedulerPlugin
from distributed.scheduler import WorkerState

from ..dask_ext import retirement
from ..dask_ext.scheduler import NO_ANSWER, Scheduler
from ..state import workers
from ..state.cluster import ClusterState
from ..state.jobs import Job

_NANNY_SECONDS = 5


def job_of(worker: WorkerState, state: ClusterState) -> Job | None:
    """Return the live job that a worker is in, or None for a worker from elsewhere."""
    found = state.find(worker.extra.get("job_id", worker.name))
    return found[1] if found else None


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
        if found := self._state.find(worker.extra.get("job_id", worker.name)):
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
            check = asyncio.ensure_future(self._look_for_restart(job, nanny, host))
            self._checks.add(check)
            check.add_done_callback(self._checks.discard)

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
            await asyncio.wait_for(self._scheduler.rpc(address).identity(), _NANNY_SECONDS)
        except NO_ANSWER:
            return False
        return True

    def forget_all(self) -> None:
        """Treat all workers as removed. A closing scheduler does not report each of them."""
        for check in self._checks:
            check.cancel()
        for address in list(self._job_ids):
            self.remove_worker(self._scheduler, address)
