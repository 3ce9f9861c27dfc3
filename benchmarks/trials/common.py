"""The cluster under trial, and ways to watch it."""

import asyncio
import itertools
import random
import sys
import time
from time import perf_counter

import dask_jobqueue
import psutil

from dask_drmaa import DRMAACluster

LIBRARY, SYSTEM = sys.argv[1:3]
BACKEND = "drmaa" if SYSTEM == "gridengine" else "slurm"
_PHASES = itertools.count(random.random(), 0.2)


def cluster_with(library=LIBRARY, **keywords):
    """Each library's defaults, except that all traffic stays on loopback."""
    keywords = {"cores": 1, "memory": "2GB", "scheduler_options": {"host": "127.0.0.1"}, **keywords}
    if library == "drmaa":
        return DRMAACluster(backend=BACKEND, **keywords)
    peer = dask_jobqueue.SGECluster if SYSTEM == "gridengine" else dask_jobqueue.SLURMCluster
    return peer(**keywords)


def at_random_phase():
    """The time to begin at. Both batch systems start jobs on a tick of one second.

    Any five calls in a row are spread evenly over the tick, so that their mean varies little.
    """
    time.sleep((next(_PHASES) - time.time()) % 1)
    return perf_counter()


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


def keeper_megabytes():
    """At its peak."""
    [keeper] = [each for each in psutil.Process().children() if "keeper" in each.cmdline()[2]]
    with open(f"/proc/{keeper.pid}/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


class Stalls:
    """How long a cluster's event loop has been held up."""

    def __init__(self, cluster):
        self._longest = 0
        cluster.loop.add_callback(self._watch)

    async def _watch(self):
        while True:
            before = perf_counter()
            await asyncio.sleep(0.005)
            self._longest = max(self._longest, perf_counter() - before - 0.005)

    def longest_ms(self):
        """Since the last call."""
        longest, self._longest = self._longest, 0
        return longest * 1000
