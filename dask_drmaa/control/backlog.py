"""Read the scheduler's load: the workers' tasks and data, and the tasks that wait."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from itertools import chain, islice
from time import monotonic

from distributed import Status
from distributed.scheduler import TaskPrefix, TaskState, WorkerState

from ..config.job import Needs
from ..dask_ext import tasks
from ..dask_ext.scheduler import Scheduler, is_working
from ..state.adaptation import Demand
from ..state.cluster import ClusterState
from ..state.jobs import Job
from ..state.policy import JobLoad, Work
from ..utils import annotations
from .liveness import workers_of

#: joblib runs this task to see whether a worker comes, unless its client has our overrides.
_JOBLIB_PROBE = "joblib_probe_task"


def demand(
    scheduler: Scheduler,
    state: ClusterState,
    work: list[tuple[Needs, Work]],
    storable: Mapping[WorkerState, float],
) -> Demand:
    """Return what adaptive scaling needs to know of the tasks and of each connected job.

    ``storable`` has the bytes of each worker's results that need no job to hold them.
    """
    blocked = sum(group.states["waiting"] for group in scheduler.task_groups.values())
    pinned = _needed_by_extensions(scheduler)
    connected = [job for job in state.jobs() if job.addresses]
    jobs = {job.job_id: _load_of(scheduler, job, pinned, storable) for job in connected}
    return Demand(work, blocked, jobs)


def _load_of(
    scheduler: Scheduler, job: Job, pinned: set[str], storable: Mapping[WorkerState, float]
) -> JobLoad:
    workers = workers_of(job, scheduler)
    # If a worker pauses with no data, adding more like it would not help.
    full = [worker for worker in workers if worker.nbytes and worker.status == Status.paused]
    return JobLoad(
        job.job_id,
        busy=any(worker.processing or worker.address in pinned for worker in workers),
        data=sum(worker.nbytes for worker in workers),
        memory=sum(worker.memory_limit or math.inf for worker in workers),
        # A paused worker is full, however few bytes Dask has counted for its results.
        unmeasured=sum(worker.memory_limit - worker.nbytes for worker in full),
        actors=sum(len(worker.actors) for worker in workers),
        storable=sum(storable[worker] for worker in workers),
    )


def longest_task(scheduler: Scheduler) -> float:
    """Return the duration in seconds of the slowest kind of task."""
    return max((tasks.seconds(group.prefix) for group in scheduler.task_groups.values()), default=0)


def load(scheduler: Scheduler, job: Job) -> tuple[int, ...]:
    """Return the job's number of actors, number of assigned tasks, and bytes of data."""
    workers = workers_of(job, scheduler)
    loads = [(len(worker.actors), len(worker.processing), worker.nbytes) for worker in workers]
    return tuple(map(sum, zip((0, 0, 0), *loads, strict=True)))


def _needed_by_extensions(scheduler: Scheduler) -> set[str]:
    """Return the workers that must stay even when idle, as for a shuffle or an actor."""
    free = [worker for worker in scheduler.workers.values() if not worker.actors]
    for plugin in scheduler.plugins.values():
        if choose := getattr(plugin, "valid_workers_downscaling", None):
            free = choose(scheduler, free)
    return set(scheduler.workers) - {worker.address for worker in free}


def steal_now(scheduler: Scheduler) -> None:
    """Let idle workers take tasks from busy ones now. Dask does so only once a second."""
    if "stealing" in scheduler.periodic_callbacks:
        scheduler.extensions["stealing"].balance()


def all_paused(scheduler: Scheduler) -> bool:
    """Return whether tasks wait while every worker has paused for lack of memory."""
    paused = [worker for worker in scheduler.workers.values() if worker.status == Status.paused]
    waiting = (
        scheduler.queued or scheduler.unrunnable or any(worker.processing for worker in paused)
    )
    return bool(paused and waiting and not scheduler.running)


def actors(scheduler: Scheduler, job: Job) -> list[str]:
    """Return the keys of the actors that live in the job."""
    return sorted(str(task.key) for worker in workers_of(job, scheduler) for task in worker.actors)


def joblib_runs_locally(scheduler: Scheduler) -> bool:
    """Return whether joblib will use the user's process, as it does with one thread."""
    return _JOBLIB_PROBE in scheduler.task_prefixes and scheduler.total_nthreads == 1


def joblib_waits(scheduler: Scheduler) -> bool:
    """Return whether joblib is waiting for a first worker."""
    probe = scheduler.task_prefixes.get(_JOBLIB_PROBE)
    return bool(probe and probe.states["no-worker"] + probe.states["queued"])


#: How many tasks are counted before the event loop gets to run again.
_BATCH = 2000
#: A count is valid for this long for each task in it, about forty times as long as it took.
_VALID_SECONDS_PER_TASK = 4e-5

#: What tasks are counted by: their prefix, their needs, and any workers or hosts they must run on.
_Kind = tuple[TaskPrefix, Needs, frozenset[str] | None]


