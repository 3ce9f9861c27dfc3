"""Wanted against actual, for jobs of one description.

The controller asks a set what to submit, drain and terminate. It says what has happened, and when,
through ``evidence`` for the batch system and ``workers`` for the scheduler.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from ..backends.jobs import WAITING, Reason, State
from ..config.job import JobSpec
from ..config.options import JobOptions
from ..errors import SubmissionError
from . import walltime
from .events import Change, EventStream, JobEvent
from .jobs import Departure, Job, JobArray, JobStatus, Stage, status_fields
from .retries import Retries, Streak

#: Time for a job whose workers have closed to end by itself, with its epilogue and exit status.
EXIT_SECONDS = 30
#: Time for a job that the batch system is ending to leave the queue. On a dead node it may never.
LINGER_SECONDS = 30
#: Cancellations of one job after which a warning says that they have no effect.
_CANCELLATIONS = 10

#: A job's actors, running tasks and bytes of data.
Load = Callable[[Job], tuple[int, ...]]

_COSTS = {State.HELD: (0,), State.QUEUED: (1,), State.STARTING: (2,)}


def cost_of_losing(job: Job, load: Load) -> tuple[int, ...]:
    return _COSTS.get(job.state) or (3, job.immovable, *load(job))


class JobSet:
    def __init__(self, pool: str, options: JobOptions, spec: JobSpec, events: EventStream) -> None:
        self.pool, self.options = pool, options
        #: Live jobs, oldest first.
        self.jobs: dict[str, Job] = {}
        self.retries = Retries(spec)
        #: When the scheduler last came back from a stall that was longer than a job waits.
        self.stalled_at = -math.inf
        self.events = events
        self._wanted = 0
        #: While its pool is idle: the most jobs to have, however many are wanted.
        self.cap = math.inf
        self._by_adaptive = False
        self.last_wait = 0.0
        #: When the current wave of submissions began, and how many of its jobs are yet to come.
        self._wave_at, self._wave_left = 0.0, 0

    # What is known

    @property
    def spec(self) -> JobSpec:
        """Resolved from the options, and again whenever the cluster's template changes."""
        return self.retries.spec

    @spec.setter
    def spec(self, spec: JobSpec) -> None:
        self.retries.spec = spec

    @property
    def wanted(self) -> int:
        return self._wanted

    @property
    def target(self) -> int:
        return int(min(self._wanted, self.cap))

    def counted(self) -> list[Job]:
        # The copy is made in one step, so that another thread may ask.
        return [job for job in list(self.jobs.values()) if job.departure is None]

    def missing(self) -> int:
        return max(0, self.target - len(self.counted()))

    def is_paused(self) -> bool:
        """Whether submission is paused, and no job is starting that could end the pause."""
        return bool(self.retries.paused_by and self.missing()) and not any(
            job.state is State.STARTING for job in self.counted()
        )

    def is_retrying(self, streak: Streak) -> bool:
        """Whether these failures go on, and are still being tried again."""
        current = streak is self.retries.refusals or streak is self.retries.failed_starts
        return current and bool(self.wanted) and not self.retries.paused_by

    def queue_wait(self, now: float) -> float:
        """Seconds from submission to a worker: the last seen, or longer if a job waits longer."""
        oldest = next((job for job in self.jobs.values() if job.state is State.QUEUED), None)
        return max(self.last_wait, now - oldest.array.submitted_at if oldest else 0)

    # What is wanted

    def resize(self, jobs: int, by_adaptive: bool | None = None) -> None:
        """``by_adaptive`` says who chose the size. None leaves that as it was."""
        if by_adaptive and jobs == self._wanted:
            return  # a person may have chosen it, and the surplus may be yet to leave
        self._wanted = max(0, jobs)
        if by_adaptive is not None:
            self._by_adaptive = by_adaptive
        if by_adaptive is False:
            for job in self.jobs.values():
                if job.departure and job.departure.optional:
                    job.departure = job.departure._replace(optional=False)

    def stop(
        self, jobs: Sequence[Job], now: float, by_adaptive: bool = False, deadline: float = math.inf
    ) -> None:
        """End these jobs, by ``deadline`` whatever they are doing, and want that many fewer."""
        working = [job for job in jobs if job.reason is None]
        # A job and its successor count as one wanted job, so stopping both lowers that by one.
        awaiting = sum(job.departure is not None for job in working)
        coming = sum(job.departure is None and not job.addresses for job in working)
        fewer = len(working) - min(awaiting, coming)
        self.resize(self.wanted - fewer)
        self.cap = max(0, self.cap - fewer)
        self.leave(working, Departure(Reason.STOPPED, optional=by_adaptive), now)
        # After a person's stop, even a job that was already leaving cannot be taken back.
        for job in () if by_adaptive else jobs:
            if job.connected_at is not None and (it := job.departure) and it.stage is Stage.LEAVING:
                job.departure = Departure(it.reason, deadline=min(it.deadline, deadline))

    def abandon(self, why: str, now: float) -> None:
        """End all jobs at once, though they stay wanted."""
        jobs = [job for job in self.jobs.values() if not job.is_due(now)]
        for job in jobs:
            job.departure, job.detail = Departure(job.reason or Reason.STOPPED, deadline=now), why
        self.emit(Change.LEAVING, *jobs)

    def keep(self, job: Job) -> None:
        """Call off a departure that is optional or for idleness, and want the job again."""
        if job.departure and job.departure.idle:
            job.immovable = self.cap < math.inf
            self.cap += 1
        else:
            self.resize(self.wanted + 1)
        self._take_back(job)

    def absorb(self, other: "JobSet") -> None:
        """Take over the jobs of a set with the same options."""
        self.resize(self.wanted + other.wanted)
        self.jobs.update(other.jobs)
        other.resize(0)
        other.jobs.clear()

    # What to do

    def review(self, now: float, load: Load, longest_task: float = 0) -> None:
        """Decide which jobs leave: the silent, the expiring and the surplus."""
        wait = self.queue_wait(now)
        jobs = self.jobs.values()
        for job in [it for it in jobs if it.departure or it.suspended or it.state not in WAITING]:
            departure = job.departure
            if departure is None or departure.stage is Stage.AWAITING_SUCCESSOR:
                if now >= job.connect_by:
                    self._give_up(job, now)
                elif job.addresses:
                    self.retries.has_lasted(job, now)
                    self._watch_walltime(job, walltime.handover(job, wait, longest_task), now)
            elif departure.stage is Stage.ENDING:
                if now > departure.deadline:
                    self.end([job], now)
            elif departure.reason is Reason.WALLTIME and not (self.wanted or job.terminated):
                job.departure = departure._replace(reason=Reason.STOPPED)
                self.emit(Change.UPDATED, job)
        self._match_wanted(now, load)
        self._release_replaced(now)

    def to_submit(self, now: float) -> int:
        return self.retries.allowed(self.missing(), now)

    def to_drain(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.addresses and job.reason]

    def to_terminate(self, now: float) -> list[str]:
        return [
            job.job_id
            for job in self.jobs.values()
            if (it := job.departure) and it.deadline <= now and it.stage is not Stage.ENDING
        ]

    # What we have had the batch system do

    def submitted(self, job_ids: Sequence[str], array: JobArray) -> None:
        if self._wave_left <= 0 or self.retries.at_limit:
            self._wave_at, self._wave_left = array.submitted_at, self.missing()
        self._add(job_ids, array._replace(wave_at=self._wave_at, kind=self.spec.kind))
        self._wave_left = min(self._wave_left - len(job_ids), self.missing())
        self.retries.accepted(all_submitted=not self.missing())

    def add_orphans(self, job_ids: Sequence[str], array: JobArray, now: float) -> None:
        """Jobs of ours that nobody wants are in the queue. Any of their workers attach at once."""
        self._add(job_ids, array)
        self.leave([self.jobs[job_id] for job_id in job_ids], Departure(Reason.STOPPED), now + 1)

    def terminated(self, job_ids: Iterable[str], now: float, confirmed: bool = False) -> None:
        """They end when the batch system says so. One that was queued may just have started."""
        stage, deadline = Stage.TERMINATED, math.inf
        if confirmed:
            stage, deadline = Stage.ENDING, now + LINGER_SECONDS
        shared = functools.cache(Departure)  # by thousands of jobs
        for job in filter(None, map(self.jobs.get, job_ids)):
            count = 1 + (job.departure.cancellations if job.departure else 0)
            reason, job.absence = job.reason or Reason.STOPPED, None
            job.departure = shared(reason, stage, deadline, cancellations=count)
            if count == _CANCELLATIONS:
                text = f"Job {job.job_id} is still listed after {count} cancellations, which go on."
                self.events.warn(text, ("cancellations", job.array.number))

    # Leaving and ending

    def ask_for_successor(self, job: Job, reason: Reason, now: float) -> None:
        job.departure = Departure(reason, Stage.AWAITING_SUCCESSOR)
        self.retries.gone(job, now, expired=reason is Reason.WALLTIME)
        self.emit(Change.UPDATED, job)

    def leave(self, jobs: Sequence[Job], departure: Departure, now: float) -> None:
        at_once = Departure(departure.reason, deadline=now)
        for job in jobs:
            if job.connected_at is None:
                job.departure = at_once
            else:
                deadline = math.inf if job.addresses else now + EXIT_SECONDS
                job.state, job.draining_at = State.DRAINING, job.draining_at or now
                job.departure = departure._replace(deadline=deadline, previous=job.departure)
            job.connect_by = math.inf
        self.emit(Change.LEAVING, *jobs)

    def failed(
        self, job: Job, reason: Reason, now: float, refusal: SubmissionError | None = None
    ) -> None:
        if reason is Reason.NEVER_CONNECTED:
            self.retries.failed_start(job, now, refusal)
        elif job.departure is None:  # one that awaits a successor has been counted already
            self.retries.gone(job, now)
        job.departure = Departure(reason, deadline=now)

    def end(self, jobs: Sequence[Job], now: float) -> None:
        for job in jobs:
            job.state, job.ended_at, job.addresses = State.ENDED, now, ()
            del self.jobs[job.job_id]
            self.retries.room_freed()
        self.emit(Change.ENDED, *jobs)

    def emit(self, change: Change, *jobs: Job) -> None:
        """Thousands of queued jobs change alike, and then share one event."""
        for status, alike in itertools.groupby(jobs, status_fields):
            self.events.emit(JobEvent(change, [job.job_id for job in alike], JobStatus(*status)))

    # Steps

    def _add(self, job_ids: Sequence[str], array: JobArray) -> None:
        host = array.place.host if array.place else None
        self.jobs.update((job_id, Job(array, host=host, job_id=job_id)) for job_id in job_ids)
        self.events.emit(JobEvent(Change.SUBMITTED, job_ids, JobStatus(array, host=host)))

    def _match_wanted(self, now: float, load: Load) -> None:
        # Reuse a draining job rather than submit one, which might have to wait for that job's slot.
        if leaving := [job for job in self.to_drain() if job.departure and job.departure.surplus]:
            for job in leaving[: self.missing()]:
                self._take_back(job)
        newest_first = self.counted()[::-1]
        if (surplus := len(newest_first) - self.target) > 0:
            ranked = sorted(newest_first, key=lambda job: cost_of_losing(job, load))
            idle = self.cap < self.wanted
            for job in ranked[:surplus] if idle else ():
                job.detail = "idle"
            departure = Departure(
                Reason.STOPPED, surplus=True, optional=self._by_adaptive, idle=idle
            )
            self.leave(ranked[:surplus], departure, now)

    def _release_replaced(self, now: float) -> None:
        """Jobs that await a successor leave when there are enough connected jobs without them."""
        if awaiting := [job for job in self.jobs.values() if job.departure and not job.reason]:
            present = len(awaiting) + sum(it.is_complete for it in self.counted() if it.addresses)
            awaiting.sort(key=lambda job: job.limit_at or 0)
            for job in awaiting[: max(0, present - self.wanted)]:
                reason = job.departure.reason if job.departure and self.wanted else Reason.STOPPED
                self.leave([job], Departure(reason), now)

    def _watch_walltime(self, job: Job, plan: walltime.Handover | None, now: float) -> None:
        if plan and now >= plan.request_at and job.departure is None:
            self.ask_for_successor(job, Reason.WALLTIME, now)
        if plan and now >= plan.drain_at:
            self.leave([job], Departure(Reason.WALLTIME), now)

    def _take_back(self, job: Job) -> None:
        job.state, job.departure = State.RUNNING, job.departure and job.departure.previous
        job.draining_at, job.detail = None, ""
        self.emit(Change.UPDATED, job)

    def _give_up(self, job: Job, now: float) -> None:
        self.failed(job, Reason.NEVER_CONNECTED if job.connected_at is None else Reason.LOST, now)
        self.emit(Change.LEAVING, job)
