"""Have fewer jobs than are wanted, for as long as a pool has no task.

With ``max_idle`` the jobs are given back. Without it, they are only not renewed.
"""

import math
from collections.abc import Mapping

from ..backends.jobs import Reason
from . import walltime
from .job_set import JobSet
from .jobs import Job, Stage
from .policy import COMFORT, Connected
from .pool import PoolState

_AWAITS_RENEWAL = Reason.WALLTIME, Stage.AWAITING_SUCCESSOR


def is_idle(pool: PoolState, job_set: JobSet, now: float) -> bool:
    if job_set.cap < math.inf:
        return True
    limit = job_set.spec.max_idle
    if limit is None:
        margins = [walltime.margin(job.walltime or 0) for job in _expiring(job_set)]
        limit = min(margins, default=math.inf)
    return now > pool.used_at + limit


def rest(job_set: JobSet, connected: Mapping[str, Connected]) -> None:
    """Set the cap of an idle set. It comes between the set's review and its next submission."""
    needed = _needed({job: connected[id] for id, job in job_set.jobs.items() if job.addresses})
    new = [job for job in _expiring(job_set) if not job.expired]
    for job in new:
        job.expired = True
    if job_set.spec.max_idle is None:
        # So it is the last jobs to expire that get successors, and take the others' results.
        job_set.cap = max(needed, job_set.target - len(new))
    else:
        job_set.cap = needed
    if new and needed and job_set.missing():
        job_set.events.warn(
            f"The pool {job_set.pool!r} has no task, and its job {new[0].job_id} is renewed only "
            "to hold results. That goes on costing core-hours.",
            topic=(job_set.pool, "results"),
            remedy=" Release the futures, or close the cluster.",
            condition=lambda: 0 < job_set.cap < math.inf,
        )


def _expiring(job_set: JobSet) -> list[Job]:
    return [
        job
        for job in job_set.jobs.values()
        if (it := job.departure) and (it.reason, it.stage) == _AWAITS_RENEWAL
    ]


def _needed(jobs: dict[Job, Connected]) -> int:
    """For their results and actors. Another pool's workers may be unable to load those."""
    holders = [it for it in jobs.values() if it.data]
    filled = sum(it.data / (COMFORT * it.memory) for it in holders)
    fixed = sum(bool(it.actors or (job.immovable and it.data)) for job, it in jobs.items())
    return max(min(max(1, math.ceil(filled)), len(holders)), fixed)
