"""Blame no worker and no job for time in which this process did not run.

That is Ctrl-Z, a swapped-out login node, or a long hold of Python's lock in another thread.
"""

from time import monotonic

from distributed import Scheduler
from distributed.metrics import time

from ..state import workers
from ..state.cluster import ClusterState

#: ``make_up`` is called several times a second, so a longer gap is a stall.
_STALL_SECONDS = 2


class Stalls:
    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, state
        self._ran_at = monotonic()
        if timer := scheduler.periodic_callbacks.get("worker-ttl"):
            timer.callback = self._check_worker_ttl

    def make_up(self) -> None:
        """Comes before any judgement of silence. After a stall, timers run before messages."""
        before, self._ran_at = self._ran_at, monotonic()
        if (seconds := self._ran_at - before) > _STALL_SECONDS:
            for worker in self._scheduler.workers.values():
                worker.last_seen = min(worker.last_seen + seconds, time())
            for job_set in self._state.sets:
                workers.stalled(job_set, seconds, self._ran_at)

    async def _check_worker_ttl(self) -> None:
        self.make_up()
        await self._scheduler.check_worker_ttl()
