"""Act on one task in any state: estimate its duration, annotate it, fail it, or restrict it."""

import pickle
from collections.abc import Callable, Collection
from typing import Any

import distributed
from distributed import Scheduler
from distributed.scheduler import TaskPrefix, TaskState, WorkerState

_STIMULUS = "drmaa-task"


class KilledWorker(distributed.KilledWorker):
    """Dask's error, with the cause instead of its advice to look for one."""

    explanation = ""

    def __str__(self) -> str:
        return self.explanation


def seconds(prefix: TaskPrefix) -> float:
    """Return the average duration of such tasks, or until one ends, the longest run so far."""
    seen = prefix.duration_average >= 0
    return float(prefix.duration_average if seen else max(0, prefix.max_exec_time))


def annotation(task: TaskState, name: str) -> Any:
    """Return the value of one of a task's annotations, or None."""
    return task.annotations.get(name) if task.annotations else None


def annotate(task: TaskState, name: str, value: object) -> None:
    task.annotations = {**(task.annotations or {}), name: value}


def is_tied(task: TaskState) -> bool:
    """Return whether a task may run only on certain workers or hosts."""
    return bool(task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions


def killed_worker(task: TaskState, worker: WorkerState, tries: int, text: str) -> KilledWorker:
    """Return a ``KilledWorker`` error that shows ``text``."""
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
    """Let the task run only on these workers, and return a function that undoes this."""
    before = task.worker_restrictions, task.host_restrictions, task.loose_restrictions
    task.worker_restrictions, task.host_restrictions = set(addresses), None
    task.loose_restrictions = False

    def restore() -> None:
        task.worker_restrictions, task.host_restrictions, task.loose_restrictions = before

    return restore
