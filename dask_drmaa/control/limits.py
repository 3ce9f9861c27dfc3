"""Track what the workers do, and hold the cluster to ``max_idle`` and ``max_core_hours``."""

import asyncio
from collections.abc import Collection
from itertools import chain
from time import monotonic
from typing import Any

import distributed
from distributed import SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from ..config.job import Needs
from ..dask_ext import retirement
from ..dask_ext.reports import PEAK, RESCHEDULED
from ..dask_ext.scheduler import Scheduler
from ..errors import RAISE_BUDGET
from ..state import idleness
from ..state.cluster import ClusterState
from ..state.jobs import Job
from ..utils import units
from . import backlog
from .backlog import needs_of
from .liveness import job_of, workers_of
from .placement import Placement
from .results import ResultStore

_WARNING_SHARE = 0.8
_STIMULUS = "drmaa-budget"


class ActivityTracker(SchedulerPlugin):
    """Records the tasks' time and the workers' peak memory, and which pools are in use."""

    def __init__(self, scheduler: Scheduler, state: ClusterState, rules: Placement) -> None:
        self._scheduler, self._state, self._rules = scheduler, state, rules
        #: Since the last ``take_activity``: pools that have run a task, and new tasks' needs.
        self._used: set[str] = set()
        self._needs: set[Needs] = set()
        #: The keys of unfinished tasks that have finished before: those that run again because a
        #: result was lost, and those that the user has asked for again.
        self._repeats: set[Any] = set()
        self._resubmitted: set[Any] = set()
        #: The keys of tasks that have saved their state, and are about to be scheduled again.
        self._checkpointed: set[Any] = set()

    def update_graph(
        self, scheduler: distributed.Scheduler, *, tasks: Collection[Any], **_: Any
    ) -> None:
        known = filter(None, map(scheduler.tasks.get, tasks))
        self._resubmitted.update(it.key for it in known if it.nbytes >= 0 and not it.who_has)

    def transition(self, key: Any, start: str, finish: str, *_: Any, **details: Any) -> None:
        """Note the needs of a task that starts, and the run time of one that stops."""
        task = self._scheduler.tasks[key]
        if start == "waiting" and finish == "processing":
            self._needs.add(needs_of(task))
        # Dask keeps the size of a result that it has released or lost.
        if finish == "processing" and task.nbytes >= 0 and key not in self._resubmitted:
            self._repeats.add(key)
        elif finish in ("memory", "forgotten"):
            self._resubmitted.discard(key)
        if start != "processing":
            return
        # For a task that was interrupted or cancelled, only the last heartbeat has the run time.
        (pool, seconds), concurrent = self._state.meter.tasks.pop(key, ("", 0)), 0
        if worker := self._scheduler.workers.get(details.get("worker", "")):
            steps = [step for step in details.get("startstops", ()) if step["action"] == "compute"]
            pool = worker.extra.get("pool", "")
            seconds = steps[-1]["stop"] - steps[-1]["start"] if steps else seconds
            concurrent = min(worker.nthreads, len(worker.processing) + 1)
            if finish == "memory":
                self._note_finished(task, worker, seconds)
        if pool:
            self._used.add(pool)
            self._state.meter.note_task(pool, seconds, concurrent)
            is_interrupted = finish == "released" and (task.who_wants or task.waiters)
            is_cut_off = finish == "erred" and self._state.over_budget and seconds > 0
            is_wasted = is_interrupted or is_cut_off or key in self._repeats
            if is_wasted and key not in self._checkpointed:
                self._state.meter.note_repeat(pool, seconds)
        self._repeats.discard(key)
        self._checkpointed.discard(key)

    def _note_finished(self, task: TaskState, worker: WorkerState, seconds: float) -> None:
        self._rules.note_duration(task, seconds)
        job = job_of(worker, self._state) if task.resource_restrictions else None
        if job and job.array.is_large:
            self._state.meter.note_large_task(job.array.pool, seconds, job.array.memory or 0)

    def log_event(self, topic: str, msg: Any) -> None:
        """Record a worker's report of its peak memory, or of a task that has saved its state."""
        task = self._scheduler.tasks.get(msg["key"]) if topic == RESCHEDULED else None
        if task and task.processing_on:
            self._checkpointed.add(task.key)
        worker = self._scheduler.workers.get(msg["worker"]) if topic == PEAK else None
        if worker and (job := job_of(worker, self._state)):
            node = worker.extra.get("job_node", 0)
            self._state.meter.note_memory(job.job_id, node, worker.name, msg["bytes"])
            self._state.meter.note_task(job.array.pool, 0, msg["threads"])

    def take_activity(self) -> tuple[set[str], set[Needs]]:
        """Return the pools that have run a task since the last call, and the needs of new tasks."""
        for worker in self._scheduler.workers.values():
            if worker.processing and (pool := worker.extra.get("pool")):
                self._used.add(pool)
                concurrent = min(worker.nthreads, len(worker.processing))
                self._state.meter.note_task(pool, 0, concurrent)
                for task in worker.executing.keys() & worker.processing:
                    self._state.meter.tasks[task.key] = pool, worker.executing[task]
        found, self._used, self._needs = (self._used, self._needs), set(), set()
        return found


