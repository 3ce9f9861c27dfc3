"""Take a job's workers out without losing their work.

Dask's retirement moves data but interrupts running tasks. So the workers are first fenced off,
and retired when they have nothing left to run.
"""

import asyncio
import contextlib
import math
import pickle
from time import monotonic

from distributed import Scheduler, Status
from distributed.core import rpc
from distributed.scheduler import WorkerState

from ..batch.jobs import Reason, State
from ..node import preload
from ..state import walltime
from ..state.cluster import ClusterState
from ..state.jobs import Job
from .network import NO_ANSWER
from .overruns import Overruns, shuffles

#: How long an explicit stop waits for tasks and data that have nowhere to go.
PATIENCE_SECONDS = 30
_STIMULUS = "drmaa-drain"


def set_status(scheduler: Scheduler, worker: WorkerState, status: Status) -> None:
    if worker.status != status:
        scheduler.handle_worker_status_change(status, worker, _STIMULUS)
        message = {"op": "worker-status-change", "status": status.name}
        scheduler.worker_send(worker.address, {**message, "stimulus_id": _STIMULUS})


class Drain:
    def __init__(
        self, job: Job, scheduler: Scheduler, state: ClusterState, overruns: Overruns
    ) -> None:
        self._job, self._scheduler, self._state, self._overruns = job, scheduler, state, overruns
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
                set_status(self._scheduler, each, Status.closing_gracefully)
            # In a hurry its tasks are taken anyway, as soon as another worker is there.
            if not self._job.frozen and not (self._out_of_time() and self._scheduler.running):
                await asyncio.gather(*map(self._give_back_tasks, self._workers))
            if self._job.reason and not (self._job.frozen and self._others_stay()):
                await self._step()
            await asyncio.sleep(self._pause())
        for each in self._workers:  # it is wanted again
            if each.status == Status.closing_gracefully:
                set_status(self._scheduler, each, Status.running)

    def _pause(self) -> float:
        return 0.1 if self._out_of_time() else min(1, 0.05 + (monotonic() - self._began) / 20)

    def _spares_a_shuffle(self) -> bool:
        """A shuffle cannot end while one of its workers is fenced off."""
        in_shuffle = bool(shuffles(self._scheduler, self._job))
        return in_shuffle and self._others_stay() and not (self._out_of_time() or self._job.frozen)

    def _keeps_actors(self) -> bool:
        """An actor cannot move. Unless this very job was stopped, it stays while it has one."""
        job, actors = self._job, sum(len(each.actors) for each in self._workers)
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
            self._retry_at = monotonic() + (1 if out_of_time else 5)  # each failure logs a warning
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
                self._warn("is still draining. close() would end it now, and then")
        elif self._overdue() or not (busy or has_room):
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
        """Dask tries for ever to move a result that cannot be pickled, and says nothing."""
        addresses = list(self._job.addresses)
        if found := self._state.find(self._job.job_id):
            found[0].retiring(self._job)
        self._end_actors()
        retiring = asyncio.ensure_future(
            self._scheduler.retire_workers(addresses, close_workers=True)
        )
        try:
            left = self._sole_keys()
            while not (await asyncio.wait([retiring], timeout=PATIENCE_SECONDS))[0]:
                before, left = left, self._sole_keys()
                if left < before:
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
            policies = self._scheduler.extensions["amm"].policies
            policies -= {each for each in policies if getattr(each, "address", "") in addresses}

    def _end_actors(self) -> None:
        """Dask retires no worker that has one, and the worker's data would go with it."""
        for each in self._workers:
            actors, each.actors = each.actors, set()
            self._scheduler.transitions({task.key: "erred" for task in actors}, _STIMULUS)

    def _others_stay(self) -> bool:
        """Whether a worker that could take over is coming, or is here, if only paused."""
        staying = any(job.reason is None for job in self._state.jobs())
        return staying or any(s.missing() and not s.retries.paused_by for s in self._state.sets)

    def _is_optional(self) -> bool:
        return bool(self._job.departure and self._job.departure.optional)

    def _out_of_time(self) -> bool:
        return monotonic() >= min(walltime.last_call(self._job), self._job.hurry_at)

    def _overdue(self) -> bool:
        return monotonic() > self._began + PATIENCE_SECONDS

    async def _give_back_tasks(self, each: WorkerState) -> None:
        """Only the worker knows which of its tasks have started."""
        if not each.processing:
            return
        arguments = self._scheduler.connection_args
        with contextlib.suppress(*NO_ANSWER):  # the next round asks again
            async with rpc(each.address, connection_args=arguments) as remote:
                asking = remote.run(function=pickle.dumps(preload.unstarted))
                reply = await asyncio.wait_for(asking, 5)
            for key in reply.get("result", ()):
                if key in self._scheduler.tasks:
                    self._scheduler._reschedule(key, each.address, stimulus_id=_STIMULUS)

    def _sole_keys(self) -> int:
        """Results of which no staying worker has a copy."""
        keys = {task for each in self._workers for task in each.has_what}
        return sum(self._scheduler.running.isdisjoint(task.who_has or ()) for task in keys)

    def _warn(self, situation: str) -> None:
        tasks = sum(len(each.processing) for each in self._workers)
        self._state.events.warn(
            f"Job {self._job.job_id} {situation} {self._sole_keys()} result(s) and {tasks} "
            "running task(s) will be lost.",
            topic=(self._job.job_id, situation),
        )
