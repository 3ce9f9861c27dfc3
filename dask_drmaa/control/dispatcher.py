"""The calls to the batch system: terminate, submit and poll, through any outage."""

import asyncio
import itertools
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..batch.jobs import Report, State
from ..batch.keeper.client import KeeperClient
from ..batch.requests import Submission
from ..errors import BatchSystemError, ClosedError, SubmissionError
from ..spec.job import resolve
from ..state.cluster import ClusterState
from ..state.job_set import JobSet
from ..state.jobs import JobArray
from ..submit.builder import JobBuilder

#: Between polls, and between tries during an outage. Each pause is half as long again as the last.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10
_SLOW_SECONDS = 10
_JOBS_PER_TURN = 2000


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
class _Attempt:
    """A submission that has had no answer yet. No other is made until its outcome is known."""

    job_set: JobSet
    submission: Submission
    array: JobArray
    error: BatchSystemError | None = None


class Dispatcher:
    def __init__(self, state: ClusterState, keeper: KeeperClient, builder: JobBuilder) -> None:
        self._state, self._keeper, self._builder = state, keeper, builder
        self._warn = state.events.warn
        keeper.jobs = self._jobs_to_clean_up
        self._attempt: _Attempt | None = None
        #: Callers of ``start_workers``, who wait for all jobs of a set to be submitted.
        self._waiters: dict[JobSet, asyncio.Future[list[str]]] = {}
        self._serial = itertools.count(1)
        self._polls, self._outage = _Backoff(), _Backoff()
        self._has_called = False

    def poll_soon(self) -> None:
        self._polls.restart()

    def submitted(self, job_set: JobSet) -> asyncio.Future[list[str]]:
        """The ids of the jobs that ``job_set`` is missing, or the first refusal or outage."""
        self._outage.due = 0
        return self._waiters.setdefault(job_set, asyncio.Future())

    def begin_closing(self) -> None:
        """Someone waits for the close, so pauses and timeouts are short from now on."""
        for job_set in list(self._waiters):
            self._answer(job_set, ClosedError())
        self._keeper.timeout = min(self._keeper.timeout, 8)
        self._polls = _Backoff(0.1, 0.5, 0.1, monotonic() + 0.1)
        self._outage = _Backoff(longest=1)

    def has_jobs(self) -> bool:
        return bool(self._attempt) or any(each.jobs for each in self._state.sets)

    async def run(self) -> bool:
        """One round of the calls that are due, if any. One that fails does not hold up the rest."""
        if monotonic() < self._outage.due:
            return False
        self._has_called, outage = False, None
        steps = self._terminate, self._find_lost, self._submit, self._poll, self._replace_keeper
        for step in steps:
            try:
                await step()
            except BatchSystemError as error:
                self._report_outage(outage := str(error))
                for job_set in [each for each in self._waiters if each.missing()]:
                    self._answer(job_set, error)
        for job_set in [each for each in self._waiters if not each.missing()]:
            self._answer(job_set)
        self._state.prune(in_use=self._attempt.job_set if self._attempt else None)
        if outage is not None:
            self._outage.wait()
        elif self._has_called:
            self._state.events.clear("outage")
            self._outage.restart()
        return self._has_called

    # The calls of a round

    async def _terminate(self) -> None:
        now = monotonic()
        if job_ids := [job_id for each in self._state.sets for job_id in each.to_terminate(now)]:
            await self._call("terminate", job_ids)
            for each in self._state.sets:
                each.terminated(job_ids, monotonic())
            self.poll_soon()

    async def _submit(self) -> None:
        for job_set in self._state.sets:
            if self._attempt or not job_set.to_submit(monotonic()):
                continue
            try:
                await self._submit_for(job_set)
            except (OSError, TypeError, ValueError) as error:  # the stored template has gone bad
                self._refused(job_set, SubmissionError(f"Cannot prepare a job: {error}"), 1)

    async def _submit_for(self, job_set: JobSet) -> None:
        files = self._builder.files
        spec = job_set.spec = resolve(job_set.options, dict(self._state.template))
        job = await asyncio.to_thread(self._builder.build, spec)
        await asyncio.to_thread(files.store, job.files)
        if not (count := job_set.to_submit(monotonic())):
            return
        for warning in job.warnings:
            self._warn(warning)
        script, number = job.template["args"][0], next(self._serial)
        inputs = tuple(path for name in job.files if (path := str(files.private / name)) != script)
        submission = Submission(job.template, count, f"dask-{files.token}-{number}", inputs)
        array = job.array._replace(number=number, pool=job_set.pool)
        self._attempt = attempt = _Attempt(job_set, submission, array)
        try:
            job_ids = await self._call("submit", attempt.submission)
        except SubmissionError as error:
            self._attempt = None
            self._refused(job_set, error, count)
        except BatchSystemError as error:
            attempt.error = error
            raise
        else:
            self._accept(attempt, job_ids)

    async def _find_lost(self) -> None:
        if (attempt := self._attempt) is None:
            return
        job_ids = await self._call("find", attempt.submission)
        self._attempt = None
        retries, name = attempt.job_set.retries, attempt.submission.template["jobName"]
        if job_ids:
            self._accept(attempt, job_ids)
        elif job_ids is not None:
            retries.unanswered(SubmissionError(f"Submissions keep failing. {attempt.error}"))
        else:
            retries.paused_by = SubmissionError(
                f"{attempt.error} There is no telling whether that submission arrived, so it is "
                f"not repeated. Cancel any jobs named {name} that are not in cluster.jobs."
            )

    async def _poll(self) -> None:
        if monotonic() < self._polls.due:
            return
        if job_ids := [job_id for job_set in self._state.sets for job_id in job_set.to_poll()]:
            self._polls.wait()
            reports: list[Report | None] = await self._call("states", job_ids)
            for start in range(0, len(job_ids), _JOBS_PER_TURN):
                turn = slice(start, start + _JOBS_PER_TURN)
                for each in self._state.sets:
                    each.reported(zip(job_ids[turn], reports[turn], strict=True), monotonic())
                await asyncio.sleep(0)  # so that the scheduler is not held up
            known = [report for report in reports if report]
            if len(known) < len(job_ids) <= 100 or any(r.state is State.ENDED for r in known):
                self.poll_soon()

    async def _replace_keeper(self) -> None:
        """Replace a dead keeper at once, or nobody would cancel the jobs if we were killed."""
        if not self._keeper.alive and self.has_jobs():
            await self._call("site")

    # Steps

    def _jobs_to_clean_up(self) -> tuple[set[str], Submission | None]:
        live = {job.job_id for job in self._state.jobs() if not job.terminated}
        return live, self._attempt.submission if self._attempt else None

    async def _call(self, method: str, *arguments: object) -> Any:
        self._has_called, words = True, f"It has not answered for {_SLOW_SECONDS} s."
        timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._report_outage, words)
        try:
            return await self._keeper.call(method, *arguments)
        finally:
            timer.cancel()

    def _accept(self, attempt: _Attempt, job_ids: list[str]) -> None:
        self._attempt = None
        attempt.job_set.submitted(job_ids, attempt.array._replace(submitted_at=monotonic()))
        self._polls.restart()
        self._polls.wait()

    def _refused(self, job_set: JobSet, error: SubmissionError, count: int) -> None:
        if error.too_large and count > 1:
            self._warn(f"{error} The jobs are split into smaller arrays.", "array size")
        elif job_set in self._waiters:
            self._answer(job_set, error)
        elif error.retryable:
            self._warn(f"{error} The rest are submitted as room frees up.", "job limit")
        job_set.retries.refused(error, count, monotonic())

    def _answer(self, job_set: JobSet, error: Exception | None = None) -> None:
        waiter = self._waiters.pop(job_set)
        if error:
            job_set.resize(0)  # all or nothing
        if error and not waiter.cancelled():
            waiter.set_exception(error)
        elif not waiter.cancelled():
            waiter.set_result(list(job_set.jobs))

    def _report_outage(self, words: str) -> None:
        if not self._state.closed:
            advice = "Connected workers carry on, and requests are tried again until it answers."
            self._warn(f"Cannot reach the batch system. {words} {advice}", "outage")
