"""Check what tasks ask for, and add to it when a task proves to need more memory or a GPU."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

import distributed
from distributed import SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from ..config.job import JobSpec
from ..config.options import timeout_or_never
from ..dask_ext import placement, tasks
from ..dask_ext.scheduler import Scheduler, reschedule, run_soon
from ..state.cluster import ClusterState
from ..utils import annotations, checks, units
from .liveness import host_of, spec_of
from .placement import Placement

#: After running out of memory, a task asks for this many times as much. A pool with that much will
#: do. A large job is sized with room to spare, which makes it twice as large.
_GROWTH = 1.5
#: A task whose inputs exceed this fraction of a worker's memory asks for more from the start.
_INPUT_FRACTION = 0.8
_IMPLICIT = frozenset({annotations.MEMORY, annotations.ANY_GPU})
_ABOUT_GPUS = re.compile("cuda|cupy|gpu", re.IGNORECASE)
_STIMULUS = "drmaa-requirements"


def _resources(value: Any) -> dict[str, float]:
    """Accept Dask resources, and ``memory`` also as a size such as "8GiB"."""
    given = checks.mapping(value)
    if isinstance(memory := given.get(annotations.MEMORY), str):
        given[annotations.MEMORY] = units.size(memory)
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        amounts = {name: float(amount) for name, amount in given.items()}
        if all(0 <= amount < math.inf for amount in amounts.values()):
            return amounts
    raise ValueError("give each resource as a finite number, 0 or more")


_CHECKS: Mapping[str, checks.Check] = {
    annotations.TIMEOUT: timeout_or_never,
    annotations.DURATION: units.timeout,
    "resources": _resources,
}


class Requirements(SchedulerPlugin):
    """Keeps each task's annotations and resources valid and sufficient."""

    def __init__(self, scheduler: Scheduler, state: ClusterState, rules: Placement) -> None:
        self._scheduler, self._state, self._rules = scheduler, state, rules
        #: The implicit resources that any task has asked for. The others are left out of Dask's
        #: list of each worker's resources, where they would only puzzle the user.
        self._wanted_resources: set[str] = set()
        self._equipped_workers: set[WorkerState] = set()
        #: The bytes of inputs above which a task is sent to a large job.
        self._large_inputs = math.inf

    def update_graph(
        self, scheduler: distributed.Scheduler, *, annotations: Mapping[str, Any], **_: Any
    ) -> None:
        """Check new tasks' annotations, and fail the tasks that have a bad one."""
        errors: dict[TaskState, Exception] = {}
        for name in _CHECKS.keys() & annotations.keys():
            # Most tasks of a graph share the very same value, so each is checked only once.
            checked_by_id: dict[int, Any] = {}
            for key, value in annotations[name].items():
                if id(value) not in checked_by_id:
                    checked_by_id[id(value)] = self._check(name, value)
                task, checked = scheduler.tasks[key], checked_by_id[id(value)]
                if isinstance(checked, Exception):
                    errors[task], checked = checked, None
                self._set(task, name, checked)
        if errors:
            self._rules.hold(errors)
            run_soon(self._scheduler, self._fail, errors)

    def _check(self, name: str, value: object) -> Any:
        try:
            checked = checks.apply_one(name, value, _CHECKS[name])
        except ValueError as error:
            return error
        if name == "resources" and checked:
            self._want(_IMPLICIT.intersection(checked))
        return checked

    def _set(self, task: TaskState, name: str, value: Any) -> None:
        tasks.annotate(task, name, value)
        if value is None and task.annotations:
            del task.annotations[name]
        if name == "resources":
            task.resource_restrictions = value

    async def _fail(self, errors: Mapping[TaskState, Exception]) -> None:
        for task, error in errors.items():
            tasks.fail(self._scheduler, task, error)
        self._rules.release(errors)

    # Implicit resources

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        self._equip(scheduler.workers[worker])

    def refresh(self) -> None:
        """Take in new pools, and workers that have connected before their job was known."""
        specs = [pool.base.spec for pool in self._state.pools.values()]
        sizes = [spec.worker_memory for spec in specs if spec.max_memory and spec.worker_memory]
        self._large_inputs = _INPUT_FRACTION * min(sizes, default=math.inf)
        if self._wanted_resources:
            self._equipped_workers.intersection_update(self._scheduler.workers.values())
            for worker in set(self._scheduler.workers.values()) - self._equipped_workers:
                if self._equip(worker):
                    placement.offer_unrunnable_tasks(self._scheduler, worker, _STIMULUS)

    def _want(self, names: frozenset[str]) -> None:
        if not names <= self._wanted_resources:
            self._wanted_resources |= names
            for worker in self._scheduler.workers.values():
                self._equip(worker)

    def _equip(self, worker: WorkerState) -> bool:
        if spec := self._wanted_resources and spec_of(worker, self._state):
            names = self._wanted_resources & spec.all_resources.keys() - worker.resources.keys()
            self._scheduler.add_resources(
                worker.address, {it: spec.all_resources[it] for it in names}
            )
            self._equipped_workers.add(worker)
        return bool(spec)

    def _require(self, task: TaskState, name: str, amount: float) -> None:
        """Add to a task's resources, and take it from its worker if it has one."""
        self._want(frozenset([name]))
        if worker := task.processing_on:
            self._rules.hold([task])
            reschedule(self._scheduler, task.key, worker.address, _STIMULUS)
        task.resource_restrictions = {**(task.resource_restrictions or {}), name: amount}
        if worker:
            self._rules.release([task])

    # More memory

    def before_placing(self, task: TaskState) -> None:
        """Ask for more memory for a task whose inputs alone would fill an ordinary worker."""
        if self._large_inputs < math.inf and (size := task.get_nbytes_deps()) > self._large_inputs:
            limit = max(pool.base.spec.max_memory or 0 for pool in self._state.pools.values())
            if self._may_grow(task) and _memory_of(task) < size <= limit:
                self._require(task, annotations.MEMORY, min(size / _INPUT_FRACTION, limit))

    def grow(self, task: TaskState, worker: WorkerState, spec: JobSpec) -> bool:
        """Give more memory to a task that has run out of it, if ``max_memory`` allows."""
        had, limit = spec.worker_memory or worker.memory_limit, spec.max_memory
        if not (limit and 0 < had < limit and _memory_of(task) < limit and self._may_grow(task)):
            return False
        tasks.annotate(task, annotations.ALONE, True)
        self._require(task, annotations.MEMORY, min(_GROWTH * max(had, _memory_of(task)), limit))
        self._state.events.warn(
            f"The task {task.key!r} needs more than the {units.short_size(had)} that it had on "
            f"{host_of(worker)}. It is tried again in a larger job, of at most "
            f"{units.short_size(limit)} (max_memory=).",
            topic=("more memory", task.prefix.name, had),
        )
        return True

    def _may_grow(self, task: TaskState) -> bool:
        return self._state.places is None and not tasks.is_tied(task)

    # GPUs

    def move_to_gpu(self, waiting: set[TaskState], worker: WorkerState, error: str) -> bool:
        """Send tasks to a GPU if ``error`` says that their input cannot be loaded without one."""
        spec = spec_of(worker, self._state)
        has_gpu_pool = any(job_set.spec.gpus for job_set in self._state.sets)
        if not (spec and not spec.gpus and has_gpu_pool and _ABOUT_GPUS.search(error)):
            return False
        for task in waiting:
            self._require(task, annotations.ANY_GPU, amount=0)
        return True


def _memory_of(task: TaskState) -> float:
    return (task.resource_restrictions or {}).get(annotations.MEMORY, 0)
