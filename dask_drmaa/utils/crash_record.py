"""A record of the tasks that a worker is running, which its nanny can read after a crash.

It is a file in memory, so writing it takes no system call and needs no space on a disk. It begins
with the number of tasks and Dask's id of each run. Stacks that ``faulthandler`` dumps follow.
"""

import mmap
import os
import struct
from collections.abc import Collection
from typing import NamedTuple

#: The environment variable in which a nanny gives its worker the record's path.
PATH = "DRMAA_CRASH_RECORD"
_MOST_TASKS = 4095
_HEAD_BYTES = 8 * (1 + _MOST_TASKS)
_MOST_STACK_BYTES = 2**20


class Contents(NamedTuple):
    run_ids: list[int]
    #: The stacks of all threads, if the worker was ended because of a time limit.
    stacks: str


class CrashRecord:
    """The nanny's side. It works only on Linux, and elsewhere ``path`` is empty."""

    def __init__(self) -> None:
        self.path = ""
        if hasattr(os, "memfd_create"):
            self._descriptor = os.memfd_create("dask-drmaa")
            self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
            self.clear()

    def clear(self) -> None:
        if self.path:
            os.ftruncate(self._descriptor, 0)
            os.ftruncate(self._descriptor, _HEAD_BYTES)

    def read(self) -> Contents | None:
        if not self.path:
            return None
        data = os.pread(self._descriptor, _HEAD_BYTES + _MOST_STACK_BYTES, 0)
        count, *run_ids = struct.unpack_from(f"{1 + _MOST_TASKS}q", data)
        return Contents(run_ids[:count], data[_HEAD_BYTES:].decode(errors="replace"))


class CrashRecordWriter:
    """The worker's side. Without a nanny of ours, the stacks go to the job's log."""

    def __init__(self) -> None:
        #: The file descriptor to which stacks are dumped.
        self.stack_file = 2
        if path := os.environ.pop(PATH, ""):
            self.stack_file = os.open(path, os.O_RDWR | os.O_APPEND)
        self._head = mmap.mmap(self.stack_file if path else -1, _HEAD_BYTES)

    def write(self, run_ids: Collection[int]) -> None:
        kept = list(run_ids)[:_MOST_TASKS]
        struct.pack_into(f"{1 + len(kept)}q", self._head, 0, len(kept), *kept)
