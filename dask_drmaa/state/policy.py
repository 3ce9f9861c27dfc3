"""How many jobs the waiting tasks deserve, given that a job takes time to get."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

#: Jobs for tasks of which none has run yet, until they have run long enough to deserve more.
_FOR_UNSEEN_TASKS = 64
#: Without a maximum: the first step. Each later one doubles what has connected.
_FIRST_STEP = 4
#: Shares of the workers' memory: more data than the first adds jobs, and a job leaves only if the
#: rest stay under the second.
_PRESSURE, COMFORT = 0.6, 0.5


@dataclass(frozen=True)
class Work:
    """Alike tasks that are running or could."""

    tasks: int
    seconds: float  # each; for unseen tasks, the longest that one has run so far
    seen: bool  # whether one has finished


@dataclass(frozen=True)
class Connected:
    job_id: str
    busy: bool
    data: float  # bytes
    memory: float  # its workers' limits; infinite if they have none
    #: Dask's count of bytes can be far too low. This is what paused workers must hold beyond it.
    unmeasured: float = 0
    actors: int = 0


@dataclass(frozen=True)
class Situation:
    #: Each with the number of its tasks that one job runs at a time.
    work: Sequence[tuple[Work, int]]
    #: Jobs' worth of tasks that wait for other tasks.
    blocked: float
    wanted: int
    connected: Sequence[Connected]
    starting: int
    queue_wait: float
    minimum: int = 0
    maximum: float = math.inf
    #: Bytes that workers of other pools could take.
    room_elsewhere: float = 0

    @property
    def data(self) -> float:
        """Bytes in all workers. One that has paused counts as full while tasks wait."""
        return sum(job.data + (job.unmeasured if self.work else 0) for job in self.connected)


@dataclass(frozen=True)
class Decision:
    wanted: int
    reason: str
    #: Idle jobs to let go. They are among those by which ``wanted`` falls.
    release: tuple[str, ...] = ()


class Policy:
    def __init__(self, horizon: float, linger: float, idle_timeout: float | None) -> None:
        self._horizon = horizon  # a job must have this many seconds of work to be worth asking for
        self._linger = linger  # queued jobs outlast a gap this long between two computations
        self._idle_timeout = idle_timeout
        self._idle_since: dict[str, float] = {}
        self._surplus_since: float | None = None

    def idle_timeout(self, queue_wait: float) -> float:
        """Keeping a job idle for as long as it takes to get one costs at most twice the best."""
        if self._idle_timeout is not None:
            return self._idle_timeout
        return min(max(20, queue_wait), 1800)

    def decide(self, at: Situation, now: float) -> Decision | None:
        self._idle_since = {
            job.job_id: self._idle_since.get(job.job_id, now)
            for job in at.connected
            if not job.busy
        }
        need, reason = self._need(at)
        present = len(at.connected) + at.starting
        worth_waiting = math.ceil(_width(at.work) + at.blocked)
        keep = int(min(max(need, present, worth_waiting), at.maximum))
        if keep >= at.wanted:
            self._surplus_since = None
        elif self._surplus_since is None:
            self._surplus_since = now

        if need > at.wanted:
            return Decision(need, reason)
        if at.wanted > at.maximum:
            return Decision(int(at.maximum), "the maximum is lower")
        if self._surplus_since is not None:
            waited = now >= self._surplus_since + self._linger
            return Decision(keep, "no task waits for the queued jobs") if waited else None
        return self._release_idle(at, at.wanted - need, now)

    def _need(self, at: Situation) -> tuple[int, str]:
        running = len(at.connected)
        for_tasks = self._for_unseen(at) + self._for_seen(at)
        for_tasks = min(max(1, round(for_tasks)), math.ceil(_width(at.work)))
        if at.maximum == math.inf:
            for_tasks = min(for_tasks, max(_FIRST_STEP, 2 * running))

        data = at.data
        memory = sum(job.memory for job in at.connected)
        pressed = running > 0 and data > _PRESSURE * memory
        for_data = (
            min(math.ceil(running * data / (_PRESSURE * memory)), 2 * running) if pressed else 0
        )

        tasks = sum(work.tasks for work, _ in at.work)
        need, reason = max(
            (at.minimum, "the minimum"),
            (for_tasks, f"{tasks} task(s) can run now"),
            (for_data, "the workers' memory is filling up"),
            key=lambda option: option[0],
        )
        return int(min(need, at.maximum)), reason

    def _for_unseen(self, at: Situation) -> float:
        unseen = [(work, slots) for work, slots in at.work if not work.seen]
        allowed = _FIRST_STEP if at.maximum == math.inf else _FOR_UNSEEN_TASKS
        while allowed < _effort(unseen) / self._horizon:
            allowed *= 2  # in few steps, since each is a submission
        return min(math.ceil(_width(unseen)), allowed)

    def _for_seen(self, at: Situation) -> float:
        """A new job helps only with what is left when it has come through the queue."""
        seen = [(work, slots) for work, slots in at.work if work.seen]
        effort = _effort(seen)
        left = effort - len(at.connected) * at.queue_wait
        if left <= 0:
            return 0
        return min(math.ceil(_width(seen)) * left / effort, left / self._horizon)

    def _release_idle(self, at: Situation, spare: int, now: float) -> Decision | None:
        timeout = self.idle_timeout(at.queue_wait)
        idle = [
            job
            for job in at.connected
            if now - self._idle_since.get(job.job_id, math.inf) >= timeout
        ]
        data = at.data
        limited = sum(job.memory for job in at.connected if job.memory < math.inf)
        unlimited = sum(job.memory == math.inf for job in at.connected)
        release = []
        for job in sorted(idle, key=lambda job: job.data)[:spare]:
            if job.memory == math.inf:
                unlimited -= 1
            else:
                limited -= job.memory
            if not unlimited and data > COMFORT * limited + at.room_elsewhere:
                break
            release.append(job.job_id)
        if not release:
            return None
        return Decision(at.wanted - len(release), f"idle for {timeout:.0f} s", tuple(release))


def _width(work: Sequence[tuple[Work, int]]) -> float:
    """Jobs that would run it all at once."""
    return round(sum(each.tasks / slots for each, slots in work), 9)


def _effort(work: Sequence[tuple[Work, int]]) -> float:
    """Seconds that one job would take."""
    return sum(each.tasks * each.seconds / slots for each, slots in work)
