"""Take a job's workers out without losing their work.

Dask's retirement moves data but interrupts running tasks. So the workers are first fenced off,
and retired when they have nothing left to run. This file and ``backlog.py`` hold all use of the
scheduler's internals.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from time import monotonic

from distributed import Scheduler, Status
from distributed.core import rpc
from distributed.scheduler import WorkerState

from . import walltime, worker
from .fleet import Fleet
from .jobs import Job, Reason
from .notices import Notices

#: How long an explicit stop waits for tasks and data that have nowhere to go.
PATIENCE_SECONDS = 30
_STIMULUS = "drmaa-drain"


class Drain:
    def __init__(self, job: Job, scheduler: Scheduler, fleet: Fleet, notices: Notices) -> None:
        self._job, self._scheduler, self._fleet, self._notices = job, scheduler, fleet, notices
        self._began = monotonic()
        self._retry_at = self._began

    @property
    def _workers(self) -> list[WorkerState]:
        return [self._scheduler.workers[address] for address in self._job.addresses]

    async def run(self) -> None:
        while self._job.reason and self._job.addresses:
            for each in self._workers:
                self._set_status(each, Status.closing_gracefully)
            await asyncio.gather(*map(self._give_back_tasks, self._workers))
            await self._step()
            await asyncio.sleep(min(1, 0.05 + (monotonic() - self._began) / 20))

    async def _step(self) -> None:
        job, now = self._job, monotonic()
        out_of_time = now >= (walltime.last_call(job) or float("inf"))
        busy = any(each.processing for each in self._workers)
        has_room = bool(self._scheduler.running)
        if (out_of_time or not busy) and (has_room or not self._sole_keys()):
            if now < self._retry_at:
                return
            await self._scheduler.retire_workers(list(job.addresses), close_workers=True)
            self._retry_at = monotonic() + 5  # each failure logs a warning
        if not job.addresses:
            return

        overdue = now > self._began + PATIENCE_SECONDS
        help_comes = self._fleet.expects_workers()
        if job.may_stay:
            if not (busy and has_room):
                self._stay()
        elif job.reason is Reason.WALLTIME:
            if not has_room:
                self._warn("is near its walltime, and no other worker is up. Unless one starts,")
        elif (has_room and busy) or (help_comes and not has_room):
            if overdue:
                self._warn("is still draining. close() would end it now, and then")
        elif overdue or not (busy or has_room):
            self._warn("is stopped with nowhere to hand over to, so")
            for address in job.addresses:
                await self._scheduler.remove_worker(address, stimulus_id=_STIMULUS, expected=True)

    def _set_status(self, each: WorkerState, status: Status) -> None:
        if each.status != status:
            self._scheduler.handle_worker_status_change(status, each, _STIMULUS)
            message = {"op": "worker-status-change", "status": status.name}
            self._scheduler.worker_send(each.address, {**message, "stimulus_id": _STIMULUS})

    async def _give_back_tasks(self, each: WorkerState) -> None:
        """Only the worker knows which of its tasks have started."""
        if not each.processing:
            return
        arguments = self._scheduler.connection_args
        with contextlib.suppress(OSError, asyncio.TimeoutError):  # the next round asks again
            async with rpc(each.address, connection_args=arguments) as remote:
                asking = remote.run(function=pickle.dumps(worker.unstarted))
                reply = await asyncio.wait_for(asking, 5)
            for key in reply.get("result", ()):
                if key in self._scheduler.tasks:
                    self._scheduler._reschedule(key, each.address, stimulus_id=_STIMULUS)

    def _sole_keys(self) -> int:
        """Results of which no staying worker has a copy."""
        keys = {task for each in self._workers for task in each.has_what}
        return sum(self._scheduler.running.isdisjoint(task.who_has or ()) for task in keys)

    def _stay(self) -> None:
        for each in self._workers:
            self._set_status(each, Status.running)
        if found := self._fleet.find(self._job.job_id):
            found[0].keep(self._job)

    def _warn(self, situation: str) -> None:
        tasks = sum(len(each.processing) for each in self._workers)
        self._notices.warn(
            f"Job {self._job.job_id} {situation} {self._sole_keys()} result(s) and {tasks} "
            "running task(s) will be lost.",
            topic=(self._job.job_id, situation),
        )
