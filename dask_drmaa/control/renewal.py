"""Ask early for the successors of jobs that are too old for the tasks that wait."""

from collections import Counter
from itertools import chain, islice
from time import monotonic

from ..backends.jobs import Reason
from ..dask_ext.scheduler import Scheduler
from ..state import large_jobs
from ..state.cluster import ClusterState
from .placement import Placement, Wants

#: So many of each group of tasks are looked at in one round. There may be millions.
_SAMPLE = 1000


async def renew_old_jobs(scheduler: Scheduler, state: ClusterState, rules: Placement) -> None:
    if not rules.has_limits or state.over_budget:
        return
    assigned = (islice(it.processing, 2 * it.nthreads) for it in scheduler.running)
    groups = scheduler.unrunnable, scheduler.queued, chain.from_iterable(assigned)
    counts: Counter[Wants] = Counter()
    for task in chain.from_iterable(islice(group, _SAMPLE) for group in groups):
        # A task that is on an unfit worker has started there in time, and needs no other job.
        if (unfit := rules.unfit_workers(task)) and task.processing_on not in unfit:
            counts[rules.wants_of(task)] += 1
    for wants, count in counts.items():
        _renew_for(state, rules, wants, count)


def _renew_for(state: ClusterState, rules: Placement, wants: Wants, count: int) -> None:
    """Renew old jobs, until those that fit or are coming could run that many tasks at once."""
    old = []
    for job_set in state.capable_sets([wants.needs])[wants.needs]:
        if large_jobs.refuses(state.pools[job_set.pool], job_set, wants.needs):
            continue
        slots = job_set.spec.slots(wants.needs)
        count -= slots * (0 if job_set.retries.paused_by else job_set.missing())
        for job in job_set.active_jobs():
            if not job.addresses or rules.fits(wants, job_set, job):
                count -= slots
            else:
                old.append((job_set, job))
    # Jobs with GPUs or resources come last, and otherwise the oldest first.
    for job_set, job in sorted(old, key=lambda it: (it[0].spec.specialised, it[1].limit_at or 0)):
        if count > 0:
            job_set.ask_for_successor(job, Reason.WALLTIME, monotonic())
            count -= job_set.spec.slots(wants.needs)
