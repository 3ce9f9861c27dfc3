"""What runs in each worker's process, also under a script of the user's own."""

import faulthandler
import multiprocessing
import os
import socket
import time
from typing import Any

import dask.config
import psutil
from distributed import Nanny, Worker

from .. import __version__, tls
from . import modules, peak, processes, reports, signals, stream


async def dask_setup(worker: Worker) -> None:
    """A preload, with which each worker tells the scheduler which job it is in."""
    tls.install()
    faulthandler.enable()
    our_script = "DRMAA_SIGNAL_FILE" in os.environ
    our_nanny = our_script and worker.nanny
    processes.mark_subprocesses(os.environ[processes.MARK] if our_nanny else processes.new_mark())
    if our_script:
        signals.shield(worker)
    else:  # under the user's script, nothing of ours has run before this
        modules.extend_path(*dask.config.get("drmaa-job.path", ((), ())))
    if multiprocessing.get_start_method(allow_none=True) == "forkserver":
        multiprocessing.set_start_method("spawn", force=True)  # for tasks, as on LocalCluster
    stream.guard(worker)
    reports.watch_spilling(worker)
    reports.watch_exits(worker)
    await worker.plugin_add(plugin=reports.Imports(), name="drmaa-imports")
    await worker.plugin_add(plugin=peak.Peak(), name="drmaa-peak")
    job_id, started = os.environ["DRMAA_JOB_ID"], float(os.environ["DRMAA_JOB_START"])
    worker.startup_information.update(
        job_id=lambda _: job_id,
        job_node=lambda _: int(os.environ.get("DRMAA_NODE", 0)),
        job_host=lambda _: os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        job_age=lambda _: time.time() - started,  # unlike a time, right on any host's clock
        mark=lambda _: os.environ[processes.MARK],
        dask_drmaa=lambda _: __version__,
    )


def dask_teardown(worker: Worker) -> None:
    """Dask would wait for running tasks, whose results nobody takes now and which start again."""
    processes.end_marked(os.environ[processes.MARK])
    if worker.active_threads:
        os._exit(0 if worker.nanny else signals.exit_status())


def unstarted(dask_worker: Worker) -> list[Any]:
    """For a drain: the keys of tasks that this worker has accepted and will now never start."""
    if dask_worker.status.name != "closing_gracefully":
        return []
    tasks = dask_worker.state.tasks.values()
    return [task.key for task in tasks if task.state in ("waiting", "ready", "constrained")]


def is_stopped(dask_worker: Nanny) -> bool:
    """For a nanny: whether a signal has stopped its worker."""
    return psutil.Process(dask_worker.pid).status() == psutil.STATUS_STOPPED
