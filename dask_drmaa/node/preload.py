"""What runs in each worker's process, also under a script of the user's own."""

import faulthandler
import multiprocessing
import os
import socket
import sys
import time

import dask.config
from distributed import Worker

from .. import __version__, causes
from ..dask_ext import internals, tls
from ..dask_ext.worker import JobWorker
from ..utils import modules, processes, signals
from . import plugins


async def dask_setup(worker: Worker) -> None:
    """A preload, with which each worker tells the scheduler which job it is in."""
    try:
        internals.check()
    except ImportError as error:
        print(causes.Cause(causes.Kind.START_FAILED, str(error)).log_line(), file=sys.stderr)
        raise
    tls.install()
    faulthandler.enable()
    our_script = signals.FILE in os.environ
    our_nanny = our_script and worker.nanny
    processes.pass_on_token(os.environ[processes.TOKEN] if our_nanny else processes.new_token())
    if our_script:
        signals.survive_in_worker()
    else:  # under the user's script, nothing of ours has run before this
        modules.extend_path(*dask.config.get("drmaa-job.path", ((), ())))
    if multiprocessing.get_start_method(allow_none=True) == "forkserver":
        multiprocessing.set_start_method("spawn", force=True)  # for tasks, as on LocalCluster
    JobWorker.extend(worker)
    await worker.plugin_add(plugin=plugins.Imports(), name="drmaa-imports")
    await worker.plugin_add(plugin=plugins.Peak(), name="drmaa-peak")
    job_id, started = os.environ["DRMAA_JOB_ID"], float(os.environ["DRMAA_JOB_START"])
    worker.startup_information.update(
        job_id=lambda _: job_id,
        job_node=lambda _: int(os.environ.get("DRMAA_NODE", 0)),
        job_host=lambda _: os.environ.get("DRMAA_HOST") or socket.gethostname(),
        job_age=lambda _: time.time() - started,  # unlike a time, right on any host's clock
        token=lambda _: os.environ[processes.TOKEN],
        dask_drmaa=lambda _: __version__,
    )


def dask_teardown(worker: Worker) -> None:
    """Dask would wait for running tasks, whose results nobody takes now and which start again."""
    processes.end_subprocesses(os.environ[processes.TOKEN])
    if worker.active_threads:
        os._exit(0 if worker.nanny else signals.exit_status())
