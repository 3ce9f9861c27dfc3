"""What runs in each worker's process, also under a script of the user's own."""

import os
import socket
import time
from typing import Any

import psutil
from distributed import Nanny, Worker

from .. import __version__, openssl
from . import signals


def dask_setup(worker: Worker) -> None:
    """A preload, with which each worker tells the scheduler which job it is in."""
    openssl.isolate_errors()
    if "DRMAA_SIGNAL_FILE" in os.environ:
        signals.shield(worker)
    job_id, started = os.environ["DRMAA_JOB_ID"], float(os.environ["DRMAA_JOB_START"])
    worker.startup_information.update(
        job_id=lambda _: job_id,
        job_host=lambda _: socket.gethostname(),
        job_age=lambda _: time.time() - started,  # unlike a time, right on any host's clock
        dask_drmaa=lambda _: __version__,
    )


def unstarted(dask_worker: Worker) -> list[Any]:
    """For a drain: the keys of tasks that this worker has accepted and will now never start."""
    if dask_worker.status.name != "closing_gracefully":
        return []
    tasks = dask_worker.state.tasks.values()
    return [task.key for task in tasks if task.state in ("waiting", "ready", "constrained")]


def is_stopped(dask_worker: Nanny) -> bool:
    """For a nanny: whether a signal has stopped its worker."""
    return psutil.Process(dask_worker.pid).status() == psutil.STATUS_STOPPED
