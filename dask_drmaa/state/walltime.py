"""Plan when a job that has a time limit hands over its work.

The **margin** is the last part of a job's walltime, which is kept for handing over. In order:

- A successor is submitted, early enough to get through the queue.
- The job drains when the successor connects, and at the latest when the margin begins.
- Halfway through the margin, tasks that still run are interrupted so that the results can move.
"""

import math
from dataclasses import dataclass

from ..config.job import JobSpec
from ..utils import units
from .jobs import Job

#: The fractional parts of its multiples spread evenly over [0, 1), however many there are.
_GOLDEN_RATIO = 0.618034


@dataclass(frozen=True)
class Handover:
    """The times at which a job gives way to its successor."""

    #: When a successor is submitted. The job drains as soon as the successor connects.
    request_at: float
    #: When the job drains even without a successor.
    drain_at: float


def margin(walltime: float) -> float:
    """Return the margin in seconds: 10 s of a walltime of 40 s, 6 min of 2 h, 30 min of days."""
    return min(walltime / 4, max(60, walltime / 20), 1800)


def usable(walltime: float | None) -> float:
    """Return the seconds from a job's start until its running tasks are interrupted."""
    return math.inf if walltime is None else walltime - margin(walltime) / 2


def check_task_duration(spec: JobSpec) -> None:
    """Raise if a task of the job's own ``task_duration`` could never finish in it."""
    if spec.task_duration and spec.task_duration > usable(spec.walltime):
        raise ValueError(
            f"Bad task_duration: {units.hms(spec.task_duration)} is more than the "
            f"{units.hms(usable(spec.walltime))} that tasks get of a walltime of "
            f"{units.hms(spec.walltime or 0)}. Raise walltime=."
        )


def handover(job: Job, queue_wait: float, longest_task: float) -> Handover | None:
    """Plan a job's hand-over. Return None if it has no time limit, or has not started.

    Long tasks make the job drain before its margin, and a long queue wait brings the successor's
    submission forward.
    """
    walltime, limit = job.walltime, job.limit_at
    if walltime is None or limit is None:
        return None
    drain_seconds = min(max(margin(walltime), 1.5 * longest_task), walltime / 3)
    # Jobs that started together must not all drain together. Each gets a fixed offset from its id.
    array, index = job.array.parse_id(job.job_id)
    stagger = (sum(array.encode()) + (index or 0)) * _GOLDEN_RATIO % 1
    drain_at = limit - drain_seconds * (1 + stagger / 2)
    lead = max(margin(walltime) / 2, 1.5 * queue_wait)
    # However long the queue, a job gets to work for a while before its successor displaces it.
    earliest = limit - walltime * (0.75 - stagger / 10)
    return Handover(max(drain_at - lead, earliest), drain_at)


def evacuation_time(job: Job) -> float:
    """Return when moving a job's results becomes more urgent than finishing its running tasks."""
    if job.limit_at is None or job.walltime is None:
        return math.inf
    return job.limit_at - margin(job.walltime) / 2


def task_deadline(job: Job) -> float:
    """Return when a job's running tasks are out of time, by walltime, preemption or cancelling."""
    return min(evacuation_time(job), job.evacuate_at)


def may_be_killed(job: Job, now: float) -> bool:
    """Return whether a job is cancelled, preempted or near its limit, and so may end at once."""
    return job.evacuate_at < math.inf or now >= evacuation_time(job)
