"""Find out whether a detached cluster is alive, and clean up after one that has died.

A service counts as dead only if two independent signs agree, because its jobs are then cancelled.
The batch system is reached through a short-lived keeper. No Dask is imported.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import psutil

from ..backends.jobs import Reason, Report, State
from ..backends.keeper.ledger import LATE_ARRIVAL_SECONDS, Ledger
from ..backends.requests import ClusterTag
from ..errors import BatchSystemError, UnreachableError
from ..jobscript import logs
from ..utils.backoff import Backoff
from ..utils.output import counted
from . import records, saved
from .records import HEARTBEAT_SECONDS, Record

if TYPE_CHECKING:
    from ..backends.keeper.client import KeeperClient

_T = TypeVar("_T")
#: After this long without a heartbeat, a service on another host counts as dead.
SILENT_SECONDS = 120
#: A job counts as missing only if this many polls in a row lack it.
_POLLS = 3
_BATCH_TIMEOUT = 20
#: How long to wait for cancelled jobs to leave the queue.
_ENDING_SECONDS = 15


def check(record: Record) -> Record:
    """Return the cluster's up-to-date record. If its service has died, first cancel its jobs."""
    if record.cleaned_up or (cause := cause_of_death(record)) is None:
        return record
    latest = records.reread(record)
    if (latest.pid, latest.job_id) != (record.pid, record.job_id):  # a service has since started
        return check(latest)
    return latest if latest.cleaned_up else clean_up(latest, cause)


def clean_up(record: Record, cause: str, spare_schedulers: bool = False) -> Record:
    """Cancel what is left of a cluster, and save why it has ended.

    ``cause`` is used only if the service has not recorded a reason itself. ``spare_schedulers`` is
    for a caller that runs in one of the schedulers' jobs.
    """
    ending = record.ending or "\n".join([cause, *_log_details(record)])
    try:
        cancelled = _cancel_jobs(record, record.tags[-1:] if spare_schedulers else record.tags)
    except BatchSystemError as error:
        raise UnreachableError(
            f"The cluster {record.name!r} has ended. {ending}\nIts jobs may be left: {error}\n"
            f"Try again. Or cancel any jobs named {', '.join(record.job_names)}, and delete "
            f"{record.directory.parent}."
        ) from None
    if cancelled:
        ending += f"\nIt had left {counted(cancelled, 'job')}, now cancelled."
    record = replace(record, ending=ending, cleaned_up=True, keys={}, key_files={})
    saved.discard_unless_owed(record)
    with contextlib.suppress(OSError):  # it has been removed, or the next call cleans up again
        records.write(record)
    return record


def report_ending(record: Record) -> str:
    """Return why the cluster has ended, and note that ``dask-drmaa list`` need not say so again."""
    if record.cleaned_up and not record.reported:
        with contextlib.suppress(OSError):
            records.write(replace(record, reported=True))
    outcome, advice = "has failed to start", ""
    if saved.can_resume(record):
        outcome += " a new scheduler"
        advice = f"\nIts work and results are saved. To go on: dask-drmaa resume {record.name}"
    if record.address:
        outcome = "has ended"
    return f"The cluster {record.name!r} {outcome}. {record.ending}{advice}"


# Signs of life


def cause_of_death(record: Record) -> str | None:
    """Return how the service has died, or None if it is alive or may be."""
    if is_running_here(record):
        return None
    silence = time.time() - records.last_heartbeat(record)
    # A container may hide the process. An open port alone may be another program's by now.
    if not local_process(record) and silence < SILENT_SECONDS and _port_is_open(record):
        return None
    if record.job_id:
        return _cause_of_death_in_job(record)
    if record.is_on_this_host:
        return f"Its {record.location} has died."
    if silence > SILENT_SECONDS and not _port_is_open(record):
        return f"Its {record.location} has given no sign of life for {silence / 60:.0f} min."
    return None


def _cause_of_death_in_job(record: Record) -> str | None:
    """Return how a job's service has died, or None. Note a live job's state in ``record``."""
    try:
        reports = (poll_scheduler_job(record) for _ in range(_POLLS))
        report = next(filter(None, reports), None)
    except BatchSystemError as error:
        record.job_detail = f"cannot reach the batch system: {error}"
        return None
    if report and report.alive and not report.reason:
        record.job_state, record.job_detail = str(report.state), report.detail
        if (
            record.is_on_this_host
        ):  # the batch system lags, and we have seen that the process is gone
            return f"The scheduler in its {record.location} has died."
        return None
    status = logs.exit_status(record.log, record.job_id)  # after the poll: it may just have ended
    # A poll lacks a live job if its data is older than the job, or if it comes from another batch
    # system that shares this home directory.
    is_new = time.time() < record.made_at + LATE_ARRIVAL_SECONDS
    never_seen = is_new and status is None and not (record.job_state or record.address)
    if report is None and (never_seen or (not record.is_on_this_host and _has_heartbeat(record))):
        return None
    return _describe_job_end(record, report or Report(State.ENDED), status)


def is_running_here(record: Record) -> bool:
    """Return whether the record's process is alive on this host."""
    with contextlib.suppress(psutil.Error):
        process = local_process(record)
        return process is not None and process.status() != psutil.STATUS_ZOMBIE
    return False


