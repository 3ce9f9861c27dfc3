"""When a job that has a time limit must hand over."""

import math
from dataclasses import dataclass

from .jobs import Job

_GOLDEN_RATIO = 0.618034  # its multiples spread evenly over [0, 1), however many there are


@dataclass(frozen=True)
class Handover:
    request_at: float  # a successor is submitted; the job drains as soon as that connects
    drain_at: float  # the job drains, successor or not


def margin(walltime: float) -> float:
    """Seconds kept for handing over: 10 of 40 s, 6 min of 2 h, 30 min of days."""
    return min(walltime / 4, max(60, walltime / 20), 1800)


def handover(job: Job, queue_wait: float, longest_task: float) -> Handover | None:
    walltime, limit = job.walltime, job.limit_at
    if walltime is None or limit is None:
        return None
    kept = min(max(margin(walltime), 1.5 * longest_task), walltime / 3)
    array, index = job.array.parse_id(job.job_id)
    stagger = (sum(array.encode()) + (index or 0)) * _GOLDEN_RATIO % 1
    drain_at = limit - kept * (1 + stagger / 2)
    lead = max(margin(walltime) / 2, 1.5 * queue_wait)
    # However long the queue, a job gets to work for a while before its successor displaces it.
    earliest = limit - walltime * (0.75 - stagger / 10)
    return Handover(max(drain_at - lead, earliest), drain_at)


def last_call(job: Job) -> float:
    """When moving the job's data becomes more urgent than finishing its running tasks."""
    if job.limit_at is None or job.walltime is None:
        return math.inf
    return job.limit_at - margin(job.walltime) / 2
