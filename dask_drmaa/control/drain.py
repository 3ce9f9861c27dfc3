"""Drain a job: take its workers out of the cluster without losing their tasks or data.

Retiring a worker moves its data but interrupts its running tasks. So the workers first get no new
tasks, and are retired when they have nothing left to run.
"""

import asyncio
import math
from functools import partial
from time import monotonic

from distributed.scheduler import WorkerState

from ..backends.jobs import Reason, State
from ..dask_ext import retirement
from ..dask_ext.retirement import Retirement, unreplicated_results
from ..dask_ext.scheduler import Scheduler, shuffles_on
from ..state import walltime, workers
from ..state.cluster import ClusterState
from ..state.jobs import Job
from . import backlog
from .task_warnings import Interruptions

#: How long an explicit stop waits for tasks and data that have nowhere to go.
PATIENCE_SECONDS = 30
#: How long a surplus job keeps such data, in case the user scales up again at once.
_TAKE_BACK_SECONDS = 3
_STIMULUS = "drmaa-drain"


class Drain:
    """The drain of one job. It ends when the job has no workers left, or is wanted again."""

    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        state: ClusterState,
        interruptions: Interruptions,
        retirement: Retirement,
    ) -> None:
        self._job, self._scheduler, self._state = job, scheduler, state
        self._interruptions, self._retirement = interruptions, retirement
        self._began = monotonic()
        self._retry_at = self._began
        self._tasks_exempted = False

    @property
    def _workers(self) -> list[WorkerState]:
        return [self._scheduler.workers[address] for address in self._job.addresses]

    async def run(self) -> None:
        while self._job.reason and self._waits_for_shuffle():
            if self._job.reason is not Reason.WALLTIME and self._has_waited_long():
                self._warn("stays until its shuffle ends. close() would end it now, and then")
            await asyncio.sleep(0.25)
        while self._job.reason and self._job.addresses:
            for worker in self._workers:
                retirement.stop_assigning(self._scheduler, worker)
            # A job that is out of time loses its tasks anyway, as soon as another worker is up.
            if not self._job.frozen and not (self._out_of_time() and self._scheduler.running):
                reschedule = partial(retirement.reschedule_unstarted, self._scheduler)
                await asyncio.gather(*map(reschedule, self._workers))
            if self._job.reason and not (self._job.frozen and self._has_recipient()):
                await self._step()
            await asyncio.sleep(self._pause())
        for worker in self._workers:  # the job is wanted again
            retirement.resume_assigning(self._scheduler, worker)

    def _pause(self) -> float:
        """Return the seconds until the next step. Steps come quickly at first, and in a hurry."""
        return 0.1 if self._out_of_time() else min(1, 0.05 + (monotonic() - self._began) / 20)

    def _waits_for_shuffle(self) -> bool:
        """Return whether to let a shuffle finish first. It cannot while a worker drains."""
        in_shuffle = bool(shuffles_on(self._scheduler, self._job.addresses))
        return (
            in_shuffle and self._has_recipient() and not (self._out_of_time() or self._job.frozen)
        )

    def _keeps_actors(self) -> bool:
        """Return whether the job stays for its actors, which cannot move, and warn of them.

        A job that the user has stopped by its id does not stay.
        """
        job, actors = self._job, len(backlog.actors(self._scheduler, self._job))
        if not (actors and job.departure) or self._may_stay():
            return bool(actors)
        text = f"Job {job.job_id} has {actors} actor(s), which cannot move to another job"
        stays = job.reason is not Reason.STOPPED or (
            job.departure.surplus and self._has_recipient()
        )
        if job.reason is not Reason.WALLTIME:  # the monitor has warned of that
            shrinks = stays and job.reason is Reason.STOPPED
            next_step = "It stays until they are released." if shrinks else "They end with it."
            self._state.events.warn(f"{text}. {next_step}")
        return stays

    async def _step(self) -> None:
        """Retire the workers if they are ready. Otherwise keep the job, warn, or give up."""
        job, out_of_time = self._job, self._out_of_time()
        has_tasks = any(worker.processing for worker in self._workers)
        busy = self._keeps_actors() or has_tasks
        has_peer = bool(self._scheduler.running)
        if (out_of_time or not busy) and (has_peer or not self._count_unreplicated()):
            if monotonic() < self._retry_at:
                return
            self._interrupt()
            await self._retire()
            has_peer = bool(self._scheduler.running)
            self._retry_at = monotonic() + (1 if out_of_time else 5)
        elif out_of_time and not self._tasks_exempted:
            self._exempt_tasks_from_blame()
        if not job.addresses:
            return

        if self._may_stay():
            if not (has_tasks and has_peer) and (found := self._state.find(job.job_id)):
                found[0].cancel_departure(job)
        elif job.reason is Reason.WALLTIME:
            jobs = () if has_peer or out_of_time else self._state.jobs()
            # A worker that has just connected takes a moment more to be of use.
            coming = any(other.state in (State.STARTING, State.RUNNING) for other in jobs)
            if not (has_peer or coming):
                self._warn("is near its walltime, and no other worker is up. Unless one starts,")
        elif job.evacuate_at < math.inf and self._has_recipient():
            if not has_peer and self._count_unreplicated():
                self._warn(f"must go ({job.detail}), and no other worker is up. Unless one starts,")
        elif (has_peer and busy) or (self._has_recipient() and not has_peer):
            if self._has_waited_long():
                why = "" if has_peer else ", since other workers are paused or not yet up"
                self._warn(f"is still draining{why}. close() would end it now, and then")
        elif self._has_waited_long() or not (busy or has_peer or self._user_may_scale_up()):
            self._warn("is stopped with nowhere to hand over to, so")
            for address in job.addresses:
                await self._scheduler.remove_worker(address, stimulus_id=_STIMULUS, expected=True)

    def _interrupt(self) -> None:
        """Count the job's running work as interrupted, if the walltime is what ends it."""
        if monotonic() >= walltime.evacuation_time(self._job):
            self._interruptions.interrupt(self._job)

    def _exempt_tasks_from_blame(self) -> None:
        """Keep Dask from blaming the running tasks if the job is killed. They may yet finish."""
        self._tasks_exempted = True
        self._interrupt()
        for task in [task for worker in self._workers for task in worker.processing]:
            task.suspicious -= 1

    async def _retire(self) -> None:
        """Move the results and remove the workers, with a warning if no result moves.

        A worker tries for ever to fetch a result that cannot be pickled, and reports nothing.
        """
        workers.retiring(self._job)
        for worker in self._workers:
            retirement.end_actors(self._scheduler, worker)
        retire = self._retirement.retire(self._job.addresses, all_or_none=self._may_stay())
        retiring = asyncio.ensure_future(retire)
        try:
            left, moved_at = self._count_unreplicated(), monotonic()
            while not (await asyncio.wait([retiring], timeout=min(2, PATIENCE_SECONDS)))[0]:
                before, left = left, self._count_unreplicated()
                if left < before:
                    moved_at = monotonic()
                elif self._is_needed_again():
                    return
                if monotonic() < moved_at + PATIENCE_SECONDS:
                    continue
                if self._may_stay():
                    return
                self._warn(
                    f"has moved no result in {PATIENCE_SECONDS} s. If they cannot be pickled, "
                    "release them. If it ends first,"
                )
            retiring.result()
        finally:
            retiring.cancel()

    def _has_recipient(self) -> bool:
        """Return whether another job stays or is coming, which could take over the data."""
        staying = any(job.reason is None for job in self._state.jobs())
        return staying or any(
            job_set.missing() and not job_set.retries.paused_by for job_set in self._state.sets
        )

    def _may_stay(self) -> bool:
        """Return whether the job may stay if its work cannot move, since no user has stopped it."""
        departure = self._job.departure
        return bool(departure and (departure.optional or departure.idle))

    def _is_needed_again(self) -> bool:
        """Return whether the job leaves because its pool was idle, and the pool has tasks again."""
        departure, found = self._job.departure, self._state.find(self._job.job_id)
        return bool(departure and departure.idle and found and found[0].cap == math.inf)

    def _user_may_scale_up(self) -> bool:
        """Return whether the user may still undo the ``scale()`` that made the job surplus."""
        surplus = bool(self._job.departure and self._job.departure.surplus)
        return surplus and monotonic() < self._began + _TAKE_BACK_SECONDS

    def _out_of_time(self) -> bool:
        """Return whether moving the data has become more urgent than finishing the tasks."""
        return monotonic() >= min(walltime.evacuation_time(self._job), self._job.evacuate_at)

    def _has_waited_long(self) -> bool:
        return monotonic() > self._began + PATIENCE_SECONDS

    def _count_unreplicated(self) -> int:
        """Return how many results would be lost if the job ended now."""
        return len(
            {
                task
                for worker in self._workers
                for task in unreplicated_results(self._scheduler, worker)
            }
        )

    def _warn(self, situation: str) -> None:
        """Warn of what may be lost. ``situation`` is the middle of the sentence."""
        tasks = sum(len(worker.processing) for worker in self._workers)
        self._state.events.warn(
            f"Job {self._job.job_id} {situation} {self._count_unreplicated()} result(s) and "
            f"{tasks} running task(s) will be lost.",
            topic=(self._job.job_id, situation),
        )
