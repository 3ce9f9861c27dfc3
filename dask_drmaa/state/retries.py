"""Decide when to submit again after a failure, and when to stop trying.

A **streak** is a run of failures of one sort with no success in between. There are three sorts:
refused submissions, jobs that fail to start, and short lives, which are jobs that end before they
have been of use. The waits between tries grow during a streak.

A kind of job that has never worked gets a few tries. One that has worked gets those, and then
further ones until its ``retry_timeout`` is over. After that comes a **pause**: the set submits
nothing until the user scales it again, or an earlier job or submission succeeds after all.
"""

import math
from dataclasses import dataclass, replace

from ..config.job import JobSpec
from ..errors import BatchSystemError, SubmissionError
from ..utils.backoff import Backoff
from .jobs import Job

#: How many failures in a row any kind of job is allowed, unless the batch system's refusal is
#: final.
TRIES = 3
#: The same for short lives.
SHORT_LIVES = 10
#: A job has been of use once this long has passed since its first worker connected.
SHORT_LIFE_SECONDS = 30
#: The longest wait between two tries, in seconds.
LONGEST_WAIT = 240


@dataclass
class Streak:
    """Failures of one sort in a row. All failures of one wave count as one."""

    count: int = 0
    #: When the first failure came.
    since: float = -math.inf
    #: When the last failure came that counted.
    last: float = -math.inf
    #: When the last failure came, whether or not it counted.
    seen: float = -math.inf
    #: For how many seconds after the first failure the tries go on.
    retry_seconds: float = 0

    def add(self, tried_at: float, now: float, retry_seconds: float) -> bool:
        """Record the failure of a try that began at ``tried_at``, and return whether it counts.

        It does not count if that try began before the last counted failure, since the two then
        belong to the same incident.
        """
        before, self.seen = self.seen, now
        if tried_at < self.last:
            return False
        # After a gap this long, no job was wanted in between, so a new streak begins.
        if tried_at > before + 2 * LONGEST_WAIT:
            self.count, self.since = 0, now
        self.count, self.last, self.retry_seconds = self.count + 1, now, retry_seconds
        return True

    def is_exhausted(self, tries: int) -> bool:
        """Return whether both the number of tries and the time for them are used up."""
        return self.count >= tries and self.last >= self.since + self.retry_seconds

    def next_try(self) -> float:
        """Return when to try again.

        The wait is half the time since the first failure, within limits. It is cut short so that
        the last try comes just when the time for tries ends.
        """
        due = self.last + Backoff(1, LONGEST_WAIT).pause_after(self.last - self.since)
        end = self.since + self.retry_seconds
        return min(due, end) if end > self.last else due


