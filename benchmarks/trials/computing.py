"""Work on two workers that are up, of two threads each.

A shared machine's speed drifts by more than the libraries differ, so both clusters are up at once,
and take turns at each piece of work. With ``hosts`` of 2, each worker is in a network namespace of
its own, and the scheduler in a third.
"""

import contextlib
import os
import statistics
import time
from functools import partial
from pathlib import Path
from time import perf_counter

import dask
import dask.array
import numpy
from distributed import Client, wait

from .common import cluster_with
from .hosts import separate_hosts


@contextlib.contextmanager
def _client(keywords):
    cluster = cluster_with(cores=2, processes=1, memory="3GB", **keywords)
    with cluster, Client(cluster, set_as_default=False) as client:
        cluster.scale(2)
        client.wait_for_workers(2)
        yield client


def against_jobqueue(measures, turns, hosts):
    with separate_hosts() if hosts == 2 else contextlib.nullcontext({}) as keywords:
        clusters = [{"library": library, **keywords} for library in ("drmaa", "jobqueue")]
        return compare(measures, turns, clusters)


def compare(measures, turns, clusters):
    """For each cluster, the median of each measure. A first turn only imports and connects."""
    figures = {}, {}
    with _client(clusters[0]) as ours, _client(clusters[1]) as peer:
        for name, measure in measures.items():
            found = {ours: [], peer: []}
            for client in [ours, peer] * (1 + turns):
                with client.as_current(), dask.config.set(scheduler=client):
                    found[client].append(measure(client))
            for each, values in zip(figures, found.values(), strict=True):
                each[name] = statistics.median(values[1:])
    return figures


def _count_to(number):
    for _ in range(number):
        pass


def _count_while(path):
    while path.exists():
        _count_to(5_000_000)


def _rate(busy, client):
    workers = sender, receiver = list(client.nthreads())
    data = client.submit(os.urandom, 10**8, workers=[sender], pure=False)
    wait(data)
    (flag := Path("counting").absolute()).touch()
    counting = [client.submit(_count_while, flag, workers=workers[n], pure=False) for n in busy]
    time.sleep(0.2)
    began = perf_counter()
    client.submit(len, data, workers=[receiver]).result()
    seconds = perf_counter() - began
    flag.unlink()
    wait(counting)
    return 100 / seconds


def idle_transfer(hosts):
    """Page faults make single turns vary threefold, so this takes many."""
    return against_jobqueue({"100 MB, idle workers, MB/s": partial(_rate, [])}, 25, hosts)


def transfer(hosts):
    cases = {"busy receiver": [1], "busy sender": [0]}
    measures = {f"100 MB, {case}, MB/s": partial(_rate, cases[case]) for case in cases}
    return against_jobqueue(measures, 5, hosts)


def _rechunk(client):
    array = dask.array.random.default_rng().random((8000, 8000), chunks=(250, -1))
    array.rechunk((-1, 250)).sum().compute()


def _shuffle(client):
    frame = dask.datasets.timeseries(end="2000-02-29", dtypes={"id": int, "x": float, "y": float})
    frame.shuffle("id").map_partitions(len).compute()


def _mix(first, second):
    _count_to(2_000_000)
    return first[0] + second[0]


def _shared_arrays(client):
    arrays = client.map(numpy.random.random, [10**6] * 12, pure=False)
    client.gather([client.submit(_mix, first, second) for first in arrays for second in arrays])


def _small_tasks(client):
    client.gather(client.map(abs, range(3000), pure=False))


def _pure_python(client):
    client.gather(client.map(_count_to, [50_000_000] * 4, pure=False))


def seconds(work, client):
    time.sleep(0.5)  # for the last results to be released
    began = perf_counter()
    work(client)
    return perf_counter() - began


WORKS = {
    "rechunk of 512 MB, s": _rechunk,
    "shuffle of 5 million rows, s": _shuffle,
    "3,000 small tasks, s": _small_tasks,
}
PYTHON_WORKS = {
    "144 Python tasks on 12 shared arrays of 8 MB, s": _shared_arrays,
    "4 Python tasks, with nothing to transfer, s": _pure_python,
}


def workloads(hosts, works=WORKS):
    measures = {name: partial(seconds, work) for name, work in works.items()}
    return against_jobqueue(measures, 3, hosts)


def python(hosts):
    return workloads(hosts, PYTHON_WORKS)
