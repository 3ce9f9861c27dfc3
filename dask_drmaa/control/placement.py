"""Decide which workers must not start a task. ``renewal`` brings fresh jobs for those that wait.

A worker is **unfit** for a task in three cases: its job has too little time left, its job is a
large one that is not meant for the task, or the task is held back.

A task *needs* its ``task_duration``, or else as long as tasks of the same name have taken. No task
needs more than a **fresh** job has, which is one in the first tenth of its working life. So a wrong
guess can delay a task, but never keeps it from running.
"""

import math
from collections.abc import Collection, Iterable, Set
from time import monotonic
from typing import Any, NamedTuple

import distributed
from distributed import SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from ..config.job import Needs
from ..dask_ext import placement, runs, tasks
from ..dask_ext.scheduler import Scheduler, is_our_worker
from ..state import large_jobs, walltime
from ..state.cluster import ClusterState
from ..state.job_set import JobSet
from ..state.jobs import Job
from ..utils import annotations
from .backlog import needs_of
from .liveness import find_job

#: A job is fresh while it has this fraction of the time that it had when it connected.
_FRESH_FRACTION = 0.9
#: A job must have this much time to spare, since an answer is reused until the next ``refresh``.
_LOOKAHEAD_SECONDS = 0.5
#: Tasks that are quicker than this start in any job.
_SHORT_SECONDS = 1
#: After each task, the estimate for its name falls by this fraction of the way to its duration.
_DECAY = 0.1
#: At most this many tasks are taken out of Dask's queue in one round.
_BATCH = 1000
_STIMULUS = "drmaa-placement"
_NONE: Set[WorkerState] = frozenset()


class Wants(NamedTuple):
    """All of a task that decides which jobs it fits."""

    needs: Needs
    #: The seconds that tasks of its name have taken.
    seen: float
    #: The seconds that an earlier run of this very task has shown it to need.
    proven: float


