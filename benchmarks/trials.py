"""One trial of run.py, which prints its figures as JSON: trials.py TRIAL LIBRARY SYSTEM."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from time import perf_counter

import dask_jobqueue
import psutil
from distributed import Client, wait

from dask_drmaa import DRMAACluster
from dask_drmaa.batch.jobs import indices

TRIAL, LIBRARY, SYSTEM = sys.argv[1:]
QSTAT, SQUEUE = shutil.which("qstat"), shutil.which("squeue")


def cluster_with(**keywords):
    """Each library's defaults, except that all traffic stays on loopback."""
    keywords = {"cores": 1, "memory": "2GB", "scheduler_options": {"host": "127.0.0.1"}, **keywords}
    if LIBRARY == "drmaa":
        return DRMAACluster(backend="drmaa" if SYSTEM == "gridengine" else "slurm", **keywords)
    peer = dask_jobqueue.SGECluster if SYSTEM == "gridengine" else dask_jobqueue.SLURMCluster
    return peer(**keywords)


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
    began = perf_counter()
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


def first_result(processes):
    began = perf_counter()
    keywords = {"cores": processes, "processes": processes, "memory": f"{2 * processes}GB"}
    with cluster_with(**keywords) as cluster:
        cluster.scale(jobs=1)
        with Client(cluster) as client:
            client.submit(abs, -1).result()
            first = perf_counter() - began
            client.wait_for_workers(processes)
            figures = {f"constructor to first result, {processes} process(es), s": first}
            if processes > 1:
                figures["  until all are up, s"] = perf_counter() - began
    return figures


def adaptive():
    with cluster_with() as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=8)
        began = perf_counter()
        client.gather(client.map(lambda _: time.sleep(20), range(8)))
        return {"eight unseen 20 s tasks, in task lengths": (perf_counter() - began) / 20}


def count_requests():
    """A function that tells how many of the batch system's commands have been run."""
    folder, log = Path("bin").absolute(), Path("requests").absolute()
    folder.mkdir()
    log.touch()
    for name in ("qstat", "qalter", "qdel", "qconf", "sbatch", "squeue", "scancel", "scontrol"):
        (folder / name).write_text(f'#!/bin/sh\necho >> {log}\nexec {shutil.which(name)} "$@"\n')
        (folder / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    return lambda: log.stat().st_size


def rate(requests, seconds):
    before = requests()
    time.sleep(seconds)
    return (requests() - before) / seconds


def at_scale(jobs):
    requests, cluster, stalls = count_requests(), cluster_with(), [0]

    async def watch_the_loop():
        while True:
            before = perf_counter()
            await asyncio.sleep(0.002)
            stalls[0] = max(stalls[0], perf_counter() - before - 0.002)

    driver = psutil.Process()
    [keeper] = driver.children()
    memory = driver.memory_info().rss
    cluster.loop.add_callback(watch_the_loop)
    up = seconds_until_queue_holds(jobs, partial(cluster.scale, jobs))
    time.sleep(10)
    figures = {
        f"{jobs:,} queued jobs: until all are queued, s": up,
        "  requests a second, from 12 s to 32 s after that": rate(requests, 20),
        "  driver's added memory, MB": (driver.memory_info().rss - memory) / 1e6,
        "  scaled to half, s": seconds_until_queue_holds(
            jobs // 2, partial(cluster.scale, jobs // 2)
        ),
    }
    status = Path(f"/proc/{keeper.pid}/status").read_text()
    figures["  keeper's peak memory, MB"] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    figures["  close() until gone, s"] = seconds_until_queue_holds(0, cluster.close)
    return {**figures, "  longest stall of the event loop, ms": stalls[0] * 1000}


def connected():
    requests = count_requests()
    with cluster_with(n_workers=4) as cluster:
        cluster.wait_for_workers(4)
        time.sleep(30)  # listings come more often after a change
        return {"all workers connected: requests a second": rate(requests, 33)}


def transfer():
    figures = {}
    for label, security in {"TLS": True, "security=False": False}.items():
        with cluster_with(security=security, memory="8GB", n_workers=2) as cluster:
            client = cluster.get_client()
            client.wait_for_workers(2)
            here, there = cluster.workers
            data = client.submit(os.urandom, 10**9, workers=[here])
            wait(data)
            began = perf_counter()
            client.submit(len, data, workers=[there]).result()
            figures[f"1 GB between workers, {label}, s"] = perf_counter() - began
            client.close()
    return figures


TRIALS = {
    "queue": queue,
    "one_worker": partial(first_result, 1),
    "eight_processes": partial(first_result, 8),
    "adaptive": adaptive,
    "scale_1000": partial(at_scale, 1000),
    "scale_10000": partial(at_scale, 10_000),
    "connected": connected,
    "transfer": transfer,
}

print(json.dumps(TRIALS[TRIAL]()))
