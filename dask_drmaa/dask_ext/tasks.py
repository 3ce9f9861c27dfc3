"""One task, whatever state it is in: how long it takes, failing it, and sending it elsewhere."""

import pickle
from collections.abc import Callable, Collection
from typing import Any

import distributed
from distributed import Scheduler
from distributed.scheduler import TaskPrefix, TaskState, WorkerState

_STIMULUS = "drmaa-task"
#: No worker has this address, so a task that is restricted to it waits.
NOWHERE = "drmaa-nowhere"


class KilledWorker(distributed.KilledWorker):
    """Dask's error, with the cause instead of its advice to look for one."""

    explanation = ""

    def __str__(self) -> str:
        return self.explanation


def seconds(prefix: TaskPrefix) -> float:
    """The average of such tasks, or while none has finished, the longest that one has run."""
    seen = prefix.duration_average >= 0
    return float(prefix.duration_average if seen else max(0, prefix.max_exec_time))


def killed_worker(task: TaskState, worker: WorkerState, tries: int, text: str) -> KilledWorker:
    error = KilledWorker(task.key, worker.clean(), tries - 1)
    error.explanation = text
    return error


def fail(scheduler: Scheduler, task: TaskState, error: Exception) -> None:
    """Raise ``error`` in whoever waits for this task."""
    details: dict[str, Any] = {"exception": pickle.dumps(error), "cause": task.key}
    following: Any = {}
    if task.state == "waiting":  # on the way from here, Dask drops the details
        task.exception, task.exception_blame = details["exception"], task
        following = {task.key: "erred"}
    elif task.state in ("processing", "queued", "no-worker"):
        if task.processing_on:
            details["worker"] = task.processing_on.address
        following = scheduler.transition(task.key, "erred", _STIMULUS, **details)
    scheduler.transitions(following, _STIMULUS)


def restrict(task: TaskState, addresses: Collection[str]) -> Callable[[], None]:
    """Let it go only to these workers, until the function that is returned is called."""
    before = task.worker_restrictions, task.host_restrictions, task.loose_restrictions
    task.worker_restrictions, task.host_restrictions = set(addresses), None
    task.loose_restrictions = False

    def restore() -> None:
        task.worker_restrictions, task.host_restrictions, task.loose_restrictions = before

    return restore
