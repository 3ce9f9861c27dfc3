"""One job: the state that the controller changes, and the plain data that others get of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from ..backends.jobs import WAITING, IdFormat, JobId, Reason, Size, State
from ..causes import Cause
from ..config.places import Place

#: In a log path, this comes before "job", "array", "index" or "node". No path can contain it.
ID = "\0"


class JobArray(NamedTuple):
    """What the jobs of one submission have in common. Times are on the monotonic clock."""

    number: int = 0
    pool: str = ""
    workers: int = 1
    walltime: float | None = None
    stdout: str = ""
    stderr: str = ""
    submitted_at: float = 0
    #: When the submission of all jobs that were then missing began. That may take many arrays.
    wave_at: float = 0
    #: Of the spec that it was made from.
    kind: int = 0
    #: Where the job script leaves a link to its real error log, if that is somewhere else.
    stderr_link: str = ""
    nodes: int = 1
    #: As asked for. The memory is that of one node.
    size: Size = Size()
    memory: int | None = None
    #: The error log of each, if there are several.
    node_log: str = ""
    #: In an allocation.
    place: Place | None = None
    #: How the batch system writes the ids of these jobs.
    id_format: IdFormat = IdFormat()

    def worker_names(self, job_id: str) -> list[str]:
        if self.workers == 1:
            return [job_id]
        return [f"{job_id}-{number}" for number in range(self.workers)]

    def parse_id(self, job_id: str) -> JobId:
        return self.id_format.parse(job_id)

    def log_path(self, pattern: str, job_id: str) -> str:
        """Fill the placeholders in one of the array's log paths for one job."""
        array, index = self.parse_id(job_id)
        path = pattern.replace(f"{ID}array", array).replace(f"{ID}index", str(index))
        return path.replace(f"{ID}job", job_id)


class Stage(Enum):
    #: A successor counts in its place, and it works on until that has connected.
    AWAITING_SUCCESSOR = auto()
    #: Its workers hand over and exit. At the deadline we terminate it.
    LEAVING = auto()
    #: We have cancelled it, and do so again at the deadline, which a listing that shows it sets.
    TERMINATED = auto()
    #: The batch system says that it is ending it. At the deadline we stop waiting for that.
    ENDING = auto()


_TERMINATED = (Stage.TERMINATED, Stage.ENDING)


class Departure(NamedTuple):
    """Why a job leaves, and by when."""

    reason: Reason
    stage: Stage = Stage.LEAVING
    deadline: float = math.inf
    #: It leaves only because fewer are wanted, and is taken back if more are.
    surplus: bool = False
    #: A policy chose it, so it is taken back if its work has nowhere to go.
    optional: bool = False
    #: Its pool is idle. It is taken back if its results cannot move.
    idle: bool = False
    #: What holds again if it is taken back.
    previous: Departure | None = None
    cancellations: int = 0


@dataclass(eq=False, slots=True)
class JobStatus:
    """A job at one moment. It has no id, so that the queued jobs of an array can share one."""

    array: JobArray
    state: State = State.QUEUED
    host: str | None = None
    exit_status: int | None = None
    #: A job counts towards the wanted number for as long as it has none.
    departure: Departure | None = None
    detail: str = ""
    started_at: float | None = None
    connected_at: float | None = None
    draining_at: float | None = None
    ended_at: float | None = None
    #: Of its connected workers.
    addresses: tuple[str, ...] = ()
    #: The time limit that the batch system reports for it, which may be infinite.
    granted: float | None = None
    #: What the batch system charges for: the size, and at the end the seconds.
    granted_size: Size | None = None
    ran: float | None = None
    #: The last thing that has gone wrong inside it, and what to change.
    cause: Cause | None = None
    #: Its last worker has gone, and that one's nanny is still there.
    restarting: bool = False
    #: The number of a node that has failed to start.
    failed_node: int | None = None

    @property
    def details(self) -> str:
        return "; ".join(filter(None, [self.detail, str(self.cause or "")]))

    @property
    def shown_state(self) -> State:
        """A job that has lost its workers may be ending, which nobody would call starting."""
        in_doubt = self.state is State.STARTING and self.connected_at is not None
        return State.RUNNING if in_doubt and not self.restarting else self.state

    @property
    def size(self) -> Size:
        return self.granted_size or self.array.size

    def runtime(self, now: float) -> float | None:
        """None if it has not started."""
        if self.ran or self.started_at is None:
            return self.ran
        return (self.ended_at or now) - self.started_at

    @property
    def reason(self) -> Reason | None:
        """Why it is leaving or has ended. None for as long as it works on."""
        it = self.departure
        return it.reason if it and it.stage is not Stage.AWAITING_SUCCESSOR else None

    @property
    def terminated(self) -> bool:
        return self.departure is not None and self.departure.stage in _TERMINATED

    @property
    def waits(self) -> bool:
        return self.state in WAITING

    @property
    def failed(self) -> bool:
        if self.reason is Reason.EXITED:
            return bool(self.exit_status)
        return self.reason in (Reason.KILLED, Reason.NEVER_CONNECTED, Reason.LOST)

    @property
    def walltime(self) -> float | None:
        """What it was granted, or until that is known, what was asked for."""
        seconds = self.granted or self.array.walltime
        return None if seconds == math.inf else seconds

    @property
    def limit_at(self) -> float | None:
        """When the batch system will kill it."""
        if self.started_at is None or self.walltime is None:
            return None
        return self.started_at + self.walltime

    def shifted(self, seconds: float) -> JobStatus:
        """With the times that people see on another host's clock, which is that far ahead."""
        names = "started_at", "connected_at", "draining_at", "ended_at"
        times = {name: (at := getattr(self, name)) and at + seconds for name in names}
        array = self.array._replace(submitted_at=self.array.submitted_at + seconds)
        return replace(self, array=array, **times)


@dataclass(eq=False, slots=True)
class Job(JobStatus):
    """Only this package changes it. Others get a copy of its status with each change."""

    job_id: str = ""
    #: We give up on it unless a worker connects by then.
    connect_by: float = math.inf
    #: Once it has been told to go: when moving its data becomes more urgent than its tasks.
    hurry_at: float = math.inf
    #: When the listings in a row that lack it began, and how many there are.
    absence: tuple[float, int] | None = None
    #: As the batch system says.
    suspended: bool = False
    #: One of its workers has in fact stopped.
    frozen: bool = False
    #: While its pool is idle: whether its successor has fallen due, and its results would not move.
    expired: bool = False
    immovable: bool = False
    #: The numbers of the nodes that have had a worker.
    nodes_up: frozenset[int] = frozenset()

    @property
    def is_complete(self) -> bool:
        return len(self.nodes_up) >= self.array.nodes

    def is_due(self, now: float) -> bool:
        """Whether we have terminated it, or are about to."""
        return self.terminated or (self.departure is not None and self.departure.deadline <= now)


status_fields = attrgetter(*(field.name for field in fields(JobStatus)))
