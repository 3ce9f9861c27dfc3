"""Cap a job set below its wanted size for as long as its pool has no task.

With ``max_idle``, the jobs are released after that time. Without it they run on to their walltime,
but are not renewed: they get no successors. A detached cluster that has finished its work releases
them at once. In each case, enough jobs are kept to hold the actors and the results that the store
cannot take. ``PoolState.wake`` lifts the cap.
"""

import math
from collections.abc import Mapping

from ..backends.jobs import Reason
from . import walltime
from .job_set import JobSet
from .jobs import Job, Stage
from .policy import RELEASE_FRACTION, JobLoad
from .pool import PoolState

_AWAITS_RENEWAL = Reason.WALLTIME, Stage.AWAITING_SUCCESSOR


def is_idle(pool: PoolState, job_set: JobSet, now: float) -> bool:
    """Return whether a set is capped already, or its pool has been unused for long enough.

    Long enough is ``max_idle``. Without that, it is the margin of a job that awaits renewal.
    """
    limit = job_set.spec.max_idle
    if job_set.cap < math.inf or (pool.has_finished and limit is None):
        return True
    if limit is None:
        margins = [walltime.margin(job.walltime or 0) for job in _awaiting_renewal(job_set)]
        limit = min(margins, default=math.inf)
    return now > pool.used_at + limit


def set_cap(pool: PoolState, job_set: JobSet, connected: Mapping[str, JobLoad]) -> None:
    """Set the cap of an idle set, and warn if a job is renewed only to hold results.

    Call this after the set's review and before its next submission. Otherwise the successors that
    the review has asked for would be submitted.
    """
    jobs = job_set.jobs.values()
    needed = _jobs_needed({job: connected[job.job_id] for job in jobs if job.addresses})
    newly_due = [job for job in _awaiting_renewal(job_set) if not job.renewal_due]
    for job in newly_due:
        job.renewal_due = True
    if job_set.spec.max_idle is None and not pool.has_finished:
        # The cap falls by one for each job that is due for renewal. So only the last jobs to expire
        # get successors, and the others' results move to them.
        job_set.cap = max(needed, job_set.target - len(newly_due))
    else:
        job_set.cap = needed
    if newly_due and needed and job_set.missing():
        job_set.events.warn(
            f"The pool {job_set.pool!r} has no task, and its job {newly_due[0].job_id} is renewed "
            "only to hold results that the store cannot take. That goes on costing core-hours.",
            topic=(job_set.pool, "results"),
            remedy=" Release the futures, or close the cluster.",
            condition=lambda: 0 < job_set.cap < math.inf,
        )


def _awaiting_renewal(job_set: JobSet) -> list[Job]:
    """Return the jobs that await a successor because their walltime is near."""
    return [
        job
        for job in job_set.jobs.values()
        if (departure := job.departure) and (departure.reason, departure.stage) == _AWAITS_RENEWAL
    ]


def _jobs_needed(jobs: dict[Job, JobLoad]) -> int:
    """Return how many of these jobs it takes to hold their results and actors.

    Room in other pools does not count, since their workers may be unable to load those results.
    """
    holders = [load for load in jobs.values() if load.held]
    filled = sum(load.held / (RELEASE_FRACTION * load.memory) for load in holders)
    pinned = sum(
        bool(load.actors or (job.has_stuck_results and load.held)) for job, load in jobs.items()
    )
    return max(min(max(1, math.ceil(filled)), len(holders)), pinned)
