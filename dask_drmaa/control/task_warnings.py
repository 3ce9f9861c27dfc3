"""Warn of trouble with the user's tasks: interruptions, edited modules and unseen failures."""

import asyncio
import math
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import distributed
from distributed import SchedulerPlugin
from distributed.scheduler import TaskState

from ..dask_ext import tasks
from ..dask_ext.scheduler import Scheduler, shuffles_on, user_clients
from ..dask_ext.worker import IMPORTED, SIGNALLED
from ..errors import BatchSystemError
from ..state.events import EventStream
from ..state.jobs import Job
from ..utils import modules, units


class EditedModules(SchedulerPlugin):
    """Warns when a file that workers have imported changes, so new workers would run other code."""

    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        #: By path: a digest of each version that workers have run since the last fresh start.
        self._imported: dict[str, set[str]] = {}
        self._edited: set[str] = set()

    def log_event(self, topic: str, msg: Any) -> None:
        for path, digest in msg["files"] if topic == IMPORTED else ():
            if digest:
                self._imported.setdefault(path, set()).add(digest)

    def restart(self, scheduler: distributed.Scheduler) -> None:
        self._imported, self._edited = {}, set()

    async def run(self) -> None:
        """Compare the imported files with what is on disk now."""
        if not (self._scheduler.workers or self._scheduler.tasks):
            self.restart(self._scheduler)
        paths = list(self._imported)
        digests = await asyncio.to_thread(list, map(modules.digest, paths)) if paths else []
        self._edited = {
            path
            for path, digest in zip(paths, digests, strict=True)
            if len(self._imported.get(path, set()) | {digest} - {None}) > 1
        }
        for path in sorted(self._edited):
            self._events.warn(
                f"{path} has changed since workers imported it. They keep the old code, and "
                "workers that start later get the new, so one computation can give two "
                "answers. Call client.restart(), which drops all results.",
                condition=partial(self._is_edited, path),
            )

    def _is_edited(self, path: str) -> bool:
        return path in self._edited


class UnattendedFailures(SchedulerPlugin):
    """Warns of a task that fails with no client to raise in, as one of ``fire_and_forget``."""

    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish != "erred" or start != "processing":
            return
        task = self._scheduler.tasks.get(key)
        if task and not (user_clients(self._scheduler) and (task.who_wants or task.dependents)):
            error = task.exception_text or "its worker has died."
            self._events.warn(
                f"The task {key!r} has failed, and no client is waiting for it: {error:.500}",
                topic=("unattended", task.prefix.name, error.partition("(")[0]),
            )


#: Interruptions after which work fails. The first may be bad luck, late in a job's life.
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


class Interruptions(SchedulerPlugin):
    """Warns of work that the end of a job interrupts, and fails it if that keeps happening."""

    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        #: For each task: how often it was interrupted, and when last.
        self._record: WeakKeyDictionary[TaskState, tuple[int, float]] = WeakKeyDictionary()
        #: For each task: the workers that got a signal while they ran it.
        self._signalled: WeakKeyDictionary[TaskState, set[str]] = WeakKeyDictionary()

    def log_event(self, topic: str, msg: Any) -> None:
        """Warn of a task during which several jobs were signalled.

        The task does not fail for that, since a job cannot tell a task's own signal from
        preemption.
        """
        if topic == SIGNALLED and (task := self._scheduler.tasks.get(msg["key"])):
            workers = self._signalled.setdefault(task, set())
            workers.add(msg["worker"])
            if len(workers) == TRIES:
                text = f"{TRIES} jobs were ended by a signal while they ran the task {task.key!r}."
                self._events.warn(f"{text} {_SIGNAL_ADVICE}", (topic, task.prefix.name))

    def interrupt(self, job: Job) -> None:
        """Count the tasks and shuffles that a job abandons as its walltime ends."""
        for barrier in shuffles_on(self._scheduler, job.addresses):
            self._count(job, barrier, "a shuffle", _SHUFFLE_ADVICE)
        for worker in map(self._scheduler.workers.__getitem__, job.addresses):
            for task in list(worker.processing):
                ran = units.hms(worker.executing.get(task, 0))
                self._count(job, task, f"the task {task.key!r} after {ran}", _TASK_ADVICE)

    def _count(self, job: Job, task: TaskState, what: str, advice: str) -> None:
        count, last = self._record.get(task, (0, -math.inf))
        # Jobs that started together end together, which is one try.
        if monotonic() < last + (job.walltime or 0) / 2:
            return
        self._record[task] = count + 1, monotonic()
        limit = units.hms(job.walltime or 0)
        text = f"The walltime of job {job.job_id} ({limit}) has interrupted {what}"
        if count + 1 < TRIES:
            self._events.warn(f"{text}. It starts again. {advice}", (_TOPIC, task.prefix.name))
        else:
            self._fail(task, BatchSystemError(f"{text}. That makes {TRIES} times. {advice}"))

    def _fail(self, task: TaskState, error: Exception) -> None:
        # A shuffle's barrier that has finished cannot fail, so its dependents do.
        for failing in list(task.waiters or ()) if task.state == "memory" else [task]:
            tasks.fail(self._scheduler, failing, error)
