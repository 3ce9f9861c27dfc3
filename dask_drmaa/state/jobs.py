"""One job: the state that the controller changes, and the copy of it that others read.

A job is **active** until it gets a **departure**, the record of why and by when it must leave. Only
active jobs count towards the number that is wanted, so a departure is also what causes a
replacement to be submitted. A departure goes through the stages in ``Stage``, and may skip some.

A **successor** is a replacement that is submitted while the old job still works, so that it can
take over that job's results. The two are not linked: any new job of the same set will do.

A job is **surplus** if it leaves only because its set has more jobs than it should have.

Jobs are of the same **kind** if they were submitted with the same ``JobSpec``. If one of them can
run, we expect that all can.

A **wave** is all the submissions that make up for one shortfall of jobs. That takes more than one
where the site limits or forbids job arrays.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from ..backends.jobs import WAITING, IdFormat, JobId, Reason, Size, State
from ..causes import Cause
from ..config.places import Place

#: Starts a placeholder in a log path, and is followed by "job", "array", "index" or "node". It is
#: the NUL character, which no real path can contain.
PLACEHOLDER = "\0"


class JobArray(NamedTuple):
    """What the jobs of one submission have in common. Times are on the monotonic clock.

    A plain job, submitted without the batch system's job arrays, is an array of one.
    """

    #: Counts the cluster's submissions, so a higher number means a newer array.
    number: int = 0
    pool: str = ""
    #: The workers in each job, on all of its nodes together.
    workers: int = 1
    #: The requested time limit in seconds.
    walltime: float | None = None
    #: The paths of the logs, with placeholders for ``log_path`` to fill.
    stdout: str = ""
    stderr: str = ""
    submitted_at: float = 0
    #: When the wave that this array belongs to began.
    wave_at: float = 0
    #: The ``JobSpec.kind`` of these jobs.
    kind: int = 0
    #: Where the job script leaves a link to its real error log, if that log is somewhere else.
    stderr_link: str = ""
    nodes: int = 1
    #: The requested cores and GPUs of a whole job.
    size: Size = Size()
    #: The requested bytes on one node.
    memory: int | None = None
    #: The path of each node's own error log, if the job has several nodes.
    node_log: str = ""
    #: Where the job runs, if the cluster lives inside an existing allocation.
    place: Place | None = None
    #: Whether these are large jobs, which follow their tasks and not the pool's size.
    is_large: bool = False
    #: How the batch system writes the ids of these jobs.
    id_format: IdFormat = IdFormat()

    def worker_names(self, job_id: str) -> list[str]:
        """Return the names of the Dask workers in one of the array's jobs."""
        if self.workers == 1:
            return [job_id]
        return [f"{job_id}-{number}" for number in range(self.workers)]

    def parse_id(self, job_id: str) -> JobId:
        return self.id_format.parse(job_id)

    def log_path(self, pattern: str, job_id: str) -> str:
        """Fill the placeholders in one of the array's log paths for one job."""
        array, index = self.parse_id(job_id)
        path = pattern.replace(f"{PLACEHOLDER}array", array).replace(
            f"{PLACEHOLDER}index", str(index)
        )
        return path.replace(f"{PLACEHOLDER}job", job_id)


class Stage(Enum):
    """How far a job's departure has got."""

    #: The job works on until a successor has connected.
    AWAITING_SUCCESSOR = auto()
    #: The job drains: its workers hand over their results and exit. At the deadline we cancel it.
    LEAVING = auto()
    #: We have cancelled the job. If a poll still shows it alive, we set a deadline and then cancel
    #: it again.
    TERMINATED = auto()
    #: The batch system says that it is ending the job. At the deadline we stop waiting for that.
    ENDING = auto()


_TERMINATED_STAGES = (Stage.TERMINATED, Stage.ENDING)


class Departure(NamedTuple):
    """Why a job leaves, and by when.

    A job is **taken back** when its departure is called off. ``surplus``, ``optional`` and ``idle``
    each allow that in one case.
    """

    reason: Reason
    stage: Stage = Stage.LEAVING
    #: When we next act on the job. ``Stage`` says how.
    deadline: float = math.inf
    #: The job is surplus. It is taken back if more jobs are wanted again.
    surplus: bool = False
    #: Adaptive scaling chose the job. It is taken back if its work has nowhere to go.
    optional: bool = False
    #: The job's pool is idle. The job is taken back if its results cannot move.
    idle: bool = False
    #: The earlier departure, which applies again if the job is taken back.
    previous: Departure | None = None
    #: How often we have asked the batch system to cancel the job.
    cancellations: int = 0


