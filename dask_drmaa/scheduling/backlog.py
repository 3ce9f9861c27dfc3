"""What the scheduler shows of its workers and their load."""

import math

from distributed import Scheduler, Status

from ..spec.job import Needs
from ..state.adaptation import Demand
from ..state.cluster import ClusterState
from ..state.jobs import Job
from ..state.policy import Connected, Work
from . import news, tasks

#: joblib runs this task to see whether a worker comes.
_JOBLIB_PROBE = "joblib_probe_task"


def demand(scheduler: Scheduler, state: ClusterState, work: list[tuple[Needs, Work]]) -> Demand:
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
        actors=sum(len(each.actors) for each in workers),
    )


def is_in_use(scheduler: Scheduler) -> bool:
    """Whether there is any client, task or result."""
    published = scheduler.extensions["publish"].datasets
    return bool(scheduler.tasks or published or news.people(scheduler))


def longest_task(scheduler: Scheduler) -> float:
    return max((tasks.seconds(group.prefix) for group in scheduler.task_groups.values()), default=0)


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
