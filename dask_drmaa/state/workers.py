"""What follows for a job when its workers come, go, freeze or are told to go."""

import math

from ..backends.jobs import Reason, State
from ..causes import Cause
from ..utils import units
from . import walltime
from .events import Change
from .job_set import EXIT_SECONDS, JobSet
from .jobs import Departure, Job, Stage

#: Time for the batch system to say why a job went silent, before we end it as lost.
SILENCE_SECONDS = 4


def connected(
    job_set: JobSet, job: Job, address: str, host: str, age: float, now: float, node: int = 0
) -> None:
    """A worker of a job that started ``age`` seconds ago has connected."""
    job.addresses, job.restarting = (*job.addresses, address), False
    job.state = State.DRAINING if job.reason else State.RUNNING
    job.started_at = min(now - age, now if job.started_at is None else job.started_at)
    job.host, job.connect_by = job.host or (None if node else host), math.inf
    job.detail = job.detail if job.array.nodes > 1 and job.departure else ""
    if (departure := job.departure) and departure.stage is Stage.LEAVING:
        if departure.deadline <= now:  # the request to terminate it may be under way
            departure = Departure(departure.reason)
        job.departure = departure._replace(deadline=math.inf)
    if job.connected_at is None:
        job.connected_at = now
        job_set.last_wait = now - job.array.submitted_at
    if node not in job.nodes_up:
        job.nodes_up |= {node}
        if job.is_complete:
            job_set.retries.connected(job)
    job_set.emit(Change.CONNECTED, job)


def disconnected(job_set: JobSet, job: Job, address: str, now: float) -> None:
    job.addresses = tuple(other for other in job.addresses if other != address)
    if not job.addresses and job.reason is None:  # its nanny may be restarting it
        job.state, job.connect_by = State.STARTING, now + job_set.spec.start_timeout
        job.detail = job.detail or "no worker is connected"
    elif not job.addresses and job.departure and not job.terminated:
        deadline = min(job.departure.deadline, now if job.frozen else now + EXIT_SECONDS)
        job.departure = job.departure._replace(deadline=deadline)
    job_set.emit(Change.UPDATED, job)


def restarting(job_set: JobSet, job: Job) -> None:
    if job.state is State.STARTING and not job.restarting:
        job.restarting = True
        job_set.emit(Change.UPDATED, job)


def retiring(job: Job) -> None:
    """Its workers are being retired, so it is too late to take it back for more work."""
    job.departure = job.departure and job.departure._replace(surplus=False)


def silent(job_set: JobSet, job: Job, now: float, host: str = "") -> None:
    """The nanny of a lost worker does not answer, so no restart is under way."""
    if job.connect_by < math.inf:
        job.connect_by = min(job.connect_by, now + SILENCE_SECONDS)
    elif job.array.nodes > 1 and job.addresses:
        _lost_node(job_set, job, host, "gone", now)
    elif job.departure is None and 0 < len(job.addresses) < job.array.workers:
        job.detail = "one of its workers is gone"
        job_set.ask_for_successor(job, Reason.LOST, now)


def node_failed(job_set: JobSet, job: Job, node: int, cause: Cause, now: float) -> None:
    """It counts as a failed start, but other nodes work until a successor is complete."""
    if job.departure or node in job.nodes_up:
        return
    job.failed_node, job.cause = node, cause
    if job.addresses:
        job.departure = Departure(Reason.LOST, Stage.AWAITING_SUCCESSOR)
        job_set.retries.failed_start(job, now)
        job_set.emit(Change.NODE_FAILED, job)


def preempted_or_cancelled(
    job_set: JobSet, job: Job, reason: Reason, detail: str, grace: float, now: float
) -> None:
    """The batch system will kill a job that has had a worker, in ``grace`` seconds or more."""
    job.hurry_at = min(job.hurry_at, now + grace / 2)
    expired = now >= walltime.last_call(job)
    _replace_at_once(job_set, job, Reason.WALLTIME if expired else reason, detail, now)


def froze(job_set: JobSet, job: Job, now: float, host: str = "") -> None:
    job.frozen, what = True, "suspended" if job.suspended else "frozen"
    if job.array.nodes > 1 and not job.suspended:
        _lost_node(job_set, job, host, what, now)
    else:
        _replace_at_once(job_set, job, Reason.LOST, what, now)


def note_cause(job_set: JobSet, job: Job, cause: Cause) -> None:
    job.cause = cause
    job_set.emit(Change.UPDATED, job)


def stalled(job_set: JobSet, seconds: float, now: float) -> None:
    """The scheduler has not run for this long."""
    for job in job_set.jobs.values():
        job.connect_by += seconds
    if seconds > job_set.spec.death_timeout and any(not job.addresses for job in job_set.counted()):
        job_set.stalled_at = now
        job_set.events.warn(
            f"The scheduler's process did not run for {units.clock(seconds)}. Any job that has "
            "given up on it meanwhile is replaced. With a longer death_timeout= it would wait."
        )


def _lost_node(job_set: JobSet, job: Job, host: str, how: str, now: float) -> None:
    if job.reason is None:
        job_set.events.warn(
            f"Job {job.job_id} has lost workers on its node {host}, which are {how}. The "
            "others keep their data, and work on until a successor is up."
        )
    if job.departure is None:
        job.detail = f"workers on {host} are {how}"
        job_set.ask_for_successor(job, Reason.LOST, now)


def _replace_at_once(job_set: JobSet, job: Job, reason: Reason, detail: str, now: float) -> None:
    if job.reason is None:
        if job.departure is None:
            job_set.retries.try_now()
            job_set.retries.gone(job, now, expired=reason is Reason.WALLTIME)
        job.detail = detail
        job_set.leave([job], Departure(reason), now)
    elif job.departure:
        job.departure = job.departure._replace(surplus=False, optional=False, idle=False)
