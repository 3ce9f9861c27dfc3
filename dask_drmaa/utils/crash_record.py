"""A record of the tasks that a worker is running, which its nanny can read after a crash.

It is a file in memory, so writing it takes no system call and needs no space on a disk. It begins
with 64-bit numbers: how many tasks are running, Dask's id of the run that is being unpickled, and
the id of each running one. Stacks that ``faulthandler`` dumps follow.
"""

import contextlib
import mmap
import os
import struct
import tempfile
from collections.abc import Collection
from typing import NamedTuple

#: The environment variable in which a nanny gives its worker the record's path.
PATH = "DRMAA_CRASH_RECORD"
_MOST_TASKS, _NONE = 4094, -1
_HEAD_BYTES = 8 * (2 + _MOST_TASKS)
_MOST_STACK_BYTES = 2**20


class Contents(NamedTuple):
    running: list[int]
    #: The run whose task was being unpickled, which imports the user's modules.
    unpickling: int | None
    #: The stacks of all threads, if the worker was ended because of a time limit.
    stacks: str


class CrashRecord:
    """The nanny's side. It needs Linux's ``/dev/shm``, and without that ``path`` is empty."""

    def __init__(self) -> None:
        self.path = ""
        with contextlib.suppress(OSError):
            self._file = tempfile.TemporaryFile(buffering=0, dir="/dev/shm")  # noqa: SIM115
            self._file.write(bytes(_HEAD_BYTES))
            self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
            self.clear()

    def clear(self) -> None:
        if self.path:
            self._file.truncate(_HEAD_BYTES)
            os.pwrite(self._file.fileno(), struct.pack("2q", 0, _NONE), 0)

    def read(self) -> Contents | None:
        if not self.path:
            return None
        data = os.pread(self._file.fileno(), _HEAD_BYTES + _MOST_STACK_BYTES, 0)
        count, unpickling, *running = struct.unpack_from(f"{2 + _MOST_TASKS}q", data)
        stacks = data[_HEAD_BYTES:].decode(errors="replace")
        return Contents(running[:count], None if unpickling == _NONE else unpickling, stacks)


class CrashRecordWriter:
    """The worker's side. Without a nanny of ours, the stacks go to the job's log."""

    def __init__(self) -> None:
        #: The file descriptor to which stacks are dumped.
        self.stack_file = 2
        if path := os.environ.pop(PATH, ""):
            self.stack_file = os.open(path, os.O_RDWR | os.O_APPEND)
        self._head = mmap.mmap(self.stack_file if path else -1, _HEAD_BYTES)

    def set_running(self, run_ids: Collection[int]) -> None:
        kept = list(run_ids)[:_MOST_TASKS]
        struct.pack_into(f"{len(kept)}q", self._head, 16, *kept)
        struct.pack_into("q", self._head, 0, len(kept))

    def set_unpickling(self, run_id: int = _NONE) -> None:
        struct.pack_into("q", self._head, 8, run_id)