class TaskCounter:
    """Counts the tasks that could run now, by the resources that they need.

    There may be millions, so a count is reused for a while, and is made in batches that let the
    event loop run.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: Tasks that no connected worker can run, and those that run or wait for a thread.
        self._unrunnable: Counter[_Kind] = Counter()
        self._others: Counter[_Kind] = Counter()
        self._sizes = 0, 0, 0
        self._valid_until = -math.inf
        self._counting = asyncio.Lock()

    async def work(self) -> list[tuple[Needs, Work]]:
        """Return the tasks that run or wait only for a worker, if a new job could help."""
        await self._refresh()
        return [
            (needs, Work(count, tasks.seconds(prefix), prefix.duration_average >= 0))
            for (prefix, needs, places), count in (self._unrunnable + self._others).items()
            if not places
        ]

    async def unrunnable(self) -> tuple[set[Needs], set[frozenset[str]]]:
        """Describe the tasks that no connected worker can run.

        Returns the resources that they need, and the sets of absent workers or hosts to which they
        are restricted.
        """
        await self._refresh()
        scheduler = self._scheduler
        needs = {needs for _, needs, _ in self._unrunnable}
        if scheduler.queued and not is_working(scheduler):
            needs.add(needs_of(scheduler.queued.peek()))
        awaited = {places for _, _, places in self._unrunnable if places}
        present = {*scheduler.workers, *scheduler.aliases, *scheduler.host_info} if awaited else ()
        return needs, {places for places in awaited if places.isdisjoint(present)}

    async def _refresh(self) -> None:
        """Count again if the last count is old, or if a tenth of the tasks has come or gone."""
        async with self._counting:
            scheduler, workers = self._scheduler, self._scheduler.workers.values()
            queued, assigned = (
                len(scheduler.queued),
                sum(len(worker.processing) for worker in workers),
            )
            sizes = len(scheduler.unrunnable), assigned, queued
            change = sum(abs(now - then) for now, then in zip(sizes, self._sizes, strict=True))
            if monotonic() < self._valid_until and change <= sum(sizes) / 10:
                return
            # Dask queues no task with resources, and there may be millions, so a sample will do.
            sample = Counter(map(_kind, islice(scheduler.queued, _BATCH)))
            others = Counter({kind: n * queued // sample.total() for kind, n in sample.items()})
            # A task that has seceded holds no thread.
            running = list(chain.from_iterable(w.processing - w.long_running for w in workers))
            self._unrunnable = await _count(scheduler.unrunnable)
            self._others, self._sizes = others + await _count(running), sizes
            looked_at = sum(sizes) - queued + sample.total()
            self._valid_until = monotonic() + looked_at * _VALID_SECONDS_PER_TASK


async def fail_unrunnable(scheduler: Scheduler, error: Exception, needs: Needs) -> None:
    """Raise ``error`` in whoever waits for a task with these needs that no worker can run."""
    unrunnable = ("no-worker",) if is_working(scheduler) else ("no-worker", "queued")
    await _fail(scheduler, error, lambda task: task.state in unrunnable and needs_of(task) == needs)


async def fail_unfinished(scheduler: Scheduler, error: Exception) -> None:
    """Raise ``error`` in whoever waits for any task that is queued or running."""
    if scheduler.unrunnable or scheduler.queued or scheduler.workers:
        unfinished = "no-worker", "queued", "processing"
        await _fail(scheduler, error, lambda task: task.state in unfinished)


async def _fail(
    scheduler: Scheduler, error: Exception, chosen: Callable[[TaskState], bool]
) -> None:
    """Fail the chosen tasks that a connected client waits for.

    Other tasks are kept, so that they can run once the cause has been fixed.
    """
    clients = [scheduler.clients[id] for id in scheduler.client_comms if id in scheduler.clients]
    awaited = further = {task for client in clients for task in client.wants_what}
    while further:
        inputs: set[TaskState] = set()
        async for batch in _in_batches(further):
            inputs.update(needed for task in batch for needed in task.waiting_on or ())
        further = inputs - awaited
        awaited |= further
    async for batch in _in_batches(awaited):
        for task in batch:
            if chosen(task):
                tasks.fail(scheduler, task, error)


async def _count(many: Iterable[TaskState]) -> Counter[_Kind]:
    counts: Counter[_Kind] = Counter()
    async for batch in _in_batches(many):
        counts.update(map(_kind, batch))
    return counts


async def _in_batches(many: Iterable[TaskState]) -> AsyncIterator[list[TaskState]]:
    remaining = iter(list(many))
    while batch := list(islice(remaining, _BATCH)):
        yield batch
        await asyncio.sleep(0)


def _kind(task: TaskState) -> _Kind:
    needs = needs_of(task)
    # Dask takes a name that no connected worker has for that of a host.
    if tasks.is_tied(task):
        places = *(task.worker_restrictions or ()), *(task.host_restrictions or ())
        return task.prefix, needs, frozenset(map(str, places))
    return task.prefix, needs, None


def needs_of(task: TaskState) -> Needs:
    """Return the Dask resources that a task asks for, and then any ``task_duration``."""
    needs = tuple(task.resource_restrictions.items()) if task.resource_restrictions else ()
    if task.annotations and annotations.DURATION in task.annotations:
        return (*needs, (annotations.DURATION, task.annotations[annotations.DURATION]))
    return needs
