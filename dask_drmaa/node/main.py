"""A job's Python, which gets ``JOB_ID NODE/NODES STARTED SIGNAL_FILE MEMORY GPUS ARGUMENTS``.

The arguments are those of ``dask worker``, and standard input holds the Dask configuration,
credentials included. Unlike that command, this keeps a name such as ``123_4`` as text, imports
Dask once, shares out the granted memory and GPUs, hands over when the job is told to go, and
leaves no process behind.
"""

import faulthandler
import gc
import json
import os
import sys
from typing import Any

from ..dask_ext import tls
from ..utils import modules, processes


def _configure(settings: dict[str, Any]) -> None:
    """Comes before the import of distributed, which reads some settings only then."""
    env = settings["drmaa-job"].pop("env")
    modules.extend_path(*settings["drmaa-job"]["path"])
    # A wrapper may have dropped the environment. Then only a new interpreter can take all of it.
    may_fork = "PYTHONHASHSEED" in os.environ
    for name, value in env.items():
        os.environ.setdefault(name, value)

    gc.disable()  # imports make no garbage, and looking for it takes a tenth of their time
    import dask.config

    dask.config.update(dask.config.config, settings)

    from . import forkserver, preload, servers  # noqa: F401  (for the fork server to have too)

    gc.freeze()  # which also keeps forked workers from copying these pages
    gc.enable()

    # The nanny would overwrite what the user has set with Dask's defaults.
    key = "distributed.nanny.pre-spawn-environ"
    dask.config.set({key: {name: os.environ.get(name) for name in dask.config.get(key)}})
    key = "distributed.worker.daemon"  # a daemon may start no process pool
    dask.config.set({key: dask.config.get(key, False, settings)})
    key = "distributed.worker.multiprocessing-method"
    if may_fork and not dask.config.get(key, None, settings) and forkserver.start():
        dask.config.set({key: "forkserver"})


def main() -> int:
    job_id, which, started, signal_file, memory, gpus, *arguments = sys.argv[1:]
    node, nodes = which.split("/")
    # A wrapper may have dropped the environment.
    os.environ.update(DRMAA_JOB_ID=job_id, DRMAA_JOB_START=started, DRMAA_SIGNAL_FILE=signal_file)
    os.environ.update(DRMAA_NODE=node)
    processes.start_reaper()
    faulthandler.enable()
    tls.install()
    _configure(json.load(sys.stdin))

    from distributed.compatibility import asyncio_run
    from distributed.config import get_loop_factory

    from .servers import serve

    job = serve(job_id, int(nodes), memory, gpus.split(",") if gpus else [], arguments)
    status: int = asyncio_run(job, loop_factory=get_loop_factory())
    return status
