"""The entry point of the Python process that the job script starts on each node.

Its command line is ``JOB_ID NODE/NODES STARTED HOST SLOTS SIGNAL_FILE SETTINGS MEMORY GPUS
ARGUMENTS``, where the arguments are those of ``dask worker``. The file ``SETTINGS`` holds the Dask
configuration, credentials included, and so does standard input.

Unlike ``dask worker``, it keeps a name such as ``123_4`` as text, imports Dask only once, divides
the granted memory and GPUs among the workers, hands over when the job is preempted or cancelled,
and leaves no process behind.
"""

import faulthandler
import gc
import json
import os
import sys
from pathlib import Path
from typing import Any

from .. import causes
from ..utils import modules, processes, signals


def _read_settings(path: str) -> dict[str, Any]:
    """Read the file, or standard input if a container hides it. Exit if both fail."""
    try:
        text = Path(path).read_text()
    except OSError as error:
        if not (text := sys.stdin.read() if sys.stdin else ""):
            message = (
                f"The command in python= hides {path} ({error.strerror}), and passes on no "
                "standard input. Have it do one of the two, as with a bind mount or docker run -i."
            )
            sys.exit(causes.Cause(causes.Kind.START_FAILED, message).log_line())
    return dict(json.loads(text))


def _configure(settings: dict[str, Any]) -> None:
    """Apply the driver's environment, module path and Dask configuration, and import Dask.

    Call this before anything imports distributed, which reads some settings only at its import.
    """
    env = settings["drmaa-job"].pop("env")
    modules.extend_path(*settings["drmaa-job"]["path"])
    # If a wrapper has dropped the environment, the workers must be new interpreters: Python reads
    # variables such as this one only when it starts.
    may_fork = "PYTHONHASHSEED" in os.environ
    for name, value in env.items():
        os.environ.setdefault(name, value)

    # Imports make no garbage, and looking for it takes a tenth of their time.
    gc.disable()
    import dask.config

    dask.config.update(dask.config.config, settings)

    # Import all of these before the fork server starts, so that it has them too.
    from . import forkserver, preload, servers  # noqa: F401

    gc.freeze()  # this also keeps forked workers from copying these pages
    gc.enable()

    # The nanny would overwrite what the user has set with Dask's defaults.
    key = "distributed.nanny.pre-spawn-environ"
    dask.config.set({key: {name: os.environ.get(name) for name in dask.config.get(key)}})
    key = "distributed.worker.daemon"  # a daemon process cannot start a process pool
    dask.config.set({key: dask.config.get(key, False, settings)})
    key = "distributed.worker.multiprocessing-method"
    if may_fork and not dask.config.get(key, None, settings) and forkserver.start():
        dask.config.set({key: "forkserver"})


def main() -> int:
    """Run this node's workers until they end, and return the job's exit status."""
    job_id, node_of_nodes, started, host, slots, signal_file, *rest = sys.argv[1:]
    settings, memory, gpus, *arguments = rest
    node, nodes = node_of_nodes.split("/")
    # Set these again from the command line, in case a wrapper has dropped the environment.
    os.environ.update(DRMAA_JOB_ID=job_id, DRMAA_JOB_START=started, DRMAA_SIGNAL_FILE=signal_file)
    os.environ.update(DRMAA_NODE=node, DRMAA_HOST=host, DRMAA_SLOTS=slots)
    signals.ignore()
    signals.keep_job_waiting()
    processes.start_reaper()
    faulthandler.enable()
    _configure(_read_settings(settings))

    from distributed.compatibility import asyncio_run
    from distributed.config import get_loop_factory

    from .servers import serve

    job = serve(job_id, int(nodes), memory, gpus.split(",") if gpus else [], arguments)
    status: int = asyncio_run(job, loop_factory=get_loop_factory())
    return status
