"""Poll the queue and cancel jobs, with few requests and through any outage."""

import asyncio
import contextlib
import math
from dataclasses import dataclass
from time import monotonic

from ..backends.jobs import Report
from ..errors import BatchSystemError
from ..state import evidence
from ..state.cluster import ClusterState
from ..state.jobs import Stage
from ..state.pool import DEFAULT_POOL
from ..utils.backoff import Backoff
from . import failures
from .submitter import KeeperCalls, Submitter

#: The most polls that may come early, however much happens. Each longest pause earns one more.
_EARLY_LISTINGS = 60
#: For how long a queue without our jobs is still watched, in case one shows up again.
_WATCH_SECONDS = 600
_JOBS_PER_BATCH = 2000


@dataclass
class _Schedule:
    """When the next request of one kind is due."""

    backoff: Backoff
    due: float = math.inf

    def restart(self) -> None:
        self.backoff.reset()
        self.due = min(self.due, monotonic() + self.backoff.shortest)

    def wait(self) -> None:
        self.due = monotonic() + self.backoff.next_pause()


class Poller:
    """Polls and cancels. Each has a loop of its own, so a poll that hangs holds up nothing."""

    def __init__(
        self, state: ClusterState, call: KeeperCalls, submitter: Submitter, searchable: bool
    ) -> None:
        self._state, self._call, self._submitter = state, call, submitter
        self._searchable = searchable
        call.keeper.jobs = self._jobs_to_clean_up
        self._polls, self._cancellations = _Schedule(Backoff()), _Schedule(Backoff(), due=0)
        #: When the next poll is allowed. Unused time in the past is saved up for early polls.
        self._allowed_at = -math.inf
        self._watch_until = -math.inf
        self._has_failed = False

    def poll_soon(self) -> None:
        """Shorten the pauses between polls, because something has changed."""
        self._polls.restart()

    def begin_closing(self) -> None:
        """Use short pauses and timeouts from now on, since the user waits for the close."""
        self._call.keeper.timeout = min(self._call.keeper.timeout, 8)
        self._polls = _Schedule(Backoff(0.05, 1), monotonic() + 0.05)
        self._cancellations = _Schedule(Backoff(longest=1), due=0)

    def has_jobs(self) -> bool:
        """Return whether any job is in the queue, or is being submitted."""
        return self._submitter.busy or any(job_set.jobs for job_set in self._state.sets)

    async def run(self) -> bool:
        """Poll or replace the keeper if that is due, and return whether it was."""
        called = [await step() for step in (self._poll, self._replace_keeper)]
        self._state.prune()
        return any(called)

    async def cancel(self) -> bool:
        """Cancel the jobs whose deadline has passed, and return whether there were any."""
        state, keeper = self._state, self._call.keeper
        state.follow_template()
        with contextlib.suppress(BatchSystemError):  # a new keeper finds it in its ledger
            attributes = state.pools[DEFAULT_POOL].base.spec.attributes
            await keeper.use_cancel_command(attributes.get("cancelCommand", ()))
        now = monotonic()
        due = [job_set.jobs[id] for job_set in state.sets for id in job_set.to_terminate(now)]
        if not due or now < self._cancellations.due:
            return False
        job_ids, frozen = [job.job_id for job in due], [job.job_id for job in due if job.was_frozen]
        try:
            if warning := await self._call("terminate", job_ids, frozen):
                state.events.warn(warning, topic="cancel command")
        except BatchSystemError:
            self._cancellations.wait()
            return True
        self._cancellations.restart()
        if any(not found[1].terminated for found in map(self._state.find, job_ids) if found):
            self.poll_soon()
        for job_set in self._state.sets:
            # Without a search of the queue, thousands of jobs could not be confirmed one by one.
            job_set.terminated(job_ids, monotonic(), confirmed=not self._searchable)
        return True

    async def _poll(self) -> bool:
        """Ask for the state of the cluster's jobs, and look for orphaned ones."""
        now = monotonic()
        allowed = self._state.closed or now >= self._allowed_at
        searching = now >= self._submitter.search_at and not self._has_failed
        if not (searching or (allowed and now >= self._polls.due)):
            return False
        # Where each job costs a request, one that has a worker is taken to be well.
        jobs = [job for job in self._state.jobs() if self._searchable or not job.addresses]
        if jobs or self._submitter.busy:
            self._watch_until = now + _WATCH_SECONDS
        recent = max(self._watch_until, self._submitter.submitted_at + _WATCH_SECONDS)
        if not jobs and not (self._searchable and now < recent):
            self._polls.due = math.inf
            return False
        self._polls.wait()
        saved = min(max(0, now - self._allowed_at), _EARLY_LISTINGS * Backoff.longest)
        self._allowed_at = now - saved + Backoff.longest
        cancellations = [job.cancellations for job in jobs]
        try:
            reports, orphans = await self._call("poll", [job.job_id for job in jobs])
        except BatchSystemError as error:
            self._has_failed = True
            if self._submitter.search_at < math.inf:
                self._submitter.fail_waiters(error)
            return True
        self._has_failed = False
        # How a job has ended may be known from elsewhere, which says nothing of the poll's age.
        pairs = zip(jobs, reports, strict=True)
        listed = (job.array.number for job, report in pairs if report and report.alive)
        await failures.read_forgotten_endings(jobs, reports)
        await failures.note_causes(self._state, zip(jobs, reports, strict=True))
        # The answer may be older than a cancellation that was made meanwhile.
        current = [
            (job.job_id, report)
            for job, report, before in zip(jobs, reports, cancellations, strict=True)
            if job.cancellations == before
        ]
        await self._apply_reports(current, newest=max(listed, default=0))
        self._submitter.handle_poll(orphans, asked_at=now)
        return True

    async def _apply_reports(self, reports: list[tuple[str, Report | None]], newest: int) -> None:
        """Update the job sets in batches. ``newest`` is the latest array that the poll shows."""
        for start in range(0, len(reports), _JOBS_PER_BATCH):
            batch = reports[start : start + _JOBS_PER_BATCH]
            for job_set in self._state.sets:
                known = (pair for pair in batch if pair[1] or self._searchable)
                evidence.apply_poll(job_set, known, monotonic(), newest)
            await asyncio.sleep(0)  # so that the scheduler is not held up
        if not self._searchable and len(reports) <= 100 and not all(it for _, it in reports):
            self.poll_soon()  # the rest have not been asked about yet

    async def _replace_keeper(self) -> bool:
        """Replace a dead keeper at once, or nobody would cancel the jobs if we were killed."""
        if self._call.keeper.alive or not self.has_jobs() or monotonic() < self._cancellations.due:
            return False
        try:
            await self._call("site")
        except BatchSystemError:
            self._cancellations.wait()
        return True

    def _jobs_to_clean_up(self) -> tuple[set[str], bool]:
        """Return the jobs that a new keeper must cancel, and whether more may yet appear."""
        jobs = self._state.jobs()
        live = {
            job.job_id for job in jobs if not job.departure or job.departure.stage != Stage.ENDING
        }
        return live, self._submitter.expects_jobs
