"""What the reconciler does at the batch system: terminate, submit and poll, through any outage."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from .drafts import Drafter
from .errors import ArraySizeError, BatchSystemError, LimitError, SubmissionError
from .fleet import Fleet
from .jobs import Batch, Report, State
from .notices import Notices
from .pool import Pool
from .sessions.base import Submission
from .sessions.link import Link

#: Between polls, and between tries during an outage. Each pause is half as long again as the last.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10
_SLOW_SECONDS = 10


@dataclass
class _Backoff:
    shortest: float = _SHORTEST_PAUSE
    longest: float = _LONGEST_PAUSE
    pause: float = _SHORTEST_PAUSE
    due: float = 0

    def restart(self) -> None:
        self.pause = self.shortest
        self.due = min(self.due, monotonic() + self.pause)

    def wait(self) -> None:
        self.due = monotonic() + self.pause
        self.pause = min(1.5 * self.pause, self.longest)


@dataclass
class Doubt:
    """A submission without an answer. No other is made until it is settled."""

    pool: Pool
    submission: Submission
    batch: Batch
    error: BatchSystemError | None = None


@dataclass
class _Ticket:
    """Someone waits for a pool's jobs to be submitted."""

    done: asyncio.Future[list[str]] = field(default_factory=asyncio.Future)
    job_ids: list[str] = field(default_factory=list)


