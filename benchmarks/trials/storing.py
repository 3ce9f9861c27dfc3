"""What the store costs: in computing time, against a plain file, and in the driver's memory."""

import os
import statistics
import time
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy
from cells import wait_until
from distributed import wait

from dask_drmaa.dask_ext.retirement import drop_copies

from . import computing
from .common import Stalls, cluster_with, megabytes

_GIGABYTE = 10**9


def overhead():
    measures = {name: partial(computing.seconds, work) for name, work in computing.WORKS.items()}
    on, off = computing.compare(measures, 15, [{}, {"max_store": 0}])
    return {f"{name[:-3]}: with the store, over without": on[name] / off[name] for name in on}


def _write_plainly(array, path):
    with open(path, "wb") as file:
        file.write(array)
        os.fsync(file.fileno())


def _read_plainly(path):
    return len(numpy.fromfile(path))


def _evict(paths):
    """Take files out of the page cache, since another node would not have them there."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _rates(cluster, client):
    """Write and load one array through the store and as a plain file. Return the MB/s of each."""
    scheduler, plain, rates = cluster.scheduler, Path("plain").absolute(), {}

    def measure(name, action):
        began = perf_counter()
        action()
        rates[name] = _GIGABYTE / 1e6 / (perf_counter() - began)

    def run(function, *arguments):
        return lambda: client.submit(function, *arguments, pure=False).result()

    async def save():
        scheduler.drmaa_store.save([task])
        await scheduler.drmaa_store.wait_for_scattered([task.key])

    def store():
        while not scheduler.drmaa_store.has_record(task):
            cluster.sync(save)

    def drop():
        cluster.loop.add_callback(drop_copies, scheduler, *task.who_has, [task])
        time.sleep(1)

    wait(array := client.submit(numpy.ones, _GIGABYTE // 8, pure=False))
    task = scheduler.tasks[array.key]
    measure("writing 1 GB to the store, MB/s", store)
    measure("  to a plain file, MB/s", run(_write_plainly, array, plain))
    for where in ("the page cache", "the disk"):
        drop()
        if where == "the disk":
            _evict([plain, *Path().glob("dask-logs/**/*.records")])
        measure(f"loading it from {where}: a plain file, MB/s", run(_read_plainly, plain))
        measure(f"  from {where}: the store, MB/s", run(len, array))
    plain.unlink()
    return rates


def rates():
    with cluster_with(memory="4GB", n_workers=1) as cluster, cluster.get_client() as client:
        runs = []
        for _ in range(5):
            runs.append(_rates(cluster, client))
            wait_until(lambda: not cluster.usage().stored_bytes)
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def many(results, max_store_gib):
    """Compute many small results and end the job. Without a store, they are then lost."""
    cluster = cluster_with(cores=8, n_workers=1, max_store=max_store_gib * 2**30)
    with cluster, cluster.get_client() as client:
        client.wait_for_workers(1)
        memory = megabytes()
        wait(futures := client.map(abs, range(results)))
        name = f"{results:,} results, {'with' if max_store_gib else 'without'} a store"
        if not max_store_gib:
            return {f"{name}: driver's added memory, MB": megabytes() - memory}
        stalls, began = Stalls(cluster), perf_counter()
        cluster.scale(0)
        wait_until(lambda: not cluster.workers, 600)
        figures = {
            f"{name}: driver's added memory, MB": megabytes() - memory,
            "  scale(0) until the job has gone, s": perf_counter() - began,
            "  longest stall of the event loop, ms": stalls.longest_ms(),
        }
        began = perf_counter()
        assert client.gather(futures) == list(range(results))
        return {**figures, "  gathering them with no job, s": perf_counter() - began}
