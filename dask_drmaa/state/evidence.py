"""What may be concluded from a batch system's listings, which lag and lie."""

import math
from collections.abc import Iterable

from .. import causes
from ..backends.jobs import VANISHED, WAITING, Reason, Report, Size, State
from ..errors import UNUSED_NODES, SubmissionError
from ..utils.backoff import Backoff
from . import workers
from .events import Change
from .job_set import LINGER_SECONDS, JobSet
from .jobs import Departure, Job, Stage

#: Listings in a row that must lack a job, and that must lack one which we have cancelled.
_ABSENCES = 3
_CANCELLED_ABSENCES = 2
#: For how long they must, if they show jobs as new as it and so cannot be too old.
_RECENT_SECONDS = 5
#: Otherwise, for a job that had started.
_STARTED_SECONDS = 30
#: And for one that would lose its place in the queue. This outlasts a site's cache.
_QUEUED_SECONDS = 120
#: Cancellations of one job that follow each other without a pause.
_PROMPT_CANCELLATIONS = 5
_CANCELLATION_BACKOFF = Backoff(2, 256, factor=2)
#: Time for a job that is suspended before it has a worker to go on.
_SUSPENDED_SECONDS = 30
#: Time for a routing queue to pass an array on.
_ROUTING_SECONDS = 10
#: A time limit is counted from a start that we know only roughly.
_CLOCK_SECONDS = 3


def weigh(
    job_set: JobSet, reports: Iterable[tuple[str, Report | None]], now: float, newest: int = 0
) -> None:
    """None is for a job that the listing lacks. ``newest`` is the latest array that it shows."""
    changed: dict[Change, list[Job]] = {change: [] for change in Change}
    listed = {job: report for job_id, report in reports if (job := job_set.jobs.get(job_id))}
    # Without arrays, each job would have to be asked about in its turn.
    if unschedulable := {
        job.array.kind: it for job, it in listed.items() if it and it.unschedulable
    }:
        alike = (job for job in job_set.counted() if job.waits and job.array.kind in unschedulable)
        listed |= {job: unschedulable[job.array.kind] for job in alike}
    for job, report in listed.items():
        if report:
            change = _listed(job_set, job, report, now)
        else:
            change = _absent(job_set, job, newest, now)
        if change:
            changed[change].append(job)
    job_set.end(changed.pop(Change.ENDED), now)
    for change, jobs in changed.items():
        job_set.emit(change, *jobs)


def _listed(job_set: JobSet, job: Job, report: Report, now: float) -> Change | None:
    before, change = (job.state, job.host, job.detail, job.granted, job.size, job.cause), None
    if report.nodes > job.array.nodes == 1:  # as after --ntasks, which names no number of them
        job_set.events.warn(UNUSED_NODES)
    if report.cores:
        job.granted_size = Size(report.cores, report.gpus or job.array.size.gpus)
    job.host, job.absence, job.suspended = job.host or report.host, None, report.suspended
    job.cause = report.cause or job.cause
    if report.state is State.ENDED and not job.addresses:
        _ended(job_set, job, report, now)
        return Change.ENDED
    if job.departure and job.terminated:
        if report.alive:
            further = job.departure.cancellations - _PROMPT_CANCELLATIONS
            pause = _CANCELLATION_BACKOFF.pause_number(further) if further > 0 else 0
            deadline = min(job.departure.deadline, now + pause)
            job.departure = job.departure._replace(stage=Stage.TERMINATED, deadline=deadline)
        elif job.departure.stage is Stage.TERMINATED:
            deadline = now + LINGER_SECONDS
            job.departure = job.departure._replace(stage=Stage.ENDING, deadline=deadline)
    elif job.addresses and report.reason is Reason.NEVER_CONNECTED:
        return None  # the listing is older than the job's start
    elif job.connected_at is not None and (report.reason or not report.alive):
        reason = Reason.WALLTIME if report.reason is Reason.WALLTIME else Reason.KILLED
        workers.preempted_or_cancelled(
            job_set, job, reason, report.detail, report.time_left or 0, now
        )
        if report.state in WAITING and job.departure and not job.addresses:
            job.departure = job.departure._replace(deadline=now)  # or it would run again
    elif not job.addresses and job.reason is None:  # one with a worker runs, whatever is listed
        change = _follow_state(job_set, job, report, now)
    _follow_limit(job, report, now)
    updated = before != (job.state, job.host, job.detail, job.granted, job.size, job.cause)
    return change or (Change.UPDATED if updated else None)


