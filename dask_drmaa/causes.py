"""Why a worker or a job failed, as a value that nodes, backends and the controller share.

Code decides by a cause's ``kind``. Its ``message`` is only ever shown to the user.
"""

import signal
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from .utils import units

CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_MORE_MEMORY = "Raise memory= or max_memory=, or give each task less data."


class Kind(str, Enum):
    """The kinds of failure. Their values stand in job logs and in workers' events."""

    OUT_OF_MEMORY = "out-of-memory"
    CRASHED = "crashed"
    #: By SIGKILL, which is also how the kernel ends a process for lack of memory.
    SIGKILLED = "sigkilled"
    #: By any other signal that is no crash.
    KILLED = "killed"
    EXITED = "exited"
    NO_HEARTBEAT = "no-heartbeat"
    TIMED_OUT = "timed-out"
    SCRATCH_FULL = "scratch-full"
    UNREADABLE_TASK = "unreadable-task"
    PROLOGUE_FAILED = "prologue-failed"
    SCHEDULER_UNREACHABLE = "scheduler-unreachable"
    START_FAILED = "start-failed"
    UNSCHEDULABLE = "unschedulable"
    UNKNOWN = "unknown"


class Cause(NamedTuple):
    """The kind of a failure, and sentences that tell the user what happened and what to change."""

    kind: Kind
    message: str

    def __str__(self) -> str:
        return self.message

    def after(self, sentence: str) -> "Cause":
        """Return the same cause, with ``sentence`` at the start of its message."""
        return Cause(self.kind, f"{sentence} {self.message}".rstrip())

    def to_event(self) -> tuple[str, str]:
        """Return the cause as plain text, which a Dask event can carry."""
        return self.kind.value, self.message

    @classmethod
    def from_event(cls, event: Sequence[str]) -> "Cause":
        return cls(Kind(event[0]), event[1])

    def log_line(self) -> str:
        """Return the line with which a job reports this cause in its log."""
        return f"dask_drmaa: [{self.kind.value}] {self.message}"


#: For a backend whose batch system says that it ended a job for using too much memory.
OVER_MEMORY_LIMIT = Cause(Kind.OUT_OF_MEMORY, f"It ran out of memory. {_MORE_MEMORY}")
UNSCHEDULABLE = Cause(Kind.UNSCHEDULABLE, "Ask for less, or for another queue.")
NO_HEARTBEAT = Cause(
    Kind.NO_HEARTBEAT,
    "It sent no heartbeat for Dask's distributed.scheduler.worker-ttl, as when a task holds "
    "the GIL. Raise that setting.",
)


def out_of_memory(limit: int, spill_failure: Cause | None = None) -> Cause:
    """Explain a worker that outgrew ``limit`` bytes, perhaps because it could not spill to disk."""
    if spill_failure:
        sentence = "It ran out of memory, because it could not spill data to disk."
        return Cause(Kind.OUT_OF_MEMORY, f"{sentence} {spill_failure}")
    sentence = f"It ran out of memory, at its limit of {units.mebibytes(limit)} MiB."
    return Cause(Kind.OUT_OF_MEMORY, f"{sentence} {_MORE_MEMORY}")


def scratch_full(directory: str, error: str) -> Cause:
    """Explain a failed write to a node's scratch directory."""
    return Cause(
        Kind.SCRATCH_FULL,
        f"It cannot write to the scratch directory {directory} ({error}). Make room there, or "
        "name another in local_directory=.",
    )


def from_exit_status(status: int, memory_limit: int = 0) -> Cause:
    """Explain a worker's exit status, given as a shell gives it: 128 + n after signal n."""
    if (number := status - 128) not in list(signal.Signals):
        return Cause(
            Kind.EXITED,
            f"It exited with status {status}. If a task calls compiled code that ends the "
            "program, run that code in a subprocess.",
        )
    killed = f"It was killed by {signal.Signals(number).name}"
    if number == signal.SIGKILL:
        limit = f" (its limit was {units.mebibytes(memory_limit)} MiB)" if memory_limit else ""
        hint = f"often a sign that it ran out of memory{limit}. {_MORE_MEMORY}"
        return Cause(Kind.SIGKILLED, f"{killed}, {hint}")
    if number == signal.SIGALRM:
        hint = "as happens when a task_timeout passes while a task holds the GIL."
        return Cause(Kind.TIMED_OUT, f"{killed}, {hint}")
    if number in CRASH_SIGNALS:
        hint = "a crash in compiled code. The log shows which Python line called it."
        return Cause(Kind.CRASHED, f"{killed}, {hint}")
    return Cause(Kind.KILLED, f"{killed}, sent by a task, a user or one of the site's limits.")
