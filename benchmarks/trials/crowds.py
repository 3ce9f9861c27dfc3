"""Hundreds of connected workers, which are stand-ins, and thousands of jobs that end."""

import contextlib
import gc
import time
from time import perf_counter

from cells import wait_until
from distributed import Client, wait
from stand_ins import stand_ins

from .common import Stalls, cluster_with, keeper_megabytes, megabytes

RESULTS_EACH = 20


def _fill(client, workers):
    """Returns the results, and a function that tells how many were lost and computed again."""
    futures = client.map(abs, range(RESULTS_EACH * workers))
    wait(futures)
    counts = client.cluster.scheduler.task_prefixes["abs"].state_counts
    return futures, lambda: wait(futures) and counts["memory"] - len(futures)


def shrink(count):
    with cluster_with() as cluster, Client(cluster) as client, stand_ins(cluster):
        cluster.scale(count)
        wait_until(lambda: len(cluster.scheduler.workers) == count)
        _, lost = _fill(client, count)
        stalls, began = Stalls(cluster), perf_counter()
        cluster.scale(count // 2)
        wait_until(lambda: len(cluster.scheduler.workers) == count // 2)
        return {
            f"{count} stand-ins with data, scaled to half, s": perf_counter() - began,
            "  longest stall of the event loop, ms": stalls.longest_ms(),
            "  results lost": lost(),
        }


def life(count):
    figures, cluster = {}, cluster_with(walltime="2m", max_idle="inf")
    stalls, workers, memory = Stalls(cluster), cluster.scheduler.workers, megabytes()

    @contextlib.contextmanager
    def stage(name):
        began, used, _ = perf_counter(), time.process_time(), stalls.longest_ms()
        yield
        figures[f"{count:,} stand-ins {name}, s"] = perf_counter() - began
        figures[f"  {name}: driver's CPU, s"] = time.process_time() - used
        figures[f"  {name}: longest stall, ms"] = stalls.longest_ms()

    with stand_ins(cluster):
        with stage("connect"):
            cluster.scale(count)
            wait_until(lambda: len(workers) == count)
        figures["  driver's added memory, MB"] = megabytes() - memory
        with Client(cluster) as client:
            _, lost = _fill(client, count)
            first = set(cluster.scheduler.aliases)
            wait_until(lambda: len(cluster.workers) > count, 120)
            with stage("roll over"):
                wait_until(lambda: first.isdisjoint(list(cluster.scheduler.aliases)), 120)
            figures["  results lost"] = lost()
        figures["  keeper's peak memory, MB"] = keeper_megabytes()
        with stage("close"):
            cluster.close()
    return figures


def turnover(count):
    """Jobs connect and end, 250 at a time."""
    figures = {}
    with cluster_with() as cluster, stand_ins(cluster):
        for ended in range(250, count + 1, 250):
            for size in (250, 0):
                cluster.scale(size)
                wait_until(lambda size=size: len(cluster.scheduler.workers) == size)
            if ended in (count // 10, count // 2, count):
                wait_until(lambda: not cluster.workers)
                gc.collect()
                figures[f"driver's memory after {ended:,} ended jobs, MB"] = megabytes()
        return {**figures, "  keeper's peak memory, MB": keeper_megabytes()}