def _follow_state(job_set: JobSet, job: Job, report: Report, now: float) -> Change | None:
    job.detail = report.detail.partition("\n")[0] if report.unschedulable else report.detail
    if report.state in WAITING:
        job.state, job.started_at = report.state, None
        suspension_ends = min(job.connect_by, now + _SUSPENDED_SECONDS)
        job.connect_by = suspension_ends if report.suspended else math.inf
        if report.unschedulable:
            job.cause = causes.UNSCHEDULABLE
        if report.reason:
            refusal = SubmissionError(f"Job {job.job_id} will never start: {report.detail}")
            job_set.failed(
                job, _why(job, report, now), now, refusal if report.unschedulable else None
            )
            return Change.LEAVING
        if report.unrouted and now > job.array.submitted_at + _ROUTING_SECONDS:
            job_set.retries.do_without_arrays(f"An array has stayed {report.detail}.")
            job.departure = Departure(Reason.STOPPED, deadline=now)
            return Change.LEAVING
    elif job.waits:
        job.state, job.started_at = State.STARTING, now
        job.connect_by = now + job_set.spec.start_timeout
        return Change.STARTED
    return None


def _follow_limit(job: Job, report: Report, now: float) -> None:
    """Take over the time limit that the job was granted, or has since been given."""
    if (seconds := report.walltime) and job.started_at is not None and not report.reason:
        if report.time_left is not None and seconds < math.inf:  # this allows for suspensions
            seconds = max(1, now + report.time_left - job.started_at)
        if job.granted is None or abs(seconds - job.granted) > _CLOCK_SECONDS:
            job.granted = seconds


def _ended(job_set: JobSet, job: Job, report: Report, now: float) -> None:
    job.exit_status, job.ran = report.exit_status, report.ran
    if job.reason is None:
        job.detail = report.detail
        job_set.failed(job, _why(job, report, now), now)
    elif job.reason is Reason.KILLED and not job.terminated:  # we knew only that it would end
        reason = _why(job, report, now)
        if reason is not Reason.EXITED or not job.detail:  # one that was told to go exits too
            job.departure = Departure(reason)
        job.detail = report.detail or job.detail


def _absent(job_set: JobSet, job: Job, newest: int, now: float) -> Change | None:
    if job.addresses:
        return None
    since, count = job.absence or (now, 0)
    job.absence = since, (count := count + 1)
    if job.terminated:
        return Change.ENDED if count >= _CANCELLED_ABSENCES else None
    seconds = _QUEUED_SECONDS if job.waits else _STARTED_SECONDS
    if job.array.number <= newest:
        seconds = _RECENT_SECONDS
    if count < _ABSENCES or now < since + seconds:
        return None
    if job.reason:  # its cancellation may be failing just because it has gone
        return Change.ENDED if job.is_due(now) and now > since + _QUEUED_SECONDS else None
    # It is cancelled all the same, in case the listings are wrong.
    job.detail = "no longer in the queue"
    job_set.failed(job, _why(job, VANISHED, now), now)
    return Change.LEAVING


def _why(job: Job, report: Report, now: float) -> Reason:
    """Why a job has ended that we did not stop."""
    if job.connected_at is None:
        return Reason.KILLED if report.reason is Reason.KILLED else Reason.NEVER_CONNECTED
    if report.reason in (Reason.KILLED, Reason.WALLTIME):
        return report.reason
    if job.limit_at is not None and now >= job.limit_at:
        return Reason.WALLTIME
    by_itself = report.exit_status is not None and report.exit_status <= 128
    return Reason.EXITED if by_itself else Reason.KILLED
