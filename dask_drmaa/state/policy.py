"""Decide how many jobs a set should want for the waiting tasks, given that jobs take time to get.

Tasks are **unseen** until one of the same name has finished, so their duration is not known.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..utils.output import counted

#: The most jobs for unseen tasks, until those have run for long enough to justify more.
_FIRST_STEP_WITH_MAXIMUM = 64
#: The same if there is no maximum. Each later step at most doubles the jobs that have connected.
_FIRST_STEP_WITHOUT_MAXIMUM = 4
#: Jobs are added when results fill more than this fraction of the workers' memory.
_GROW_FRACTION = 0.6
#: A job is released only if the results would fill at most this fraction of the remaining memory.
RELEASE_FRACTION = 0.5


@dataclass(frozen=True)
class Work:
    """Tasks of the same name and needs that are running, or wait only for a worker."""

    tasks: int
    #: The duration of one task. For unseen tasks, it is the longest that one has run so far.
    seconds: float
    #: Whether one of them has finished.
    seen: bool


@dataclass(frozen=True)
class JobLoad:
    """The load on the workers of one connected job."""

    job_id: str
    #: Whether a worker has a task, or must stay for an actor or a shuffle.
    busy: bool
    #: The bytes of results that the workers hold, as Dask counts them.
    data: float
    #: The sum of the workers' memory limits, which is infinite if they have none.
    memory: float
    #: The further bytes that paused workers must be holding. Dask's count can be far too low.
    unmeasured: float = 0
    actors: int = 0
    #: The part of ``data`` that the store has or could take.
    storable: float = 0

    @property
    def held(self) -> float:
        """The bytes of results that need a job to hold them."""
        return self.data - self.storable


@dataclass(frozen=True)
class PolicyInput:
    """All that the policy knows about one job set at one moment. Counts are in jobs."""

    #: The set's tasks, each group with the number of such tasks that one job runs at a time.
    work: Sequence[tuple[Work, int]]
    #: How many jobs it would take to run at once all the tasks that wait for other tasks.
    blocked: float
    wanted: int
    connected: Sequence[JobLoad]
    #: The jobs that have started, but have no worker yet.
    starting: int
    #: The expected seconds from submitting a job until its first worker connects.
    queue_wait: float
    minimum: int = 0
    maximum: float = math.inf
    #: The bytes of results that workers of other pools could take over.
    room_elsewhere: float = 0

    @property
    def data(self) -> float:
        """The bytes of results in all workers. While tasks wait, a paused worker counts as full."""
        return sum(job.data + (job.unmeasured if self.work else 0) for job in self.connected)

    @property
    def held(self) -> float:
        """The part of ``data`` that needs a job to hold it."""
        return self.data - sum(job.storable for job in self.connected)


@dataclass(frozen=True)
class Decision:
    """A new wanted number of jobs, with the reason to show to the user."""

    wanted: int
    reason: str
    #: The ids of idle jobs to release. ``wanted`` already allows for them.
    release: tuple[str, ...] = ()


class Policy:
    """Adaptive scaling for one job set. ``AdaptiveSettings`` explains the arguments."""

    def __init__(self, target_duration: float, linger: float, idle_timeout: float | None) -> None:
        self._target_duration = target_duration
        self._linger = linger
        self._idle_timeout = idle_timeout
        #: For each connected job that is idle, by id: since when it has been.
        self._idle_since: dict[str, float] = {}
        #: Since when more jobs have been queued than the tasks could use.
        self._surplus_since: float | None = None

    def idle_timeout(self, queue_wait: float) -> float:
        """Return for how many seconds a job may be idle before it is released.

        The default is about as long as it takes to get a new job. That costs at most twice as much
        as the best choice would in hindsight.
        """
        if self._idle_timeout is not None:
            return self._idle_timeout
        return min(max(20, queue_wait), 1800)

    def decide(self, inputs: PolicyInput, now: float) -> Decision | None:
        """Return the change to make to the set's size, or None to leave it as it is.

        Growth is immediate. Queued jobs that no task could use are given up after ``linger``, and
        only then are idle jobs released.
        """
        self._idle_since = {
            job.job_id: self._idle_since.get(job.job_id, now)
            for job in inputs.connected
            if not job.busy
        }
        need, reason = self._jobs_needed(inputs)
        present = len(inputs.connected) + inputs.starting
        # A queued job keeps its place for as long as any task, even a blocked one, could use it.
        worth_waiting = math.ceil(_jobs_to_run_at_once(inputs.work) + inputs.blocked)
        keep = int(min(max(need, present, worth_waiting), inputs.maximum))
        if keep >= inputs.wanted:
            self._surplus_since = None
        elif self._surplus_since is None:
            self._surplus_since = now

        if need > inputs.wanted:
            return Decision(need, reason)
        if inputs.wanted > inputs.maximum:
            return Decision(int(inputs.maximum), "the maximum is lower")
        if self._surplus_since is not None:
            waited = now >= self._surplus_since + self._linger
            return Decision(keep, "no task waits for the queued jobs") if waited else None
        return self._release_idle(inputs, inputs.wanted - need, now)

    def _jobs_needed(self, inputs: PolicyInput) -> tuple[int, str]:
        """Return the most jobs that the minimum, the tasks or the results need, and why."""
        running = len(inputs.connected)
        for_tasks = self._jobs_for_unseen(inputs) + self._jobs_for_seen(inputs)
        for_tasks = min(max(1, round(for_tasks)), math.ceil(_jobs_to_run_at_once(inputs.work)))
        if inputs.maximum == math.inf:
            for_tasks = min(for_tasks, max(_FIRST_STEP_WITHOUT_MAXIMUM, 2 * running))

        # Results that the store can take add only jobs that tasks could use.
        usable = math.ceil(_jobs_to_run_at_once(inputs.work) + inputs.blocked)
        for_data = max(
            _jobs_for_bytes(inputs.held, inputs.connected),
            min(_jobs_for_bytes(inputs.data, inputs.connected), usable),
        )

        tasks = sum(work.tasks for work, _ in inputs.work)
        need, reason = max(
            (inputs.minimum, "the minimum"),
            (for_tasks, f"{counted(tasks, 'task')} can run now"),
            (for_data, "the workers' memory is filling up"),
            key=lambda option: option[0],
        )
        return int(min(need, inputs.maximum)), reason

    def _jobs_for_unseen(self, inputs: PolicyInput) -> float:
        """Return enough jobs to run all unseen tasks at once, up to a limit that grows."""
        unseen = [(work, slots) for work, slots in inputs.work if not work.seen]
        has_maximum = inputs.maximum != math.inf
        allowed = _FIRST_STEP_WITH_MAXIMUM if has_maximum else _FIRST_STEP_WITHOUT_MAXIMUM
        while allowed < _job_seconds(unseen) / self._target_duration:
            allowed *= 2  # take few steps, since each is a submission
        return min(math.ceil(_jobs_to_run_at_once(unseen)), allowed)

    def _jobs_for_seen(self, inputs: PolicyInput) -> float:
        """Return how many jobs are worth having for the tasks whose duration is known.

        A new job helps only with the work that is left when it has come through the queue.
        """
        seen = [(work, slots) for work, slots in inputs.work if work.seen]
        seconds = _job_seconds(seen)
        left = seconds - len(inputs.connected) * inputs.queue_wait
        if left <= 0:
            return 0
        return min(
            math.ceil(_jobs_to_run_at_once(seen)) * left / seconds, left / self._target_duration
        )

    def _release_idle(self, inputs: PolicyInput, spare: int, now: float) -> Decision | None:
        """Release up to ``spare`` jobs that have been idle for long enough, the emptiest first.

        Stop when the remaining jobs would not have room for the results that cannot be stored.
        """
        timeout = self.idle_timeout(inputs.queue_wait)
        idle = [
            job
            for job in inputs.connected
            if now - self._idle_since.get(job.job_id, math.inf) >= timeout
        ]
        data = inputs.held
        limited_bytes = sum(job.memory for job in inputs.connected if job.memory < math.inf)
        unlimited_jobs = sum(job.memory == math.inf for job in inputs.connected)
        release = []
        for job in sorted(idle, key=lambda job: job.data)[:spare]:
            if job.memory == math.inf:
                unlimited_jobs -= 1
            else:
                limited_bytes -= job.memory
            if (
                not unlimited_jobs
                and data > RELEASE_FRACTION * limited_bytes + inputs.room_elsewhere
            ):
                break
            release.append(job.job_id)
        if not release:
            return None
        return Decision(inputs.wanted - len(release), f"idle for {timeout:.0f} s", tuple(release))


def _jobs_for_bytes(data: float, connected: Sequence[JobLoad]) -> int:
    """Return how many jobs to have if ``data`` crowds the connected ones, and otherwise 0."""
    room = _GROW_FRACTION * sum(job.memory for job in connected)
    if not connected or data <= room:
        return 0
    return min(math.ceil(len(connected) * data / room), 2 * len(connected))


def _jobs_to_run_at_once(work: Sequence[tuple[Work, int]]) -> float:
    """Return how many jobs it takes to run all these tasks at the same time."""
    return round(sum(group.tasks / slots for group, slots in work), 9)


def _job_seconds(work: Sequence[tuple[Work, int]]) -> float:
    """Return the seconds that one job would take for all these tasks."""
    return sum(group.tasks * group.seconds / slots for group, slots in work)
