"""End a detached cluster, of whatever release and in whatever state, and free its name."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

import psutil

from ..config import defaults
from ..config.options import ClusterOptions
from ..dask_ext import credentials
from ..jobscript.files import ClusterFiles
from . import health, link, queue, records
from .record import SHUT_DOWN, Record

#: A service's close takes up to 20 s.
_CLOSE_SECONDS = 30


def stop(record: Record) -> None:
    record = health.examined(health.reread(record))
    if record.state == "running":
        try:
            queue.blocking(_ask_to_close(record))
            record.ending = SHUT_DOWN
        except ConnectionError:
            if not (record.is_here or record.job_id):
                raise
    if record.state == "closing":
        record = closed(record)
    if not record.swept or record.job_id:  # the scheduler's job ends a moment after its cluster
        kill(record, SHUT_DOWN)
    records.remove(record)


async def _ask_to_close(record: Record) -> None:
    """With Dask's own request, which every release understands."""
    comm = await link.connect(record, credentials.of_client(record.keys))
    with contextlib.suppress(OSError, asyncio.TimeoutError):  # it closes with no answer
        await comm.write({"op": "terminate"})
        await asyncio.wait_for(comm.read(), 1)
    comm.abort()


def closed(record: Record) -> Record:
    """Wait for a service that is closing."""
    deadline = time.monotonic() + _CLOSE_SECONDS
    while not record.swept and time.monotonic() < deadline and _may_run(record):
        time.sleep(0.05)
        record = health.reread(record)
    return health.reread(record)


def _may_run(record: Record) -> bool:
    return not record.is_here or health.runs_here(record)


def kill(record: Record, cause: str) -> Record:
    """A maker that has not yet launched the service is spared, and notices."""
    process = None if record.swept else health.process_of(record)
    with contextlib.suppress(psutil.Error):
        if process and str(record.directory) in process.cmdline():
            process.kill()
    with contextlib.suppress(OSError):  # or whoever waits would blame the batch system
        records.write(replace(record, ending=record.ending or cause))
    return health.ended(record, cause)


def salvaged(name: str) -> Iterator[Record]:
    """For a damaged record: a copy that is whole, or else the tags that its directory's name gives."""
    for token, whole in records.copies(name).items():
        if whole:
            yield whole
            continue
        usual = defaults.combine({})
        options = ClusterOptions(name=name, token=token)
        files = [ClusterFiles(options, for_scheduler) for for_scheduler in (True, False)]
        yield Record(
            name,
            token,
            backend=usual.get("backend", "auto"),
            dialect=usual.get("dialect", ""),
            tags=[[each.tag.prefix, str(each.private)] for each in files],
            job_names=[f"{role}-{files[0].label}" for role in ("scheduler", "dask")],
            ending="Its record was damaged.",
        )
