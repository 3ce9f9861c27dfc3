"""Submit the jobs that are missing. A job is ours from the attempt on, whatever the answer."""

import asyncio
import contextlib
import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic, time
from typing import Any, NamedTuple

from ..backends.keeper.client import KeeperClient
from ..backends.keeper.ledger import LATE_ARRIVAL_SECONDS
from ..backends.options import NativeRequest
from ..backends.requests import Submission
from ..config.job import resolve
from ..config.options import JobOptions
from ..errors import BatchSystemError, ClosedError, SubmissionError, UnreachableError
from ..jobscript.builder import JobBuilder, refused_extras_warning
from ..state.cluster import ClusterState
from ..state.job_set import JobSet
from ..state.jobs import JobArray
from . import failures

#: How many polls must lack a failed submission, and the pause before each. The pause is longer
#: after no answer, since the batch system may then get to the poll before the submission.
_SEARCH_POLLS, _REFUSED_SECONDS, _UNANSWERED_SECONDS = 3, 0.05, 1
_ATTEMPTS_KEPT = 200
#: Seconds between checks that the files of queued jobs still exist.
_FILES_SECONDS = 10
_SMALLER_ARRAYS = "The jobs are split into smaller arrays."
_PLAIN_JOBS = "The jobs are submitted one by one. To do so from the start, pass job_arrays=False."


_SLOW_SECONDS = 10
#: An outage is over when no call has failed for this long.
_CALM_SECONDS = 120


class KeeperCalls:
    """Calls the keeper, with one warning for each outage of the batch system."""

    def __init__(self, state: ClusterState, keeper: KeeperClient, submit_advice: str) -> None:
        self._state, self.keeper, self._submit_advice = state, keeper, submit_advice
        self._failing: set[str] = set()
        self._failed_at = -math.inf

    @property
    def in_outage(self) -> bool:
        """Whether a call has failed recently enough that the outage counts as going on."""
        return monotonic() < self._failed_at + _CALM_SECONDS

    async def __call__(self, method: str, *arguments: object) -> Any:
        timer = asyncio.ensure_future(self._warn_if_slow())
        try:
            answer = await self.keeper.call(method, *arguments)
        except BatchSystemError as error:
            # One failure is common. A submission's is judged only after a search of the queue.
            if method in self._failing and method != "submit":
                self._warn(str(error))
            self._failing.add(method)
            if method == "submit" and self._submit_advice and not _is_a_limit(error):
                error.args = (f"{error}\n{self._submit_advice}",)
            raise
        finally:
            timer.cancel()
        self._failing.discard(method)
        return answer

    async def _warn_if_slow(self) -> None:
        for _ in range(_SLOW_SECONDS):  # in steps, so that a stall of this process counts as one
            await asyncio.sleep(1)
        self._warn(f"It has not answered for {_SLOW_SECONDS} s.")

    def _warn(self, words: str) -> None:
        self._failed_at = monotonic()
        if not self._state.closed:
            advice = "Connected workers carry on, and requests are tried again until it answers."
            text = f"Cannot reach the batch system. {words} {advice}"
            self._state.events.warn(
                text,
                "outage",
                condition=lambda: self._failing and self.in_outage,
                quiet_seconds=_CALM_SECONDS,
            )


def _is_a_limit(error: BatchSystemError) -> bool:
    return isinstance(error, SubmissionError) and (error.retryable or error.too_large)


@dataclass
class _Attempt:
    """One submission, kept so that jobs which turn up later can be matched to it."""

    job_set: JobSet
    submission: Submission
    array: JobArray
    #: None for a submission of the previous scheduler.
    request: NativeRequest | None = None
    accepted: bool = False
    error: BatchSystemError | None = None
    polls: int = 0


class QueuedArray(NamedTuple):
    """One submission and its jobs that have yet to start, as a scheduler passes them on."""

    pool: str
    options: JobOptions
    submission: Submission
    array: JobArray
    job_ids: list[str]


