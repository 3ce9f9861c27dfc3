"""Start multiprocessing's fork server by forking, so that a job imports Dask only once.

Python would start that server as a new interpreter, which would import everything again. Nannies
fork their workers from the server, at first and at each restart. That is safe because the server
never has threads or a running event loop.
"""

import contextlib
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

import psutil

from ..dask_ext import nanny


def start() -> bool:
    """Start the fork server. Return False if forking is unsafe, or the server cannot listen."""
    if sys.platform != "linux" or psutil.Process().num_threads() > 1:
        return False
    multiprocessing.resource_tracker.ensure_running()
    util: Any = multiprocessing.util
    spawn, util.spawnv_passfds = util.spawnv_passfds, _fork
    try:
        multiprocessing.forkserver.ensure_running()
    except OSError:  # $TMPDIR may be too long a path for a socket
        return False
    finally:
        util.spawnv_passfds = spawn
    nanny.skip_forkserver_preload()
    return True


def _fork(_python: object, arguments: Sequence[str], keep: Sequence[int]) -> int:
    """Run the ``python -c`` command that ``spawnv_passfds`` would, in a copy of this process."""
    if pid := os.fork():
        return pid
    try:
        # A pipe left open here would keep the server, or the job, from ever ending.
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *keep}:
            with contextlib.suppress(OSError):  # listdir() has closed its own descriptor
                os.close(descriptor)
        # This lock was held during the fork, and a task may want a fork server of its own.
        vars(vars(multiprocessing.forkserver)["_forkserver"])["_lock"] = threading.Lock()
        position = arguments.index("-c")
        sys.argv = ["-c", *arguments[position + 2 :]]
        exec(arguments[position + 1], {})
    finally:
        os._exit(0)
