"""What is known about a job. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum


class _Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class State(_Word):
    QUEUED = "queued"
    HELD = "held"
    STARTING = "starting"  # the batch system runs it, and no worker is connected
    RUNNING = "running"
    DRAINING = "draining"
    ENDED = "ended"


class Reason(_Word):
    """Why a job ended, or is about to."""

    STOPPED = "stopped by us"
    WALLTIME = "walltime"
    KILLED = "killed from outside"
    NEVER_CONNECTED = "never connected"
    LOST = "lost contact"
    EXITED = "exited"


@dataclass(frozen=True)
class Report:
    """What the batch system says of a job. It knows nothing of starting or draining."""

    state: State
    host: str | None = None
    exit_status: int | None = None  # 128 + n after signal n
    reason: Reason | None = None  # for a held job: it is held for a fault, and will never run
    detail: str = ""


#: A job that left the queue without a trace was cancelled before it started.
VANISHED = Report(State.ENDED, reason=Reason.KILLED)

#: Stands for the job id in a log path. No path can contain it.
ID = "\0"


@dataclass(frozen=True)
class Batch:
    """What the jobs of one submission have in common."""

    processes: int = 1
    walltime: float | None = None
    stdout: str = ""
    stderr: str = ""


@dataclass(eq=False, slots=True)
class Job:
    """One job. Times are on the monotonic clock."""

    job_id: str
    pool: str
    state: State = State.QUEUED
    host: str | None = None
    exit_status: int | None = None
    reason: Reason | None = None
    detail: str = ""

    batch: Batch = field(default=Batch(), repr=False)
    submission: int = field(default=0, repr=False)
    submitted_at: float = field(default=0, repr=False)
    started_at: float | None = field(default=None, repr=False)
    connected_at: float | None = field(default=None, repr=False)
    ended_at: float | None = field(default=None, repr=False)
    #: Of its connected workers.
    addresses: tuple[str, ...] = field(default=(), repr=False)
    #: We give up on it unless a worker connects by then.
    connect_by: float | None = field(default=None, repr=False)
    #: A successor counts in its place. It works on until that is up, and then leaves for this.
    yields_for: Reason | None = field(default=None, repr=False)
    #: It leaves only because fewer are wanted, and can still be taken back.
    surplus: bool = field(default=False, repr=False)
    #: It leaves only if nothing is lost by that.
    may_stay: bool = field(default=False, repr=False)
    #: We terminate it then, unless it has ended by itself.
    terminate_at: float | None = field(default=None, repr=False)
    terminated_at: float | None = field(default=None, repr=False)

    @property
    def stdout(self) -> str:
        return self._log_path(self.batch.stdout)

    @property
    def stderr(self) -> str:
        return self._log_path(self.batch.stderr)

    def _log_path(self, pattern: str) -> str:
        array, index = split_id(self.job_id)
        path = pattern.replace(f"{ID}array", array).replace(f"{ID}index", str(index))
        return path.replace(f"{ID}job", self.job_id)

    @property
    def names(self) -> list[str]:
        """Of its workers, connected or not."""
        if self.batch.processes == 1:
            return [self.job_id]
        return [f"{self.job_id}-{number}" for number in range(self.batch.processes)]

    @property
    def counts(self) -> bool:
        """Whether it is one of the jobs that are wanted."""
        return self.reason is None and not self.yields_for

    @property
    def waits(self) -> bool:
        return self.state is State.QUEUED or self.state is State.HELD

    @property
    def failed(self) -> bool:
        if self.reason is Reason.EXITED:
            return bool(self.exit_status)
        return self.reason in (Reason.KILLED, Reason.NEVER_CONNECTED, Reason.LOST)

    @property
    def limit_at(self) -> float | None:
        """When the batch system will kill it."""
        if self.started_at is None or self.batch.walltime is None:
            return None
        return self.started_at + self.batch.walltime


_TASK = re.compile(r"(\d+)[._\[](\d+)\]?")


def split_id(job_id: str) -> tuple[str, int | None]:
    """The array and index in ``34.1``, ``34_1`` or ``34[1]``. Other ids stand alone."""
    match = _TASK.fullmatch(job_id)
    return (match[1], int(match[2])) if match else (job_id, None)


def spans(job_ids: Iterable[str]) -> dict[str, list[tuple[int, int]]]:
    """For each array, its runs of consecutive indices as (first, last). A lone job has none."""
    runs: dict[str, list[tuple[int, int]]] = {}
    for array, index in sorted(map(split_id, job_ids)):
        found = runs.setdefault(array, [])
        if index is not None:
            first = found.pop()[0] if found and found[-1][1] == index - 1 else index
            found.append((first, index))
    return runs


def indices(text: str) -> list[int]:
    """The members of a list of ranges such as ``1-3:1,7,10-20:2``."""
    return [
        index
        for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", text)
        for index in range(int(first), int(last or first) + 1, int(step or 1))
    ]
