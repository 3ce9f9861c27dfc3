"""Replace the jobs of frozen workers, and move their work without running a task twice at once.

A worker also misses heartbeats while a task holds the GIL, and all seem to while our own process is
suspended. So a worker counts as frozen only if its nanny or the batch system agrees.
"""

import asyncio
import contextlib
from collections.abc import Callable
from time import monotonic

from distributed.metrics import time
from distributed.scheduler import TaskState, WorkerState

from ..backends.jobs import State
from ..dask_ext import retirement
from ..dask_ext.nanny import worker_is_stopped
from ..dask_ext.retirement import stop_assigning
from ..dask_ext.scheduler import NO_ANSWER, Scheduler, run_on
from ..dask_ext.tasks import can_compute
from ..state import workers
from ..state.cluster import ClusterState
from ..state.job_set import JobSet
from ..state.jobs import Job, Stage
from ..utils import background, units
from .liveness import StallDetector, host_of
from .placement import Placement

#: A worker is silent after this long without a heartbeat. A shorter suspension is waited out.
SILENT_SECONDS = 15
#: How long a nanny gets to answer. It is asked twice, since our own process may be the slow one.
NANNY_SECONDS = 8
#: How long a frozen worker's tasks wait for the kill of its job, which a hung node may never do.
_KILL_SECONDS = 20
#: A job that still has workers after this long is not about to be killed.
_STAY_SECONDS = 4
_STIMULUS = "drmaa-frozen"


class FrozenJobs:
    """Examines workers that miss their heartbeats, and replaces the jobs of frozen ones."""

    def __init__(
        self,
        scheduler: Scheduler,
        state: ClusterState,
        stalls: StallDetector,
        is_stored: Callable[[TaskState], bool],
        rules: Placement,
    ) -> None:
        self._scheduler, self._state, self._stalls = scheduler, state, stalls
        self._is_stored, self._rules = is_stored, rules
        self._waits: set[asyncio.Task[None]] = set()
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
            self._rules.hold(running := list(worker.processing))
            background.start(self._release_after_kill(job, running), self._waits)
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

    async def _release_after_kill(self, job: Job, tasks: list[TaskState]) -> None:
        """Let a frozen worker's tasks start again elsewhere once its job has been killed.

        They do not wait for a job that stays for its other workers, or for its data.
        """
        began = monotonic()
        try:
            while monotonic() < began + (_STAY_SECONDS if job.addresses else _KILL_SECONDS):
                if job.state is State.ENDED or (
                    job.departure and job.departure.stage is Stage.ENDING
                ):
                    break
                await asyncio.sleep(0.1)
        finally:
            self._rules.release(tasks)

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
            if not can_compute(task):
                return False
            stack += task.dependencies - seen
            seen |= task.dependencies
        safe.update(seen)
        return True

    return {task for task in worker.has_what if not can_be_recomputed(task)}
