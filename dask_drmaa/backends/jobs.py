"""Jobs as batch systems report them: their states and their ids."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ..causes import Cause


class _Word(str, Enum):
    """An enum whose members print as their values."""

    def __str__(self) -> str:
        return str(self.value)


class State(_Word):
    """Where a job is in its life."""

    QUEUED = "queued"
    HELD = "held"
    STARTING = "starting"  # the batch system runs the job, but no worker has connected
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
    """What the batch system says of a job. Its state is never STARTING or DRAINING."""

    state: State
    host: str | None = None
    exit_status: int | None = None  # 128 + n after signal n
    #: Why the job ended. Before its end, a reason means that it will never run or will be killed.
    reason: Reason | None = None
    #: The batch system's own words, which are only shown to the user.
    detail: str = ""
    #: The seconds that the job was granted (infinite for no limit), and the seconds that are left.
    walltime: float | None = None
    time_left: float | None = None
    #: The batch system is already ending the job, so it needs no cancellation.
    ending: bool = False
    suspended: bool = False
    #: The job asks for more than any node or queue has. The detail names the limit.
    unschedulable: bool = False
    #: The job cannot start on the site's present nodes, but a cloud may add one that suits it.
    lacks_node: bool = False
    #: The batch system has named a state that we do not know. The detail has its words.
    is_unknown: bool = False
    #: The job's array waits for a queue with room for all of it, where plain jobs might get in.
    unrouted: bool = False
    #: The batch system has kept no record of how the job ended. The job's log may say.
    forgotten: bool = False
    #: What the job was granted, where the batch system says.
    nodes: int = 1
    cores: int | None = None
    gpus: int | None = None
    #: The seconds for which an ended job ran.
    ran: float | None = None
    #: Why the job failed, where the batch system's words have a meaning that we know.
    cause: Cause | None = None

    @property
    def alive(self) -> bool:
        """Whether the job stays in the queue unless it is cancelled."""
        return self.state is not State.ENDED and not self.ending


def unschedulable(detail: str) -> Report:
    """Return the report on a job that can never start. ``detail`` names the limit."""
    return Report(State.HELD, reason=Reason.NEVER_CONNECTED, detail=detail, unschedulable=True)


def unknown_state(words: object) -> Report:
    """Return the report on a job whose state we do not know. ``words`` is the system's name."""
    return Report(State.HELD, detail=f"in the unknown state {words}", is_unknown=True)


#: A job that left the queue without a trace was cancelled.
VANISHED = Report(State.ENDED, reason=Reason.KILLED)
FORGOTTEN = Report(State.ENDED, reason=Reason.KILLED, forgotten=True)


class PollResult(NamedTuple):
    """One answer about the queue. It may be old or incomplete."""

    reports: dict[str, Report]
    #: By array id: the tag of the array's submission or else the path of its script, where known.
    tags: dict[str, str]


class JobId(NamedTuple):
    """A job id, parsed."""

    #: The id of the whole job array, or of the job itself if it is not in an array.
    array: str
    #: The job's index in its array.
    task: int | None = None


class IdFormat(NamedTuple):
    """How one batch system writes the ids of the jobs in an array. By default it has no arrays."""

    #: Matches such an id. The group ``task`` is the job's index. Any other id is a plain job's.
    pattern: str = "(?!)"
    #: Makes the array's id from the pattern's groups.
    array: str = "{array}"

    def parse(self, job_id: str) -> JobId:
        """Split a job's id into its array's id and its index."""
        if match := re.fullmatch(self.pattern, job_id):
            return JobId(self.array.format_map(match), int(match["task"]))
        return JobId(job_id)

    def arrays(self, job_ids: Iterable[str]) -> set[str]:
        """Return the ids of these jobs' arrays. A plain job counts as its own array."""
        return {self.parse(job_id).array for job_id in job_ids}

    def spans(self, job_ids: Iterable[str]) -> dict[str, list[tuple[int, int]]]:
        """Return each array's runs of consecutive indices, as (first, last), if it has any."""
        spans: dict[str, list[tuple[int, int]]] = {}
        for array, index in sorted(map(self.parse, job_ids)):
            runs = spans.setdefault(array, [])
            if index is not None:
                first = runs.pop()[0] if runs and runs[-1][1] == index - 1 else index
                runs.append((first, index))
        return spans


def indices(text: str) -> list[int]:
    """Expand a list of ranges such as ``1-3:1,7,10-20:2``."""
    return [
        index
        for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", text)
        for index in range(int(first), int(last or first) + 1, int(step or 1))
    ]
