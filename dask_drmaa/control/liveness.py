"""Track which workers are alive: tell their jobs when they connect, disconnect or freeze.

A worker also misses heartbeats while a task holds the GIL, and all seem to while our own process is
suspended. So a worker counts as frozen only if its nanny or the batch system agrees.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

import distributed
from distributed import SchedulerPlugin
from distributed.metrics import time
from distributed.scheduler import TaskState, WorkerState

from ..config.job import JobSpec
from ..dask_ext import retirement
from ..dask_ext.nanny import worker_is_stopped
from ..dask_ext.retirement import stop_assigning
from ..dask_ext.scheduler import NO_ANSWER, Scheduler, run_on
from ..state import workers
from ..state.cluster import ClusterState
from ..state.job_set import JobSet
from ..state.jobs import Job
from ..utils import background, units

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


#: A worker is silent after this long without a heartbeat. A shorter suspension is waited out.
SILENT_SECONDS = 15
#: How long a nanny gets to answer. It is asked twice, since our own process may be the slow one.
NANNY_SECONDS = 8
_STIMULUS = "drmaa-frozen"


class FrozenJobs:
    """Examines workers that miss their heartbeats, and replaces the jobs of frozen ones."""

    def __init__(
        self,
        scheduler: Scheduler,
        state: ClusterState,
        stalls: StallDetector,
        is_stored: Callable[[TaskState], bool],
    ) -> None:
        self._scheduler, self._state, self._stalls = scheduler, state, stalls
        self._is_stored = is_stored
        #: By worker address: since when it has been taken for frozen.
        self._since: dict[str, float] = {}
        self._connections = asyncio.Semaphore(64)

    async def run(self) -> None:
        self._since = {at: since for at, since in self._since.items() if self._is_silent(at)}
        jobs = [
            (job_set, job)
            for job_set in self._state.sets
            for job in job_set.jobs.values()
            if job.addresses
        ]
        for _, job in jobs:
            job.frozen = not self._since.keys().isdisjoint(job.addresses)
        silent = [(*pair, at) for pair in jobs for at in pair[1].addresses if self._is_silent(at)]
        await asyncio.gather(*(self._examine(*entry) for entry in silent))

    def _is_silent(self, address: str) -> bool:
        self._stalls.discount_stall()
        worker = self._scheduler.workers.get(address)
        return worker is not None and time() > worker.last_seen + SILENT_SECONDS

    async def _examine(self, job_set: JobSet, job: Job, address: str) -> None:
        """Give up a silent worker if it is frozen, unless it has data that cannot be recomputed."""
        worker = self._scheduler.workers[address]
        if address not in self._since:
            stopped = job.suspended or await self._has_stopped(job, worker)
            if not (stopped and self._is_silent(address)):
                return
            self._since[address] = monotonic()
            workers.suspended_or_frozen(job_set, job, monotonic(), host_of(worker))
            self._move_work_away(worker)

        patience, what = job_set.spec.retry_timeout, "suspended" if job.suspended else "frozen"
        whole = job.suspended or job.array.nodes == 1
        who = f"Job {job.job_id}" if whole else f"The node {host_of(worker)} of job {job.job_id}"
        text = f"{who} is {what}, so its work goes to other workers."
        kept = _irreplaceable(self._scheduler, worker, self._is_stored)
        if kept and monotonic() < self._since[address] + patience:
            # Dask would give up on it after its own worker-ttl.
            worker.last_seen = max(worker.last_seen, time() - 2 * SILENT_SECONDS)
            text += (
                " It alone has results that cannot be computed again. Whatever "
                f"needs them waits for it, for up to {units.hms(patience)} (retry_timeout=)."
            )
        else:
            await self._scheduler.remove_worker(address, stimulus_id=_STIMULUS, expected=True)
        self._state.events.warn(text, topic=(who, _STIMULUS))

    async def _has_stopped(self, job: Job, worker: WorkerState) -> bool:
        """Return whether the worker's nanny says that it is stopped, or does not answer either."""
        if not worker.nanny:
            if time() > worker.last_seen + 3 * SILENT_SECONDS:
                self._state.events.warn(
                    f"Job {job.job_id} has gone silent. Without a nanny, there is no telling "
                    "whether it is frozen or a task holds the GIL.",
                    condition=lambda: self._is_silent(worker.address),
                )
            return False
        async with self._connections:
            for _ in range(2):
                with contextlib.suppress(*NO_ANSWER):
                    return bool(
                        await run_on(
                            self._scheduler, worker.nanny, worker_is_stopped, NANNY_SECONDS
                        )
                    )
        return True

    def _move_work_away(self, worker: WorkerState) -> None:
        """Reschedule the worker's tasks, and take all results that can be had without it."""
        scheduler = self._scheduler
        stop_assigning(scheduler, worker)
        again = set(worker.has_what) - _irreplaceable(scheduler, worker, self._is_stored)
        copied = {task for task in again if len(task.who_has or ()) > 1 or self._is_stored(task)}
        running = [task.key for task in worker.processing]
        # First the tasks, since a worker refuses to drop the inputs of one that it runs.
        scheduler.transitions(dict.fromkeys(running, "released"), _STIMULUS)
        retirement.drop_copies(scheduler, worker, copied.intersection(worker.has_what))
        lost = [task.key for task in again - copied]
        scheduler.transitions(dict.fromkeys(lost, "released"), _STIMULUS)
        # Whoever is fetching from it would wait for as long as it is frozen.
        scheduler.rpc.remove(worker.address)
        for other in scheduler.workers.keys() - {worker.address}:
            message = {"op": "remove-worker", "worker": worker.address, "stimulus_id": _STIMULUS}
            scheduler.worker_send(other, message)


def _irreplaceable(
    scheduler: Scheduler, worker: WorkerState, is_stored: Callable[[TaskState], bool]
) -> set[TaskState]:
    """Return the worker's results that are not stored, and cannot be recomputed.

    Those are scattered data and actors, and results whose inputs of that kind have been released.
    """
    safe: set[TaskState] = set()

    def can_be_recomputed(result: TaskState) -> bool:
        seen, stack = {result}, [result]
        while stack:
            task = stack.pop()
            if (
                task in safe
                or is_stored(task)
                or not scheduler.running.isdisjoint(task.who_has or ())
            ):
                continue
            if not task.run_spec or task.has_lost_dependencies or task.actor:
                return False
            stack += task.dependencies - seen
            seen |= task.dependencies
        safe.update(seen)
        return True

    return {task for task in worker.has_what if not can_be_recomputed(task)}
