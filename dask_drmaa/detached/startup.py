"""Wait until a detached cluster's scheduler is up, and explain why if it never is."""

import asyncio
import builtins
from functools import partial
from time import monotonic

from .. import errors
from ..display.progress import ProgressLine, someone_watches
from ..utils import output, units
from . import health, stopping
from .record import Record

#: Between questions to the batch system. Each pause is half as long again as the last.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 11
#: Where no progress line shows, a warning says after this long what is being waited for.
_LONG_WAIT_SECONDS = 10


async def running(record: Record) -> Record:
    try:
        record = await asyncio.to_thread(health.examined, record)
        if record.ending:
            raise _gone(record)
        with ProgressLine() as line:
            return await _wait(record, line)
    except asyncio.CancelledError:
        if not record.address:
            output.show_warning(
                f"The cluster {record.name!r} goes on starting. To end it, run: "
                f"dask-drmaa stop {record.name}"
            )
        raise


async def _wait(record: Record, line: ProgressLine) -> Record:
    pause = ask_at = _SHORTEST_PAUSE
    starting_since, warned = monotonic(), someone_watches()
    while record.state not in ("running", "ended"):
        await asyncio.sleep(min(1, 0.02 + line.waited / 100))
        record = await asyncio.to_thread(health.reread, record)
        if line.waited > ask_at:
            record = await asyncio.to_thread(health.examined, record)
            pause = min(1.5 * pause, _LONGEST_PAUSE) if record.job_id else pause
            ask_at = line.waited + pause
        if record.job_id and record.job_state != "running":
            starting_since = monotonic()
        elif record.state == "starting" and monotonic() > starting_since + record.start_timeout:
            cause = (
                f"Its {record.place} had no scheduler after {units.clock(record.start_timeout)}. "
                "Raise start_timeout= if the start is only slow."
            )
            record = await asyncio.to_thread(stopping.kill, record, cause)
        line.show(partial(_describe, record, line.waited))
        if not warned and line.waited > _LONG_WAIT_SECONDS:
            warned = True
            output.show_warning(_describe(record, line.waited))
    if record.ending:
        raise _gone(record)
    return record


def _describe(record: Record, waited: float) -> str:
    why = f" ({record.job_detail})" if record.job_detail else ""
    what = f"the scheduler's {record.place}"
    return f"Waiting {units.short_time(waited)} for {what}: {record.state}{why}"


def _gone(record: Record) -> Exception:
    """What has stopped the service's start is raised as the same kind of error."""
    text = health.tell(record)
    if record.address:
        return ValueError(text)
    kind = getattr(errors, record.error, None) or getattr(builtins, record.error, None)
    is_error = isinstance(kind, type) and issubclass(kind, Exception)
    return kind(text) if kind and is_error else errors.WorkerStartError(text)
