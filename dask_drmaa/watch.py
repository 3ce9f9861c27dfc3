"""Make sure that nobody waits in silence: warn of trouble, and fail tasks that can never run."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from distributed import Scheduler

from . import backlog, failures
from .drafts import Drafter
from .errors import BatchSystemError
from .fleet import Fleet
from .kinds import Needs
from .notices import Notices
from .pool import Pool

logger = logging.getLogger("dask_drmaa")

_TICK_SECONDS = 0.5
#: Tasks are often submitted a moment before the call that provides their workers.
_HINT_SECONDS = 3
#: A worker often pauses for a moment, while it spills to disk.
_PAUSE_SECONDS = 10
_LONG_WAIT_SECONDS = 60


class Watch:
    def __init__(
        self,
        scheduler: Scheduler,
        fleet: Fleet,
        drafter: Drafter,
        notices: Notices,
        adapts: Callable[[Pool], bool],
    ) -> None:
        self._scheduler, self._fleet, self.notices = scheduler, fleet, notices
        self._drafter, self._adapts = drafter, adapts
        self._stranded_since: dict[Needs, float] = {}
        self._awaited: set[frozenset[str]] = set()
        self._unpaused_at = monotonic()
        self._reported: dict[Pool, object] = {}
        self.task = asyncio.ensure_future(self._run())

    async def error(self, pool: Pool) -> BatchSystemError:
        """Why a stuck pool submits no more."""
        retries, drafter = pool.retries.copy(), self._drafter
        return await asyncio.to_thread(
            failures.why_paused, retries, drafter.address, str(drafter.folders.private)
        )

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await self._report_failures()
                await self._look_after_tasks()
                await self._report_ties()
                self._report_pauses()
            except Exception:  # without this loop, failures would be silent
                logger.exception("The watch failed, and will try again")

    async def _report_failures(self) -> None:
        while self._fleet.news:
            job = self._fleet.news.popleft()
            # Retries of a failing start tell nothing new.
            topic = (job.pool, job.reason, job.exit_status, job.connected_at and job.submission)
            self.notices.warn(f"{failures.summary(job)} Its log is {job.stderr}", topic)

        stuck = {pool: pool.retries.paused_by for pool in self._fleet.pools if pool.stuck()}
        for pool, cause in stuck.items():
            if self._reported.get(pool) is not cause and pool.stuck():
                self.notices.warn(f"In pool {pool.kind.pool!r}: {await self.error(pool)}", cause)
        self._reported = dict(stuck)

    async def _look_after_tasks(self) -> None:
        now = monotonic()
        stranded = await backlog.stranded(self._scheduler)
        self._stranded_since = {needs: self._stranded_since.get(needs, now) for needs in stranded}
        for needs, since in self._stranded_since.items():
            able = [pool for pool in self._fleet.pools if pool.kind.slots(needs)]
            stuck = [pool for pool in able if pool.stuck()]
            if stuck and not any(self._may_deliver(pool, needs) for pool in able):
                await backlog.fail(self._scheduler, await self.error(stuck[0]), needs)
            elif now > since + _HINT_SECONDS:
                self._hint(needs, able, now - since)

    async def _report_ties(self) -> None:
        awaited = await backlog.awaited_workers(self._scheduler)
        # One look is not enough, since Dask unties a shuffle's tasks a moment after a loss.
        for workers in awaited & self._awaited:
            self.notices.warn(
                f"Tasks may run only on {', '.join(sorted(workers))}, and no such worker is left. "
                "Submit them again, with allow_other_workers=True."
            )
        self._awaited = awaited

    def _report_pauses(self) -> None:
        if not backlog.all_paused(self._scheduler):
            self._unpaused_at = monotonic()
        elif monotonic() > self._unpaused_at + _PAUSE_SECONDS:
            self.notices.warn(
                "Tasks are waiting, but every worker has paused because its memory is nearly "
                "full. If that lasts, ask for jobs with more memory=."
            )

    def _may_deliver(self, pool: Pool, needs: Needs) -> bool:
        if any(job.reason is None for job in pool.jobs.values()):
            return True
        would_grow = self._adapts(pool) and (bool(needs) or not pool.kind.special)
        return not pool.retries.paused_by and (bool(pool.wanted) or would_grow)

    def _hint(self, needs: Needs, able: list[Pool], waited: float) -> None:
        asked = ", ".join(f"{name}={amount:g}" for name, amount in needs)
        tasks = f"Tasks that need {asked}" if needs else "Tasks"
        waiting = [job for pool in able for job in pool.jobs.values() if job.waits]
        if not able:
            self.notices.warn(
                f"{tasks} cannot run: no pool's workers have that. Give it in resources=, to "
                "the cluster or to add_pool().",
                topic=("unserved", *sorted(name for name, _ in needs)),
            )
        elif not any(pool.wanted or pool.jobs for pool in able):
            owner = f"the pool {able[0].kind.pool!r}" if needs else "the cluster"
            self.notices.warn(
                f"{tasks} are waiting, but no job that could run them has been asked for. Call "
                f"scale(n) or adapt() on {owner}."
            )
        elif waited > _LONG_WAIT_SECONDS and waiting:
            why = f" ({waiting[0].detail})" if waiting[0].detail else ""
            self.notices.warn(
                f"{tasks} are waiting for job {waiting[0].job_id}, which is {waiting[0].state}"
                f"{why}. See cluster.jobs.",
                topic=("queued", needs),
            )
