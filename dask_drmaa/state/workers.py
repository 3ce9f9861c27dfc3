"""Update a job when its workers connect, disconnect or freeze, or when it is preempted.

The controller calls one function for each thing that the scheduler observes.
"""

import math

from ..backends.jobs import Reason, State
from ..causes import Cause
from ..utils import units
from . import walltime
from .events import Change
from .job_set import EXIT_SECONDS, JobSet
from .jobs import Departure, Job, Stage

#: How long the batch system gets to say why a job stopped answering, before we cancel it as lost.
SILENCE_SECONDS = 4


def connected(
    job_set: JobSet, job: Job, address: str, host: str, age: float, now: float, node: int = 0
) -> None:
    """Note that a worker has connected.

    ``age`` is the seconds since its job started, and ``node`` the number of its node in the job.
    """
    job.addresses, job.restarting = (*job.addresses, address), False
    job.state = State.DRAINING if job.reason else State.RUNNING
    job.started_at = min(now - age, now if job.started_at is None else job.started_at)
    job.host = job.host or (host if node == 0 else None)
    job.connect_by = math.inf
    if not (job.array.nodes > 1 and job.departure):  # there the detail may be about another node
        job.detail = ""
    if (departure := job.departure) and departure.stage is Stage.LEAVING:
        # The cancellation may already be under way, so the job must not be taken back.
        if departure.deadline <= now:
            departure = Departure(departure.reason)
        job.departure = departure._replace(deadline=math.inf)
    if job.connected_at is None:
        job.connected_at = now
        job_set.last_wait = now - job.array.submitted_at
    if node not in job.nodes_up:
        job.nodes_up |= {node}
        if job.all_nodes_connected:
            job_set.retries.connected(job)
    job_set.emit(Change.CONNECTED, job)


def disconnected(job_set: JobSet, job: Job, address: str, now: float) -> None:
    """Note that a worker has left, and set a deadline if it was the job's last."""
    job.addresses = tuple(other for other in job.addresses if other != address)
    if not job.addresses and job.reason is None:  # the nanny may be restarting the worker
        job.state, job.connect_by = State.STARTING, now + job_set.spec.start_timeout
        job.detail = job.detail or "no worker is connected"
    elif not job.addresses and job.departure and not job.terminated:
        deadline = min(job.departure.deadline, now if job.frozen else now + EXIT_SECONDS)
        job.departure = job.departure._replace(deadline=deadline)
    job_set.emit(Change.UPDATED, job)


def restarting(job_set: JobSet, job: Job) -> None:
    """Note that the nanny of a lost worker still answers, so a new worker should follow."""
    if job.state is State.STARTING and not job.restarting:
        job.restarting = True
        job_set.emit(Change.UPDATED, job)


def retiring(job: Job) -> None:
    """Note that a job's workers are being retired, so it is too late to reuse a surplus job."""
    job.departure = job.departure and job.departure._replace(surplus=False)


def nanny_unreachable(job_set: JobSet, job: Job, now: float, host: str = "") -> None:
    """Note that the nanny of a lost worker does not answer, so that worker will not come back.

    A job with no worker left is soon cancelled. One that has others works on until a successor has
    connected.
    """
    if job.connect_by < math.inf:
        job.connect_by = min(job.connect_by, now + SILENCE_SECONDS)
    elif job.array.nodes > 1 and job.addresses:
        _lost_node(job_set, job, host, "gone", now)
    elif job.departure is None and 0 < len(job.addresses) < job.array.workers:
        job.detail = "one of its workers is gone"
        job_set.ask_for_successor(job, Reason.LOST, now)


def node_failed(job_set: JobSet, job: Job, node: int, cause: Cause, now: float) -> None:
    """Note that one node of a job has failed to start.

    If other nodes have workers, this counts as a failed start, and they work on until all nodes of
    a successor have connected.
    """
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
    """Drain and replace a job that the batch system will kill in ``grace`` seconds or more.

    Running tasks get the first half of that time, and moving results gets the rest. Close to the
    job's time limit, the reason is taken to be the walltime.
    """
    job.evacuate_at = min(job.evacuate_at, now + grace / 2)
    near_limit = now >= walltime.evacuation_time(job)
    _replace_at_once(job_set, job, Reason.WALLTIME if near_limit else reason, detail, now)


def scheduler_moves(job_set: JobSet, keeps_queued: bool, deadline: float, now: float) -> None:
    """Drain the jobs that have connected, and let the others wait for the next scheduler.

    Running tasks get until ``deadline``. Without ``keeps_queued``, the others are cancelled.
    """
    for job in list(job_set.jobs.values()):
        if job.connected_at is None and keeps_queued:
            job.connect_by = math.inf
        elif job.evacuate_at > deadline:
            job.evacuate_at = deadline
            _replace_at_once(job_set, job, Reason.STOPPED, "the scheduler moves", now)


def suspended_or_frozen(job_set: JobSet, job: Job, now: float, host: str = "") -> None:
    """Replace a job that has a suspended or frozen worker.

    A job of several nodes that is not suspended as a whole works on with its other nodes.
    """
    job.frozen = job.was_frozen = True
    how = "suspended" if job.suspended else "frozen"
    if job.array.nodes > 1 and not job.suspended:
        _lost_node(job_set, job, host, how, now)
    else:
        _replace_at_once(job_set, job, Reason.LOST, how, now)


def scheduler_stalled(job_set: JobSet, seconds: float, now: float) -> None:
    """Extend each job's deadline to connect by the time in which the scheduler did not run."""
    for job in job_set.jobs.values():
        job.connect_by += seconds
    if seconds > job_set.spec.death_timeout and any(
        not job.addresses for job in job_set.active_jobs()
    ):
        job_set.stalled_at = now
        job_set.events.warn(
            f"The scheduler's process did not run for {units.hms(seconds)}. Any job that has "
            "given up on it meanwhile is replaced. With a longer death_timeout= it would wait."
        )


def _lost_node(job_set: JobSet, job: Job, host: str, how: str, now: float) -> None:
    """Warn that a job has lost the workers on one of its nodes, and ask for a successor."""
    if job.reason is None:
        job_set.events.warn(
            f"Job {job.job_id} has lost workers on its node {host}, which are {how}. The "
            "others keep their data, and work on until a successor is up."
        )
    if job.departure is None:
        job.detail = f"workers on {host} are {how}"
        job_set.ask_for_successor(job, Reason.LOST, now)


def _replace_at_once(job_set: JobSet, job: Job, reason: Reason, detail: str, now: float) -> None:
    """Drain a job without waiting for a successor, and submit one without any back-off.

    If the job is already leaving, only make sure that it is never taken back.
    """
    if job.reason is None:
        if job.departure is None:
            job_set.retries.try_now()
            job_set.retries.job_left(job, now, expired=reason is Reason.WALLTIME)
        job.detail = detail
        job_set.leave([job], Departure(reason), now)
    elif job.departure:
        job.departure = job.departure._replace(surplus=False, optional=False, idle=False)
