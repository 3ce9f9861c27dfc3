"""How soon a new cluster gives results."""

import statistics
import time
from time import perf_counter

from distributed import Client

from .common import at_random_phase, cluster_with


def _first_result(processes):
    began = at_random_phase()
    with cluster_with(cores=processes, processes=processes, memory=f"{2 * processes}GB") as cluster:
        made = perf_counter() - began
        cluster.scale(jobs=1)
        with Client(cluster) as client:
            client.submit(abs, -1).result()
            first = perf_counter() - began
            client.wait_for_workers(processes)
            all_up = perf_counter() - began
    time.sleep(2)  # dask-jobqueue's job is still ending, on the same cores
    return made, first, all_up


def first_result(processes):
    (_, cold, _), *later = (_first_result(processes) for _ in range(6))
    made, first, all_up = map(statistics.mean, zip(*later, strict=True))
    return {
        f"constructor to first result, {processes} process(es), s": cold,
        "  in a Python that has made a cluster before, s": first,
        "    the constructor alone, s": made,
        "    until all are up, s": all_up,
    }


def adaptive():
    with cluster_with() as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=8)
        began = at_random_phase()
        client.gather(client.map(lambda _: time.sleep(20), range(8)))
        return {"eight unseen 20 s tasks, in task lengths": (perf_counter() - began) / 20}