class Placement(SchedulerPlugin):
    """Tells the scheduler which workers are unfit for a task. It is that scheduler's ``Rules``."""

    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, state
        self._held: set[TaskState] = set()
        #: By the name that tasks share: the seconds that they are expected to take.
        self._seen: dict[str, float] = {}
        #: The job of each of our workers, and the deadline that each has last been told.
        self._jobs: dict[WorkerState, tuple[JobSet, Job]] = {}
        self._deadlines: dict[WorkerState, float] = {}
        self._unfit: dict[Wants, set[WorkerState]] = {}
        #: Whether any job has a time limit or is large. Otherwise all workers fit all tasks.
        self.has_limits = False
        self._shortest_usable = math.inf

    # What is known of tasks

    def hold(self, held: Iterable[TaskState]) -> None:
        """Keep tasks that are not running from starting, until ``release``."""
        self._held.update(held)

    def release(self, held: Collection[TaskState]) -> None:
        self._held.difference_update(held)
        waiting = [task for task in held if task.state == "no-worker"]
        waiting = [task for task in waiting if self._scheduler.tasks.get(task.key) is task]
        # Dask takes the last transition first.
        waiting.sort(key=lambda task: task.priority or (), reverse=True)
        self._scheduler.transitions({task.key: "processing" for task in waiting}, _STIMULUS)

    def note_duration(self, task: TaskState, seconds: float) -> None:
        """Learn from a run. The estimate rises at once, and falls slowly."""
        # Lambdas share a name, but have nothing else in common.
        if (seconds >= _SHORT_SECONDS or self._seen) and task.prefix.name != "lambda":
            before = self._seen.pop(task.prefix.name, 0)
            if (after := max(seconds, before - _DECAY * (before - seconds))) >= _SHORT_SECONDS:
                self._seen[task.prefix.name] = after

    def time_left(self, worker: WorkerState) -> float:
        return self._deadlines.get(worker, math.inf) - monotonic()

    def is_fresh(self, worker: WorkerState) -> bool:
        return worker not in self._jobs or self.time_left(worker) >= _seconds_while_fresh(
            self._jobs[worker][1]
        )

    # Rules

    def unfit_workers(self, task: TaskState) -> Set[WorkerState]:
        if self._held and task in self._held:
            return self._scheduler.running
        if not self.has_limits or tasks.is_tied(task):
            return _NONE
        if (wants := self.wants_of(task)) not in self._unfit:
            self._unfit[wants] = {it for it in self._jobs if not self.fits(wants, *self._jobs[it])}
        return self._unfit[wants]

    def may_queue(self, task: TaskState) -> bool:
        duration = tasks.annotation(task, annotations.DURATION) or 0
        return duration <= self._shortest_usable and not (self._held and task in self._held)

    def seconds_needed(self, task: TaskState, worker: WorkerState) -> float:
        if not self.has_limits or worker not in self._jobs or tasks.is_tied(task):
            return 0
        return _seconds_needed(self.wants_of(task), *self._jobs[worker])

    def wants_of(self, task: TaskState) -> Wants:
        seen = math.ceil(self._seen.get(task.prefix.name, 0)) if self._seen else 0
        return Wants(needs_of(task), seen, tasks.annotation(task, annotations.NEEDS_SECONDS) or 0)

    def fits(self, wants: Wants, job_set: JobSet, job: Job) -> bool:
        if large_jobs.refuses(self._state.pools[job_set.pool], job_set, wants.needs):
            return False
        if dict(wants.needs).get(annotations.DURATION, 0) > walltime.usable(job.walltime):
            return False
        needed = _seconds_needed(wants, job_set, job)
        return not needed or monotonic() + _LOOKAHEAD_SECONDS + needed <= walltime.task_deadline(
            job
        )

    # Following the jobs

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        self._follow(new := scheduler.workers[worker])
        for wants, unfit in self._unfit.items():
            if new in self._jobs and not self.fits(wants, *self._jobs[new]):
                unfit.add(new)

    def restart(self, scheduler: distributed.Scheduler) -> None:
        self._held.clear()
        self._seen.clear()

    def refresh(self) -> None:
        """Allow for the time that has passed, and for any change of the jobs."""
        scheduler, before = self._scheduler, self._deadlines
        self._deadlines = {it: before[it] for it in scheduler.workers.values() if it in before}
        self._jobs, self._unfit, self.has_limits = {}, {}, False
        self._shortest_usable = min(walltime.usable(it.walltime) for it in self._state.sets)
        for worker in scheduler.workers.values():
            self._follow(worker)
        for worker, deadline in self._deadlines.items():
            if deadline > before.get(worker, math.inf):
                placement.offer_unrunnable_tasks(scheduler, worker, _STIMULUS)
        for _ in range(_BATCH):  # a walltime that has become known only now may be too short
            if not scheduler.queued or self.may_queue(first := scheduler.queued.peek()):
                break
            scheduler.transitions({first.key: "released"}, _STIMULUS)
        placement.offer_queued_tasks_again(scheduler, _STIMULUS)

    def _follow(self, worker: WorkerState) -> None:
        """Note a worker's job, and tell the worker if its deadline has changed."""
        if not (found := find_job(worker, self._state)):
            return
        _, job = self._jobs[worker] = found
        self.has_limits |= job.walltime is not None or job.array.is_large
        deadline = min(walltime.task_deadline(job), self._state.allocation_deadline)
        if deadline != self._deadlines.get(worker, math.inf) and is_our_worker(worker):
            message: Any = {"op": runs.DEADLINE, "seconds": deadline - monotonic()}
            self._scheduler.worker_send(worker.address, message)
        self._deadlines[worker] = deadline


def _seconds_while_fresh(job: Job) -> float:
    """Return the least time that a job has left while it is fresh."""
    return _FRESH_FRACTION * (walltime.evacuation_time(job) - (job.connected_at or 0))


def _seconds_needed(wants: Wants, job_set: JobSet, job: Job) -> float:
    """Return the seconds that this job must have left for such a task to start in it."""
    if job.limit_at is None:
        return 0
    declared = dict(wants.needs).get(annotations.DURATION) or job_set.spec.task_duration
    needed = max(declared or wants.seen, wants.proven)
    return max(0, min(needed, _seconds_while_fresh(job) - _LOOKAHEAD_SECONDS))
