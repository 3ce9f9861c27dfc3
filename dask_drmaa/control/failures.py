"""Find out from a job's logs why it failed, and explain that in words that lead to the fix."""

import asyncio
import contextlib
import os
import textwrap
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import NamedTuple

from .. import causes
from ..backends.jobs import Reason, Report, State
from ..causes import Cause, Kind
from ..errors import BatchSystemError, SubmissionError, WorkerStartError, connection_advice
from ..jobscript import logs
from ..jobscript.builder import JobBuilder
from ..state import workers
from ..state.cluster import ClusterState
from ..state.job_set import JobSet
from ..state.jobs import Job
from ..state.retries import TRIES, Retries, Streak
from ..utils import units
from .history import JobRecord

#: A file system that hangs must not hold up cancellations.
_LOG_SECONDS = 3
#: This status tells little, since batch systems also cancel jobs that way.
_AFTER_SIGKILL = 137
_AFTER_CRASH = [128 + number for number in causes.CRASH_SIGNALS]


async def log_of(job: JobRecord, node: int | None = None) -> str:
    """Return the path of the job's error log.

    In a job of several nodes it is the log of ``node``, or else of a node that has failed, if that
    log exists.
    """
    node = job.status.failed_node if node is None else node

    def find() -> str:
        own = job.node_log(node) if node is not None else ""
        return own if os.path.exists(own) else job.stderr

    return await asyncio.to_thread(find)  # the file system must not hold up the event loop


async def read_forgotten_endings(jobs: Sequence[Job], reports: list[Report | None]) -> None:
    """Replace the reports of jobs that the batch system has forgotten by what their logs say."""
    forgotten = {
        place: JobRecord(job.job_id, job)
        for place, (job, report) in enumerate(zip(jobs, reports, strict=True))
        if report and report.forgotten and not (job.terminated and job.started_at is None)
    }

    def read() -> dict[int, int | None]:
        return {place: logs.exit_status(job.stderr, job.job_id) for place, job in forgotten.items()}

    if forgotten:
        # Once the interpreter begins to exit, asking for a thread raises RuntimeError.
        with contextlib.suppress(asyncio.TimeoutError, RuntimeError):
            statuses = await asyncio.wait_for(asyncio.to_thread(read), _LOG_SECONDS)
            for place, status in statuses.items():
                if status is not None:
                    reports[place] = Report(State.ENDED, exit_status=status)


async def note_causes(state: ClusterState, listed: Iterable[tuple[Job, Report | None]]) -> None:
    """Record why jobs have just failed, where no nanny could report the cause."""

    async def note() -> None:
        for job, report in listed:
            if report and report.exit_status and not job.reason and (at := state.find(job.job_id)):
                if job.array.nodes > 1 and job.connected_at is None and not report.reason:
                    await examine_nodes(at[0], job)
                cause = job.cause or await _cause(at[0], job, report.exit_status)
                if cause:
                    state.note_cause(job, cause)

    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(note(), _LOG_SECONDS)


async def _cause(job_set: JobSet, job: Job, status: int) -> causes.Cause | None:
    """Return the cause in a failed job's log, or else what its exit status suggests."""
    if job.connected_at is not None:
        has_died = not job_set.spec.nanny and status != _AFTER_SIGKILL
        return causes.from_exit_status(status).after("A worker has died.") if has_died else None
    log = await log_of(JobRecord(job.job_id, job))
    cause = await asyncio.to_thread(logs.cause, log, job_set.spec.login_shell)
    unreachable = causes.Kind.SCHEDULER_UNREACHABLE
    if cause and cause.kind is unreachable and job.array.submitted_at < job_set.stalled_at:
        message = "It gave up on the scheduler, whose process was stopped or stalled."
        return causes.Cause(unreachable, message)
    return cause or (causes.from_exit_status(status) if status in _AFTER_CRASH else None)


def summary(job: JobRecord) -> str:
    """Return one or two sentences on how a job ended, and why."""
    if job.reason is None and job.status.failed_node is not None:
        return f"Job {job.job_id} works without all its nodes. {job.status.cause}"
    where = f" on {job.host}" if job.host else ""
    facts = [f"exit status {job.exit_status}" if job.exit_status is not None else ""]
    more = "; ".join(filter(None, [*facts, job.status.detail]))
    ending = f"Job {job.job_id}{where}: {job.reason}{f' ({more})' if more else ''}."
    return f"{ending} {job.status.cause or ''}".rstrip()


def trying_again(streak: Streak) -> str:
    """Return the sentence that says for how long failures are retried."""
    return f"Trying again for up to {units.hms(streak.retry_seconds)} (retry_timeout=)."


