"""Find the task that has killed a worker, and try the others again without counting it.

Dask blames every task that was assigned to the worker. Here only those that were running are
*suspects*. Several suspects are each tried again alone, with no other task in their worker.
"""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from distributed.scheduler import TaskState, WorkerState

from ..causes import Kind
from ..config.job import JobSpec
from ..dask_ext import runs, tasks
from ..dask_ext.hooks import DeathReport
from ..dask_ext.scheduler import Scheduler, reschedule, run_soon
from ..state import walltime
from ..state.cluster import ClusterState
from ..utils import annotations, units
from ..utils.annotations import must_run_alone
from ..utils.output import counted
from .deaths import Death, Deaths
from .liveness import host_of, spec_of
from .placement import Placement
from .requirements import Requirements
from .results import ResultStore

#: A task fails when it has killed this many workers alone, and in the same way.
SAME_DEATHS = 2
#: How long the report of a worker's latest result may lag behind its other messages.
_REPORT_SECONDS = 1
_LACK_OF_MEMORY = (Kind.OUT_OF_MEMORY, Kind.SIGKILLED)
_STIMULUS = "drmaa-blame"


@dataclass
class _Charges:
    """The deaths of workers in which one task was a suspect."""

    total: int = 0
    #: Those since the task last got more memory.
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
        store: ResultStore,
    ) -> None:
        self._scheduler, self._state, self._deaths = scheduler, state, deaths
        self._rules, self._requirements, self._store = rules, requirements, store
        self._by_task: WeakKeyDictionary[TaskState, _Charges] = WeakKeyDictionary()
        #: For each task that must run alone: which of its runs has last started, and when.
        self._started: WeakKeyDictionary[TaskState, tuple[Any, float]] = WeakKeyDictionary()
        scheduler.handlers["drmaa_starts_alone"] = self._note_start

    async def _note_start(self, key: Any, results: int) -> None:
        """Answer a worker that is about to run a suspect, once its ``results`` are stored."""
        if (task := self._scheduler.tasks.get(key)) and (worker := task.processing_on):
            deadline = monotonic() + _REPORT_SECONDS
            while len(worker.has_what) < results and monotonic() < deadline:
                await asyncio.sleep(0.005)
            await self._store.save_soon(worker.has_what)
            self._started[task] = task.run_id, monotonic()

    def worker_lost(self, worker: WorkerState) -> DeathReport | None:
        """Take over the blame for a lost worker of ours, and return the report of its death.

        If its job was about to be killed anyway, no task is blamed.
        """
        if self._state.closed or not (death := self._deaths.death_of(worker)):
            return None
        for task in worker.processing:
            task.suspicious = -1  # Dask's own count, which it is about to raise, stays at 0
        if worker.processing and not walltime.may_be_killed(death.job, monotonic()):
            self._rules.hold(worker.processing)
            assigned = {task.run_id: task for task in worker.processing}
            run_soon(self._scheduler, self._judge, death, assigned, monotonic())
        return partial(self._deaths.report, death)

    async def _judge(self, death: Death, assigned: dict[Any, TaskState], died_at: float) -> None:
        try:
            report = await self._deaths.report(death)
            suspects, is_alone = self._suspects(death, assigned)
            if death.kind():
                self._store.lower_cost_threshold()
            for task in suspects:
                is_wanted = self._scheduler.tasks.get(task.key) is task
                if is_wanted and (error := self._verdict(task, death, is_alone, report, died_at)):
                    del self._by_task[task]  # so that retry() starts afresh
                    tasks.annotate(task, annotations.LOG, death.job.error_log)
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
        if unpickled and must_run_alone(unpickled):  # it is unpickled on arrival all the same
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
        if started:
            return started[-1:], True
        suspects = [task for task in every if not must_run_alone(task)] or every
        return suspects, len(suspects) == 1

    def _start_of(self, task: TaskState) -> tuple[Any, float]:
        return self._started.get(task, (None, math.inf))

    def _verdict(
        self, task: TaskState, death: Death, is_alone: bool, report: str, died_at: float
    ) -> Exception | None:
        """Count a death against a suspect. Return its error, or None if it is tried again."""
        charges, kind = self._by_task.setdefault(task, _Charges()), death.kind()
        timeout = tasks.annotation(task, annotations.TIMEOUT) or death.spec.task_timeout or math.inf
        run_id, started_at = self._start_of(task)
        is_overdue = run_id == task.run_id and died_at > started_at + timeout
        if is_alone and timeout < math.inf and (kind is Kind.TIMED_OUT or is_overdue):
            return None if _use_retry(task) else _timeout_error(task, death, timeout)

        charges.total, charges.count = charges.total + 1, charges.count + 1
        # A task that must run alone can still run beside one that has seceded, or fetch inputs
        # beside others. Such deaths count only towards allowed-failures.
        may_fail = is_alone or must_run_alone(task)
        is_last_try = may_fail and charges.count > self._scheduler.allowed_failures
        needs_memory = kind in _LACK_OF_MEMORY and (is_alone or is_last_try)
        if needs_memory and self._requirements.grow(task, death.worker, death.spec):
            charges.count = 0
            return None
        if is_alone and kind:
            charges.alone[death.job.array.kind, kind] += 1
            is_last_try |= charges.alone[death.job.array.kind, kind] >= SAME_DEATHS
        if is_last_try and not _use_retry(task):
            return _killed_worker(task, death, charges.total, report)
        # A job that vanishes once is no reason to run all of its tasks one by one.
        if kind or charges.count > min(1, self._scheduler.allowed_failures):
            tasks.annotate(task, annotations.ALONE, True)
        return None

    def retry_with_more_memory(self, task: TaskState, worker: WorkerState) -> bool:
        """Try a task that has raised MemoryError again, first alone and then in larger jobs."""
        if not (spec := spec_of(worker, self._state)):
            return False
        if spec.max_memory and worker.nthreads > 1 and not must_run_alone(task):
            tasks.annotate(task, annotations.ALONE, True)
            reschedule(self._scheduler, task.key, worker.address, _STIMULUS)
            return True
        if self._requirements.grow(task, worker, spec):
            return True
        text = f"The task {task.key!r} has raised MemoryError. {_memory_advice(spec)}"
        self._state.events.warn(text, topic=("MemoryError", task.prefix.name))
        return False


