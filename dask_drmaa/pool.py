"""Wanted against actual, for one kind of job.

Nothing here does I/O or reads a clock. The reconciler tells a pool what happened and when, and
asks it what to submit, drain, poll and terminate.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from . import walltime
from .jobs import Batch, Job, Reason, Report, State
from .retries import Retries

if TYPE_CHECKING:
    from .kinds import Kind

#: Time for a job whose workers have closed to end by itself, with its epilogue and exit status.
EXIT_SECONDS = 30
#: Time for the batch system to say why a job went silent, before we end it as lost.
SILENCE_SECONDS = 4
#: Time for a terminated job to leave the queue. On a dead node it may never.
LINGER_SECONDS = 30

#: A job's running tasks and bytes of data.
Load = Callable[[Job], tuple[int, int]]

_submissions = itertools.count(1)
_CHEAPEST_FIRST = {State.HELD: 0, State.QUEUED: 1, State.STARTING: 2, State.RUNNING: 3}


def cost_of_losing(job: Job, load: Load) -> tuple[int, ...]:
    return (_CHEAPEST_FIRST[job.state], *(load(job) if job.addresses else (0, 0)))


class Pool:
    def __init__(self, kind: Kind, on_end: Callable[[Job], None]) -> None:
        self.kind = kind
        self.wanted = 0
        #: Whether surplus jobs stay rather than lose data. True unless a person chose the size.
        self.may_stay = False
        #: Live jobs, oldest first.
        self.jobs: dict[str, Job] = {}
        self.retries = Retries()
        self._on_end = on_end
        self._last_wait = 0.0

    # What is known

    def counted(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.counts]

    def missing(self) -> int:
        return max(0, self.wanted - len(self.counted()))

    def expects_workers(self) -> bool:
        """Whether a worker that is not here yet is on its way."""
        if self.missing() and not self.retries.paused_by:
            return True
        return any(job.counts and not job.addresses for job in self.jobs.values())

    def stuck(self) -> bool:
        """Whether submission is paused, with no job about to prove that it need not be."""
        return bool(self.retries.paused_by and self.missing()) and not any(
            job.counts and job.state is State.STARTING for job in self.jobs.values()
        )

    def queue_wait(self, now: float) -> float:
        """Seconds from submission to a worker: the last seen, or longer if a job waits longer."""
        oldest = next((job for job in self.jobs.values() if job.state is State.QUEUED), None)
        return max(self._last_wait, now - oldest.submitted_at if oldest else 0)

    # What is wanted

    def stop(self, job: Job, now: float, may_stay: bool = False) -> None:
        """End this job, and want one fewer."""
        if job.reason is None:
            self.wanted = max(0, self.wanted - 1)
            self._leave(job, Reason.STOPPED, now)
            job.may_stay = may_stay
        elif not may_stay:
            job.may_stay = job.surplus = False

    def keep(self, job: Job) -> None:
        """Take back a ``stop`` that would have lost data."""
        self.wanted += 1
        self._take_back(job)

    def absorb(self, other: Pool) -> None:
        """Take over the jobs of a pool of the same kind."""
        self.wanted += other.wanted
        self.jobs.update(other.jobs)
        other.wanted, other.jobs = 0, {}

    def abandon(self, now: float, grace: float) -> None:
        """Want nothing, and give connected jobs no more than ``grace`` seconds to end."""
        self.wanted = 0
        for job in self.jobs.values():
            job.reason, job.may_stay = job.reason or Reason.STOPPED, False
            job.terminate_at = now if job.connected_at is None else now + grace

    # What to do

    def review(self, now: float, load: Load, longest_task: float = 0) -> None:
        """Decide which jobs leave: the silent, the expiring and the surplus."""
        wait = self.queue_wait(now)
        for job in [job for job in self.jobs.values() if not job.waits or job.reason]:
            if job.terminated_at is not None:
                if now > job.terminated_at + LINGER_SECONDS:
                    self._end(job, now)
            elif job.reason is Reason.WALLTIME and not self.wanted:
                job.reason = Reason.STOPPED
            elif job.reason is None and job.connect_by is not None and now >= job.connect_by:
                self._give_up(job, now)
            elif job.reason is None and job.addresses:
                self._watch_walltime(job, walltime.handover(job, wait, longest_task), now)

        # A worker that is still here beats a wait in the queue, maybe for the very slot it holds.
        if leaving := [job for job in self.to_drain() if job.surplus]:
            for job in leaving[: self.missing()]:
                self._take_back(job)

        counted = self.counted()
        if (surplus := len(counted) - self.wanted) > 0:
            newest_first = reversed(counted)
            for job in sorted(newest_first, key=lambda job: cost_of_losing(job, load))[:surplus]:
                self._leave(job, Reason.STOPPED, now)
                job.may_stay, job.surplus = self.may_stay, True

        if yielding := [job for job in self.jobs.values() if job.yields_for and not job.reason]:
            present = sum(job.counts and bool(job.addresses) for job in counted) + len(yielding)
            yielding.sort(key=lambda job: job.limit_at or 0)
            for job in yielding[: max(0, present - self.wanted)]:
                self._leave(job, (self.wanted and job.yields_for) or Reason.STOPPED, now)

    def to_submit(self, now: float) -> int:
        return self.retries.allowed(self.missing(), now)

    def to_drain(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.reason and job.addresses]

    def to_poll(self) -> list[str]:
        """A job with a connected worker is alive, so there is no need to ask."""
        return [job.job_id for job in self.jobs.values() if not job.addresses]

    def to_terminate(self, now: float) -> list[str]:
        return [
            job.job_id
            for job in self.jobs.values()
            if job.terminate_at is not None
            and job.terminate_at <= now
            and job.terminated_at is None
        ]

    # What happened

    def submitted(self, job_ids: Iterable[str], batch: Batch, now: float) -> None:
        number, name = next(_submissions), self.kind.pool
        for job_id in job_ids:
            self.jobs[job_id] = Job(job_id, name, batch=batch, submission=number, submitted_at=now)
        self.retries.accepted(all_submitted=not self.missing())

    def terminated(self, job: Job, now: float) -> None:
        """It ends when the batch system says so. Even one that was queued may just have started."""
        job.terminated_at = now

    def reported(self, job: Job, report: Report, now: float) -> None:
        if job.addresses:  # it connected while we were asking
            return
        job.host = job.host or report.host
        if job.reason is None:
            job.detail = report.detail
        if report.state is State.ENDED:
            job.exit_status = report.exit_status
            if job.reason is None:
                self._failed(job, self._diagnose(job, report, now), now)
            self._end(job, now)
        elif report.state is not State.RUNNING:
            job.state, job.started_at, job.connect_by = report.state, None, None
            if report.reason and job.reason is None:
                self._failed(job, self._diagnose(job, report, now), now)
                job.terminate_at = now
        elif job.waits:
            job.state, job.started_at = State.STARTING, now
            job.connect_by = now + self.kind.options.start_timeout

    def connected(self, job: Job, address: str, age: float, now: float) -> None:
        """A worker of a job that started ``age`` seconds ago has connected."""
        job.addresses += (address,)
        job.state = State.DRAINING if job.reason else State.RUNNING
        job.started_at = min(now - age, now if job.started_at is None else job.started_at)
        job.connect_by = job.terminate_at = None
        job.detail = ""
        if job.connected_at is None:
            job.connected_at = now
            self._last_wait = now - job.submitted_at
            self.retries.connected()

    def disconnected(self, job: Job, address: str, now: float) -> None:
        job.addresses = tuple(other for other in job.addresses if other != address)
        if job.addresses:
            return
        if job.reason is None:  # its nanny may be restarting it
            job.state = State.STARTING
            job.connect_by = now + self.kind.options.start_timeout
        elif job.terminate_at is None:
            job.terminate_at = now + EXIT_SECONDS

    def silent(self, job: Job, now: float) -> None:
        """The nanny of a lost worker does not answer, so no restart is under way."""
        if job.connect_by is not None:
            job.connect_by = min(job.connect_by, now + SILENCE_SECONDS)
        elif job.counts and 0 < len(job.addresses) < job.batch.processes:
            job.detail = "one of its workers is gone"
            self._ask_for_successor(job, Reason.LOST, now)

    # Steps

    def _ask_for_successor(self, job: Job, reason: Reason, now: float) -> None:
        job.yields_for = reason
        self.retries.gone(job, now)

    def _take_back(self, job: Job) -> None:
        job.reason, job.state = None, State.RUNNING
        job.may_stay = job.surplus = False

    def _watch_walltime(self, job: Job, plan: walltime.Handover | None, now: float) -> None:
        if plan and now >= plan.request_at and not job.yields_for:
            self._ask_for_successor(job, Reason.WALLTIME, now)
        if plan and now >= plan.drain_at:
            self._leave(job, Reason.WALLTIME, now)

    def _leave(self, job: Job, reason: Reason, now: float) -> None:
        job.reason, job.connect_by = reason, None
        if job.connected_at is None:
            job.terminate_at = now
        else:
            job.state = State.DRAINING
            job.terminate_at = None if job.addresses else now + EXIT_SECONDS

    def _give_up(self, job: Job, now: float) -> None:
        never = job.connected_at is None
        self._failed(job, Reason.NEVER_CONNECTED if never else Reason.LOST, now)
        job.connect_by, job.terminate_at = None, now

    @staticmethod
    def _diagnose(job: Job, report: Report, now: float) -> Reason:
        if job.connected_at is None:
            return Reason.KILLED if report.reason is Reason.KILLED else Reason.NEVER_CONNECTED
        if report.reason in (Reason.KILLED, Reason.WALLTIME):
            return report.reason
        if job.limit_at is not None and now >= job.limit_at:
            return Reason.WALLTIME
        by_itself = report.exit_status is not None and report.exit_status <= 128
        return Reason.EXITED if by_itself else Reason.KILLED

    def _failed(self, job: Job, reason: Reason, now: float) -> None:
        job.reason = reason
        if reason is Reason.NEVER_CONNECTED:
            self.retries.failed_start(job, now)
        elif not job.yields_for:
            self.retries.gone(job, now)

    def _end(self, job: Job, now: float) -> None:
        job.state, job.ended_at = State.ENDED, now
        del self.jobs[job.job_id]
        self._on_end(job)
