"""Keep new work from a worker, and take back what it has not begun."""

import asyncio
import contextlib
import pickle

from distributed import Scheduler, Status
from distributed.core import rpc
from distributed.scheduler import WorkerState

from ..node import preload
from .network import NO_ANSWER

_STIMULUS = "drmaa-fence"


def fence(scheduler: Scheduler, worker: WorkerState) -> None:
    _set_status(scheduler, worker, Status.closing_gracefully)


def reopen(scheduler: Scheduler, worker: WorkerState) -> None:
    """Tasks that went elsewhere and still lack its results come back: those may never move."""
    if worker.status != Status.closing_gracefully:
        return
    _set_status(scheduler, worker, Status.running)
    only_here = [result for result in worker.has_what if result.who_has == {worker}]
    for task in {task for result in only_here for task in result.waiters or ()}:
        if task.processing_on and task.processing_on is not worker:
            scheduler._reschedule(task.key, task.processing_on.address, stimulus_id=_STIMULUS)


def _set_status(scheduler: Scheduler, worker: WorkerState, status: Status) -> None:
    if worker.status != status:
        scheduler.handle_worker_status_change(status, worker, _STIMULUS)
        message = {"op": "worker-status-change", "status": status.name}
        scheduler.worker_send(worker.address, {**message, "stimulus_id": _STIMULUS})


async def give_back_tasks(scheduler: Scheduler, worker: WorkerState) -> None:
    """Only the worker knows which of its tasks have started."""
    if not worker.processing:
        return
    with contextlib.suppress(*NO_ANSWER):  # the next round asks again
        async with rpc(worker.address, connection_args=scheduler.connection_args) as remote:
            asking = remote.run(function=pickle.dumps(preload.unstarted))
            reply = await asyncio.wait_for(asking, 5)
        for key in reply.get("result", ()):
            if key in scheduler.tasks:
                scheduler._reschedule(key, worker.address, stimulus_id=_STIMULUS)


def end_actors(scheduler: Scheduler, worker: WorkerState) -> None:
    """No worker is retired while it has one, and its data would go with the job."""
    actors, worker.actors = worker.actors, set()
    scheduler.transitions({task.key: "erred" for task in actors}, _STIMULUS)
