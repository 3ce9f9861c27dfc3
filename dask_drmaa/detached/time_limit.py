"""Warn before the scheduler's job runs out of time, and end the cluster while that is possible."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from ..config.options import ClusterOptions
from ..errors import BatchSystemError
from ..state.events import EventStream
from ..utils import units
from . import queue
from .record import Record

#: Between questions to the batch system, since an administrator can change a limit.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 10, 600


class TimeLimit:
    def __init__(self, record: Record, options: ClusterOptions, began: float) -> None:
        self._record, self._began = record, began
        asked = (options.scheduler_job or {}).get("walltime")
        self._walltime = units.duration(asked) if asked else math.inf
        self._ends_at = began + self._walltime

    async def watch(self, events: EventStream, end: Callable[[str], None]) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            await self._ask()
            walltime, left = self._walltime, self._ends_at - time.time()
            # A quarter of a long time is notice enough, and a close takes up to 20 s.
            notice, kept = max(walltime / 4, min(walltime / 2, 3600)), min(walltime / 4, 30)
            if left <= kept:
                limit = units.clock(walltime)
                return end(f"Its {self._record.place} has reached its time limit, {limit}.")
            if left < notice:
                self._warn(events, left - kept)
            due = [left - mark for mark in (notice, kept) if left > mark]
            await asyncio.sleep(min(pause, *due))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _warn(self, events: EventStream, seconds: float) -> None:
        """Once for each limit."""
        walltime = self._walltime
        at = time.strftime("%H:%M on %d %B", time.localtime(time.time() + seconds))
        events.warn(
            f"The scheduler's {self._record.place} runs out of time at {at}. Then the cluster "
            "ends, with all its results. Save them, and start one with a longer walltime in "
            "scheduler_job=.",
            topic=("time limit", walltime),
            condition=lambda: self._walltime == walltime,
        )

    async def _ask(self) -> None:
        """The limit that was granted may be the site's, and not what was asked for."""
        with contextlib.suppress(BatchSystemError, asyncio.TimeoutError):
            asking = asyncio.to_thread(queue.job_report, self._record)
            if (report := await asyncio.wait_for(asking, 5)) and report.walltime:
                self._walltime = report.walltime
                # Slurm names an end even for a job that has no limit.
                left = report.time_left if report.walltime < math.inf else None
                self._ends_at = time.time() + left if left else self._began + report.walltime
