"""Update jobs from polls of the batch system, whose answers can be old, incomplete or wrong.

Two rules follow from that. No poll ends a job that has a connected worker, though one may make it
drain. And a job that polls lack is taken to be gone only after several of them in a row, over some
time.
"""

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

#: How many polls in a row must lack a job before we believe that it is gone.
_ABSENT_POLLS = 3
_ABSENT_POLLS_IF_CANCELLED = 2
#: For how long the job must be absent, if the polls are fresh: they show jobs at least as new.
_ABSENT_SECONDS_IF_FRESH = 5
#: The same if the polls may be old, for a job that had started.
_ABSENT_SECONDS_IF_STARTED = 30
#: The same for a queued job, which a mistake would cost its place in the queue. This is longer than
#: sites cache their answers.
_ABSENT_SECONDS_IF_QUEUED = 120
#: A job that survives is cancelled again at each poll this many times, and then with a back-off.
_PROMPT_CANCELLATIONS = 5
_CANCELLATION_BACKOFF = Backoff(2, 256, factor=2)
#: How long we wait for a job to resume that was suspended before a worker connected.
_SUSPENDED_SECONDS = 30
#: How long a routing queue gets to pass an array on, before we submit plain jobs instead.
_ROUTING_SECONDS = 10
#: Smaller changes of a time limit are ignored, since we know only roughly when the job started.
_WALLTIME_TOLERANCE_SECONDS = 3


def apply_poll(
    job_set: JobSet, reports: Iterable[tuple[str, Report | None]], now: float, newest: int = 0
) -> None:
    """Update a set's jobs from one poll, and emit the changes.

    ``reports`` pairs each job id with its report, or with None if the poll lacks that job. Ids of
    other sets are ignored. ``newest`` is the highest ``JobArray.number`` of which the poll shows a
    live job, which tells how old the poll can be.
    """
    changed: dict[Change, list[Job]] = {change: [] for change in Change}
    polled = {job: report for job_id, report in reports if (job := job_set.jobs.get(job_id))}
    # If one job is unschedulable, so is every waiting job of its kind. Without job arrays, we would
    # otherwise have to ask the batch system about each in turn.
    unschedulable = {
        job.array.kind: report for job, report in polled.items() if report and report.unschedulable
    }
    if unschedulable:
        alike = (
            job for job in job_set.active_jobs() if job.waits and job.array.kind in unschedulable
        )
        polled |= {job: unschedulable[job.array.kind] for job in alike}
    for job, report in polled.items():
        if report:
            change = _apply_report(job_set, job, report, now)
        else:
            change = _apply_absence(job_set, job, newest, now)
        if change:
            changed[change].append(job)
    job_set.end(changed.pop(Change.ENDED), now)
    for change, jobs in changed.items():
        job_set.emit(change, *jobs)


def _apply_report(job_set: JobSet, job: Job, report: Report, now: float) -> Change | None:
    """Update a job that the poll shows. Return the change to emit, if there is one."""
    before, change = (
        (job.state, job.host, job.detail, job.granted_walltime, job.size, job.cause),
        None,
    )
    # This happens with --ntasks, which leaves the number of nodes to the batch system.
    if report.nodes > job.array.nodes == 1:
        job_set.events.warn(UNUSED_NODES)
    if report.cores:
        job.granted_size = Size(report.cores, report.gpus or job.array.size.gpus)
    job.host, job.absence, job.suspended = job.host or report.host, None, report.suspended
    job.cause = report.cause or job.cause
    if report.state is State.ENDED and not job.addresses:
        _apply_ending(job_set, job, report, now)
        return Change.ENDED
    if job.departure and job.terminated:
        job.departure = _after_cancellation(job.departure, report, now)
    elif job.addresses and report.reason is Reason.NEVER_CONNECTED:
        return None  # the poll is from before the job started
    elif job.connected_at is not None and (report.reason or not report.alive):
        reason = Reason.WALLTIME if report.reason is Reason.WALLTIME else Reason.KILLED
        workers.preempted_or_cancelled(
            job_set, job, reason, report.detail, report.time_left or 0, now
        )
        if report.state in WAITING and job.departure and not job.addresses:
            # The job was requeued, and would run again unless we cancel it.
            job.departure = job.departure._replace(deadline=now)
    elif not job.addresses and job.reason is None:
        change = _apply_state(job_set, job, report, now)
    _apply_walltime(job_set, job, report, now)
    updated = before != (job.state, job.host, job.detail, job.granted_walltime, job.size, job.cause)
    return change or (Change.UPDATED if updated else None)