class Retries:
    """The failures of one job set, and the limits on submission that follow from them."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        #: The most jobs to put in one array. With 0, plain jobs are submitted.
        self.array_limit = math.inf
        #: The refusal that lowered ``array_limit``. It is kept until a submission is accepted.
        self.array_refusal: SubmissionError | None = None
        #: The kinds of which a job has connected.
        self._connected_kinds: set[int] = set()
        #: The kinds of which a job has outlived ``SHORT_LIFE_SECONDS``.
        self._lasting_kinds: set[int] = set()
        self.reset()

    def reset(self) -> None:
        """End any pause and all streaks. What is known about arrays and kinds is kept."""
        #: During a pause, its cause: the last job that failed, or a refusal.
        self.paused_by: Job | BatchSystemError | None = None
        self.refusals, self.failed_starts, self.short_lives = Streak(), Streak(), Streak()
        #: The earliest time for the next submission.
        self.not_before = -math.inf
        #: Whether the user has asked that jobs which end are not replaced. This is not a pause.
        self.disabled = False
        #: While the user is at the site's job limit: the refusals, and how many jobs to try next.
        self._limit_refusals, self._batch_size = Streak(), math.inf

    def allowed(self, count: int, now: float) -> int:
        """Return how many of ``count`` missing jobs may go into a submission now."""
        if self.paused_by or self.disabled or now < self.not_before:
            return 0
        return int(min(count, self.array_limit or 1, self._batch_size))

    def as_submitted(self, spec: JobSpec) -> JobSpec:
        """Return the spec to submit, which has job arrays turned off if the site refused them."""
        return spec if self.array_limit else replace(spec, job_arrays=False)

    @property
    def at_limit(self) -> bool:
        """Whether the site's limit on the user's jobs is holding submissions back."""
        return bool(self._limit_refusals.count)

    def try_now(self) -> None:
        """Skip the rest of the wait before the next submission."""
        self.not_before = -math.inf

    # Submissions

    def accepted(self, all_submitted: bool) -> None:
        """Note an accepted submission. ``all_submitted`` says that no more jobs are missing."""
        self.array_refusal = None
        # This ends a pause too, since a submission that seemed to fail may have arrived after all.
        if self.refusals.count:
            self.refusals = Streak()
            self._resume(BatchSystemError)
        if all_submitted:
            self._limit_refusals, self._batch_size = Streak(), math.inf
        elif self._limit_refusals.count:
            self._batch_size *= 2

    def refused(self, error: SubmissionError, count: int, now: float) -> None:
        """Note that the batch system has refused a submission of ``count`` jobs.

        If the array was at fault, try smaller arrays or plain jobs. At the site's job limit, try
        fewer jobs and then wait. Only other refusals can lead to a pause.
        """
        if self.array_limit and self.spec.job_arrays and (error.too_large or error.blames_arrays):
            limit = 0 if error.blames_arrays else error.array_limit
            self.array_limit = limit if limit is not None and limit < count else count // 2
            self.array_refusal = error
        elif error.at_limit and error.fewer_may_fit and count > 1:
            self._batch_size = 1 if self._limit_refusals.count else count // 2
        elif error.at_limit:  # this is normal on a busy site, so we never give up
            self._limit_refusals.add(now, now, math.inf)
            self._batch_size, self.not_before = math.inf, self._limit_refusals.next_try()
        else:
            if self.array_refusal and not error.retryable:  # arrays were not the cause after all
                self.array_limit, self.array_refusal = math.inf, None
            if error.retryable:
                seconds = self.spec.retry_timeout
            else:
                seconds = self._retry_seconds(self._connected_kinds)
            self._add_failure(self.refusals, error, TRIES if seconds else 1, seconds, now, now)

    def do_without_arrays(self, why: str) -> None:
        """Submit plain jobs from here on. The user's warning will say ``why``."""
        self.array_limit, self.array_refusal = 0, SubmissionError(why)

    def unanswered(self, error: BatchSystemError, now: float, timed_out: bool = False) -> None:
        """Note a submission that failed without a refusal, and whose jobs did not turn up.

        One that has ``timed_out`` says nothing against this kind of job, even if it is untried.
        """
        seconds = (
            self.spec.retry_timeout if timed_out else self._retry_seconds(self._connected_kinds)
        )
        self._add_failure(self.refusals, error, TRIES, seconds, now, now)

    def room_freed(self) -> None:
        """Note that a job has ended. If only the site's job limit held us back, submit at once."""
        if self._limit_refusals.count and not (self.refusals.count or self.failed_starts.count):
            self.try_now()

    # Jobs

    def failed_start(self, job: Job, now: float, refusal: SubmissionError | None = None) -> None:
        """Note a job that failed to start.

        ``refusal`` is the batch system's statement that the job can never run. For a kind that has
        never worked, that is final.
        """
        seconds, tried_at = self._retry_seconds(self._connected_kinds), job.array.wave_at
        tries = 1 if refusal and not seconds else TRIES
        self._add_failure(self.failed_starts, refusal or job, tries, seconds, tried_at, now)

    def connected(self, job: Job) -> None:
        """Note that all nodes of a job have connected, which shows that its kind can start."""
        self._connected_kinds.add(job.array.kind)
        self.reset_failed_starts()

    def reset_failed_starts(self) -> None:
        """End the streak of failed starts, and any pause that it has caused."""
        self.failed_starts = Streak()
        if not self.short_lives.is_exhausted(SHORT_LIVES):
            self._resume(Job)

    def check_lifetime(self, job: Job, now: float) -> bool:
        """Return whether a job has outlived ``SHORT_LIFE_SECONDS``, and if so remember its kind."""
        lasted = job.connected_at is not None and now - job.connected_at > SHORT_LIFE_SECONDS
        if lasted:
            self._lasting_kinds.add(job.array.kind)
        return lasted

    def job_left(self, job: Job, now: float, expired: bool = False) -> None:
        """Note that a job needs a replacement for another reason than a failed start.

        That counts as a short life, unless the job has been of use or has ``expired``, that is,
        reached its walltime. Replacements are put off only once the streak has reached
        ``SHORT_LIVES``.
        """
        streak = self.short_lives
        if self.check_lifetime(job, now) or expired:
            self.short_lives = Streak()
            self._resume(Job)
        elif streak.add(job.array.wave_at, now, self._retry_seconds(self._lasting_kinds)):
            if streak.is_exhausted(SHORT_LIVES):
                self.paused_by = self.paused_by or job
            elif streak.count >= SHORT_LIVES:
                self.not_before = streak.next_try()

    # Helpers

    def _retry_seconds(self, proven: set[int]) -> float:
        """Return ``retry_timeout`` if the set's kind is among the ``proven`` ones, and else 0."""
        return self.spec.retry_timeout if self.spec.kind in proven else 0

    def _add_failure(
        self,
        streak: Streak,
        cause: Job | BatchSystemError,
        tries: int,
        seconds: float,
        tried_at: float,
        now: float,
    ) -> None:
        """Add a failure to a streak, put off the next submission, and pause if no try is left."""
        if streak.add(tried_at, now, seconds):
            self.not_before = streak.next_try()
            if streak.is_exhausted(tries):
                self.paused_by = self.paused_by or cause

    def _resume(self, cause_type: type) -> None:
        """End the pause if its cause is of this type."""
        if isinstance(self.paused_by, cause_type):
            self.paused_by = None