def _request(retries: Retries, builder: JobBuilder) -> list[str]:
    """Return a line with the native options that were asked for, if there were any."""
    with contextlib.suppress(ValueError):  # that error is the one being explained
        if native := builder.dialect.translate(retries.spec.request, builder.refused_extras).native:
            return [f"The request was: {textwrap.shorten(native, 500)}"]
    return []


class Pause(NamedTuple):
    """Why a pool submits no more jobs, and how to resume."""

    error_class: type[BatchSystemError]
    text: str
    remedy: str

    def error(self) -> BatchSystemError:
        return self.error_class(self.text + self.remedy)


async def why_paused(retries: Retries, builder: JobBuilder) -> Pause:
    """Explain a pause in submission, with the request or the end of the last job's log."""
    resume = "then call scale() or adapt() again. To change a keyword, make a new cluster."
    job = retries.paused_by
    streaks = retries.refusals, retries.failed_starts, retries.short_lives
    patience = max(streaks, key=lambda streak: streak.last).retry_seconds
    tried = [f"It was tried for {units.hms(patience)} (retry_timeout=)."] if patience else []
    if not isinstance(job, Job):
        cause = "\n".join([str(job), *_request(retries, builder), *tried])
        advice = f"No more jobs will be submitted. Fix the cause, {resume}"
        return Pause(SubmissionError, cause, f"\n{advice}")

    if (starts := retries.failed_starts).is_exhausted(TRIES):
        how = "had a node that failed" if job.connected_at else "ended before a worker connected"
        what = f"{starts.count} submissions in a row {how}"
    else:
        what = f"The jobs of {retries.short_lives.count} submissions in a row ended early"
    record = JobRecord(job.job_id, job)
    lines = [f"{what}; no more will be submitted.", *tried, summary(record)]
    log = await log_of(record)
    if text := await asyncio.to_thread(logs.excerpt, log):
        lines += [text]
    else:
        apart = os.path.dirname(record.stdout) != os.path.dirname(log)
        also = f", and to {record.stdout}" if apart else ""
        lines += [f"It wrote nothing to {log}. Can the nodes write there{also}?"]
    if job.exit_status == 127 and not await asyncio.to_thread(logs.start_host, log, job.job_id):
        directory = builder.files.private
        lines += [f"The nodes may not see {directory}. Set log_directory= to a shared directory."]
    ended_by_us = job.terminated or job.ended_at is None
    if job.reason is Reason.NEVER_CONNECTED and job.started_at and ended_by_us:
        lines += ["It was ended after start_timeout=; raise that if the start is only slow."]
        lines += [connection_advice(builder.address)]
    cause = "\n".join(lines)
    return Pause(WorkerStartError, cause, f"\nFix the cause (see cluster.job_script()), {resume}")


_LOG_LINES, _LOG_BYTES = 100_000, 2**22


async def find_failed_nodes(state: ClusterState) -> None:
    """Examine the jobs of which some nodes have connected, and others not yet."""
    for job_set in state.sets:
        for job in job_set.active_jobs() if job_set.spec.nodes > 1 else ():
            if job.addresses and not job.all_nodes_connected:
                due = (job.connected_at or 0) + job_set.spec.start_timeout
                await examine_nodes(job_set, job, overdue=monotonic() > due)


async def examine_nodes(job_set: JobSet, job: Job, overdue: bool = False) -> None:
    """Record it if a node of the job has failed to start, or is ``overdue``."""
    if found := await asyncio.to_thread(_failed_node, job_set, job, overdue):
        workers.node_failed(job_set, job, *found, monotonic())


def _failed_node(job_set: JobSet, job: Job, overdue: bool) -> tuple[int, Cause] | None:
    """Return the number of the first node that has failed, and the cause with its name."""
    record = JobRecord(job.job_id, job)
    hosts, ended = logs.read_log(logs.tail(record.stderr, _LOG_LINES, _LOG_BYTES) or "")
    missing = set(range(job.array.nodes)) - job.nodes_up
    if not (failed := sorted(missing & ended or (missing if overdue else ()))):
        return None
    names = [hosts[node] if node < len(hosts) else f"number {node}" for node in failed]
    others = ""
    if len(names) > 1:
        others = f" (as did {', '.join(names[1:10])}{', ...' if len(names) > 10 else ''})"
    log, cause = record.node_log(failed[0]), None
    if not os.path.exists(log):
        why = f"It wrote nothing to {log}: either the launcher failed, or it lacks that directory."
    elif failed[0] in ended:
        cause, why = logs.cause(log, job_set.spec.login_shell), ""
    else:
        why = "It had no worker after start_timeout=; raise that if the start is only slow."
    return failed[0], (cause or Cause(Kind.START_FAILED, why)).after(
        f"The node {names[0]} failed to start{others}."
    )
