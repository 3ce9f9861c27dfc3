"""Have fewer jobs than are wanted, for as long as a pool has no task.

With ``max_idle`` the jobs are given back. Without it, they are only not renewed.
"""

import math
from collections.abc import Mapping

from ..batch.jobs import Reason
from . import walltime
from .job_set import JobSet
from .jobs import Job, Stage
from .policy import Connected
from .pool import PoolState

#: The share of their memory that the jobs which stay may have to fill.
_COMFORT = 0.5
_AWAITS_RENEWAL = Reason.WALLTIME, Stage.AWAITING_SUCCESSOR


def is_idle(pool: PoolState, job_set: JobSet, now: float) -> bool:
    if job_set.cap < math.inf:
        return True
    limit = job_set.spec.max_idle
    if limit is None:
        margins = [walltime.margin(job.walltime or 0) for job in _expiring(job_set)]
        limit = min(margins, default=math.inf)
    return now > pool.used_at + limit


def rest(job_set: JobSet, connected: Mapping[str, Connected], room_elsewhere: float) -> None:
    """Set the cap of an idle set. It comes between the set's review and its next submission."""
    held = [connected[job.job_id] for job in job_set.jobs.values() if job.addresses]
    needed, expiring = _needed(held, room_elsewhere), _expiring(job_set)
    new = [job for job in expiring if not job.rests]
    for job in new:
        job.rests = True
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
            holds=lambda: 0 < job_set.cap < math.inf,
        )


def _expiring(job_set: JobSet) -> list[Job]:
    return [
        job
        for job in job_set.jobs.values()
        if (it := job.departure) and (it.reason, it.stage) == _AWAITS_RENEWAL
    ]


def _needed(jobs: list[Connected], room_elsewhere: float) -> int:
    """For the results and actors of these jobs."""
    data = sum(job.data for job in jobs) - room_elsewhere
    for_data = max(1, math.ceil(data / (_COMFORT * jobs[0].memory))) if data > 0 else 0
    return max(min(for_data, len(jobs)), sum(job.actors > 0 for job in jobs))