class Errands:
    def __init__(
        self,
        link: Link,
        fleet: Fleet,
        drafter: Drafter,
        template: Callable[[], Mapping[str, Any]],
        notices: Notices,
    ) -> None:
        self._link, self._fleet, self._notices = link, fleet, notices
        self._drafter, self._template = drafter, template
        self.on_submitted: Callable[[], None] = lambda: None
        self.doubt: Doubt | None = None
        self._tickets: dict[Pool, _Ticket] = {}
        self._serial = itertools.count(1)
        self._polls, self._outage = _Backoff(), _Backoff()
        self._call_began: float | None = None
        self._closing = False

    # For the reconciler

    def poll_soon(self) -> None:
        self._polls.restart()

    def hurry(self) -> None:
        """The cluster is closing, and someone waits for that."""
        self._closing = True
        self._link.patience = min(self._link.patience, 8)
        self._polls = _Backoff(0.1, 0.5, 0.1, monotonic() + 0.1)
        self._outage = _Backoff(longest=1)

    def due(self, now: float) -> bool:
        if now < self._outage.due:
            return False
        return bool(self.doubt or self._tickets or self._keeper_died()) or any(
            pool.to_submit(now)
            or pool.to_terminate(now)
            or (now >= self._polls.due and pool.to_poll())
            for pool in self._fleet.pools
        )

    def unfinished(self) -> bool:
        return bool(self.doubt or self._tickets or any(pool.jobs for pool in self._fleet.pools))

    def pools_in_use(self) -> set[Pool]:
        return {*self._tickets, *([self.doubt.pool] if self.doubt else [])}

    def notice_delay(self, now: float) -> None:
        if self._call_began and now > self._call_began + _SLOW_SECONDS:
            self._notice_outage(f"It has not answered for {_SLOW_SECONDS} s.")

    def submitted(self, pool: Pool) -> asyncio.Future[list[str]]:
        """The ids of the jobs that ``pool`` is missing, or the first refusal or outage."""
        self._outage.due = 0
        return self._tickets.setdefault(pool, _Ticket()).done

    def answer_all(self, error: BatchSystemError) -> None:
        """Give ``error`` to all who still wait for a submission."""
        for pool in list(self._tickets):
            self._answer(pool, error if pool.missing() or not pool.jobs else None)

    async def run(self) -> None:
        """One round. An errand that keeps failing does not hold up the others."""
        troubled = False
        for errand in (self._terminate, self._settle, self._submit, self._poll, self._revive):
            try:
                await errand()
            except BatchSystemError as error:
                troubled = True
                self._notice_outage(str(error))
                self.answer_all(error)
        for pool in [pool for pool in self._tickets if not pool.missing()]:
            self._answer(pool)
        if troubled:
            self._outage.wait()
        else:
            self._notices.clear("outage")
            self._outage.restart()

    # The errands

    async def _terminate(self) -> None:
        now = monotonic()
        job_ids = [job_id for pool in self._fleet.pools for job_id in pool.to_terminate(now)]
        if job_ids:
            await self._call("terminate", job_ids)
            now = monotonic()
            for pool in self._fleet.pools:
                for job_id in [job_id for job_id in job_ids if job_id in pool.jobs]:
                    pool.terminated(pool.jobs[job_id], now)
            self.poll_soon()

    async def _submit(self) -> None:
        for pool in list(self._fleet.pools):
            if self.doubt or not pool.to_submit(monotonic()):
                continue
            try:
                await self._submit_for(pool)
            except (OSError, TypeError, ValueError) as error:  # the stored template has gone bad
                self._refused(pool, SubmissionError(f"Cannot prepare a job: {error}"), 1)

    async def _submit_for(self, pool: Pool) -> None:
        folders = self._drafter.folders
        draft = await asyncio.to_thread(self._drafter.draft, pool.kind, dict(self._template()))
        await asyncio.to_thread(folders.store, draft.files)
        if not (count := pool.to_submit(monotonic())):
            return
        for warning in draft.warnings:
            self._notices.warn(warning)
        script = draft.template["args"][0]
        inputs = tuple(
            path for name in draft.files if (path := str(folders.private / name)) != script
        )
        tag = f"dask-{folders.token}-{next(self._serial)}"
        self.doubt = doubt = Doubt(
            pool, Submission(draft.template, count, tag, inputs), draft.batch
        )
        try:
            job_ids = await self._call("submit", doubt.submission)
        except SubmissionError as error:
            self.doubt = None
            self._refused(pool, error, count)
        except BatchSystemError as error:
            doubt.error = error
            raise
        else:
            self._accept(doubt, job_ids)

    async def _settle(self) -> None:
        if (doubt := self.doubt) is None:
            return
        job_ids = await self._call("find", doubt.submission)
        self.doubt = None
        if job_ids:
            self._accept(doubt, job_ids)
        elif job_ids is not None:
            doubt.pool.retries.unanswered(
                SubmissionError(f"Submissions keep failing. {doubt.error}")
            )
        else:
            doubt.pool.retries.paused_by = SubmissionError(
                f"{doubt.error} There is no telling whether that submission arrived, so it is not "
                f"repeated. Cancel any jobs named {doubt.submission.template['jobName']} that are "
                "not in cluster.jobs."
            )

    async def _poll(self) -> None:
        if monotonic() < self._polls.due:
            return
        if job_ids := [job_id for pool in self._fleet.pools for job_id in pool.to_poll()]:
            self._polls.wait()
            reports: dict[str, Report] = await self._call("states", job_ids)
            now = monotonic()
            for pool in self._fleet.pools:
                for job in [job for job_id, job in pool.jobs.items() if job_id in reports]:
                    pool.reported(job, reports[job.job_id], now)
            if len(reports) < len(job_ids) <= 100 or State.ENDED in {
                r.state for r in reports.values()
            }:
                self.poll_soon()

    async def _revive(self) -> None:
        """Without a keeper, nobody would cancel the jobs if we were killed."""
        if self._keeper_died():
            await self._call("site")

    # Steps

    def _keeper_died(self) -> bool:
        return not self._link.alive and any(pool.jobs for pool in self._fleet.pools)

    async def _call(self, method: str, *arguments: object) -> Any:
        self._call_began = monotonic()
        try:
            return await self._link.call(method, *arguments)
        finally:
            self._call_began = None

    def _accept(self, doubt: Doubt, job_ids: list[str]) -> None:
        self.doubt = None
        doubt.pool.submitted(job_ids, doubt.batch, monotonic())
        if doubt.pool in self._tickets:
            self._tickets[doubt.pool].job_ids += job_ids
        self.on_submitted()
        self._polls.restart()
        self._polls.wait()

    def _refused(self, pool: Pool, error: SubmissionError, count: int) -> None:
        if isinstance(error, ArraySizeError) and count > 1:
            self._notices.warn(f"{error} The jobs are split into smaller arrays.", "array size")
        elif pool in self._tickets:
            self._answer(pool, error)
        elif isinstance(error, LimitError):
            self._notices.warn(f"{error} The rest are submitted as room frees up.", "job limit")
        pool.retries.refused(error, count, monotonic())

    def _answer(self, pool: Pool, error: BatchSystemError | None = None) -> None:
        ticket = self._tickets.pop(pool)
        if error:
            pool.wanted = 0  # all or nothing
        if ticket.done.cancelled():
            return
        if error:
            ticket.done.set_exception(error)
        else:
            ticket.done.set_result(ticket.job_ids)

    def _notice_outage(self, words: str) -> None:
        if not self._closing:
            self._notices.warn(
                f"Cannot reach the batch system. {words} Connected workers carry on, and "
                "requests are tried again until it answers.",
                "outage",
            )