@dataclass(eq=False, slots=True)
class JobStatus:
    """A job at one moment, as events carry it.

    It has no job id, so that all the queued jobs of an array can share one status.
    """

    array: JobArray
    state: State = State.QUEUED
    host: str | None = None
    exit_status: int | None = None
    #: None while the job is active.
    departure: Departure | None = None
    #: A few words for the user, such as the batch system's reason for keeping the job queued.
    detail: str = ""
    started_at: float | None = None
    #: When the job's first worker connected.
    connected_at: float | None = None
    draining_at: float | None = None
    ended_at: float | None = None
    #: The addresses of the workers that are connected.
    addresses: tuple[str, ...] = ()
    #: The time limit in seconds that the batch system reports. It is infinite for no limit.
    granted_walltime: float | None = None
    #: The cores and GPUs that the batch system charges for, where it reports them.
    granted_size: Size | None = None
    #: The seconds that the batch system charges for, where it reports them at the job's end.
    ran: float | None = None
    #: The last failure inside the job, with advice on what to change.
    cause: Cause | None = None
    #: The job has lost its last worker, but that worker's nanny still answers.
    restarting: bool = False
    #: The number, within the job, of a node that has failed to start.
    failed_node: int | None = None

    @property
    def detail_with_cause(self) -> str:
        """The detail and the cause, as one text for the user."""
        return "; ".join(filter(None, [self.detail, str(self.cause or "")]))

    @property
    def shown_state(self) -> State:
        """The state to show to the user.

        A job that has lost its workers goes back to ``STARTING``, but it may just as well be
        ending. It is shown as running unless we know that a worker is being restarted.
        """
        lost_workers = self.state is State.STARTING and self.connected_at is not None
        return State.RUNNING if lost_workers and not self.restarting else self.state

    @property
    def size(self) -> Size:
        """The granted cores and GPUs, or the requested ones until those are known."""
        return self.granted_size or self.array.size

    def runtime(self, now: float) -> float | None:
        """Return the seconds for which the job has run, or None if it has not started."""
        if self.ran or self.started_at is None:
            return self.ran
        return (self.ended_at or now) - self.started_at

    @property
    def reason(self) -> Reason | None:
        """Why the job is leaving or has ended. None while it is active or awaits a successor."""
        if self.departure is None or self.departure.stage is Stage.AWAITING_SUCCESSOR:
            return None
        return self.departure.reason

    @property
    def terminated(self) -> bool:
        """Whether we have cancelled the job. It may still be in the queue."""
        return self.departure is not None and self.departure.stage in _TERMINATED_STAGES

    @property
    def waits(self) -> bool:
        """Whether the job is queued or held."""
        return self.state in WAITING

    @property
    def failed(self) -> bool:
        """Whether the job is leaving, or has ended, because something went wrong."""
        if self.reason is Reason.EXITED:
            return bool(self.exit_status)
        return self.reason in (Reason.KILLED, Reason.NEVER_CONNECTED, Reason.LOST)

    @property
    def walltime(self) -> float | None:
        """The granted time limit, or the requested one until that is known. None for no limit."""
        seconds = self.granted_walltime or self.array.walltime
        return None if seconds == math.inf else seconds

    @property
    def limit_at(self) -> float | None:
        """When the job reaches its time limit, if it has one and has started."""
        if self.started_at is None or self.walltime is None:
            return None
        return self.started_at + self.walltime

    def shifted(self, seconds: float) -> JobStatus:
        """Return a copy with the displayed times on a clock that is ``seconds`` ahead.

        A detached cluster's events are read on other hosts, whose monotonic clocks differ.
        """
        names = "started_at", "connected_at", "draining_at", "ended_at"
        times = {name: (at := getattr(self, name)) and at + seconds for name in names}
        array = self.array._replace(submitted_at=self.array.submitted_at + seconds)
        return replace(self, array=array, **times)


@dataclass(eq=False, slots=True)
class Job(JobStatus):
    """A live job: its status, and the bookkeeping that events do not carry.

    The controller passes a job to this package to have it changed. Everyone else gets a copy of its
    status with each change.
    """

    job_id: str = ""
    #: We give up on the job unless a worker has connected by then.
    connect_by: float = math.inf
    #: For a preempted or cancelled job: when moving its results becomes more urgent than finishing
    #: its running tasks.
    evacuate_at: float = math.inf
    #: If the latest polls all lack the job: the time of the first of them, and their number.
    absence: tuple[float, int] | None = None
    #: The batch system reports the job as suspended.
    suspended: bool = False
    #: One of the job's workers has in fact stopped running, whatever the batch system reports.
    frozen: bool = False
    #: A frozen worker's tasks have gone to other workers, so the job must not be let continue.
    was_frozen: bool = False
    #: While the pool is idle: the job's successor has fallen due, and the cap allows for that.
    renewal_due: bool = False
    #: While the pool is idle: the job was taken back because its results could not move.
    has_stuck_results: bool = False
    #: The numbers, within the job, of the nodes from which a worker has ever connected.
    nodes_up: frozenset[int] = frozenset()

    @property
    def all_nodes_connected(self) -> bool:
        """Whether a worker has connected from each of the job's nodes."""
        return len(self.nodes_up) >= self.array.nodes

    @property
    def cancellations(self) -> int:
        return self.departure.cancellations if self.departure else 0

    @property
    def error_log(self) -> str:
        return self.array.log_path(self.array.stderr, self.job_id)

    def is_terminating(self, now: float) -> bool:
        """Return whether we have cancelled the job, or are about to."""
        return self.terminated or (self.departure is not None and self.departure.deadline <= now)


#: Returns the values of a job's ``JobStatus`` fields, in the order of that class's arguments.
status_fields = attrgetter(*(field.name for field in fields(JobStatus)))
