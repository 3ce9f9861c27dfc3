"""Find the task that has killed a worker, and try the others again without counting it.

Dask blames every task that was assigned to the worker. Here only those that were running are
*suspects*. Several suspects are each tried again alone, with no other task in their worker.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from distributed.scheduler import TaskState, WorkerState

from ..causes import Kind
from ..dask_ext import runs, tasks
from ..dask_ext.hooks import DeathReport
from ..dask_ext.scheduler import Scheduler, reschedule, run_soon
from ..state import walltime
from ..state.cluster import ClusterState
from ..utils import annotations, units
from .deaths import Death, Deaths
from .liveness import host_of, spec_of
from .placement import Placement
from .requirements import Requirements

#: A task fails when it has killed this many workers alone, and in the same way.
SAME_DEATHS = 2
_LACK_OF_MEMORY = (Kind.OUT_OF_MEMORY, Kind.SIGKILLED)
_STIMULUS = "drmaa-blame"


@dataclass
class _Deaths:
    """The workers that have died while one task was a suspect."""

    count: int = 0
    #: Those in which it ran alone, by the kind of job and of cause.
    alone: Counter[tuple[int, Kind]] = field(default_factory=Counter)


class Blame:
    """Holds back a dead worker's tasks until the cause is known, and then decides on each."""

    def __init__(
        self,
        scheduler: Scheduler,
        state: ClusterState,
        deaths: Deaths,
        rules: Placement,
        requirements: Requirements,
    ) -> None:
        self._scheduler, self._state, self._deaths = scheduler, state, deaths
        self._rules, self._requirements = rules, requirements
        self._by_task: WeakKeyDictionary[TaskState, _Deaths] = WeakKeyDictionary()
        #: For each task that must run alone: which of its runs has last started, and when.
        self._started: WeakKeyDictionary[TaskState, tuple[Any, float]] = WeakKeyDictionary()
        scheduler.handlers["drmaa_starts_alone"] = self._note_start

    def _note_start(self, key: Any) -> None:
        if task := self._scheduler.tasks.get(key):
            self._started[task] = task.run_id, monotonic()

    def worker_lost(self, worker: WorkerState) -> DeathReport | None:
        """Take over the blame for a lost worker of ours, and return the report of its death.

        If its job was about to be killed anyway, no task is blamed.
        """
        if self._state.closed or not (death := self._deaths.death_of(worker)):
            return None
        for task in worker.processing:
            task.suspicious = -1  # Dask is about to add one, and would fail the task by itself
        if worker.processing and not walltime.may_be_killed(death.job, monotonic()):
            self._rules.hold(worker.processing)
            assigned = {task.run_id: task for task in worker.processing}
            run_soon(self._scheduler, self._judge, death, assigned, monotonic())
        return partial(self._deaths.report, death)

    async def _judge(self, death: Death, assigned: dict[Any, TaskState], died_at: float) -> None:
        try:
            report = await self._deaths.report(death)
            suspects, is_alone = self._suspects(death, assigned)
            for task in suspects:
                is_wanted = self._scheduler.tasks.get(task.key) is task
                if is_wanted and (error := self._verdict(task, death, is_alone, report, died_at)):
                    del self._by_task[task]  # so that retry() starts afresh
                    tasks.fail(self._scheduler, task, error)
        finally:
            self._rules.release(assigned.values())

    def _suspects(
        self, death: Death, assigned: dict[Any, TaskState]
    ) -> tuple[list[TaskState], bool]:
        """Return the tasks that may have been running, and whether one was running alone."""
        if not (record := death.record):
            return self._suspects_without_record(assigned)
        unpickled = assigned.get(record.unpickling)
        if unpickled and _must_run_alone(unpickled):  # it is unpickled on arrival all the same
            return [unpickled], True
        if run_ids := [*record.running, *([record.unpickling] if unpickled else [])]:
            return [assigned[it] for it in run_ids if it in assigned], len(run_ids) == 1
        # No task was running, so the worker may have died of the inputs that it was fetching.
        return list(assigned.values()), len(assigned) == 1

    def _suspects_without_record(
        self, assigned: dict[Any, TaskState]
    ) -> tuple[list[TaskState], bool]:
        """Go by the tasks that must run alone, each of which says when it starts."""
        every = list(assigned.values())
        started = [task for run_id, task in assigned.items() if self._start_of(task)[0] == run_id]
        suspects = started[-1:] or [task for task in every if not _must_run_alone(task)] or every
        return suspects, len(suspects) == 1

    def _start_of(self, task: TaskState) -> tuple[Any, float]:
        return self._started.get(task, (None, math.inf))

    def _verdict(
        self, task: TaskState, death: Death, is_alone: bool, report: str, died_at: float
    ) -> Exception | None:
        """Count a death against a suspect. Return its error, or None if it is tried again."""
        deaths, kind = self._by_task.setdefault(task, _Deaths()), death.kind()
        timeout = tasks.annotation(task, annotations.TIMEOUT) or death.spec.task_timeout or math.inf
        run_id, started_at = self._start_of(task)
        is_overdue = run_id == task.run_id and died_at > started_at + timeout
        if is_alone and timeout < math.inf and (kind is Kind.TIMED_OUT or is_overdue):
            return None if _use_retry(task) else _timeout_error(task, death, timeout)

        deaths.count += 1
        # Tasks that have seceded or only fetched inputs have company, even if they must run alone.
        is_isolated = is_alone or _must_run_alone(task)
        is_last_try = is_isolated and deaths.count > self._scheduler.allowed_failures
        needs_memory = kind in _LACK_OF_MEMORY and (is_alone or is_last_try)
        if needs_memory and self._requirements.grow(task, death.worker, death.spec):
            deaths.count = 0
            return None
        if is_alone and kind:
            deaths.alone[death.job.array.kind, kind] += 1
            is_last_try |= deaths.alone[death.job.array.kind, kind] >= SAME_DEATHS
        if is_last_try and not _use_retry(task):
            return _killed_worker(task, death, deaths.count, report)
        # A job that vanishes once is no reason to run all of its tasks one by one.
        if kind or deaths.count > min(1, self._scheduler.allowed_failures):
            tasks.annotate(task, annotations.ALONE, True)
        return None

    def retry_with_more_memory(self, task: TaskState, worker: WorkerState) -> bool:
        """Treat a MemoryError as such a death, as long as a larger job can follow from it."""
        spec = spec_of(worker, self._state)
        if not (spec and spec.max_memory):
            return False
        if worker.nthreads > 1 and not _must_run_alone(task):
            tasks.annotate(task, annotations.ALONE, True)
            reschedule(self._scheduler, task.key, worker.address, _STIMULUS)
            return True
        return self._requirements.grow(task, worker, spec)


