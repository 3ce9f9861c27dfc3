"""Find out whether a detached cluster lives, and clean up after one that has died. No Dask.

A death is concluded only from two witnesses, since it costs the cluster its jobs.
"""

import contextlib
import socket
import time
from dataclasses import replace
from urllib.parse import urlsplit

import psutil

from ..backends.jobs import Reason, Report, State
from ..backends.keeper.ledger import LATE_ARRIVAL_SECONDS
from ..errors import BatchSystemError, UnreachableError
from ..jobscript import logs
from . import queue, records
from .record import BEAT_SECONDS, SHUT_DOWN, Record

#: After this long without a sign of life, a service on another host counts as dead.
SILENT_SECONDS = 120
_LISTINGS = 3


def examined(record: Record) -> Record:
    """The record as it really stands. The jobs of a service that has died are cancelled here."""
    if record.swept or not (cause := _death(record)):
        return record
    latest = reread(record)
    if (latest.pid, latest.job_id) != (record.pid, record.job_id):  # its start has gone on
        return examined(latest)
    return latest if latest.swept else ended(latest, cause)


def reread(record: Record) -> Record:
    """The same cluster's record, or an ending if someone has removed that."""
    with contextlib.suppress(records.NoRecordError):
        if (latest := records.read(record.name)).token == record.token:
            return replace(latest, job_state=record.job_state, job_detail=record.job_detail)
    return replace(record, ending=SHUT_DOWN, swept=True)


def ended(record: Record, cause: str) -> Record:
    """Cancel what is left of a cluster, and write down why. Its service's own words come first."""
    ending = record.ending or "\n".join([cause, *_from_log(record)])
    try:
        found = queue.sweep(record)
    except BatchSystemError as error:
        raise UnreachableError(
            f"The cluster {record.name!r} has ended. {ending}\nIts jobs may be left: {error}\n"
            f"Try again. Or cancel any jobs named {', '.join(record.job_names)}, and delete "
            f"{record.directory.parent}."
        ) from None
    ending += f"\nThe {found} job(s) that it had left have been cancelled." if found else ""
    record = replace(record, ending=ending, swept=True, keys={}, key_files={})
    with contextlib.suppress(FileNotFoundError):  # someone has removed it meanwhile
        records.write(record)
    return record


def tell(record: Record) -> str:
    """Why the cluster is gone. Having been told once, ``dask-drmaa list`` leaves it out."""
    if record.swept and not record.told:
        with contextlib.suppress(OSError):
            records.write(replace(record, told=True))
    what = "has ended" if record.address else "has failed to start"
    return f"The cluster {record.name!r} {what}. {record.ending}"


def _death(record: Record) -> str:
    """How the service has died. Blank if it lives, or if there is no telling."""
    if runs_here(record):
        return ""
    silence = time.time() - records.last_beat(record)
    # A container may hide the process, and another program may have got the port since.
    if not process_of(record) and silence < SILENT_SECONDS and _accepts(record):
        return ""
    if record.job_id:
        return _end_of_job(record)
    if record.is_here:
        return f"Its {record.place} has died."
    if silence > SILENT_SECONDS and not _accepts(record):
        return f"Its {record.place} has given no sign of life for {silence / 60:.0f} min."
    return ""


def runs_here(record: Record) -> bool:
    with contextlib.suppress(psutil.Error):
        process = process_of(record)
        return process is not None and process.status() != psutil.STATUS_ZOMBIE
    return False


def process_of(record: Record) -> psutil.Process | None:
    """If that is on this host, and its id has not been used again."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(record.pid) if record.is_here and record.pid else None
        # Setting the clock moves this time, though seldom by much.
        if process and abs(process.create_time() - record.process_began) < 60:
            return process
    return None


def _accepts(record: Record) -> bool:
    if not record.address:
        return False
    address = urlsplit(record.nearest_address)
    try:
        socket.create_connection((address.hostname, address.port or 0), timeout=1).close()
    except OSError:
        return False
    return True


def _end_of_job(record: Record) -> str:
    """Notes in ``record`` what the batch system says of a job that lives."""
    try:
        reports = (queue.job_report(record) for _ in range(_LISTINGS))
        report = next(filter(None, reports), None)
    except BatchSystemError as error:
        record.job_detail = f"cannot reach the batch system: {error}"
        return ""
    if report and report.alive and not report.reason:
        record.job_state, record.job_detail = str(report.state), report.detail
        # Listings lag, and we have seen for ourselves.
        return f"The scheduler in its {record.place} has died." if record.is_here else ""
    status = logs.exit_status(record.log, record.job_id)  # only now, as it may just have ended
    # A listing may be older than the job, or of another batch system that shares this home directory.
    is_new = time.time() < record.made_at + LATE_ARRIVAL_SECONDS
    unseen = is_new and status is None and not (record.job_state or record.address)
    if report is None and (unseen or (not record.is_here and _beats(record))):
        return ""
    return _summary(record, report or Report(State.ENDED), status)


def _beats(record: Record) -> bool:
    before = records.last_beat(record)
    if not record.address or time.time() > before + SILENT_SECONDS:
        return False
    time.sleep(2 * BEAT_SECONDS)
    return records.last_beat(record) != before


def _summary(record: Record, report: Report, status_in_log: int | None) -> str:
    status = status_in_log if report.exit_status is None else report.exit_status
    if report.reason is Reason.NEVER_CONNECTED:
        what = "cannot run"
    elif report.reason is Reason.WALLTIME:
        what = "has reached its time limit"
    elif status_in_log is None and report.reason is not Reason.EXITED:
        what = "was cancelled or killed"
    else:
        what = "has ended"
    text = f"Its {record.place} {what}{f', with exit status {status}' if status else ''}"
    return f"{text}: {report.detail}" if report.detail else f"{text}."


def _from_log(record: Record) -> list[str]:
    if record.address:
        return [f"Its log is {record.log}"]
    if excerpt := logs.excerpt(record.log):
        return list(filter(None, [str(logs.cause(record.log, record.login_shell) or ""), excerpt]))
    has_run = record.job_state == State.RUNNING
    return [f"It wrote nothing to {record.log}. Can the nodes write there?"] * has_run
