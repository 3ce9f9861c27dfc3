"""The scheduler's tasks that could run now: what they need, and how to fail them."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from itertools import islice

from distributed import Scheduler, Status
from distributed.scheduler import TaskPrefix, TaskState

from ..spec.job import Needs
from ..state.adaptation import Demand
from ..state.cluster import ClusterState
from ..state.jobs import Job
from ..state.policy import Connected, Work
from . import tasks

#: Tasks looked at in one turn of the event loop.
_TURN = 2000
#: joblib runs this task to see whether a worker comes.
_JOBLIB_PROBE = "joblib_probe_task"


def needs_of(task: TaskState) -> Needs:
    return tuple(task.resource_restrictions.items()) if task.resource_restrictions else ()


async def _in_turns(many: Iterable[TaskState]) -> AsyncIterator[list[TaskState]]:
    remaining = iter(list(many))
    while turn := list(islice(remaining, _TURN)):
        yield turn
        await asyncio.sleep(0)


async def demand(scheduler: Scheduler, state: ClusterState, scatters: int) -> Demand:
    """``scatters`` are the calls that wait for a first worker."""
    work = await _runnable(scheduler) + [((), Work(1, 0, seen=False))] * bool(scatters)
    blocked = sum(group.states["waiting"] for group in scheduler.task_groups.values())
    pinned = _needed_by_extensions(scheduler)
    jobs = {job.job_id: _connected(scheduler, job, pinned) for job in state.jobs() if job.addresses}
    return Demand(work, blocked, jobs)


def _connected(scheduler: Scheduler, job: Job, pinned: set[str]) -> Connected:
    workers = [scheduler.workers[address] for address in job.addresses]
    # If a worker pauses with no data, adding more like it would not help.
    full = [each for each in workers if each.nbytes and each.status == Status.paused]
    return Connected(
        job.job_id,
        busy=any(each.processing or each.address in pinned for each in workers),
        data=sum(each.nbytes for each in workers),
        memory=sum(each.memory_limit or math.inf for each in workers),
        unmeasured=sum(each.memory_limit - each.nbytes for each in full),
    )


async def _runnable(scheduler: Scheduler) -> list[tuple[Needs, Work]]:
    """Running tasks, and those that wait only for a worker."""
    # Dask queues only tasks without needs, and there may be millions, so a sample will do.
    sample = list(islice(scheduler.queued, _TURN))
    sampled = Counter((task.prefix, ()) for task in sample)
    counts: Counter[tuple[TaskPrefix, Needs]] = Counter(
        {key: count * len(scheduler.queued) // len(sample) for key, count in sampled.items()}
    )
    # A task that has seceded holds no thread.
    assigned = [each.processing - each.long_running for each in scheduler.workers.values()]
    async for turn in _in_turns(set(scheduler.unrunnable).union(*assigned)):
        # No new worker can help a task that is tied to others.
        counts.update((task.prefix, needs_of(task)) for task in turn if not _is_tied(task))
    return [
        (needs, Work(count, _seconds(prefix), prefix.duration_average >= 0))
        for (prefix, needs), count in counts.items()
    ]


def _is_tied(task: TaskState) -> bool:
    """Dask takes a name that no connected worker has for that of a host."""
    return bool(task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions


def _seconds(prefix: TaskPrefix) -> float:
    seen = prefix.duration_average >= 0
    return float(prefix.duration_average if seen else max(0, prefix.max_exec_time))


def longest_task(scheduler: Scheduler) -> float:
    return max((_seconds(group.prefix) for group in scheduler.task_groups.values()), default=0)


def load(scheduler: Scheduler, job: Job) -> tuple[int, ...]:
    workers = [scheduler.workers[address] for address in job.addresses]
    loads = [(len(each.actors), len(each.processing), each.nbytes) for each in workers]
    return tuple(map(sum, zip((0, 0, 0), *loads, strict=True)))


def _needed_by_extensions(scheduler: Scheduler) -> set[str]:
    """Addresses of idle workers that must stay all the same, as for a shuffle or an actor."""
    free = [each for each in scheduler.workers.values() if not each.actors]
    for plugin in scheduler.plugins.values():
        if choose := getattr(plugin, "valid_workers_downscaling", None):
            free = choose(scheduler, free)
    return set(scheduler.workers) - {each.address for each in free}


def share_out(scheduler: Scheduler) -> None:
    """Let idle workers take tasks from busy ones now. Dask does so only once a second."""
    if "stealing" in scheduler.periodic_callbacks:
        scheduler.extensions["stealing"].balance()


def nannies_are_registering(scheduler: Scheduler) -> bool:
    return bool(scheduler._starting_nannies)


def all_paused(scheduler: Scheduler) -> bool:
    """Whether tasks wait, and lack of memory has stopped every worker that could take them."""
    paused = [each for each in scheduler.workers.values() if each.status == Status.paused]
    waiting = scheduler.queued or scheduler.unrunnable or any(each.processing for each in paused)
    return bool(paused and waiting and not scheduler.running)


def actors(scheduler: Scheduler, job: Job) -> list[str]:
    workers = [scheduler.workers[address] for address in job.addresses]
    return sorted(str(task.key) for each in workers for task in each.actors)


def spill_error(scheduler: Scheduler) -> str:
    """Why some worker cannot move data to disk, if one has said so."""
    errors = (each.extra.get("spill_error") for each in scheduler.workers.values())
    return next(filter(None, errors), "")


def joblib_runs_at_home(scheduler: Scheduler) -> bool:
    return _JOBLIB_PROBE in scheduler.task_prefixes and scheduler.total_nthreads == 1


def joblib_waits(scheduler: Scheduler) -> bool:
    probe = scheduler.task_prefixes.get(_JOBLIB_PROBE)
    return bool(probe and probe.states["no-worker"] + probe.states["queued"])


async def stranded(scheduler: Scheduler) -> tuple[set[Needs], set[frozenset[str]]]:
    """Of tasks that no connected worker can run: their needs, and absent workers they await."""
    needs: set[Needs] = {()} if scheduler.queued and not scheduler.workers else set()
    awaited: set[frozenset[str]] = set()
    async for turn in _in_turns(scheduler.unrunnable):
        turn = [task for task in turn if tasks.NOWHERE not in (task.worker_restrictions or ())]
        needs.update(map(needs_of, turn))
        for task in filter(_is_tied, turn):
            places = *(task.worker_restrictions or ()), *(task.host_restrictions or ())
            awaited.add(frozenset(map(str, places)))
    present = {*scheduler.workers, *scheduler.aliases, *scheduler.host_info} if awaited else ()
    return needs, {each for each in awaited if each.isdisjoint(present)}


async def fail(scheduler: Scheduler, error: Exception, needs: Needs) -> None:
    """Raise ``error`` in whoever waits for a stranded task with these needs."""
    queued = () if scheduler.workers else scheduler.queued
    async for turn in _in_turns([*scheduler.unrunnable, *queued]):
        for task in turn:
            if task.state in ("no-worker", "queued") and needs_of(task) == needs:
                tasks.fail(scheduler, task, error)
