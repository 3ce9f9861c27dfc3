"""When to submit again after something went wrong, and when to stop trying."""

import math
from dataclasses import dataclass, field

from ..errors import BatchSystemError, SubmissionError
from .jobs import Job

#: Submissions in a row whose jobs may fail to start.
FAILED_STARTS = 3
#: Submissions in a row whose jobs may be cancelled, or die, before they are of use.
SHORT_LIVES = 10
SHORT_LIFE_SECONDS = 30
#: Submissions in a row that may get no answer from a batch system that answers otherwise.
LOST_SUBMISSIONS = 3


@dataclass
class Retries:
    #: Why nothing more is submitted: the last job that failed, or a final refusal.
    paused_by: Job | BatchSystemError | None = None
    failed_starts: set[int] = field(default_factory=set)
    short_lives: set[int] = field(default_factory=set)
    lost: int = 0
    limited: int = 0
    not_before: float = -math.inf
    array_limit: float = math.inf
    #: How many jobs to try next while the user is at a limit, to get those that still fit.
    probe: float = math.inf
    #: Jobs that end are not replaced, and that is no error.
    disabled: bool = False

    def allowed(self, count: int, now: float) -> int:
        """How many of ``count`` jobs may be submitted now."""
        if self.paused_by or self.disabled or now < self.not_before:
            return 0
        return int(min(count, self.array_limit, self.probe))

    def reset(self) -> None:
        vars(self).update(vars(Retries(array_limit=self.array_limit)))

    def accepted(self, all_submitted: bool) -> None:
        self.lost = 0
        if all_submitted:
            self.limited, self.probe = 0, math.inf

    def refused(self, error: SubmissionError, count: int, now: float) -> None:
        if error.too_large and count > 1:
            limit = error.array_limit or 0
            self.array_limit = limit if 0 < limit < count else count // 2
        elif error.retryable and count > 1:
            self.probe = count // 2
        elif error.retryable:
            self.probe, self.not_before = math.inf, now + 2 ** min(self.limited, 6)
            self.limited += 1
        else:
            self.paused_by = error

    def unanswered(self, error: BatchSystemError) -> None:
        """A submission got no answer, and turned out not to have arrived."""
        self.lost += 1
        if self.lost >= LOST_SUBMISSIONS:
            self.paused_by = error

    def failed_start(self, job: Job, now: float) -> None:
        if job.array.number not in self.failed_starts:
            self.not_before = now + 2 ** min(len(self.failed_starts), 6)
        self.failed_starts.add(job.array.number)
        if len(self.failed_starts) >= FAILED_STARTS:
            self.paused_by = self.paused_by or job

    def connected(self) -> None:
        self.failed_starts.clear()
        if isinstance(self.paused_by, Job) and len(self.short_lives) < SHORT_LIVES:
            self.paused_by = None

    def gone(self, job: Job, now: float, expired: bool = False) -> None:
        """A job that did not fail to start needs a replacement."""
        lasted = job.connected_at is not None and now - job.connected_at > SHORT_LIFE_SECONDS
        if lasted or expired:
            # This job ran well, so lift a pause that failed jobs have caused.
            self.short_lives.clear()
            if isinstance(self.paused_by, Job):
                self.paused_by = None
        else:
            self.short_lives.add(job.array.number)
            if len(self.short_lives) >= SHORT_LIVES:
                self.paused_by = self.paused_by or job
