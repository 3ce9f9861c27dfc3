"""The one loop that closes the difference between what is wanted and what exists.

It never waits for the batch system: errands there run beside it, one round at a time. So jobs
still drain on time while the controller is frozen.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from functools import partial
from time import monotonic

from distributed import Scheduler

from . import backlog
from .drain import Drain
from .errands import Errands
from .errors import UnreachableError
from .fleet import Fleet
from .jobs import Job
from .notices import Notices
from .overruns import Overruns
from .presence import Presence

logger = logging.getLogger("dask_drmaa")

_TICK_SECONDS = 0.25
#: At close: for workers to exit by themselves, and for the whole of it.
_GRACE_SECONDS = 5
_CLOSE_SECONDS = 20


class Reconciler:
    def __init__(self, scheduler: Scheduler, fleet: Fleet, errands: Errands, notices: Notices):
        self._scheduler, self._fleet, self._notices = scheduler, fleet, notices
        self.errands = errands
        self.presence = Presence(scheduler, fleet, on_loss=errands.poll_soon)
        scheduler.add_plugin(self.presence, name="drmaa-presence")
        errands.on_submitted = self.presence.attach_early
        self._overruns = Overruns(scheduler, notices)
        self._woken = asyncio.Event()
        self._round: asyncio.Task[None] | None = None
        self._drains: dict[Job, asyncio.Task[None]] = {}
        self._closing = False
        self._loop = asyncio.ensure_future(self._run())

    def wake(self) -> None:
        self._woken.set()

    async def _run(self) -> None:
        while True:
            self._woken.clear()
            try:
                self._step(monotonic())
            except Exception:  # without this loop, every wait would be for ever
                logger.exception("The reconciler failed, and will try again")
            timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self.wake)
            await self._woken.wait()
            timer.cancel()

    def _step(self, now: float) -> None:
        if now < self.presence.last_arrival + 1:
            backlog.share_out(self._scheduler)
        longest_task = backlog.longest_task(self._scheduler)
        for pool in self._fleet.pools:
            pool.review(now, partial(backlog.load, self._scheduler), longest_task)
            for job in [] if self._closing else pool.to_drain():
                if job not in self._drains:
                    drain = Drain(job, self._scheduler, self._fleet, self._notices, self._overruns)
                    self._drains[job] = asyncio.ensure_future(drain.run())
                    self._drains[job].add_done_callback(partial(self._drained, job))

        if self._round and not self._round.done():
            self.errands.notice_delay(now)
        elif self.errands.due(now):
            self._round = asyncio.ensure_future(self.errands.run())
            self._round.add_done_callback(self._round_ended)
        else:
            self._fleet.prune(self.errands.pools_in_use())

    def _drained(self, job: Job, task: asyncio.Task[None]) -> None:
        del self._drains[job]
        _log_failure(task)

    def _round_ended(self, task: asyncio.Task[None]) -> None:
        if not _log_failure(task):
            self.wake()

    async def close(self) -> None:
        """Close the scheduler, and see every job out of the queue."""
        self._closing = True
        for drain in self._drains.values():
            drain.cancel()
        began = monotonic()
        for pool in self._fleet.pools:
            pool.abandon(monotonic(), _GRACE_SECONDS)
        self.errands.hurry()
        self._step(monotonic())
        try:
            if self._fleet.live() and not self._scheduler.workers and self._round:
                await asyncio.wait([self._round], timeout=0.5)  # nothing else is urgent
            # A nanny that loses the scheduler while it registers hangs until it is killed.
            while backlog.nannies_are_registering(self._scheduler) and self._scheduler.workers:
                if monotonic() > began + _GRACE_SECONDS / 2:
                    break
                await asyncio.sleep(0.02)
            await self._scheduler.close()
            self.presence.forget_all()
            while self.errands.unfinished() and monotonic() < began + _CLOSE_SECONDS:
                self.wake()
                await asyncio.sleep(0.02)
        finally:
            for task in filter(None, (self._loop, self._round)):
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task
            self.errands.answer_all(UnreachableError("The cluster closed before an answer came."))


def _log_failure(task: asyncio.Task[None]) -> bool:
    error = None if task.cancelled() else task.exception()
    if error:
        logger.error("A background step failed, and will be tried again", exc_info=error)
    return error is not None
