"""Work that the walltime interrupts: warn of it, and fail it if no job can ever finish it."""

import math
import pickle
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Scheduler
from distributed.scheduler import TaskState
from distributed.shuffle._core import barrier_key

from ..errors import BatchSystemError
from ..state.events import EventStream
from ..state.jobs import Job

#: The first interruption may be bad luck: the work began late in a job's life.
TRIES = 3
_STIMULUS = "drmaa-overrun"
_TASK_ADVICE = "Raise walltime=, or split the work into shorter tasks."
_SHUFFLE_ADVICE = (
    "A peer-to-peer shuffle starts again when one of its workers leaves. Raise walltime=, or set "
    "Dask's dataframe.shuffle.method or array.rechunk.method to 'tasks'."
)


def shuffles(scheduler: Scheduler, job: Job) -> list[TaskState]:
    """The barrier task of each running shuffle that would start again without this job."""
    return [
        scheduler.tasks[barrier_key(shuffle.id)]
        for shuffle in scheduler.extensions["shuffle"].active_shuffles.values()
        if not shuffle.participating_workers.isdisjoint(job.addresses)
    ]


class Overruns:
    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        #: For each task: how often it was interrupted, and when last.
        self._record: WeakKeyDictionary[TaskState, tuple[int, float]] = WeakKeyDictionary()

    def interrupt(self, job: Job) -> None:
        """The job is out of time, and leaves whatever its workers are doing."""
        for barrier in shuffles(self._scheduler, job):
            self._count(job, barrier, "a shuffle", _SHUFFLE_ADVICE)
        for address in job.addresses:
            for task in list(self._scheduler.workers[address].processing):
                self._count(job, task, f"a task {task.prefix.name!r}", _TASK_ADVICE)

    def _count(self, job: Job, task: TaskState, what: str, advice: str) -> None:
        count, last = self._record.get(task, (0, -math.inf))
        # Jobs that started together end together, which is one try.
        if monotonic() < last + (job.walltime or 0) / 2:
            return
        self._record[task] = count + 1, monotonic()
        if count + 1 < TRIES:
            text = f"The walltime of job {job.job_id} has interrupted {what}, which starts again."
            self._events.warn(f"{text} {advice}", topic=what)
        else:
            self._fail(task, f"The walltime has interrupted {what} {TRIES} times. {advice}")

    def _fail(self, task: TaskState, message: str) -> None:
        exception = pickle.dumps(BatchSystemError(message))
        details: dict[str, Any] = {"exception": exception, "cause": task.key}
        following: Any = {}
        if task.state == "memory":  # a barrier that has been passed
            for waiter in list(task.waiters or ()):
                self._fail(waiter, message)
        elif task.state == "waiting":  # on the way from here, Dask drops the details
            task.exception, task.exception_blame = details["exception"], task
            following = {task.key: "erred"}
        elif task.state in ("processing", "queued", "no-worker"):
            if task.processing_on:
                details["worker"] = task.processing_on.address
            following = self._scheduler.transition(task.key, "erred", _STIMULUS, **details)
        self._scheduler.transitions(following, _STIMULUS)
