"""Take a job's workers out without losing their work.

Retirement moves data but interrupts running tasks. So the workers are first fenced off,
and retired when they have nothing left to run.
"""

import asyncio
import math
from functools import partial
from time import monotonic

from distributed.scheduler import WorkerState

from ..backends.jobs import Reason, State
from ..dask_ext import retirement
from ..dask_ext.retirement import Retirement, sole_results
from ..dask_ext.scheduler import Scheduler
from ..state import walltime, workers
from ..state.cluster import ClusterState
from ..state.jobs import Job
from . import backlog
from .task_warnings import Overruns

#: How long an explicit stop waits for tasks and data that have nowhere to go.
PATIENCE_SECONDS = 30
#: How long an idle job that a smaller size has made surplus keeps such data, in case of regret.
_TAKE_BACK_SECONDS = 3
_STIMULUS = "drmaa-drain"


class Drain:
    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        state: ClusterState,
        overruns: Overruns,
        retirement: Retirement,
    ) -> None:
        self._job, self._scheduler, self._state, self._overruns = job, scheduler, state, overruns
        self._retirement = retirement
        self._began = monotonic()
        self._retry_at = self._began
        self._excused = False

    @property
    def _workers(self) -> list[WorkerState]:
        return [self._scheduler.workers[address] for address in self._job.addresses]

    async def run(self) -> None:
        while self._job.reason and self._spares_a_shuffle():
            if self._job.reason is not Reason.WALLTIME and self._overdue():
                self._warn("stays until its shuffle ends. close() would end it now, and then")
            await asyncio.sleep(0.25)
        while self._job.reason and self._job.addresses:
            for each in self._workers:
                retirement.fence(self._scheduler, each)
            # In a hurry its tasks are taken anyway, as soon as another worker is there.
            if not self._job.frozen and not (self._out_of_time() and self._scheduler.running):
                give_back = partial(retirement.give_back_tasks, self._scheduler)
                await asyncio.gather(*map(give_back, self._workers))
            if self._job.reason and not (self._job.frozen and self._others_stay()):
                await self._step()
            await asyncio.sleep(self._pause())
        for each in self._workers:  # it is wanted again
            retirement.reopen(self._scheduler, each)

    def _pause(self) -> float:
        return 0.1 if self._out_of_time() else min(1, 0.05 + (monotonic() - self._began) / 20)

    def _spares_a_shuffle(self) -> bool:
        """A shuffle cannot end while one of its workers is fenced off."""
        in_shuffle = bool(self._scheduler.shuffles_on(self._job.addresses))
        return in_shuffle and self._others_stay() and not (self._out_of_time() or self._job.frozen)

    def _keeps_actors(self) -> bool:
        """An actor cannot move. Unless this very job was stopped, it stays while it has one."""
        job, actors = self._job, len(backlog.actors(self._scheduler, self._job))
        if not (actors and job.departure) or self._is_optional():
            return bool(actors)
        text = f"Job {job.job_id} has {actors} actor(s), which cannot move to another job"
        stays = job.reason is not Reason.STOPPED or (job.departure.surplus and self._others_stay())
        if job.reason is not Reason.WALLTIME:  # the monitor has warned of that
            shrinks = stays and job.reason is Reason.STOPPED
            sequel = "It stays until they are released." if shrinks else "They end with it."
            self._state.events.warn(f"{text}. {sequel}")
        return stays

    async def _step(self) -> None:
        job, out_of_time = self._job, self._out_of_time()
        has_tasks = any(each.processing for each in self._workers)
        busy = self._keeps_actors() or has_tasks
        has_room = bool(self._scheduler.running)
        if (out_of_time or not busy) and (has_room or not self._sole_keys()):
            if monotonic() < self._retry_at:
                return
            self._interrupt()
            await self._retire()
            has_room = bool(self._scheduler.running)
            self._retry_at = monotonic() + (1 if out_of_time else 5)
        elif out_of_time and not self._excused:
            self._excuse_tasks()
        if not job.addresses:
            return

        if self._is_optional():
            if not (has_tasks and has_room) and (found := self._state.find(job.job_id)):
                found[0].keep(job)
        elif job.reason is Reason.WALLTIME:
            jobs = () if has_room or out_of_time else self._state.jobs()
            # A worker that has just connected takes a moment more to be of use.
            coming = any(each.state in (State.STARTING, State.RUNNING) for each in jobs)
            if not (has_room or coming):
                self._warn("is near its walltime, and no other worker is up. Unless one starts,")
        elif job.hurry_at < math.inf and self._others_stay():
            if not has_room and self._sole_keys():
                self._warn(f"must go ({job.detail}), and no other worker is up. Unless one starts,")
        elif (has_room and busy) or (self._others_stay() and not has_room):
            if self._overdue():
                why = "" if has_room else ", since other workers are paused or not yet up"
                self._warn(f"is still draining{why}. close() would end it now, and then")
        elif self._overdue() or not (busy or has_room or self._may_be_taken_back()):
            self._warn("is stopped with nowhere to hand over to, so")
            for address in job.addresses:
                await self._scheduler.remove_worker(address, stimulus_id=_STIMULUS, expected=True)

    def _interrupt(self) -> None:
        if monotonic() >= walltime.last_call(self._job):
            self._overruns.interrupt(self._job)

    def _excuse_tasks(self) -> None:
        """They may yet finish. If the job is killed first, Dask must not blame them for it."""
        self._excused = True
        self._interrupt()
        for task in [task for each in self._workers for task in each.processing]:
            task.suspicious -= 1

    async def _retire(self) -> None:
        """A worker tries for ever to fetch a result that cannot be pickled, and says nothing."""
        workers.retiring(self._job)
        for each in self._workers:
            retirement.end_actors(self._scheduler, each)
        retire = self._retirement.retire(self._job.addresses, all_or_none=self._is_optional())
        retiring = asyncio.ensure_future(retire)
        try:
            left, moved_at = self._sole_keys(), monotonic()
            while not (await asyncio.wait([retiring], timeout=min(2, PATIENCE_SECONDS)))[0]:
                before, left = left, self._sole_keys()
                if left < before:
                    moved_at = monotonic()
                elif self._is_needed_again():
                    return
                if monotonic() < moved_at + PATIENCE_SECONDS:
                    continue
                if self._is_optional():
                    return
                self._warn(
                    f"has moved no result in {PATIENCE_SECONDS} s. If they cannot be pickled, "
                    "release them. If it ends first,"
                )
            retiring.result()
        finally:
            retiring.cancel()

    def _others_stay(self) -> bool:
        """Whether a worker that could take over is coming, or is here, if only paused."""
        staying = any(job.reason is None for job in self._state.jobs())
        return staying or any(s.missing() and not s.retries.paused_by for s in self._state.sets)

    def _is_optional(self) -> bool:
        departure = self._job.departure
        return bool(departure and (departure.optional or departure.idle))

    def _is_needed_again(self) -> bool:
        """Whether it leaves for idleness, and its pool has woken."""
        departure, found = self._job.departure, self._state.find(self._job.job_id)
        return bool(departure and departure.idle and found and found[0].cap == math.inf)

    def _may_be_taken_back(self) -> bool:
        surplus = bool(self._job.departure and self._job.departure.surplus)
        return surplus and monotonic() < self._began + _TAKE_BACK_SECONDS

    def _out_of_time(self) -> bool:
        return monotonic() >= min(walltime.last_call(self._job), self._job.hurry_at)

    def _overdue(self) -> bool:
        return monotonic() > self._began + PATIENCE_SECONDS

    def _sole_keys(self) -> int:
        return len({task for each in self._workers for task in sole_results(self._scheduler, each)})

    def _warn(self, situation: str) -> None:
        tasks = sum(len(each.processing) for each in self._workers)
        self._state.events.warn(
            f"Job {self._job.job_id} {situation} {self._sole_keys()} result(s) and {tasks} "
            "running task(s) will be lost.",
            topic=(self._job.job_id, situation),
        )
