"""Worker plug-ins that report peak memory and the user's imported files to the controller."""

import contextlib
import os
import resource
import sys
import threading
import time
from typing import Any

import psutil
from distributed import Status, Worker, WorkerPlugin

from ..dask_ext.worker import IMPORTED, PEAK
from ..utils import modules

_UNIT = 1 if sys.platform == "darwin" else 1024
#: A peak is reported again when it has grown by this factor.
_GROWTH = 1.02


class Peak(WorkerPlugin):
    def setup(self, worker: Worker) -> None:
        self._worker, self._reported, self._largest_child = worker, 0, 0
        #: The most threads that its subprocesses have had at a time.
        self._threads = 0
        threading.Thread(target=self._watch, name="drmaa-peak", daemon=True).start()

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        """So the report arrives before the task's result."""
        if start in ("executing", "long-running"):
            self._note_kernels_count()

    def _note_kernels_count(self) -> None:
        """It misses no short peak, but knows only of one process at a time."""
        own, child = (
            resource.getrusage(who).ru_maxrss * _UNIT
            for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )
        # A child counts at least as much as its parent had when it was started.
        if child > max(own, self._largest_child):
            self._largest_child, own = child, child + psutil.Process().memory_info().rss
        self._note(own)

    def _watch(self) -> None:
        while True:
            began = time.thread_time()
            self._note_kernels_count()
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # is there any child?
                self._note(*_with_children())
            time.sleep(max(0.5, 100 * (time.thread_time() - began)))

    def _note(self, size: int, threads: int = 0) -> None:
        """Until the worker has connected, Dask would drop the report."""
        grown = size > self._reported * _GROWTH or threads > self._threads
        if grown and self._worker.status is not Status.init:
            self._reported, self._threads = max(size, self._reported), max(threads, self._threads)
            self._worker.log_event(PEAK, {"bytes": size, "threads": threads})


def _with_children() -> tuple[int, int]:
    """Bytes, with shared pages divided among their users, and the children's threads."""
    total, threads = psutil.Process().memory_info().rss, 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            memory = child.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
            threads += child.num_threads()
    return total, threads


class Imports(WorkerPlugin):
    """Reports each of the user's files that is imported, so that the driver can notice an edit."""

    def setup(self, worker: Worker) -> None:
        self._worker, self._seen = worker, set(sys.modules)
        self._count = len(sys.modules)

    def transition(self, *_: Any, **__: Any) -> None:
        if len(sys.modules) == self._count:
            return
        loaded = sys.modules.copy()
        new = [loaded[name] for name in loaded.keys() - self._seen]
        self._seen, self._count = set(loaded), len(loaded)
        own = [path for path in map(_source, new) if path and not modules.is_library(path)]
        # upload_file() puts files in the worker's directory, and reloads them itself.
        if own := [path for path in own if not path.startswith(self._worker.local_directory)]:
            files = [(path, modules.digest(path)) for path in own]
            self._worker.log_event(IMPORTED, {"files": files})


def _source(module: object) -> str | None:
    try:
        # Asking in the usual way would make a lazy module load itself.
        path = object.__getattribute__(module, "__file__")
    except AttributeError:
        return None
    return os.path.abspath(path) if isinstance(path, str) else None
