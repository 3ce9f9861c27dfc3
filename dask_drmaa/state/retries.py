"""When to submit again after something went wrong, and when to stop trying.

A kind of job that has never worked gets a few tries. One that has worked gets those, and then
further ones until its ``retry_timeout`` is over.
"""

import math
from dataclasses import dataclass, replace

from ..config.job import JobSpec
from ..errors import BatchSystemError, SubmissionError
from ..utils.backoff import Backoff
from .jobs import Job

#: Failures in a row that any kind of job is allowed, unless the batch system's refusal is final.
TRIES = 3
#: The same for jobs that are cancelled, or die, before they are of use.
SHORT_LIVES = 10
SHORT_LIFE_SECONDS = 30
LONGEST_PAUSE = 240


@dataclass
class Streak:
    """Failures of one sort in a row."""

    count: int = 0
    since: float = -math.inf
    #: When the last one that counted came, and the last of any.
    last: float = -math.inf
    seen: float = -math.inf
    #: For how long the tries go on.
    patience: float = 0

    def add(self, tried_at: float, now: float, patience: float) -> bool:
        """False for the result of a try that began before the last failure: that is one event."""
        before, self.seen = self.seen, now
        if tried_at < self.last:
            return False
        if tried_at > before + 2 * LONGEST_PAUSE:  # nothing was wanted in between
            self.count, self.since = 0, now
        self.count, self.last, self.patience = self.count + 1, now, patience
        return True

    def is_over(self, tries: int) -> bool:
        return self.count >= tries and self.last >= self.since + self.patience

    def next_try(self) -> float:
        """A pause is half the time since the first failure. The last try is when patience ends."""
        due = self.last + Backoff(1, LONGEST_PAUSE).pause_after(self.last - self.since)
        end = self.since + self.patience
        return min(due, end) if end > self.last else due


class Retries:
    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        #: The most jobs in an array. With 0, plain jobs are submitted.
        self.array_limit = math.inf
        #: The refusal that has lowered that limit, until a submission is accepted.
        self.array_refusal: SubmissionError | None = None
        #: Kinds of which a job has connected, and of which one has gone on to work for a while.
        self._worked: set[int] = set()
        self._lasted: set[int] = set()
        self.reset()

    def reset(self) -> None:
        #: Why nothing more is submitted: the last job that failed, or a refusal.
        self.paused_by: Job | BatchSystemError | None = None
        self.refusals, self.failed_starts, self.short_lives = Streak(), Streak(), Streak()
        self.not_before = -math.inf
        #: Jobs that end are not replaced, and that is no error.
        self.disabled = False
        #: While the user is at a limit: its refusals, and how many jobs to try for next.
        self._limited, self._probe = Streak(), math.inf

    def allowed(self, count: int, now: float) -> int:
        """How many of ``count`` jobs may be submitted now."""
        if self.paused_by or self.disabled or now < self.not_before:
            return 0
        return int(min(count, self.array_limit or 1, self._probe))

    def as_submitted(self, spec: JobSpec) -> JobSpec:
        """Without arrays, once the site has refused them."""
        return spec if self.array_limit else replace(spec, job_arrays=False)

    @property
    def at_limit(self) -> bool:
        return bool(self._limited.count)

    def try_now(self) -> None:
        self.not_before = -math.inf

    # Submissions

    def accepted(self, all_submitted: bool) -> None:
        self.array_refusal = None
        if self.refusals.count:  # the last of them may have arrived after all
            self.refusals = Streak()
            self._resume(BatchSystemError)
        if all_submitted:
            self._limited, self._probe = Streak(), math.inf
        elif self._limited.count:
            self._probe *= 2

    def refused(self, error: SubmissionError, count: int, now: float) -> None:
        if self.array_limit and self.spec.job_arrays and (error.too_large or error.blames_arrays):
            limit = 0 if error.blames_arrays else error.array_limit
            self.array_limit = limit if limit is not None and limit < count else count // 2
            self.array_refusal = error
        elif error.at_limit and error.fewer_may_fit and count > 1:
            self._probe = 1 if self._limited.count else count // 2
        elif error.at_limit:  # this is how a busy site works, so it may last for any time
            self._limited.add(now, now, math.inf)
            self._probe, self.not_before = math.inf, self._limited.next_try()
        else:
            if self.array_refusal and not error.retryable:  # arrays were not the cause after all
                self.array_limit, self.array_refusal = math.inf, None
            patience = self.spec.retry_timeout if error.retryable else self._patience(self._worked)
            self._count(self.refusals, error, TRIES if patience else 1, patience, now, now)

    def do_without_arrays(self, why: str) -> None:
        self.array_limit, self.array_refusal = 0, SubmissionError(why)

    def unanswered(self, error: BatchSystemError, now: float) -> None:
        """A submission failed without a refusal, and did not arrive."""
        self._count(self.refusals, error, TRIES, self._patience(self._worked), now, now)

    def room_freed(self) -> None:
        if self._limited.count and not (self.refusals.count or self.failed_starts.count):
            self.try_now()

    # Jobs

    def failed_start(self, job: Job, now: float, refusal: SubmissionError | None = None) -> None:
        """With a ``refusal``, the batch system has said that the job can never run."""
        patience, tried_at = self._patience(self._worked), job.array.wave_at
        tries = 1 if refusal and not patience else TRIES
        self._count(self.failed_starts, refusal or job, tries, patience, tried_at, now)

    def connected(self, job: Job) -> None:
        self._worked.add(job.array.kind)
        self.excuse_failed_starts()

    def excuse_failed_starts(self) -> None:
        self.failed_starts = Streak()
        if not self.short_lives.is_over(SHORT_LIVES):
            self._resume(Job)

    def has_lasted(self, job: Job, now: float) -> bool:
        lasted = job.connected_at is not None and now - job.connected_at > SHORT_LIFE_SECONDS
        if lasted:
            self._lasted.add(job.array.kind)
        return lasted

    def gone(self, job: Job, now: float, expired: bool = False) -> None:
        """A job that did not fail to start needs a replacement."""
        streak = self.short_lives
        if self.has_lasted(job, now) or expired:
            self.short_lives = Streak()
            self._resume(Job)
        elif streak.add(job.array.wave_at, now, self._patience(self._lasted)):
            if streak.is_over(SHORT_LIVES):
                self.paused_by = self.paused_by or job
            elif streak.count >= SHORT_LIVES:
                self.not_before = streak.next_try()

    # Steps

    def _patience(self, proven: set[int]) -> float:
        return self.spec.retry_timeout if self.spec.kind in proven else 0

    def _count(
        self,
        streak: Streak,
        cause: Job | BatchSystemError,
        tries: int,
        patience: float,
        tried_at: float,
        now: float,
    ) -> None:
        if streak.add(tried_at, now, patience):
            self.not_before = streak.next_try()
            if streak.is_over(tries):
                self.paused_by = self.paused_by or cause

    def _resume(self, after: type) -> None:
        """Lift a pause that has this sort of cause."""
        if isinstance(self.paused_by, after):
            self.paused_by = None
