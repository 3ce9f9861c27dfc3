"""How soon a detached cluster can be used, and how soon many are listed."""

import contextlib
import statistics
import subprocess
import sys
from time import perf_counter

from dask_drmaa import DRMAACluster

from .common import BACKEND


def _detached(name):
    return DRMAACluster.detached(name, backend=BACKEND, scheduler_options={"host": "127.0.0.1"})


def _listing(count):
    began = perf_counter()
    lines = subprocess.check_output([sys.executable, "-m", "dask_drmaa", "list"], text=True)
    assert lines.count(" running ") == count
    return perf_counter() - began


def clusters(count):
    with contextlib.ExitStack() as stack:
        began = perf_counter()
        with _detached("first") as cluster, cluster.get_client() as client:
            stack.callback(cluster.shutdown)
            client.scheduler_info()
            usable = perf_counter() - began
        began = perf_counter()
        with DRMAACluster.from_name("first"):
            attached = perf_counter() - began
        for number in range(1, count):
            with _detached(f"cluster{number}") as cluster:
                stack.callback(cluster.shutdown)
        listed = statistics.median(_listing(count) for _ in range(5))
    return {
        "detached() to a connected client, s": usable,
        "from_name(), s": attached,
        f"dask-drmaa list with {count} clusters, s": listed,
    }
