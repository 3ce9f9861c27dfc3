"""The jobs, warnings and scaling decisions that users see, kept up to date from the events."""

import os
from collections import deque
from operator import attrgetter

from ..state.events import Change, Event, JobEvent, ScalingEvent, WarningEvent
from ..state.jobs import PLACEHOLDER, JobStatus

_ENDED_KEPT = 200
_PUBLIC = ("job_id", "pool", "state", "host", "exit_status", "reason", "detail")


class JobRecord:
    """A read-only view of one job. It stays up to date for as long as the job lives."""

    __slots__ = ("job_id", "status")

    pool = property(attrgetter("status.array.pool"))
    state = property(attrgetter("status.shown_state"))
    host = property(attrgetter("status.host"))
    exit_status = property(attrgetter("status.exit_status"))
    reason = property(attrgetter("status.reason"))
    detail = property(attrgetter("status.detail_with_cause"))

    def __init__(self, job_id: str, status: JobStatus) -> None:
        self.job_id, self.status = job_id, status

    @property
    def stdout(self) -> str:
        return self.status.array.log_path(self.status.array.stdout, self.job_id)

    @property
    def stderr(self) -> str:
        """The path of the error log, also if the site's options have put it somewhere else."""
        array = self.status.array
        path, link = (
            array.log_path(pattern, self.job_id) for pattern in (array.stderr, array.stderr_link)
        )
        moved = path == link or not os.path.isfile(path)
        return os.readlink(link) if moved and os.path.islink(link) else path

    def node_log(self, node: int) -> str:
        """Return the path of one node's error log, in a job of several nodes."""
        array = self.status.array
        return array.log_path(array.node_log, self.job_id).replace(f"{PLACEHOLDER}node", str(node))

    def __repr__(self) -> str:
        return f"Job({', '.join(f'{name}={getattr(self, name)!r}' for name in _PUBLIC)})"


class History:
    """Live jobs, and the latest ended jobs, warnings and decisions.

    Other threads may read it while events arrive, so each copy is made in one step.
    """

    def __init__(self) -> None:
        self.live: dict[str, JobRecord] = {}
        self.warnings: deque[str] = deque(maxlen=1000)
        self.decisions: deque[ScalingEvent] = deque(maxlen=100)
        # Kept apart, so that cancelling a thousand jobs does not push out the one that failed.
        self._failed: deque[JobRecord] = deque(maxlen=_ENDED_KEPT)
        self._finished: deque[JobRecord] = deque(maxlen=_ENDED_KEPT)

    def record(self, event: Event) -> None:
        if isinstance(event, JobEvent):
            self._update(event)
        elif isinstance(event, WarningEvent):
            self.warnings.append(str(event))
        else:
            self.decisions.append(event)

    def _update(self, event: JobEvent) -> None:
        change, job_ids, status = event
        if change is Change.SUBMITTED:
            self.live.update({job_id: JobRecord(job_id, status) for job_id in job_ids})
            return
        jobs = [self.live[job_id] for job_id in job_ids]
        for job in jobs:
            job.status = status
        if change is Change.ENDED:
            (self._failed if status.failed else self._finished).extend(jobs)
            for job_id in job_ids:
                del self.live[job_id]

    def workers(self, pool: str | None = None) -> int:
        """Return the number of connected workers, in one pool or in all."""
        jobs = self.live.copy().values()
        return sum(len(job.status.addresses) for job in jobs if pool in (None, job.pool))

    def replay(self) -> list[Event]:
        """Return events that give a new history the same jobs and decisions."""
        events: list[Event] = []
        for job in self.jobs().values():
            events.append(JobEvent(Change.SUBMITTED, [job.job_id], job.status))
            if job.job_id not in self.live:
                events.append(JobEvent(Change.ENDED, [job.job_id], job.status))
        return [*events, *self.decisions]

    def jobs(self) -> dict[str, JobRecord]:
        """Return the recently ended jobs, oldest first, and then the live ones."""
        live, failed = self.live.copy(), self._failed.copy()
        ended = sorted([*failed, *self._finished.copy()], key=lambda job: job.status.ended_at or 0)
        # A stale poll can bring a failed job back, to be stopped. It has still failed.
        return {**{job.job_id: job for job in (*ended, *failed)}, **live}
