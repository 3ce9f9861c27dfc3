"""Count the tasks and shuffles that ending jobs interrupt, and fail those that will never end."""

import math
from collections.abc import Collection
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from distributed import SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from ..backends.jobs import Reason
from ..dask_ext import shuffles, tasks
from ..dask_ext.reports import SIGNALLED
from ..dask_ext.scheduler import Scheduler
from ..errors import BatchSystemError
from ..state.cluster import ClusterState
from ..state.jobs import Job
from ..utils import annotations, units
from .liveness import job_of, workers_of

#: Interruptions by a walltime after which work fails. The first may be bad luck, late in a job.
TRIES = 3
#: The same for a shuffle whose workers go for other reasons, such as preemption.
SHUFFLE_TRIES = 10
#: Workers that go within this time of each other interrupt a shuffle only once.
TOGETHER_SECONDS = 5
_TOPIC = "overrun"
_TASK_ADVICE = "Raise walltime=, split the work into shorter tasks, or have them watch time_left()."
_SIGNAL_ADVICE = (
    "If a program of that task signals its process group, as `kill 0` does, start it with "
    "start_new_session=True."
)
_SHUFFLE_ADVICE = (
    "A peer-to-peer shuffle cannot outlive any of its workers. {}, or set Dask's "
    "dataframe.shuffle.method or array.rechunk.method to 'tasks'."
)


class _Tries:
    """Counts how often each task has been interrupted."""

    def __init__(self) -> None:
        self.counts: WeakKeyDictionary[TaskState, tuple[int, float]] = WeakKeyDictionary()

    def add(self, task: TaskState, together_seconds: float) -> int:
        """Count an interruption and return the total, or 0 if it is part of the last one."""
        count, last = self.counts.get(task, (0, -math.inf))
        if monotonic() < last + together_seconds:
            return 0
        self.counts[task] = count + 1, monotonic()
        return count + 1


class Interruptions(SchedulerPlugin):
    """Warns of work that the end of a job interrupts, and fails it if that keeps happening."""

    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state, self._events = scheduler, state, state.events
        self._by_walltimes, self._restarts = _Tries(), _Tries()
        #: For each task: the workers that got a signal while they ran it.
        self._signalled: WeakKeyDictionary[TaskState, set[str]] = WeakKeyDictionary()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == SIGNALLED and (task := self._scheduler.tasks.get(msg["key"])):
            self._note_signal(task, msg["worker"])

    def _note_signal(self, task: TaskState, address: str) -> None:
        """Warn of a task during which several jobs were signalled.

        The task does not fail for that, since a job cannot tell a task's own signal from
        preemption.
        """
        workers = self._signalled.setdefault(task, set())
        workers.add(address)
        if len(workers) == TRIES:
            text = f"{TRIES} jobs were ended by a signal while they ran the task {task.key!r}."
            self._events.warn(f"{text} {_SIGNAL_ADVICE}", (SIGNALLED, task.prefix.name))

    def interrupt_tasks(self, job: Job) -> None:
        """Count the tasks that a job abandons as its walltime ends.

        A task that has yet to start, or that only serves a shuffle, is not too long for the job.
        """
        for worker in workers_of(job, self._scheduler):
            # A task that holds the GIL stops the heartbeats that would say which tasks run.
            for task in worker.processing & (worker.executing.keys() or worker.processing):
                has_inputs = all(worker in (it.who_has or ()) for it in task.dependencies)
                if has_inputs and not shuffles.is_part_of_shuffle(task):
                    seconds = worker.executing.get(task, 0)
                    # The next try waits for a job that has most of its walltime left.
                    tasks.annotate(task, annotations.NEEDS_SECONDS, math.inf)
                    after = f" after {units.hms(seconds)}" if seconds >= 1 else ""
                    self._count_walltime(job, task, f"the task {task.key!r}{after}", _TASK_ADVICE)

    def interrupt_shuffles(self, worker: WorkerState) -> None:
        """Count the shuffles that start again because this worker goes."""
        job = job_of(worker, self._state)
        for barrier in shuffles.barriers_on(self._scheduler, [worker.address]):
            count = self._restarts.add(barrier, TOGETHER_SECONDS)
            if self._state.closed or barrier.state == "erred":
                continue
            if job and job.reason is Reason.WALLTIME and count < SHUFFLE_TRIES:
                advice = _SHUFFLE_ADVICE.format("Raise walltime=")
                self._count_walltime(job, barrier, "a shuffle", advice)
            elif count:
                whose = f"a worker of job {job.job_id}" if job else f"the worker {worker.address}"
                text = f"The end of {whose} has interrupted a shuffle"
                advice = _SHUFFLE_ADVICE.format("Use jobs that stay up until it is done")
                self._warn_or_fail(barrier, text, advice, count, SHUFFLE_TRIES)

    def workers_for_shuffle(self, barrier: TaskState) -> Collection[str]:
        """Return the workers of ordinary jobs that are not leaving, which may be none.

        A shuffle that has been interrupted before gets only those with much of their time left.
        """
        time_left = {}
        for worker in self._scheduler.workers.values():
            job = job_of(worker, self._state)
            if not (job and (job.reason or job.array.is_large)):
                time_left[worker.address] = ((job and job.limit_at) or math.inf) - monotonic()
        if barrier not in self._restarts.counts:
            return time_left.keys()
        enough = max(time_left.values(), default=0) / 2
        return [address for address, seconds in time_left.items() if seconds >= enough]

    def _count_walltime(self, job: Job, task: TaskState, what: str, advice: str) -> None:
        # Jobs that started together end together, which is one try.
        if count := self._by_walltimes.add(task, (job.walltime or 0) / 2):
            limit = units.hms(job.walltime or 0)
            text = f"The walltime of job {job.job_id} ({limit}) has interrupted {what}"
            self._warn_or_fail(task, text, advice, count, TRIES)

    def _warn_or_fail(self, task: TaskState, text: str, advice: str, count: int, most: int) -> None:
        if count < most:
            self._events.warn(f"{text}. It starts again. {advice}", (_TOPIC, task.prefix.name))
            return
        error = BatchSystemError(f"{text}. That makes {count} times. {advice}")
        # A shuffle's barrier that has finished cannot fail, so its dependents do.
        for failing in list(task.waiters or ()) if task.state == "memory" else [task]:
            tasks.fail(self._scheduler, failing, error)