class Submitter:
    """Submits one array at a time, and searches the queue when a submission seems to fail."""

    def __init__(self, state: ClusterState, call: KeeperCalls, builder: JobBuilder) -> None:
        self._state, self._call, self._builder = state, call, builder
        self._warn = state.events.warn
        self._attempts: deque[_Attempt] = deque(maxlen=_ATTEMPTS_KEPT)
        #: The attempt that is under way or being searched for. No other is made meanwhile.
        self._open: _Attempt | None = None
        #: When that search needs its next poll.
        self.search_at = math.inf
        #: When a submission last ended, however it did, and when one last went unanswered.
        self.submitted_at = self._unanswered_at = -math.inf
        #: Callers of ``start_workers``, who wait for all jobs of a set to be submitted.
        self._waiters: dict[JobSet, asyncio.Future[list[str]]] = {}
        self._serial = itertools.count(1)
        self._files_due = 0.0
        #: Options of ours that a refusal has named, until a submission without them is answered.
        self._suspected: list[tuple[list[str], SubmissionError]] = []

    @property
    def busy(self) -> bool:
        """Whether a submission is under way, or is being searched for."""
        return self._open is not None

    @property
    def expects_jobs(self) -> bool:
        """Whether jobs of an unanswered submission may yet appear in the queue."""
        return self.busy or monotonic() < self._unanswered_at + LATE_ARRIVAL_SECONDS

    def submitted(self, job_set: JobSet) -> asyncio.Future[list[str]]:
        """Return a future for the ids of the set's missing jobs, or for the first error."""
        return self._waiters.setdefault(job_set, asyncio.Future())

    def fail_waiters(self, error: BatchSystemError | ClosedError) -> None:
        """Raise ``error`` in every caller of ``start_workers``."""
        for job_set in list(self._waiters):
            self._answer(job_set, error)

    async def run(self) -> bool:
        """Make one submission for each set that needs one, and return whether there was any."""
        may_submit = self._state.may_submit
        sets = [
            job_set
            for job_set in self._state.sets
            if job_set.to_submit(monotonic()) and may_submit()
        ]
        for job_set in sets:
            if not self.busy and may_submit():
                await self._submit(job_set)
        if self._state.over_budget:
            self.fail_waiters(self._state.budget_error())
        for job_set in [job_set for job_set in self._waiters if not job_set.missing()]:
            self._answer(job_set)
        if monotonic() > self._files_due and any(job.waits for job in self._state.jobs()):
            self._files_due = monotonic() + _FILES_SECONDS
            with contextlib.suppress(OSError):  # if it lasts, the jobs fail and tell why
                await asyncio.to_thread(self._builder.files.store, {})
        return bool(sets) and not self.busy

    async def _submit(self, job_set: JobSet) -> None:
        try:
            attempt = await self._prepare(job_set)
        except (OSError, TypeError, ValueError) as error:
            refusal = SubmissionError(f"Cannot prepare a job: {error}")
            self._failed(job_set, refusal, final=not isinstance(error, OSError))
            return
        if not attempt.submission.count:
            return
        self._attempts.append(attempt)
        self._open = attempt
        try:
            self._accept(attempt, await self._call("submit", attempt.submission))
        except BatchSystemError as error:
            attempt.error = error
            self._search_for(attempt, error)
        self.submitted_at = monotonic()

    async def _prepare(self, job_set: JobSet) -> _Attempt:
        """Build the job script and write its files, off the event loop."""
        files = self._builder.files
        job_set.spec = resolve(job_set.options, dict(self._state.template))
        spec = job_set.retries.as_submitted(job_set.spec)
        place = self._state.free_place() if self._state.places else None
        job = await asyncio.to_thread(self._builder.build, spec, place=place)
        await asyncio.to_thread(files.store, job.files)
        for warning in job.warnings:
            self._warn(warning, quiet_seconds=math.inf)  # it is about the keywords, which stay
        number, count = next(self._serial), job_set.to_submit(monotonic())
        is_large = job_set in self._state.pools[job_set.pool].large_sets
        array = job.array._replace(number=number, pool=job_set.pool, is_large=is_large)
        return _Attempt(
            job_set, job.submission(count, f"{files.tag.prefix}{number}"), array, job.request
        )

    def _accept(self, attempt: _Attempt, job_ids: list[str]) -> None:
        """Give the set its new jobs, and warn of what the site has refused before."""
        if attempt is self._open:
            self._open, self.search_at = None, math.inf
        attempt.accepted = True
        while self._suspected:
            self._warn(refused_extras_warning(*self._suspected.pop(0)), quiet_seconds=math.inf)
        if refusal := attempt.job_set.retries.array_refusal:
            what = _SMALLER_ARRAYS if attempt.submission.is_array else _PLAIN_JOBS
            self._warn(f"{refusal.summary or refusal}\n{what}", what)
        self._state.restore(attempt.job_set)
        attempt.array = attempt.array._replace(submitted_at=monotonic())
        attempt.job_set.submitted(job_ids, attempt.array)

    # From one scheduler to the next

    def queued_arrays(self) -> list[QueuedArray]:
        """Return the recent submissions with their active jobs, with times on the wall clock."""
        ids: dict[int, list[str]] = {}
        for job in (job for job_set in self._state.sets for job in job_set.active_jobs()):
            ids.setdefault(job.array.number, []).append(job.job_id)
        return [
            QueuedArray(
                it.job_set.pool,
                it.job_set.options,
                it.submission,
                it.array._replace(submitted_at=it.array.submitted_at + time() - monotonic()),
                ids.get(it.array.number, []),
            )
            for it in self._attempts
        ]

    def adopt(self, arrays: Sequence[QueuedArray]) -> None:
        """Take over what ``queued_arrays`` has returned for the previous scheduler."""
        for pool, options, submission, array, job_ids in arrays:
            job_set = self._state.set_with(pool, options)
            array = array._replace(submitted_at=array.submitted_at + monotonic() - time())
            self._attempts.append(_Attempt(job_set, submission, array, accepted=True))
            self._serial = itertools.count(array.number + 1)
            self._call.keeper.ledger.tag.job_names.add(submission.template["jobName"])
            if job_ids:
                self._state.meter.discount_adopted(pool, len(job_ids))
                job_set.submitted(job_ids, array)
        self.submitted_at = monotonic()

    # Jobs whose ids no submission gave us

    def handle_poll(self, orphans: Mapping[str, list[str]], asked_at: float) -> None:
        """Adopt or cancel orphaned jobs, which have one of our tags but no id that we know.

        They are adopted if their submission had seemed to fail. ``orphans`` has their ids by tag.
        """
        for tag, listed in orphans.items():
            attempt = self._origin(tag)
            under_way = attempt is self._open and attempt.error is None
            job_ids = [job_id for job_id in listed if not self._state.find(job_id)]
            if job_ids and attempt.accepted:
                self._state.restore(attempt.job_set)
                array = attempt.array._replace(submitted_at=monotonic())
                attempt.job_set.add_orphans(job_ids, array, monotonic())
            elif job_ids and not under_way:
                self._accept(attempt, job_ids)
        if (lost := self._open) and lost.error and asked_at >= self.search_at:
            lost.polls += 1
            self._search_for(lost, lost.error)

    def _origin(self, tag: str) -> _Attempt:
        """Return the attempt with this tag or script, or else the latest accepted one."""
        for attempt in reversed(self._attempts):
            if tag in (attempt.submission.tag, attempt.submission.script):
                return attempt
        accepted = (attempt for attempt in reversed(self._attempts) if attempt.accepted)
        return next(accepted, self._attempts[-1])

    def _search_for(self, attempt: _Attempt, error: BatchSystemError) -> None:
        """Search the queue for a submission that seemed to fail, before counting it as failed."""
        job_set, submission = attempt.job_set, attempt.submission
        refusal = error if isinstance(error, SubmissionError) else None
        can_find = self._builder.dialect.can_find(submission.template["nativeSpecification"])
        # A limit is met often and is named plainly. Any later poll would show the jobs too.
        for_a_limit = refusal and (refusal.at_limit or refusal.too_large)
        if can_find and not for_a_limit and attempt.polls < _SEARCH_POLLS:
            self.search_at = monotonic() + (_REFUSED_SECONDS if refusal else _UNANSWERED_SECONDS)
            return
        self._open, self.search_at = None, math.inf
        if can_find and (not refusal or refusal.may_have_arrived):
            self._unanswered_at = monotonic()
        if refusal:
            self._refused(attempt, refusal)
        elif can_find:
            self._failed(job_set, error, final=False)
        elif job_set in self._waiters:
            self._answer(job_set, error)
        else:
            job_set.retries.paused_by = SubmissionError(
                f"{error} The submission may have arrived and cannot be looked for, so it is not "
                f"repeated. Cancel any jobs named {submission.template['jobName']} that are not "
                "in cluster.jobs."
            )

    # Failures

    def _refused(self, attempt: _Attempt, refusal: SubmissionError) -> None:
        """Submit again without any of our own options that the refusal names, or else fail."""
        job_set, builder = attempt.job_set, self._builder
        if attempt.request and (extras := builder.leave_out_refused(attempt.request, refusal)):
            self._suspected.append((extras, refusal))
            return
        if not (refusal.retryable or refusal.too_large or refusal.blames_arrays):
            while self._suspected:  # leaving them out has not helped
                builder.refused_extras = builder.refused_extras.difference(self._suspected.pop()[0])
        self._failed(job_set, refusal, final=True, count=attempt.submission.count)

    def _failed(
        self, job_set: JobSet, error: BatchSystemError, final: bool, count: int = 1
    ) -> None:
        """Record a failed submission, and raise or warn.

        ``final`` means that the batch system has answered, as opposed to a mishap that the next try
        may not have.
        """
        retries, refusal = job_set.retries, error if isinstance(error, SubmissionError) else None
        if refusal and final:
            retries.refused(refusal, count, monotonic())
        else:
            timed_out = isinstance(error, UnreachableError) and error.timed_out
            failure = SubmissionError(f"Submissions keep failing. {error}")
            retries.unanswered(failure, monotonic(), timed_out)
        if error is retries.array_refusal:
            return  # the warning comes when another way has worked
        if job_set in self._waiters:
            self._answer(job_set, error)
        elif refusal and refusal.at_limit:
            text = f"{error}\nThe missing jobs are submitted as room frees up."
            self._warn(text, "job limit", condition=lambda: retries.at_limit and job_set.missing())
        elif retries.refusals.retry_seconds and not retries.paused_by:
            if not refusal and self._call.in_outage:
                return  # the outage has had its warning
            streak = retries.refusals
            text = f"{error}\n{failures.trying_again(streak)}"
            self._warn(
                text, (job_set.pool, streak.since), condition=partial(job_set.is_retrying, streak)
            )

    def _answer(self, job_set: JobSet, error: Exception | None = None) -> None:
        """Give the caller of ``start_workers`` its job ids, or ``error``."""
        waiter = self._waiters.pop(job_set)
        if error:
            job_set.resize(0)  # all or nothing
        if error and not waiter.cancelled():
            waiter.set_exception(error)
        elif not waiter.cancelled():
            waiter.set_result(list(job_set.jobs))
