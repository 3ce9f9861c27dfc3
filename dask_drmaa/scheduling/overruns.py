"""Work that the end of its job interrupts: warn of it, and fail it if no job can ever finish it."""

import math
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState
from distributed.shuffle._core import barrier_key

from .. import units
from ..errors import BatchSystemError
from ..node import reports
from ..state.events import EventStream
from ..state.jobs import Job
from . import tasks

#: The first interruption may be bad luck: the work began late in a job's life.
TRIES = 3
_TOPIC = "overrun"
_TASK_ADVICE = "Raise walltime=, or split the work into shorter tasks."
_SIGNAL_ADVICE = (
    "If a program of that task signals its process group, as `kill 0` does, start it with "
    "start_new_session=True."
)
_SHUFFLE_ADVICE = (
    "A peer-to-peer shuffle cannot outlive any of its workers. Raise walltime=, or set "
    "Dask's dataframe.shuffle.method or array.rechunk.method to 'tasks'."
)


def shuffles(scheduler: Scheduler, job: Job) -> list[TaskState]:
    """The barrier task of each running shuffle that would start again without this job."""
    return [
        scheduler.tasks[barrier_key(shuffle.id)]
        for shuffle in scheduler.extensions["shuffle"].active_shuffles.values()
        if not shuffle.participating_workers.isdisjoint(job.addresses)
    ]


class Overruns(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        #: For each task: how often it was interrupted, and when last.
        self._record: WeakKeyDictionary[TaskState, tuple[int, float]] = WeakKeyDictionary()
        #: For each task: the workers that got a signal while they ran it.
        self._signalled: WeakKeyDictionary[TaskState, set[str]] = WeakKeyDictionary()

    def log_event(self, topic: str, msg: Any) -> None:
        """It is not failed for this, since a job cannot tell a task's signal from preemption."""
        if topic == reports.SIGNALLED and (task := self._scheduler.tasks.get(msg["key"])):
            workers = self._signalled.setdefault(task, set())
            workers.add(msg["worker"])
            if len(workers) == TRIES:
                text = f"{TRIES} jobs were ended by a signal while they ran the task {task.key!r}."
                self._events.warn(f"{text} {_SIGNAL_ADVICE}", (topic, task.prefix.name))

    def interrupt(self, job: Job) -> None:
        """The job is out of time, and leaves whatever its workers are doing."""
        for barrier in shuffles(self._scheduler, job):
            self._count(job, barrier, "a shuffle", _SHUFFLE_ADVICE)
        for worker in map(self._scheduler.workers.__getitem__, job.addresses):
            for task in list(worker.processing):
                ran = units.clock(worker.executing.get(task, 0))
                self._count(job, task, f"the task {task.key!r} after {ran}", _TASK_ADVICE)

    def _count(self, job: Job, task: TaskState, what: str, advice: str) -> None:
        count, last = self._record.get(task, (0, -math.inf))
        # Jobs that started together end together, which is one try.
        if monotonic() < last + (job.walltime or 0) / 2:
            return
        self._record[task] = count + 1, monotonic()
        limit = units.clock(job.walltime or 0)
        text = f"The walltime of job {job.job_id} ({limit}) has interrupted {what}"
        if count + 1 < TRIES:
            self._events.warn(f"{text}. It starts again. {advice}", (_TOPIC, task.prefix.name))
        else:
            self._fail(task, BatchSystemError(f"{text}. That makes {TRIES} times. {advice}"))

    def _fail(self, task: TaskState, error: Exception) -> None:
        # A barrier that has been passed is in memory.
        for each in list(task.waiters or ()) if task.state == "memory" else [task]:
            tasks.fail(self._scheduler, each, error)
