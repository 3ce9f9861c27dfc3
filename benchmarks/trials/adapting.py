"""What adaptive scaling costs the driver while tasks wait and no job starts."""

import time

from cells import wait_until
from distributed import Client

from .common import cluster_with


def _percent_of_a_core():
    time.sleep(5)
    before = time.process_time()
    time.sleep(15)
    return (time.process_time() - before) / 15 * 100


def _wait_for(cluster, futures):
    wait_until(lambda: len(cluster.scheduler.unrunnable) == len(futures))


def many_tasks(count):
    with cluster_with(worker_extra_args=["--resources", "A=1"]) as cluster:
        client = Client(cluster)
        futures = client.map(abs, range(count), resources={"A": 1})
        _wait_for(cluster, futures)
        cluster.adapt(maximum=10)
        return {f"adapt() with {count:,} tasks waiting, % of a core": _percent_of_a_core()}


def many_pools(count):
    """Each pool has a resource of its own, and a hundred tasks that need it."""
    with cluster_with() as cluster, Client(cluster) as client:
        futures = []
        for name in (f"pool{number}" for number in range(count)):
            cluster.add_pool(name, resources={name: 1}).adapt(maximum=2)
            futures += client.map(abs, range(100), resources={name: 1}, pure=False)
        _wait_for(cluster, futures)
        return {f"{count} adapting pools, % of a core": _percent_of_a_core()}