def local_process(record: Record) -> psutil.Process | None:
    """Return the record's process, if it is on this host and its id has not been reused."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(record.pid) if record.is_on_this_host and record.pid else None
        # Setting the clock moves a process's start time, though seldom by much.
        if process and abs(process.create_time() - record.process_began) < 60:
            return process
    return None


def _port_is_open(record: Record) -> bool:
    if not record.address:
        return False
    address = urlsplit(record.nearest_address)
    try:
        socket.create_connection((address.hostname, address.port or 0), timeout=1).close()
    except OSError:
        return False
    return True


def _has_heartbeat(record: Record) -> bool:
    """Wait for the time of two heartbeats, and return whether the service touched its record."""
    before = records.last_heartbeat(record)
    if not record.address or time.time() > before + SILENT_SECONDS:
        return False
    time.sleep(2 * HEARTBEAT_SECONDS)
    return records.last_heartbeat(record) != before


def _describe_job_end(record: Record, report: Report, status_in_log: int | None) -> str:
    status = status_in_log if report.exit_status is None else report.exit_status
    if report.reason is Reason.NEVER_CONNECTED:
        outcome = "cannot run"
    elif report.reason is Reason.WALLTIME:
        outcome = "has reached its time limit"
    elif status_in_log is None and report.reason is not Reason.EXITED:
        outcome = "was cancelled or killed"
    else:
        outcome = "has ended"
    text = f"Its {record.location} {outcome}{f', with exit status {status}' if status else ''}"
    return f"{text}: {report.detail}" if report.detail else f"{text}."


def _log_details(record: Record) -> list[str]:
    """Return lines that name the service's log, or quote it if the service never came up."""
    if record.address:
        lines, journal = [f"Its log is {record.log}"], saved.journal_path(record)
        if record.release == records.RELEASE and not journal.exists():  # older ones kept none
            lines.append(f"Its journal {journal} is gone.")
        return lines
    if excerpt := logs.excerpt(record.log):
        cause = logs.cause(record.log, record.login_shell)
        return [str(cause), excerpt] if cause else [excerpt]
    if record.job_state == State.RUNNING:
        return [f"It wrote nothing to {record.log}. Can the nodes write there?"]
    return []


# Requests to the batch system


def run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine to its end, even if this thread has a running loop, as in a notebook."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def poll_scheduler_job(record: Record) -> Report | None:
    """Return what the batch system says of the scheduler's job, or None if it does not list it."""
    with _keeper(record, *record.tags[0], read_only=True) as keeper:
        [report], _ = run_blocking(keeper.call("poll", [record.job_id]))
    return report  # type: ignore[no-any-return]


def wait_for_empty_queue(record: Record) -> list[str]:
    """Wait a while for the batch system to end a cluster's jobs. Return those that are left."""
    left = []
    for prefix, private in record.tags if record.job_names else ():
        with _keeper(record, prefix, private, read_only=True) as keeper:
            left += run_blocking(_wait_for_tagged(keeper))
    return left


async def _wait_for_tagged(keeper: "KeeperClient") -> list[str]:
    await keeper.open()
    backoff, deadline = Backoff(0.2, 2), time.monotonic() + _ENDING_SECONDS
    while (listed := await keeper.call("still_listed", True)) and time.monotonic() < deadline:
        await asyncio.sleep(backoff.next_pause())
    return list(listed)


def _cancel_jobs(record: Record, tags: list[list[str]]) -> int:
    """Cancel the cluster's jobs, delete its credentials, and return the number of worker jobs.

    Jobs are found by their tags, because the ids in an old record may have been reused.
    """
    found = 0
    for prefix, private in tags:  # the scheduler's job first, or it would submit more
        with _keeper(record, prefix, private, read_only=False) as keeper:
            keeper.ledger.remove_files()
            found = run_blocking(_cancel_tagged(keeper, record)) if record.job_names else 0
    return found


async def _cancel_tagged(keeper: "KeeperClient", record: Record) -> int:
    """Cancel the jobs that have the keeper's tag, and return their number."""
    site = await keeper.open()
    if record.job_id and not record.cleaned_up and not site.searchable:
        await keeper.call("terminate", [record.job_id])  # this site cannot find jobs by their tag
    _, orphans = await keeper.call("poll", [])
    job_ids = [job_id for found in orphans.values() for job_id in found]
    if not await keeper.close(_BATCH_TIMEOUT):
        from ..backends.registry import dialect_for  # imported late, as the keeper is
        from ..control.leftovers import how_to_cancel

        advice = how_to_cancel(job_ids, dialect_for(site)) if job_ids else ""
        raise UnreachableError(f"The batch system has not confirmed that they are gone. {advice}")
    return len(job_ids)


@contextlib.contextmanager
def _keeper(
    record: Record, prefix: str, private: str, *, read_only: bool
) -> Iterator["KeeperClient"]:
    """Provide a keeper for one of the record's tags. A read-only keeper cleans up nothing."""
    # Importing every backend takes 30 ms, which a list of healthy clusters can do without.
    from ..backends.keeper.client import KeeperClient

    tag = ClusterTag(prefix, Path(private), set(record.job_names))
    key_files = {Path(path): text.encode() for path, text in record.key_files.items()}
    ledger = Ledger(record.backend, record.dialect or None, tag, key_files, only_looks=read_only)
    keeper = KeeperClient(ledger, _BATCH_TIMEOUT, record.environ)
    try:
        yield keeper
    finally:
        keeper.discard()
