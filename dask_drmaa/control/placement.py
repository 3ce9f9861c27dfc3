"""Decide which workers must not start a task, and bring fresh jobs for tasks that wait for time.

A worker is **unfit** for a task in three cases: its job has too little time left, its job is a
large one that is not meant for the task, or the task is held back.

A task *needs* its ``task_duration``, or else as long as tasks of the same name have taken. No task
needs more than a **fresh** job has, which is one in the first tenth of its working life. So a wrong
guess can delay a task, but never keeps it from running.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Set
from itertools import chain, islice
from time import monotonic
from typing import Any, NamedTuple

import distributed
from distributed import SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from ..backends.jobs import Reason
from ..config.job import Needs
from ..dask_ext import placement, runs, tasks
from ..dask_ext.scheduler import Scheduler, is_our_worker
from ..state import large_jobs, walltime
from ..state.cluster import ClusterState
from ..state.job_set import JobSet
from ..state.jobs import Job
from ..utils import annotations
from .backlog import needs_of

#: A job is fresh while it has this fraction of the time that it had when it connected.
_FRESH_FRACTION = 0.9
#: Answers are reused until the next ``refresh``, so they are worked out for this much later.
_LOOKAHEAD_SECONDS = 0.5
#: Tasks that are quicker than this start in any job.
_SHORT_SECONDS = 1
#: After each task, the estimate for its name falls by this fraction of the way to its duration.
_DECAY = 0.1
#: So many waiting tasks are looked at in one round. There may be millions.
_SAMPLE = 1000
_STIMULUS = "drmaa-placement"
_NONE: Set[WorkerState] = frozenset()


class _Demand(NamedTuple):
    """All of a task that decides which jobs it fits."""

    needs: Needs
    #: The seconds that tasks of its name have taken, and that its own earlier runs call for.
    seen: float
    proven: float


class Placement(SchedulerPlugin):
    """The ``Rules`` for the scheduler."""

    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, state
        self._held: set[TaskState] = set()
        #: By the name that tasks share: the seconds that they are expected to take.
        self._seen: dict[str, float] = {}
        #: The job of each of our workers, and the deadline that each has last been told.
        self._jobs: dict[WorkerState, tuple[JobSet, Job]] = {}
        self._deadlines: dict[WorkerState, float] = {}
        self._unfit: dict[_Demand, set[WorkerState]] = {}
        #: Whether any job has a time limit or is large. Otherwise all workers fit all tasks.
        self._has_limits = False
        self._shortest_usable = math.inf

    # What is known of tasks

    def hold(self, held: Iterable[TaskState]) -> None:
        """Keep tasks that are not running from starting, until ``release``."""
        self._held.update(held)

    def release(self, held: Collection[TaskState]) -> None:
        self._held.difference_update(held)
        waiting = [task for task in held if task.state == "no-worker"]
        waiting = [task for task in waiting if self._scheduler.tasks.get(task.key) is task]
        waiting.sort(
            key=lambda task: task.priority or (), reverse=True
        )  # Dask takes the last first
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
        return worker not in self._jobs or self.time_left(worker) >= _fresh(self._jobs[worker][1])

    def is_in_large_job(self, worker: WorkerState) -> bool:
        job_set, _ = self._jobs.get(worker, (None, None))
        return bool(job_set and job_set in self._state.pools[job_set.pool].large_sets)

    # Rules

    def unfit_workers(self, task: TaskState) -> Set[WorkerState]:
        if self._held and task in self._held:
            return self._scheduler.running
        if not self._has_limits or tasks.is_tied(task):
            return _NONE
        if (demand := self._demand_of(task)) not in self._unfit:
            self._unfit[demand] = {
                it for it in self._jobs if not self._fits(demand, *self._jobs[it])
            }
        return self._unfit[demand]

    def may_queue(self, task: TaskState) -> bool:
        duration = tasks.annotation(task, annotations.DURATION) or 0
        return duration <= self._shortest_usable and not (self._held and task in self._held)

    def seconds_to_start(self, task: TaskState, worker: WorkerState) -> float:
        if not self._has_limits or worker not in self._jobs or tasks.is_tied(task):
            return 0
        return _seconds_needed(self._demand_of(task), *self._jobs[worker])

    def _demand_of(self, task: TaskState) -> _Demand:
        seen = math.ceil(self._seen.get(task.prefix.name, 0)) if self._seen else 0
        return _Demand(needs_of(task), seen, tasks.annotation(task, annotations.NEEDS_SECONDS) or 0)

    def _fits(self, demand: _Demand, job_set: JobSet, job: Job) -> bool:
        pool = self._state.pools[job_set.pool]
        if job_set in pool.large_sets and not large_jobs.is_sized_for(pool, job_set, demand.needs):
            return False
        if dict(demand.needs).get(annotations.DURATION, 0) > walltime.usable(job.walltime):
            return False
        needed = _seconds_needed(demand, job_set, job)
        return not needed or monotonic() + _LOOKAHEAD_SECONDS + needed <= _deadline(job)

    # Following the jobs

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        self._follow(new := scheduler.workers[worker])
        for demand, unfit in self._unfit.items():
            if new in self._jobs and not self._fits(demand, *self._jobs[new]):
                unfit.add(new)

    def restart(self, scheduler: distributed.Scheduler) -> None:
        self._held.clear()
        self._seen.clear()

    def refresh(self) -> None:
        """Allow for the time that has passed, and for any change of the jobs."""
        scheduler, before = self._scheduler, self._deadlines
        self._deadlines = {it: before[it] for it in scheduler.workers.values() if it in before}
        self._jobs, self._unfit, self._has_limits = {}, {}, False
        self._shortest_usable = min(walltime.usable(it.walltime) for it in self._state.sets)
        for worker in scheduler.workers.values():
            self._follow(worker)
        for worker, deadline in self._deadlines.items():
            if deadline > before.get(worker, math.inf):
                placement.offer_unrunnable_tasks(scheduler, worker, _STIMULUS)
        for _ in range(_SAMPLE):  # a walltime that has become known only now may be too short
            if not scheduler.queued or self.may_queue(first := scheduler.queued.peek()):
                break
            scheduler.transitions({first.key: "released"}, _STIMULUS)
        placement.offer_queued_tasks_again(scheduler, _STIMULUS)

    def _follow(self, worker: WorkerState) -> None:
        """Note a worker's job, and tell the worker if its deadline has changed."""
        if not (found := self._state.find(worker.extra.get("job_id", worker.name))):
            return
        _, job = self._jobs[worker] = found
        self._has_limits |= job.walltime is not None or self.is_in_large_job(worker)
        deadline = min(_deadline(job), self._state.allocation_deadline)
        if deadline != self._deadlines.get(worker, math.inf) and is_our_worker(worker):
            message: Any = {"op": runs.DEADLINE, "seconds": deadline - monotonic()}
            self._scheduler.worker_send(worker.address, message)
        self._deadlines[worker] = deadline

    async def renew_jobs(self) -> None:
        """Ask early for the successors of jobs that are too old for the tasks that wait."""
        if not self._has_limits or self._state.over_budget:
            return
        scheduler = self._scheduler
        assigned = (islice(it.processing, 2 * it.nthreads) for it in scheduler.running)
        groups = scheduler.unrunnable, scheduler.queued, chain.from_iterable(assigned)
        waiting: Counter[_Demand] = Counter()
        for task in chain.from_iterable(islice(group, _SAMPLE) for group in groups):
            # One that is on an unfit worker has started there.
            if (unfit := self.unfit_workers(task)) and task.processing_on not in unfit:
                waiting[self._demand_of(task)] += task not in self._held
        for demand, count in waiting.items():
            self._renew_for(demand, count)

    def _renew_for(self, demand: _Demand, count: int) -> None:
        """Renew old jobs, until those that fit or are coming could run that many tasks at once."""
        old = []
        for job_set in self._state.capable_sets([demand.needs])[demand.needs]:
            pool, slots = self._state.pools[job_set.pool], job_set.spec.slots(demand.needs)
            if job_set in pool.large_sets and not large_jobs.is_sized_for(
                pool, job_set, demand.needs
            ):
                continue
            count -= slots * (0 if job_set.retries.paused_by else job_set.missing())
            for job in job_set.active_jobs():
                if not job.addresses or self._fits(demand, job_set, job):
                    count -= slots
                else:
                    old.append((job_set.spec.specialised, _deadline(job), slots, job_set, job))
        for *_, slots, job_set, job in sorted(old, key=lambda entry: entry[:2]):
            if count > 0:
                job_set.ask_for_successor(job, Reason.WALLTIME, monotonic())
                count -= slots


def _deadline(job: Job) -> float:
    """Return when the tasks that run in a job are interrupted."""
    return min(walltime.evacuation_time(job), job.evacuate_at)


def _fresh(job: Job) -> float:
    """Return the least time that a job has left while it is fresh."""
    return _FRESH_FRACTION * (walltime.evacuation_time(job) - (job.connected_at or 0))


def _seconds_needed(demand: _Demand, job_set: JobSet, job: Job) -> float:
    """Return the seconds that this job must have left for such a task to start in it."""
    if job.limit_at is None:
        return 0
    declared = dict(demand.needs).get(annotations.DURATION) or job_set.spec.task_duration
    return max(
        0, min(max(declared or demand.seen, demand.proven), _fresh(job) - _LOOKAHEAD_SECONDS)
    )