def _after_cancellation(departure: Departure, report: Report, now: float) -> Departure:
    """Return the next stage for a job that we have cancelled, and that a poll still shows."""
    if report.alive:
        further = departure.cancellations - _PROMPT_CANCELLATIONS
        pause = _CANCELLATION_BACKOFF.pause_number(further) if further > 0 else 0
        deadline = min(departure.deadline, now + pause)
        return departure._replace(stage=Stage.TERMINATED, deadline=deadline)
    if departure.stage is Stage.TERMINATED:
        return departure._replace(stage=Stage.ENDING, deadline=now + LINGER_SECONDS)
    return departure


def _apply_state(job_set: JobSet, job: Job, report: Report, now: float) -> Change | None:
    """Take the reported state for a job that has no worker and is not leaving."""
    job.detail = report.detail.partition("\n")[0] if report.unschedulable else report.detail
    if report.state in WAITING:
        job.state, job.started_at = report.state, None
        if report.suspended or report.is_unknown:
            patience = _SUSPENDED_SECONDS if report.suspended else job_set.spec.start_timeout
            job.connect_by = min(job.connect_by, now + patience)
        else:
            job.connect_by = math.inf
        if report.lacks_node:
            job_set.events.warn(
                f"No node can run job {job.job_id} at present: {report.detail}\nIt stays in the "
                "queue, since a site in a cloud starts such nodes on demand. If yours does not, "
                "change the request.",
                topic=("lacks a node", job.array.kind),
            )
        if report.unschedulable:
            job.cause = causes.UNSCHEDULABLE
        if report.reason:
            refusal = SubmissionError(f"Job {job.job_id} will never start: {report.detail}")
            reason = _reason_for_ending(job, report, now)
            job_set.failed(job, reason, now, refusal if report.unschedulable else None)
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


def _apply_walltime(job_set: JobSet, job: Job, report: Report, now: float) -> None:
    """Take the reported time limit, which can change while the job runs."""
    if (seconds := report.walltime) and job.started_at is not None and not report.reason:
        job_set.walltime = seconds if seconds < math.inf else None
        # Time spent suspended does not count towards the limit, so go by the time that is left.
        if report.time_left is not None and seconds < math.inf:
            seconds = max(1, now + report.time_left - job.started_at)
        if (
            job.granted_walltime is None
            or abs(seconds - job.granted_walltime) > _WALLTIME_TOLERANCE_SECONDS
        ):
            job.granted_walltime = seconds


def _apply_ending(job_set: JobSet, job: Job, report: Report, now: float) -> None:
    """Record how and why a job has ended."""
    job.exit_status, job.ran = report.exit_status, report.ran
    if job.reason is None:
        job.detail = report.detail
        job_set.failed(job, _reason_for_ending(job, report, now), now)
    elif job.reason is Reason.KILLED and not job.terminated:
        # So far we knew only that the job would end. The final report may say why.
        reason = _reason_for_ending(job, report, now)
        # A preempted or cancelled job, which has a detail, may also exit by itself. It still counts
        # as killed.
        if reason is not Reason.EXITED or not job.detail:
            job.departure = Departure(reason)
        job.detail = report.detail or job.detail


def _apply_absence(job_set: JobSet, job: Job, newest: int, now: float) -> Change | None:
    """Update a job that the poll lacks. Return the change to emit, if there is one."""
    if job.addresses:
        return None
    since, count = job.absence or (now, 0)
    job.absence = since, (count := count + 1)
    if job.terminated:
        return Change.ENDED if count >= _ABSENT_POLLS_IF_CANCELLED else None
    seconds = _ABSENT_SECONDS_IF_QUEUED if job.waits else _ABSENT_SECONDS_IF_STARTED
    if job.array.number <= newest:
        seconds = _ABSENT_SECONDS_IF_FRESH
    if count < _ABSENT_POLLS or now < since + seconds:
        return None
    if job.reason:
        # Our request to cancel the job may keep failing just because the job is gone.
        is_gone = job.is_terminating(now) and now > since + _ABSENT_SECONDS_IF_QUEUED
        return Change.ENDED if is_gone else None
    # The job is cancelled all the same, in case the polls are wrong.
    job.detail = "no longer in the queue"
    job_set.failed(job, _reason_for_ending(job, VANISHED, now), now)
    return Change.LEAVING


def _reason_for_ending(job: Job, report: Report, now: float) -> Reason:
    """Return why a job ended, when we did not stop it."""
    if job.connected_at is None:
        return Reason.KILLED if report.reason is Reason.KILLED else Reason.NEVER_CONNECTED
    if report.reason in (Reason.KILLED, Reason.WALLTIME):
        return report.reason
    if job.limit_at is not None and now >= job.limit_at:
        return Reason.WALLTIME
    by_itself = report.exit_status is not None and report.exit_status <= 128  # not by a signal
    return Reason.EXITED if by_itself else Reason.KILLED
