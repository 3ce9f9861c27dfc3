"""The Dask preload that runs in each worker's process, also under the user's own job script.

It tells the scheduler which job the worker is in, gives the worker our overrides, and adds a
plug-in that reports the worker's peak memory.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from typing import Any

import dask.config
import psutil
from distributed import Status, Worker, WorkerPlugin

from .. import __version__, causes
from ..dask_ext import dashboard, internals
from ..dask_ext.reports import PEAK
from ..dask_ext.worker import JobWorker
from ..utils import modules, processes, signals, tuning

#: The unit in which getrusage() gives ``ru_maxrss``.
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
#: A peak is reported again when it has grown by this factor.
_GROWTH = 1.02


async def dask_setup(worker: Worker) -> None:
    """Prepare a worker before it connects. Dask calls this by its name."""
    try:
        internals.check()
    except ImportError as error:
        print(causes.Cause(causes.Kind.START_FAILED, str(error)).log_line(), file=sys.stderr)
        sys.stderr.flush()
        # Dask would only log a preload's error. Older nannies hang if their first worker exits.
        if worker.nanny and (nanny := multiprocessing.parent_process()) and nanny.pid:
            os.kill(nanny.pid, signal.SIGKILL)
        os._exit(1)
    faulthandler.enable()
    our_script = signals.FILE in os.environ
    dashboard.guard_worker(worker, dask.config.get("drmaa-job.share-with", ()))
    our_nanny = our_script and worker.nanny
    processes.pass_on_token(os.environ[processes.TOKEN] if our_nanny else processes.new_token())
    if our_script:
        signals.survive_in_worker()
        tuning.reuse_buffers(worker.memory_manager.memory_limit or 0)
    else:  # under the user's script, main.py has not run
        modules.extend_path(*dask.config.get("drmaa-job.path", ((), ())))
    if multiprocessing.get_start_method(allow_none=True) == "forkserver":
        # Processes that tasks start are spawned, as they are on a LocalCluster.
        multiprocessing.set_start_method("spawn", force=True)
    JobWorker.extend(worker)
    await worker.plugin_add(plugin=PeakMemory(), name="drmaa-peak")
    job_id, started = os.environ["DRMAA_JOB_ID"], float(os.environ["DRMAA_JOB_START"])
    worker.startup_information.update(
        job_id=lambda _: job_id,
        job_node=lambda _: int(os.environ.get("DRMAA_NODE", 0)),
        job_host=lambda _: processes.host_name(),
        # An age, unlike a time, is right even if the hosts' clocks differ.
        job_age=lambda _: time.time() - started,
        token=lambda _: os.environ[processes.TOKEN],
        dask_drmaa=lambda _: __version__,
    )


def dask_teardown(worker: Worker) -> None:
    """End the tasks' subprocesses, and exit at once if a task still runs.

    Dask would wait for such a task, though nobody will take its result and it starts again
    elsewhere.
    """
    processes.end_subprocesses(os.environ[processes.TOKEN])
    if worker.active_threads:
        os._exit(0 if worker.nanny else signals.exit_status())


class PeakMemory(WorkerPlugin):
    """Reports the peak memory of a worker and its subprocesses, and their most threads."""

    def setup(self, worker: Worker) -> None:
        self._worker, self._reported, self._largest_child = worker, 0, 0
        #: The most threads that the worker's subprocesses have had at a time.
        self._threads = 0
        threading.Thread(target=self._watch, name="drmaa-peak", daemon=True).start()

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        """Report the peak when a task ends, so that the report arrives before the result."""
        if start in ("executing", "long-running"):
            self._report_kernel_peak()

    def _report_kernel_peak(self) -> None:
        """Report the peak that the kernel has recorded.

        Unlike sampling, this misses no short peak. But it covers only one process at a time.
        """
        own, child = (
            resource.getrusage(who).ru_maxrss * _MAXRSS_BYTES
            for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )
        # A child's peak is at least its parent's size at the fork, so only a larger one tells us
        # anything.
        if child > max(own, self._largest_child):
            self._largest_child, own = child, child + psutil.Process().memory_info().rss
        self._report(own)

    def _watch(self) -> None:
        """Sample the worker and its subprocesses for ever, using at most 1% of a core."""
        while True:
            began = time.thread_time()
            self._report_kernel_peak()
            if signals.has_child():
                self._report(*_usage_with_children())
            time.sleep(max(0.5, 100 * (time.thread_time() - began)))

    def _report(self, size: int, threads: int = 0) -> None:
        """Send the bytes and the threads to the scheduler, if either has grown."""
        grown = size > self._reported * _GROWTH or threads > self._threads
        # Dask would drop the report of a worker that has not connected yet.
        if grown and self._worker.status is not Status.init:
            self._reported, self._threads = max(size, self._reported), max(threads, self._threads)
            self._worker.log_event(PEAK, {"bytes": size, "threads": threads})


def _usage_with_children() -> tuple[int, int]:
    """Return the bytes that this process and its descendants use, and the descendants' threads.

    A page that several processes share is divided among them.
    """
    total, threads = psutil.Process().memory_info().rss, 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            memory = child.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
            threads += child.num_threads()
    return total, threads