class Limits:
    """Gives up the jobs of idle pools, and ends all jobs when the core-hours are used up."""

    def __init__(
        self,
        scheduler: Scheduler,
        state: ClusterState,
        counts: backlog.TaskCounter,
        store: ResultStore,
        rules: Placement,
    ) -> None:
        self._store = store
        self._scheduler, self._state, self._counter = scheduler, state, counts
        self._activity = ActivityTracker(scheduler, state, rules)
        scheduler.add_plugin(self._activity, name="drmaa-activity")

    # Idleness

    async def wake_for_waiting_tasks(self) -> None:
        """Bring back the jobs of idle pools that could run the waiting tasks."""
        if any(job_set.is_capped for job_set in self._state.sets):
            self._state.wake_for(*{needs for needs, _ in await self._counter.work()})

    def shrink_idle_pools(self, now: float) -> None:
        """Note which pools are in use, and lower the number of jobs that idle ones may have."""
        state, idle = self._state, []
        used, every_need = self._activity.take_activity()
        state.wake(used)
        state.wake_for(*every_need)
        for pool in state.pools.values():
            pool.note_time(now)
            idle += [job_set for job_set in pool.sets if idleness.is_idle(pool, job_set, now)]
        if idle:
            storable = self._store.storable_bytes()
            connected = backlog.demand(self._scheduler, state, [], storable).connected
            for job_set in idle:
                if not self._scheduler.drmaa_broadcasts or job_set.spec.max_idle is None:
                    idleness.set_cap(state.pools[job_set.pool], job_set, connected)

    # The limit

    async def enforce_limit(self) -> None:
        """Warn when most of ``max_core_hours`` is used, and end the jobs when all is."""
        state, limit = self._state, self._state.max_core_hours
        if limit is None:
            return
        hours = state.meter.core_hours(monotonic())
        state.note_spending(hours)
        remedy = f" {RAISE_BUDGET}"
        if state.over_budget:
            text = f"{state.over_budget} Its jobs are ended. {self._fate_of_results()}"
            state.events.warn(text, ("spent", limit), remedy, condition=lambda: state.over_budget)
            await self._end_all()
        elif hours >= _WARNING_SHARE * limit:
            cores = state.meter.cores_running()
            lasts = units.hms((limit - hours) * 3600 / (cores or 1))
            left = f" At this size, the rest lasts {lasts}." if cores else ""
            state.events.warn(
                f"The cluster has used {_WARNING_SHARE:.0%} of its max_core_hours={limit:g}."
                f"{left} Then its jobs end. {self._fate_of_results()}",
                ("nearly spent", limit),
                remedy,
                condition=lambda: state.max_core_hours == limit and not state.over_budget,
            )

    def _fate_of_results(self) -> str:
        if self._store.is_on:
            return "Their results are kept, as far as they fit the store."
        return "Their results are lost, since the store is off."

    async def _end_all(self) -> None:
        """End all jobs, each as soon as it has stored its results.

        Tasks fail first, or their errors would mention only lost workers.
        """
        state, scheduler, store = self._state, self._scheduler, self._store

        def workers_in(jobs: Collection[Job]) -> list[WorkerState]:
            return [worker for job in jobs for worker in workers_of(job, scheduler)]

        def terminate_all(saving: Collection[Job]) -> None:
            for job_set in state.sets:
                job_set.terminate_all("max_core_hours", monotonic(), saving)

        terminate_all(saving=(connected := {job for job in state.jobs() if job.addresses}))
        for worker in workers_in(connected):
            retirement.stop_assigning(scheduler, worker)
        await backlog.fail_unfinished(scheduler, state.budget_error())
        if connected:
            await store.check()
        at_risk = {job: store.at_risk(workers_of(job, scheduler)) for job in connected}
        store.save(chain.from_iterable(at_risk.values()))
        await asyncio.sleep(0)  # the store now refuses what it has no space for
        if state.over_budget:  # or the limit has been raised meanwhile, and the jobs drain
            saving = {job for job in connected if any(map(store.is_saving, at_risk[job]))}
            terminate_all(saving)
            # Removed workers exit, so the jobs end even if the batch system does not answer.
            await retirement.remove(scheduler, workers_in(connected - saving), _STIMULUS)
