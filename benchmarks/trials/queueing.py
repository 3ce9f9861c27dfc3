"""How fast jobs enter and leave the queue, and what they cost while they wait."""

import os
import shutil
import subprocess
import threading
import time
from functools import partial
from pathlib import Path
from time import perf_counter

from dask_drmaa.backends.jobs import indices

from .common import SYSTEM, Stalls, at_random_phase, cluster_with, keeper_megabytes, megabytes

QSTAT, SQUEUE = shutil.which("qstat"), shutil.which("squeue")


def listing():
    """The batch system's own list: each submission's id, and its number of queued jobs."""
    if SYSTEM == "gridengine":
        rows = [line.split() for line in subprocess.check_output([QSTAT], text=True).splitlines()]
        return [(row[0], len(indices(row[8])) if len(row) > 8 else 1) for row in rows[2:]]
    env = {**os.environ, "SLURM_BITSTR_LEN": "0"}
    lines = subprocess.check_output([SQUEUE, "-ho", "%i"], text=True, env=env).split()
    rows = [line.partition("_") for line in lines]
    return [(array, len(indices(tasks)) or 1) for array, _, tasks in rows]


def seconds_until_queue_holds(jobs, action):
    thread = threading.Thread(target=action)
    began = at_random_phase()
    thread.start()
    while sum(count for _, count in listing()) != jobs:
        time.sleep((perf_counter() - began) / 20)  # so that asking hardly slows a long run
    seconds = perf_counter() - began
    thread.join()
    time.sleep(2)
    return seconds


def queue():
    cluster = cluster_with()
    up = seconds_until_queue_holds(1000, partial(cluster.scale, 1000))
    submissions = len({submission for submission, _ in listing()})
    down = seconds_until_queue_holds(500, partial(cluster.scale, 500))
    seconds_until_queue_holds(1000, partial(cluster.scale, 1000))
    return {
        "scale(1000) until all are queued, s": up,
        "  submissions": submissions,
        "1,000 queued jobs scaled to 500, s": down,
        "close() until 1,000 are gone, s": seconds_until_queue_holds(0, cluster.close),
    }


def count_requests():
    """A function that tells how many of the batch system's commands have been run."""
    directory, log = Path("bin").absolute(), Path("requests").absolute()
    directory.mkdir()
    log.touch()
    for name in ("qstat", "qalter", "qdel", "qconf", "sbatch", "squeue", "scancel", "scontrol"):
        (directory / name).write_text(f'#!/bin/sh\necho >> {log}\nexec {shutil.which(name)} "$@"\n')
        (directory / name).chmod(0o755)
    os.environ["PATH"] = f"{directory}:{os.environ['PATH']}"
    return lambda: log.stat().st_size


def rate(requests, seconds):
    before = requests()
    time.sleep(seconds)
    return (requests() - before) / seconds


def at_scale(jobs):
    requests, cluster = count_requests(), cluster_with()
    stalls, memory = Stalls(cluster), megabytes()
    up = seconds_until_queue_holds(jobs, partial(cluster.scale, jobs))
    time.sleep(10)
    figures = {
        f"{jobs:,} queued jobs: until all are queued, s": up,
        "  requests a second, from 12 s to 32 s after that": rate(requests, 20),
        "  driver's added memory, MB": megabytes() - memory,
        "  scaled to half, s": seconds_until_queue_holds(
            jobs // 2, partial(cluster.scale, jobs // 2)
        ),
    }
    figures["  keeper's peak memory, MB"] = keeper_megabytes()
    figures["  close() until gone, s"] = seconds_until_queue_holds(0, cluster.close)
    return {**figures, "  longest stall of the event loop, ms": stalls.longest_ms()}


def connected():
    requests = count_requests()
    with cluster_with(n_workers=4) as cluster:
        cluster.wait_for_workers(4)
        time.sleep(30)  # listings come more often after a change
        return {"all workers connected: requests a second": rate(requests, 33)}
