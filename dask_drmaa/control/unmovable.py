"""Deal with results that cannot be moved to the worker that needs them."""

from typing import Any

from distributed import SchedulerPlugin

from ..dask_ext import tasks
from ..dask_ext.reports import UNMOVABLE
from ..dask_ext.scheduler import Scheduler
from ..dask_ext.store_scheduler import is_only_in_store
from ..errors import BatchSystemError
from .requirements import Requirements
from .results import ResultStore


class UnmovableResults(SchedulerPlugin):
    """Deals with results that a worker needs and cannot unpickle. Dask would wait for ever."""

    def __init__(
        self, scheduler: Scheduler, store: ResultStore, requirements: Requirements
    ) -> None:
        self._scheduler, self._store, self._requirements = scheduler, store, requirements

    def log_event(self, topic: str, msg: Any) -> None:
        scheduler = self._scheduler
        if topic != UNMOVABLE or not (worker := scheduler.workers.get(msg["worker"])):
            return
        for result in filter(None, map(scheduler.tasks.get, msg["keys"])):
            waiting = worker.processing.intersection(result.waiters or ())
            if self._requirements.move_to_gpu(waiting, worker, msg["error"]):
                continue
            is_stored = is_only_in_store(scheduler, result)
            if is_stored and tasks.can_compute(result):
                self._store.compute_again(result)
            # A result of a leaving worker is computed again when that has gone.
            elif is_stored or not scheduler.running.isdisjoint(result.who_has or ()):
                for task in waiting:
                    text = (
                        f"The task {task.key!r} needs the result {result.key!r}, which cannot be "
                        f"sent to its worker: {msg['error']}\nReturn a value that can be pickled, "
                        "or keep both tasks on one worker with workers=."
                    )
                    tasks.fail(scheduler, task, BatchSystemError(text))