def _must_run_alone(task: TaskState) -> bool:
    return bool(tasks.annotation(task, annotations.ALONE))


def _use_retry(task: TaskState) -> bool:
    """Use up one of the task's own ``retries``, and return whether there was one."""
    had_one, task.retries = task.retries > 0, max(0, task.retries - 1)
    return had_one


def _killed_worker(task: TaskState, death: Death, count: int, report: str) -> Exception:
    workers = "1 worker" if count == 1 else f"{count} workers"
    lines = [f"{workers} died while running the task {task.key!r}.", f"The last {report}"]
    if death.kind() in _LACK_OF_MEMORY:
        limit = death.spec.max_memory
        advice = (
            f"No job for it may have more than max_memory, which is {units.short_size(limit)}."
            if limit
            else "To have such tasks tried again in larger jobs, give the cluster max_memory=."
        )
        lines.insert(
            1,
            f"{advice} To send it to a pool with more memory, submit it again with "
            'resources={"memory": bytes} and pure=False.',
        )
    return tasks.killed_worker(task, death.worker, count, "\n".join(lines))


def _timeout_error(task: TaskState, death: Death, timeout: float) -> Exception:
    """Return the error of a task that held the GIL, with its part of ``faulthandler``'s stacks."""
    where = " It held the GIL, and its stack is in the job's log."
    for thread in death.record.stacks.split("\n\n") if death.record else ():
        own, found, _ = thread.partition(runs.DASKS_LAST_FILE)
        if found:  # the first line names the thread, and the last is the start of Dask's frame
            frames = reversed(own.strip().splitlines()[1:-1])
            where = "\n".join([" It held the GIL here:", *frames]).removesuffix(" here:")
    return runs.timeout_error(task.key, timeout, death.job.job_id, host_of(death.worker), where)