def _use_retry(task: TaskState) -> bool:
    """Use up one of the task's own ``retries``, and return whether there was one."""
    had_one, task.retries = task.retries > 0, max(0, task.retries - 1)
    return had_one


def _killed_worker(task: TaskState, death: Death, count: int, report: str) -> Exception:
    lines = [
        f"{counted(count, 'worker')} died while running the task {task.key!r}.",
        *f"The last {report}".split("\n"),
    ]
    if death.kind() in _LACK_OF_MEMORY:
        lines.insert(-1, _memory_advice(death.spec))  # the last line has the log
    return tasks.killed_worker(task, death.worker, count, "\n".join(lines))


def _memory_advice(spec: JobSpec) -> str:
    limit = (
        f"Its job is limited by max_memory, which is {units.mebibytes(spec.max_memory)} MiB."
        if spec.max_memory
        else "With max_memory=, such a task would be tried again in a larger job."
    )
    return (
        f"{limit} If a pool has larger workers, submit the task again with the size that it needs, "
        'as in resources={"memory": "16GiB"}, and with pure=False.'
    )


def _timeout_error(task: TaskState, death: Death, timeout: float) -> Exception:
    """Return the error of a task that held the GIL, with its part of ``faulthandler``'s stacks."""
    where = " It held the GIL. Its stack is in the job's log."
    for thread in death.record.stacks.split("\n\n") if death.record else ():
        own, found, _ = thread.partition(runs.DASKS_LAST_FILE)
        # The first line names the thread, and the last is the start of Dask's frame.
        if found and (frames := own.strip().splitlines()[1:-1]):
            where = "\n".join([" It held the GIL here:", *reversed(frames)])
    return runs.timeout_error(task.key, timeout, death.job.job_id, host_of(death.worker), where)
