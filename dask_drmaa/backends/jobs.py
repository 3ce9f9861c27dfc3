"""Jobs as batch systems know them: their states and their ids."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ..causes import Cause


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


WAITING = (State.QUEUED, State.HELD)


class Reason(_Word):
    """Why a job ended, or is about to."""

    STOPPED = "stopped by us"
    WALLTIME = "walltime"
    KILLED = "killed from outside"
    NEVER_CONNECTED = "never connected"
    LOST = "lost contact"
    EXITED = "exited"


class Size(NamedTuple):
    """What a job is charged for, on all its nodes."""

    cores: int = 1
    gpus: int = 0


@dataclass(frozen=True)
class Report:
    """What the batch system says of a job. It knows nothing of starting or draining."""

    state: State
    host: str | None = None
    exit_status: int | None = None  # 128 + n after signal n
    #: Of a job that has not ended: it will never run, or is about to be killed.
    reason: Reason | None = None
    detail: str = ""
    #: The seconds that it was granted, infinite for no limit, and those that are left.
    walltime: float | None = None
    time_left: float | None = None
    #: The batch system is already ending it, so it needs no cancellation.
    ending: bool = False
    suspended: bool = False
    #: It asks for more than any node or queue has. The detail names the limit.
    unschedulable: bool = False
    #: Its array waits for a queue that has room for all of it, where plain jobs might get in.
    unrouted: bool = False
    #: The batch system has kept no record of how it ended. Its log may tell.
    forgotten: bool = False
    #: What it was granted, where the batch system tells. Once it has ended: its seconds.
    nodes: int = 1
    cores: int | None = None
    gpus: int | None = None
    ran: float | None = None
    #: Why it failed, where the batch system's words have a meaning that we know.
    cause: Cause | None = None

    @property
    def alive(self) -> bool:
        return self.state is not State.ENDED and not self.ending


def unschedulable(detail: str) -> Report:
    return Report(State.HELD, reason=Reason.NEVER_CONNECTED, detail=detail, unschedulable=True)


#: A job that left the queue without a trace was cancelled.
VANISHED = Report(State.ENDED, reason=Reason.KILLED)
FORGOTTEN = Report(State.ENDED, reason=Reason.KILLED, forgotten=True)


class PollResult(NamedTuple):
    """One answer about the queue. It may be old or incomplete."""

    reports: dict[str, Report]
    #: For each of the cluster's arrays: its submission's tag, or else its script, where known.
    tags: dict[str, str]


class JobId(NamedTuple):
    """A job id, parsed."""

    #: The id of the whole job array, or of the job itself if it is not in an array.
    array: str
    #: The job's index in its array.
    task: int | None = None


class IdFormat(NamedTuple):
    """How one batch system writes the ids of the jobs in an array."""

    #: Matches such an id. The group ``task`` is the job's index.
    pattern: str = r"(?P<array>\d+)[._\[](?P<task>\d+)(?:\](?P<rest>\..+)|\]?)"
    #: Makes the array's id from the pattern's groups.
    array: str = "{array}"

    def parse(self, job_id: str) -> JobId:
        return JobId(*split_id(job_id))


_TASK = re.compile(r"(\d+)[._\[](\d+)\]?")
_PBS_TASK = re.compile(r"(\d+)\[(\d+)\](\..+)")


def split_id(job_id: str) -> tuple[str, int | None]:
    """The array and index in ``34.1``, ``34_1``, ``34[1]`` or ``34[1].server``.

    The id of a plain job stands alone.
    """
    if match := _PBS_TASK.fullmatch(job_id):
        return f"{match[1]}[]{match[3]}", int(match[2])
    match = _TASK.fullmatch(job_id)
    return (match[1], int(match[2])) if match else (job_id, None)


def spans(job_ids: Iterable[str]) -> dict[str, list[tuple[int, int]]]:
    """For each array, its runs of consecutive indices as (first, last). A plain job has none."""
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
