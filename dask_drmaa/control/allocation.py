"""Watch the allocation that a cluster runs in: which nodes work, and how much time is left."""

import asyncio
import math
import time
from collections import Counter
from time import monotonic

from ..backends import registry
from ..backends.jobs import Reason
from ..backends.system import Allocation, AllocationEndedError
from ..errors import UnreachableError
from ..state import walltime
from ..state.cluster import ClusterState
from ..state.events import Change, Event, JobEvent
from ..state.retries import LONGEST_WAIT, TRIES
from ..utils import units
from . import failures
from .history import JobRecord

#: The longest and the shortest time between two requests to the batch system.
_USUAL_SECONDS, _SOONEST_SECONDS = 300, 5


class AllocationMonitor:
    """Keeps jobs off nodes that fail or are lost, and warns before the allocation ends."""

    def __init__(self, state: ClusterState, granted: Allocation) -> None:
        self._state, self._granted, self._places = state, granted, list(state.places or ())
        self._read_at, self._needs_reading = monotonic(), False
        #: By host: failed starts in a row, and until when no job is placed there.
        self._failures: Counter[str] = Counter()
        self._unused_until: dict[str, float] = {}
        self._failed: list[JobRecord] = []
        self._warned_of = math.inf
        state.events.subscribe(self._note)
        self._set_deadline()

    def _set_deadline(self) -> None:
        seconds = (
            self._granted.ends - time.time() - walltime.margin(self._granted.walltime or 0) / 2
        )
        self._state.allocation_deadline = monotonic() + seconds

    def _note(self, event: Event) -> None:
        """Count the starts that have worked or failed on each host."""
        if isinstance(event, JobEvent) and (place := event.status.array.place):
            if event.change is Change.CONNECTED:
                del self._failures[place.host]
            elif event.change is Change.ENDED and event.status.failed:
                self._needs_reading = True
                if event.status.reason is Reason.NEVER_CONNECTED:
                    self._failed.append(JobRecord(event.job_ids[0], event.status))

    async def run(self) -> None:
        """Update the places where jobs may run, and warn if the time limit is near."""
        failed, self._failed = self._failed, []
        for job in failed:
            await self._count(job)
        # The time limit may have been raised.
        soon = self._needs_reading or self._is_ending()
        if monotonic() > self._read_at + (_SOONEST_SECONDS if soon else _USUAL_SECONDS):
            await self._read()
            self._set_deadline()
        if self._is_ending():
            self._warned_of = self._granted.ends
            self._state.events.warn(
                f"The allocation, {self._granted}, runs out of time in "
                f"{units.hms(max(0, self._granted.ends - time.time()))}. Its workers are then "
                "killed, with all their results. Save what you need."
            )
        for host in [host for host, until in self._unused_until.items() if until < monotonic()]:
            del self._unused_until[host], self._state.unused_hosts[host]
        usable = [place for place in self._places if place.host not in self._unused_until]
        self._state.places = sorted(usable, key=lambda place: self._failures[place.host])

    def _is_ending(self) -> bool:
        """Return whether the time limit is near, and the user has yet to be warned of it."""
        granted = self._granted
        near = time.time() > granted.ends - walltime.margin(granted.walltime or 0)
        return near and granted.ends != self._warned_of

    async def _read(self) -> None:
        """Ask the batch system for the allocation's nodes and time limit again."""
        self._read_at, self._needs_reading = monotonic(), False
        try:
            self._granted = await asyncio.to_thread(registry.read_allocation)
        except AllocationEndedError as error:
            self._places, self._state.unused_hosts[""] = [], str(error)
            self._state.events.warn(str(error))
        except UnreachableError:
            return  # the last answer stands
        left = {node.name for node in self._granted.nodes}
        for host in {place.host for place in self._places} - left:
            self._exclude(host, math.inf, f"The allocation has lost its node {host}.")

    async def _count(self, job: JobRecord) -> None:
        """Count a failed start, and exclude a node that keeps failing while others work.

        If no node works, the cause is not one node's, and submission pauses as usual.
        """
        self._failures[job.host] += 1
        if self._failures[job.host] >= TRIES and any(
            other.addresses for other in self._state.jobs()
        ):
            why = f"Workers keep failing to start on the node {job.host}. {failures.summary(job)}"
            self._exclude(job.host, LONGEST_WAIT, f"{why} Its log is {await failures.log_of(job)}")

    def _exclude(self, host: str, seconds: float, why: str) -> None:
        """Place no job on ``host`` for that many seconds."""
        if self._unused_until.get(host) == math.inf:
            return
        self._unused_until[host], self._state.unused_hosts[host] = monotonic() + seconds, why
        for job_set in self._state.sets:
            job_set.retries.reset_failed_starts()
        again = f" It is tried again every {units.hms(seconds)}." if seconds < math.inf else ""
        self._state.events.warn(f"{why}\nThe other nodes work on.{again}", (host, seconds))
