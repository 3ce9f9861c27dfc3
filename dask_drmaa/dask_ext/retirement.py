"""The steps of retiring a worker: stop its tasks coming, measure its memory, and remove it.

Dask's ``retire_workers`` does not suit hundreds of leaving workers. It compares every worker for
each result, plans all moves anew for each call, and does both without letting the event loop run.
It also takes a copy on another leaving worker to be safe, and asks for no room.
"""

import asyncio
import contextlib
from collections.abc import Iterable

from distributed import Status
from distributed.scheduler import TaskState, WorkerState

from .scheduler import NO_ANSWER, Scheduler, is_our_worker, reschedule, run_on
from .worker import SPILL, unstarted_tasks

#: Dask's own stimulus begins with this too.
STIMULUS = "retire-workers"
_ASSIGNING_STIMULUS = "drmaa-fence"


def results_in_memory(worker: WorkerState) -> int:
    """Return the bytes of the worker's results that it has not spilled to disk."""
    spilled: int = worker.metrics.get("spilled_bytes", {}).get("memory", 0)
    return max(0, worker.nbytes - spilled)


def memory_in_use(worker: WorkerState) -> int:
    """Estimate the memory of a worker's process. Results may have come since its heartbeat."""
    measured: int = worker.metrics.get("memory", 0)
    return max(measured, results_in_memory(worker) + worker._memory_unmanaged_old)


def ask_to_spill(scheduler: Scheduler, worker: WorkerState, nbytes: int) -> None:
    if is_our_worker(worker):  # any other would close at the message
        scheduler.worker_send(worker.address, {"op": SPILL, "nbytes": nbytes})


def drop_copies(scheduler: Scheduler, worker: WorkerState, tasks: Iterable[TaskState]) -> None:
    """Take results from a worker. Another worker or the store must have each of them."""
    keys = []
    for task in tasks:
        scheduler.remove_replica(task, worker)
        keys.append(task.key)
    message = {"op": "remove-replicas", "keys": keys, "stimulus_id": _ASSIGNING_STIMULUS}
    scheduler.worker_send(worker.address, message)


async def remove(scheduler: Scheduler, workers: Iterable[WorkerState], stimulus_id: str) -> None:
    """Close and remove workers. Their running tasks start again, and their actors fail."""
    removals = []
    for worker in workers:
        _end_actors(scheduler, worker)
        removals.append(
            scheduler.remove_worker(worker.address, expected=True, stimulus_id=stimulus_id)
        )
    await asyncio.gather(*removals)


def stop_assigning(scheduler: Scheduler, worker: WorkerState) -> None:
    """Give the worker no new tasks or data. Its running tasks go on."""
    _set_status(scheduler, worker, Status.closing_gracefully)


def resume_assigning(scheduler: Scheduler, worker: WorkerState) -> None:
    """Undo ``stop_assigning``.

    Tasks that went elsewhere and still lack this worker's results come back, since those results
    may never move.
    """
    if worker.status != Status.closing_gracefully:
        return
    _set_status(scheduler, worker, Status.running)
    only_here = [result for result in worker.has_what if result.who_has == {worker}]
    for task in {task for result in only_here for task in result.waiters or ()}:
        if task.processing_on and task.processing_on is not worker:
            reschedule(
                scheduler, task.key, task.processing_on.address, stimulus_id=_ASSIGNING_STIMULUS
            )


def _set_status(scheduler: Scheduler, worker: WorkerState, status: Status) -> None:
    if worker.status != status:
        scheduler.handle_worker_status_change(status, worker, _ASSIGNING_STIMULUS)
        message = {"op": "worker-status-change", "status": status.name}
        scheduler.worker_send(worker.address, {**message, "stimulus_id": _ASSIGNING_STIMULUS})


async def reschedule_unstarted(scheduler: Scheduler, worker: WorkerState) -> None:
    """Move the tasks that the worker has not started. Only the worker knows which those are."""
    if not worker.processing:
        return
    with contextlib.suppress(*NO_ANSWER):  # the next round asks again
        for key in await run_on(scheduler, worker.address, unstarted_tasks, 5) or ():
            if key in scheduler.tasks:
                reschedule(scheduler, key, worker.address, stimulus_id=_ASSIGNING_STIMULUS)


def _end_actors(scheduler: Scheduler, worker: WorkerState) -> None:
    """Fail the worker's actors. An older Dask would make them anew, without their state."""
    actors, worker.actors = worker.actors, set()
    scheduler.transitions({task.key: "erred" for task in actors}, _ASSIGNING_STIMULUS)
