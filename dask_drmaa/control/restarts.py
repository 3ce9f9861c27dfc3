"""Restart the workers that have a stuck thread or a broken CUDA context, inside their jobs.

A stuck thread does little harm for a while, so its worker is restarted only when no running task
and no result would be lost. Until then it works on with its other threads.
"""

import asyncio
import contextlib
from time import monotonic
from typing import Any

from distributed import SchedulerPlugin, Status
from distributed.metrics import time
from distributed.scheduler import TaskState, WorkerState

from ..backends.jobs import Reason
from ..dask_ext import retirement, shuffles, tasks
from ..dask_ext.nanny import running_in_worker
from ..dask_ext.reports import CANCELLED_TASK_ENDED, NEEDS_RESTART
from ..dask_ext.scheduler import NO_ANSWER, Scheduler, run_on, run_soon
from ..state.cluster import ClusterState
from ..utils import annotations
from .frozen import SILENT_SECONDS
from .handover import HandOver, Recipients
from .liveness import host_of, job_of
from .placement import Placement

#: How long a worker drains before it gives up and takes tasks again. This doubles at each try.
PATIENCE_SECONDS = 10
_STIMULUS = "drmaa-restart"


class Restarts(SchedulerPlugin):
    """Drains and restarts each worker that asks for it."""

    def __init__(
        self, scheduler: Scheduler, state: ClusterState, recipients: Recipients, rules: Placement
    ) -> None:
        self._scheduler, self._state, self._recipients = scheduler, state, recipients
        self._store, self._rules = recipients.store, rules
        #: The workers that need a restart, each with the tasks whose retry waits for that.
        self._restarting: dict[WorkerState, list[TaskState]] = {}
        self._broken: set[WorkerState] = set()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic not in (NEEDS_RESTART, CANCELLED_TASK_ENDED):
            return
        if not (worker := self._scheduler.workers.get(msg["worker"])):
            return
        if topic == CANCELLED_TASK_ENDED:
            self._state.events.warn(
                f"The task {msg['key']!r} was ended in {_job_and_host(worker)}. It had been "
                f"cancelled, but did not stop.{msg['where']}",
                topic=(topic, msg["where"]),
            )
            return
        if error := msg.get("cuda_error"):
            self._broken.add(worker)
            if task := self._scheduler.tasks.get(msg["key"]):
                tasks.annotate(task, annotations.ALONE, True)
            self._state.events.warn(
                f"CUDA has stopped working in {_job_and_host(worker)} ({error}), so that worker is "
                "restarted. Its results on the GPU come from the store, or are computed again.",
                topic=(topic, error),
            )
        if worker not in self._restarting:
            self._restarting[worker] = []
            run_soon(self._scheduler, self._restart_when_safe, worker)
        if (task := self._scheduler.tasks.get(msg.get("stuck"))) and task.retries:
            self._restarting[worker].append(task)
            self._rules.hold([task])
            self._state.events.warn(
                f"The task {task.key!r} is stuck in {_job_and_host(worker)}. It is tried again "
                "when that worker has been restarted, so that it does not run twice at once.",
                topic=(topic, task.prefix.name),
            )

    async def _restart_when_safe(self, worker: WorkerState) -> None:
        patience = PATIENCE_SECONDS
        try:
            if not worker.nanny:
                await self._replace_job(worker)
            while self._is_still_needed(worker):
                if not (obstacles := await self._drain(worker, patience)):
                    await self._restart(worker)
                    return
                self._resume(worker)
                while obstacles & self._obstacles(worker) and self._is_still_needed(worker):
                    if worker.status is Status.closing_gracefully:  # another thread is stuck
                        break
                    await asyncio.sleep(0.5)
                patience *= 2
        finally:
            self._rules.release(self._restarting.pop(worker))
            self._broken.discard(worker)

    async def _replace_job(self, worker: WorkerState) -> None:
        """Replace the job of a worker that has no nanny. That worker works on, if it can."""
        if (found := self._state.find(worker.extra.get("job_id"))) and not found[1].departure:
            job_set, job = found
            job.detail = "CUDA is broken" if worker in self._broken else "a thread is stuck"
            job_set.ask_for_successor(job, Reason.LOST, monotonic())
        while self._is_still_needed(worker):
            if worker in self._broken:
                await retirement.reschedule_unstarted(self._scheduler, worker)
            else:
                self._resume(worker)
            await asyncio.sleep(0.5)

    def _is_still_needed(self, worker: WorkerState) -> bool:
        """Return whether the worker is connected, and its job is not leaving anyway."""
        job = job_of(worker, self._state)
        return self._scheduler.workers.get(worker.address) is worker and not (job and job.reason)

    def _resume(self, worker: WorkerState) -> None:
        if self._is_still_needed(worker):
            retirement.resume_assigning(self._scheduler, worker)

    async def _drain(self, worker: WorkerState, patience: float) -> set[TaskState]:
        """Let the running tasks end, and save the results. Return any obstacles that remain."""
        hand_over, deadline = HandOver(self._recipients), monotonic() + patience
        with contextlib.closing(hand_over):
            while self._is_still_needed(worker) and (obstacles := self._obstacles(worker)):
                retirement.stop_assigning(self._scheduler, worker)
                await retirement.reschedule_unstarted(self._scheduler, worker)
                await hand_over.advance([worker])
                is_saving = hand_over.is_saving or hand_over.is_moving
                if worker in self._broken:  # it can never work on, and not all can be saved
                    if not worker.processing and (monotonic() > deadline or not is_saving):
                        break
                elif monotonic() > deadline and not hand_over.is_saving:
                    return obstacles
                await asyncio.sleep(0.1)
        return set()

    def _obstacles(self, worker: WorkerState) -> set[TaskState]:
        """Return the tasks, results, actors and shuffles that a restart would destroy."""
        barriers = shuffles.barriers_on(self._scheduler, [worker.address])
        return {*worker.processing, *self._store.at_risk([worker]), *worker.actors, *barriers}

    async def _restart(self, worker: WorkerState) -> None:
        if self._is_still_needed(worker):
            with contextlib.suppress(*NO_ANSWER):  # the job has gone meanwhile
                await self._scheduler.restart_workers(
                    [worker.address], wait_for_workers=False, stimulus_id=_STIMULUS
                )

    # A worker cannot end a cancelled task, or ask for a restart, while that task holds the GIL.

    async def check_silent_workers(self) -> None:
        """Restart the workers whose tasks wait behind a cancelled one that holds the GIL."""
        workers = self._scheduler.workers.values()
        silent = [it for it in workers if it.processing and time() > it.last_seen + SILENT_SECONDS]
        await asyncio.gather(*(self._check_silent(it) for it in silent if it.nanny))

    async def _check_silent(self, worker: WorkerState) -> None:
        try:
            answer = await run_on(self._scheduler, str(worker.nanny), running_in_worker, 5)
        except NO_ANSWER:
            return
        running, wanted = set(answer or ()), {task.run_id for task in worker.processing}
        job, cancelled = job_of(worker, self._state), running - wanted
        if not (job and cancelled and wanted) or job.frozen or job.suspended:
            return
        text = f"Tasks wait in {_job_and_host(worker)}. A cancelled task seems to hold the GIL."
        has_scattered = any(not task.run_spec for task in self._store.at_risk([worker]))
        if running & wanted or worker.actors or has_scattered:
            call = f"client.restart_workers([{worker.address!r}])"
            self._state.events.warn(f"{text} To end all that runs there, call {call}.")
        else:
            self._state.events.warn(f"{text} That worker is restarted.")
            await self._restart(worker)


def _job_and_host(worker: WorkerState) -> str:
    return f"job {worker.extra['job_id']} on {host_of(worker)}"
