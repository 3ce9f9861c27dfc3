"""End a detached cluster, of whatever release and in whatever state, and free its name."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

import psutil

from ..config import defaults
from ..config.options import ClusterOptions
from ..control import leftovers
from ..dask_ext import connection_files, credentials
from ..errors import BatchSystemError
from ..jobscript.files import ClusterFiles
from . import connection, health, records, saved
from .records import SHUT_DOWN, Phase, Record

#: How long to wait for a service to close, which takes up to 20 s.
_CLOSE_SECONDS = 30


def stop(record: Record) -> str:
    """Ask a cluster to close, kill it if it does not, and remove its record and results.

    Returns the results and unfinished tasks that this has dropped in words, if there were any.
    """
    record = health.check(records.reread(record))
    had_journal = bool(record.log_directory) and saved.journal_path(record).exists()
    if record.phase is Phase.RUNNING:
        try:
            health.run_blocking(_ask_to_close(record))
            record.ending = SHUT_DOWN
        except ConnectionError:
            if not (record.is_on_this_host or record.job_id):  # it cannot be killed from here
                raise
    if record.phase is Phase.CLOSING:
        record = wait_until_closed(record)
    if not record.cleaned_up or record.job_id:  # the scheduler's job outlasts its cluster a moment
        kill(record, SHUT_DOWN)
    saved.discard(record)
    records.remove(record)
    report = saved.report(record) if had_journal else None
    has_dropped = report and (report["results"] or report["tasks"]["pending"])
    return saved.describe(report) if report and has_dropped else ""


def describe_jobs_left(record: Record) -> str:
    """Wait for a stopped cluster's jobs to leave the queue. Return a sentence on any left."""
    try:
        job_ids = health.wait_for_empty_queue(record)
    except BatchSystemError as error:
        return f"Its jobs were cancelled, but the queue cannot be checked: {error}"
    return leftovers.still_ending(job_ids) if job_ids else ""


async def _ask_to_close(record: Record) -> None:
    """Send Dask's own ``terminate``, which the service of every release understands."""
    comm = await connection.connect(record, credentials.of_client(record.keys))
    with contextlib.suppress(OSError, asyncio.TimeoutError):  # the scheduler closes with no answer
        await comm.write({"op": "terminate"})
        await asyncio.wait_for(comm.read(), 1)
    comm.abort()


def wait_until_closed(record: Record) -> Record:
    """Give a closing service time to finish, and return its latest record."""
    deadline = time.monotonic() + _CLOSE_SECONDS
    while not record.cleaned_up and time.monotonic() < deadline:
        if record.is_on_this_host and not health.is_running_here(record):
            break
        time.sleep(0.05)
        record = records.reread(record)
    return records.reread(record)


def kill(record: Record, cause: str) -> Record:
    """Kill a service, cancel its jobs, and return the record that says so.

    The record may still name the process that launches the service. That process is spared, and
    sees the ending in the record.
    """
    process = None if record.cleaned_up else health.local_process(record)
    with contextlib.suppress(psutil.Error):
        if process and str(record.directory) in process.cmdline():
            process.kill()
    # The cause is saved first, or a process that waits for the job would blame the batch system.
    with contextlib.suppress(OSError):
        records.write(replace(record, ending=record.ending or cause))
    return health.clean_up(record, cause)


def salvage(name: str) -> Iterator[Record]:
    """Yield records that are good enough to clean up after a cluster whose record is damaged.

    Without an intact copy, the tags and job names are derived from the names of its directory
    and of its log directory.
    """
    for token, intact in (records.intact_copies(name) or records.deleted(name)).items():
        key_files = connection_files.published_by(token)
        if intact:
            yield replace(intact, key_files={**key_files, **intact.key_files})
            continue
        configured = defaults.combine({})
        options, link = ClusterOptions(name=name, token=token), records.link_to_logs(token)
        if link.is_symlink():
            logs = link.readlink()
            options = replace(options, log_directory=str(logs.parent), first_token=logs.name[-8:])
        both = [ClusterFiles(options, for_scheduler) for for_scheduler in (True, False)]
        yield Record(
            name,
            token,
            log_directory=str(both[0].logs),
            backend=configured.get("backend", "auto"),
            dialect=configured.get("dialect", ""),
            tags=[[files.tag.prefix, str(files.private)] for files in both],
            job_names=[f"{role}-{both[0].label}" for role in ("scheduler", "dask")],
            key_files=key_files,
            ending="Its record was damaged or deleted.",
        )
