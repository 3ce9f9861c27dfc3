"""Warn before the scheduler's job runs out of time, and end the cluster while that is possible."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from .. import units
from ..errors import BatchSystemError
from ..spec.options import ClusterOptions
from ..state.events import EventStream
from . import queue
from .record import Record

#: Between questions to the batch system, since an administrator can change a limit.
_ASK_SECONDS = 600


class TimeLimit:
    def __init__(self, record: Record, options: ClusterOptions, began: float) -> None:
        self._record, self._began = record, began
        asked = (options.scheduler_job or {}).get("walltime")
        self._walltime = units.duration(asked) if asked else math.inf
        self._ends_at = self._began + self._walltime

    async def watch(self, events: EventStream, end: Callable[[str], None]) -> None:
        warned_of = math.inf
        while True:
            known = await self._ask()
            walltime, place = self._walltime, self._record.place
            # A quarter of a long time is notice enough, and a close takes up to 20 s.
            notice, kept = max(walltime / 4, min(walltime / 2, 3600)), min(walltime / 4, 30)
            left = self._ends_at - time.time()
            if left <= kept:
                return end(f"Its {place} has reached its time limit, {units.clock(walltime)}.")
            if left <= notice and walltime != warned_of:
                warned_of, at = walltime, time.localtime(time.time() + left - kept)
                events.warn(
                    f"The scheduler's {place} runs out of time in {units.clock(left - kept)}, at "
                    f"{time.strftime('%H:%M on %d %B', at)}. Then the cluster ends, with all its "
                    "results. Save them, and start one with a longer walltime in scheduler_job=.",
                    holds=lambda of=walltime: self._walltime == of,  # type: ignore[misc]
                )
            due = left - (kept if left <= notice else notice) if left < math.inf else math.inf
            await asyncio.sleep(min(due, _ASK_SECONDS if known else 11))

    async def _ask(self) -> bool:
        """The limit that was granted may be the site's, and not what was asked for."""
        with contextlib.suppress(BatchSystemError, asyncio.TimeoutError):
            asking = asyncio.to_thread(queue.job_report, self._record)
            if (report := await asyncio.wait_for(asking, 5)) and report.walltime:
                self._walltime, left = report.walltime, report.time_left
                self._ends_at = time.time() + left if left else self._began + report.walltime
                return True
        return False
