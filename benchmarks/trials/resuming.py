"""What a detached cluster's journal costs, how long a resume takes, and what a kill repeats."""

import contextlib
import random
import statistics
import time
from time import perf_counter

from distributed import wait
from helpers import counted, kill_scheduler

from dask_drmaa import DRMAACluster

from .common import BACKEND


def _detached(name="run", **keywords):
    options = {"host": "127.0.0.1"}
    return DRMAACluster.detached(name, backend=BACKEND, scheduler_options=options, **keywords)


def many_tasks(count):
    """No job starts, so all tasks are unfinished. Both times end when the scheduler has them."""
    with _detached() as cluster, cluster.get_client() as client:
        began = perf_counter()
        client.publish_dataset(results=client.map(abs, range(count)))
        submitted = perf_counter() - began
    kill_scheduler("run")
    began = perf_counter()
    with DRMAACluster.from_name("run") as cluster:
        resumed = perf_counter() - began
        assert cluster.controller.snapshot().tasks.pending == count
    cluster.shutdown()
    return {f"submitting and publishing {count:,} tasks, s": submitted, "  resuming, s": resumed}


def _sweep_seconds(client, turn):
    began = perf_counter()
    futures = client.map(abs, range(3000), key=f"sweep{turn}")
    client.publish_dataset(sweep=futures)
    with client.as_current():  # or wait() would use the other cluster's client
        wait(futures)
    seconds = perf_counter() - began
    client.unpublish_dataset("sweep")
    del futures
    time.sleep(1.5)  # until the scheduler has forgotten them
    return seconds


def overhead():
    """Two clusters take turns. Without its plug-in, one neither journals tasks nor stores them."""
    with contextlib.ExitStack() as stack:
        clients = []
        for name in ("with", "without"):
            cluster = _detached(name, cores=2, n_workers=2)
            stack.callback(cluster.shutdown)
            clients.append(stack.enter_context(cluster.get_client()))
            cluster.wait_for_workers(2)
        clients[1].unregister_scheduler_plugin("drmaa-journal")
        turns = [[_sweep_seconds(client, turn) for client in clients] for turn in range(15)]
    on, off = map(statistics.median, zip(*turns, strict=True))
    return {"3,000 small published tasks: with the journal, over without": on / off}


def kills(seed):
    """Kill the scheduler ten times in a sweep of 200 tasks of half a second, on four threads."""
    run_counted, runs = counted(".")
    with _detached(cores=2, n_workers=2) as cluster, cluster.get_client() as client:
        square = lambda n: time.sleep(0.5) or n * n  # noqa: E731
        client.publish_dataset(
            results=[client.submit(run_counted, n, square, n) for n in range(200)]
        )
    chance = random.Random(seed)
    for moment in sorted(chance.sample(range(1, 180), 10)):
        while len(runs()) < moment:
            time.sleep(0.05)
        time.sleep(chance.random() / 2)
        kill_scheduler("run")
        DRMAACluster.from_name("run").close()
    with DRMAACluster.from_name("run") as cluster, cluster.get_client() as client:
        assert client.gather(client.get_dataset("results")) == [n * n for n in range(200)]
    cluster.shutdown()
    return {"finished runs that a kill repeats, on four threads": (sum(runs().values()) - 200) / 10}
