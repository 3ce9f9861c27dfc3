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


def _on_three_nodes(nodes):
    began = at_random_phase()
    # A node takes only one job that is exclusive, so both sorts run on the same three.
    with cluster_with(nodes=nodes, queue="wide.q", job_extra_directives="--exclusive") as cluster:
        cluster.scale(3)
        with Client(cluster) as client:
            client.submit(abs, -1).result()
            first = perf_counter() - began
            cluster.wait_for_workers(3)
            return first, perf_counter() - began


def wide():
    runs = [(*_on_three_nodes(3), *_on_three_nodes(1)) for _ in range(6)][1:]
    first, all_up, narrow_first, narrow_all_up = map(statistics.mean, zip(*runs, strict=True))
    return {
        "constructor to first result, one job of 3 nodes, s": first,
        "  three jobs of one node, s": narrow_first,
        "until all are up, one job of 3 nodes, s": all_up,
        "  and three jobs of one node, s": narrow_all_up,
    }


def adaptive():
    with cluster_with() as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=8)
        began = at_random_phase()
        client.gather(client.map(lambda _: time.sleep(20), range(8)))
        return {"eight unseen 20 s tasks, in task lengths": (perf_counter() - began) / 20}
