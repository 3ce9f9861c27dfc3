"""Match the jobs that exist to the number that is wanted, for jobs with the same options.

A **job set** is a group of interchangeable jobs. Three numbers give its size, all in jobs:

- **wanted** is what the user or adaptive scaling has asked for.
- The **cap** is a temporary limit while the pool is idle (see ``idleness``), and otherwise
  infinite. It leaves wanted as it is, so that the jobs come back with the next task.
- The **target** is the smaller of the two. The set aims to have that many active jobs.

Several times a second the controller calls ``JobSet.review``, and then asks the set what to submit,
drain and terminate. It reports polls of the batch system through ``evidence``, and what workers do
through ``workers``. Whoever changes a job's status must then ``emit`` that job, or the user goes on
seeing the old status.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from ..backends.jobs import WAITING, Reason, State
from ..config.job import JobSpec, Needs
from ..config.options import JobOptions
from ..errors import SubmissionError
from ..utils import annotations
from . import walltime
from .events import Change, EventStream, JobEvent
from .jobs import Departure, Job, JobArray, JobStatus, Stage, status_fields
from .retries import Retries, Streak

#: How long a job whose workers have closed gets to end by itself, so that its epilogue runs and its
#: exit status is its own.
EXIT_SECONDS = 30
#: How long we wait for a job that the batch system is ending to leave the queue. On a dead node it
#: may never do so.
LINGER_SECONDS = 30
#: After this many cancellations of one job, a warning says that they have no effect.
_WARN_AFTER_CANCELLATIONS = 10

#: Returns the numbers of actors, running tasks and bytes of results that a job's workers have.
Load = Callable[[Job], tuple[int, ...]]

_COSTS_WITHOUT_WORKERS = {State.HELD: (0,), State.QUEUED: (1,), State.STARTING: (2,)}


def cost_of_losing(job: Job, load: Load) -> tuple[int, ...]:
    """Return a sort key that puts first the jobs that we can best do without.

    Held jobs come first, then queued and starting ones, and then running ones by their load.
    """
    return _COSTS_WITHOUT_WORKERS.get(job.state) or (3, job.has_stuck_results, *load(job))


class JobSet:
    """The jobs of a pool that have the same options, and how many of them are wanted."""

    def __init__(self, pool: str, options: JobOptions, spec: JobSpec, events: EventStream) -> None:
        self.pool, self.options = pool, options
        #: The jobs that have not ended, by id and oldest first.
        self.jobs: dict[str, Job] = {}
        self.retries = Retries(spec)
        #: When the scheduler last came back from a stall that was longer than ``death_timeout``.
        self.stalled_at = -math.inf
        self.events = events
        self._wanted = 0
        #: While the pool is idle: the most jobs to have, however many are wanted.
        self.cap = math.inf
        #: Whether adaptive scaling chose the wanted number, rather than the user.
        self._by_adaptive = False
        #: Seconds from submission to the first worker, for the job that connected last.
        self.last_wait = 0.0
        #: The time limit in seconds: the last that a job was seen to have, or else the keyword's.
        self.walltime = spec.walltime
        #: When the current wave of submissions began, and how many of its jobs are yet to come.
        self._wave_at, self._wave_left = 0.0, 0

    # Queries

    @property
    def spec(self) -> JobSpec:
        """The options combined with the cluster's template. It changes when the template does."""
        return self.retries.spec

    @spec.setter
    def spec(self, spec: JobSpec) -> None:
        self.retries.spec = spec

    @property
    def wanted(self) -> int:
        """The number of jobs that was asked for. ``resize`` changes it."""
        return self._wanted

    @property
    def target(self) -> int:
        """The number of active jobs to have: as many as are wanted, but no more than the cap."""
        return int(min(self._wanted, self.cap))

    @property
    def is_capped(self) -> bool:
        """Whether the set has fewer jobs than are wanted because its pool is idle."""
        return self.cap < self._wanted

    def can_run(self, needs: Needs) -> bool:
        """Return whether the set's jobs have the resources and the walltime for such a task."""
        duration = dict(needs).get(annotations.DURATION, 0)
        return bool(self.spec.slots(needs)) and duration <= walltime.usable(self.walltime)

    def active_jobs(self) -> list[Job]:
        """Return the jobs that have no departure, oldest first. These count towards the target."""
        # list() copies in one step, so other threads can call this while jobs come and go.
        return [job for job in list(self.jobs.values()) if job.departure is None]

    def missing(self) -> int:
        """Return how many more jobs it takes to reach the target."""
        return max(0, self.target - len(self.active_jobs()))

    def is_paused(self) -> bool:
        """Return whether submission is paused, jobs are missing, and none is starting."""
        return bool(self.retries.paused_by and self.missing()) and not any(
            job.state is State.STARTING for job in self.active_jobs()
        )

    def is_retrying(self, streak: Streak) -> bool:
        """Return whether this streak of failures goes on, and submission is still being retried."""
        current = streak is self.retries.refusals or streak is self.retries.failed_starts
        return current and bool(self.wanted) and not self.retries.paused_by

    def queue_wait(self, now: float) -> float:
        """Estimate the seconds from submitting a job until its first worker connects.

        The estimate is the last such wait, or the age of the oldest queued job if that is more.
        """
        oldest = next((job for job in self.jobs.values() if job.state is State.QUEUED), None)
        return max(self.last_wait, now - oldest.array.submitted_at if oldest else 0)

    # Changes to what is wanted

    def resize(self, jobs: int, by_adaptive: bool | None = None) -> None:
        """Set the wanted number of jobs. The next ``review`` makes any surplus leave.

        ``by_adaptive`` says whether adaptive scaling or the user chose the number, and None leaves
        that as it was. It matters because only a job that adaptive scaling gave up may stay when
        its work has nowhere to go.
        """
        if by_adaptive and jobs == self._wanted:
            # The user may have chosen this size, and the surplus may not have left yet.
            return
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
        """Make these jobs leave, and want that many fewer.

        Jobs with workers drain first. When the user stops them, they are cancelled at ``deadline``
        whatever they are doing.
        """
        working = [job for job in jobs if job.reason is None]
        # A job and its successor count as one wanted job, so stopping both lowers that by one.
        awaiting = sum(job.departure is not None for job in working)
        successors = sum(job.departure is None and not job.addresses for job in working)
        fewer = len(working) - min(awaiting, successors)
        self.resize(self.wanted - fewer)
        self.cap = max(0, self.cap - fewer)
        self.leave(working, Departure(Reason.STOPPED, optional=by_adaptive), now)
        if by_adaptive:
            return
        # A job that the user has stopped is never taken back, even if it was already leaving.
        for job in jobs:
            earlier = job.departure
            if job.connected_at is not None and earlier and earlier.stage is Stage.LEAVING:
                job.departure = Departure(earlier.reason, deadline=min(earlier.deadline, deadline))

    def terminate_all(self, detail: str, now: float, saving: Collection[Job] = ()) -> None:
        """Have all jobs cancelled at once, without draining. The wanted number stays as it is.

        Those that are ``saving`` their results are left for a later call, but leave for good.
        """
        jobs = [job for job in self.jobs.values() if not job.is_terminating(now)]
        jobs = [job for job in jobs if job not in saving or job.detail != detail]
        for job in jobs:
            deadline = math.inf if job in saving else now
            job.departure = Departure(job.reason or Reason.STOPPED, deadline=deadline)
            job.detail = detail
        self.emit(Change.LEAVING, *jobs)

    def cancel_departure(self, job: Job) -> None:
        """Take back a job whose departure is ``optional`` or ``idle``.

        The wanted number or the cap goes up by one, so that the job is not surplus again at once.
        """
        if job.departure and job.departure.idle:
            job.has_stuck_results = self.cap < math.inf
            self.cap += 1
        else:
            self.resize(self.wanted + 1)
        self._take_back(job)

    def merge(self, other: "JobSet") -> None:
        """Take over the jobs and the wanted number of another set with the same options."""
        self.resize(self.wanted + other.wanted)
        self.jobs.update(other.jobs)
        other.resize(0)
        other.jobs.clear()

    # Decisions

    def review(self, now: float, load: Load, longest_task: float = 0) -> None:
        """Decide which jobs leave, and move each departure on to its next stage.

        A job leaves if no worker has connected in time, if its walltime is near, if it is surplus,
        or if its successor has connected. ``longest_task`` is the duration of the longest kind of
        task in seconds, for which a job has to stop taking tasks earlier.
        """
        wait = self.queue_wait(now)
        # Jobs that merely wait in the queue have no deadline, and there may be thousands of them.
        with_deadlines = [
            job
            for job in self.jobs.values()
            if job.departure or job.connect_by < math.inf or job.state not in WAITING
        ]
        for job in with_deadlines:
            departure = job.departure
            if departure is None or departure.stage is Stage.AWAITING_SUCCESSOR:
                if now >= job.connect_by:
                    self._give_up_on(job, now)
                elif job.addresses:
                    self.retries.check_lifetime(job, now)
                    self._watch_walltime(job, walltime.handover(job, wait, longest_task), now)
            elif departure.stage is Stage.ENDING:
                if now > departure.deadline:
                    self.end([job], now)
            elif departure.reason is Reason.WALLTIME and not (self.wanted or job.terminated):
                # No successor will come, so the job must not wait for one until its walltime.
                job.departure = departure._replace(reason=Reason.STOPPED)
                self.emit(Change.UPDATED, job)
        self._match_target(now, load)
        self._release_replaced(now)

    def to_submit(self, now: float) -> int:
        """Return how many jobs to submit now. That is fewer than are missing during a back-off."""
        return self.retries.allowed(self.missing(), now)

    def to_drain(self) -> list[Job]:
        """Return the jobs that are leaving and still have workers."""
        return [job for job in self.jobs.values() if job.addresses and job.reason]

    def to_terminate(self, now: float) -> list[str]:
        """Return the ids of the jobs to cancel now, for the first time or again."""
        return [
            job.job_id
            for job in self.jobs.values()
            if (departure := job.departure)
            and departure.deadline <= now
            and departure.stage is not Stage.ENDING
        ]

    # Results of our requests to the batch system

    def submitted(self, job_ids: Sequence[str], array: JobArray) -> None:
        """Add the jobs of a submission that the batch system has accepted."""
        # Under a job limit a wave might never be complete, and all of its failed starts would count
        # as one. So there each submission begins a new wave.
        if self._wave_left <= 0 or self.retries.at_limit:
            self._wave_at, self._wave_left = array.submitted_at, self.missing()
        self._add(job_ids, array._replace(wave_at=self._wave_at, kind=self.spec.kind))
        self._wave_left = min(self._wave_left - len(job_ids), self.missing())
        self.retries.accepted(all_submitted=not self.missing())

    def add_orphans(self, job_ids: Sequence[str], array: JobArray, now: float) -> None:
        """Add orphaned jobs, which are ours but were unknown to us, so that they get cancelled.

        That is put off for a second. By then the controller has attached any workers that such a
        job already has, and the job drains instead.
        """
        self._add(job_ids, array)
        self.leave([self.jobs[job_id] for job_id in job_ids], Departure(Reason.STOPPED), now + 1)

    def terminated(self, job_ids: Iterable[str], now: float, confirmed: bool = False) -> None:
        """Note that the batch system has accepted our request to cancel these jobs.

        They remain in the set until polls show that they have ended, since even a queued one may
        just have started. With ``confirmed`` no poll is needed, and they end after
        ``LINGER_SECONDS`` at the latest. Ids of other sets are ignored.
        """
        stage, deadline = Stage.TERMINATED, math.inf
        if confirmed:
            stage, deadline = Stage.ENDING, now + LINGER_SECONDS
        shared_departure = functools.cache(Departure)  # thousands of jobs may get an equal one
        for job in filter(None, map(self.jobs.get, job_ids)):
            count = 1 + job.cancellations
            reason, job.absence = job.reason or Reason.STOPPED, None
            job.departure = shared_departure(reason, stage, deadline, cancellations=count)
            if count == _WARN_AFTER_CANCELLATIONS:
                text = (
                    f"Job {job.job_id} is still in the queue after {count} cancellations. "
                    "The cluster keeps trying to cancel it."
                )
                self.events.warn(text, ("cancellations", job.array.number))

    # Leaving and ending

    def ask_for_successor(self, job: Job, reason: Reason, now: float) -> None:
        """Stop counting a job, so that a successor is submitted while the job works on."""
        job.departure = Departure(reason, Stage.AWAITING_SUCCESSOR)
        self.retries.job_left(job, now, expired=reason is Reason.WALLTIME)
        self.emit(Change.UPDATED, job)

    def leave(self, jobs: Sequence[Job], departure: Departure, now: float) -> None:
        """Start the departure of these jobs.

        One that has never had a worker is to be cancelled at once. One that has workers drains,
        with no deadline. One that has lost its workers gets ``EXIT_SECONDS`` to end by itself.
        """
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
        """Count a job's failure towards the retry limits, and mark the job for cancellation.

        The caller emits the event. ``refusal`` is the batch system's statement that the job can
        never run.
        """
        if reason is Reason.NEVER_CONNECTED:
            self.retries.failed_start(job, now, refusal)
        elif job.departure is None:  # one that awaits a successor has been counted already
            self.retries.job_left(job, now)
        job.departure = Departure(reason, deadline=now)

    def end(self, jobs: Sequence[Job], now: float) -> None:
        """Mark these jobs as ended, and remove them from the set."""
        for job in jobs:
            job.state, job.ended_at, job.addresses = State.ENDED, now, ()
            del self.jobs[job.job_id]
            self.retries.room_freed()
        self.emit(Change.ENDED, *jobs)

    def emit(self, change: Change, *jobs: Job) -> None:
        """Send the status of these jobs to the listeners.

        Consecutive jobs with equal status share one event, since thousands of queued jobs often
        change in the same way.
        """
        for status, alike in itertools.groupby(jobs, status_fields):
            self.events.emit(JobEvent(change, [job.job_id for job in alike], JobStatus(*status)))

    # Helpers

    def _add(self, job_ids: Sequence[str], array: JobArray) -> None:
        host = array.place.host if array.place else None
        self.jobs.update((job_id, Job(array, host=host, job_id=job_id)) for job_id in job_ids)
        self.events.emit(JobEvent(Change.SUBMITTED, job_ids, JobStatus(array, host=host)))

    def _match_target(self, now: float, load: Load) -> None:
        """Take surplus jobs back if too few are active, or make some leave if too many are."""
        # Reuse a draining job rather than submit one, which might have to wait for that job's slot.
        if leaving := [job for job in self.to_drain() if job.departure and job.departure.surplus]:
            for job in leaving[: self.missing()]:
                self._take_back(job)
        newest_first = self.active_jobs()[::-1]
        if (surplus := len(newest_first) - self.target) > 0:
            cheapest = sorted(newest_first, key=lambda job: cost_of_losing(job, load))[:surplus]
            if idle := self.is_capped:
                for job in cheapest:
                    job.detail = "idle"
            departure = Departure(
                Reason.STOPPED, surplus=True, optional=self._by_adaptive, idle=idle
            )
            self.leave(cheapest, departure, now)

    def _release_replaced(self, now: float) -> None:
        """Drain the jobs whose successors have connected, the one nearest its walltime first.

        A successor has connected when more jobs are working than are wanted.
        """
        if awaiting := [job for job in self.jobs.values() if job.departure and not job.reason]:
            connected = sum(job.all_nodes_connected for job in self.active_jobs() if job.addresses)
            awaiting.sort(key=lambda job: job.limit_at or 0)
            for job in awaiting[: max(0, len(awaiting) + connected - self.wanted)]:
                reason = job.departure.reason if job.departure and self.wanted else Reason.STOPPED
                self.leave([job], Departure(reason), now)

    def _watch_walltime(self, job: Job, plan: walltime.Handover | None, now: float) -> None:
        """Ask for a successor, and later drain the job, at the times that the plan gives."""
        if plan and now >= plan.request_at and job.departure is None:
            self.ask_for_successor(job, Reason.WALLTIME, now)
        if plan and now >= plan.drain_at:
            self.leave([job], Departure(Reason.WALLTIME), now)

    def _take_back(self, job: Job) -> None:
        """Call off the departure of a draining job."""
        job.state, job.departure = State.RUNNING, job.departure and job.departure.previous
        job.draining_at, job.detail = None, ""
        self.emit(Change.UPDATED, job)

    def _give_up_on(self, job: Job, now: float) -> None:
        """Fail a job to which no worker has connected in time."""
        self.failed(job, Reason.NEVER_CONNECTED if job.connected_at is None else Reason.LOST, now)
        self.emit(Change.LEAVING, job)
