"""How much work is done again when jobs last a minute, queue for 30 s, and some tasks crash.

Each task sleeps in steps and logs every step, so a run that is cut short counts with the time that
it had. Undisturbed, each task would log all its steps once.
"""

import contextlib
import ctypes
import time
from pathlib import Path
from time import perf_counter

import dask.array
import numpy
from distributed import Client, wait

from .common import LIBRARY, cluster_with

_JOBS = 4
_TASK_SECONDS, _STEP_SECONDS = 2, 0.1
#: A run that has not ended by then is given up.
_MOST_SECONDS = 600
_LOG = Path("steps").absolute()


def _work(log):
    with open(log, "ab", buffering=0) as steps:
        for _ in range(round(_TASK_SECONDS / _STEP_SECONDS)):
            time.sleep(_STEP_SECONDS)
            steps.write(b".")


def _crash(*_):
    ctypes.string_at(0)


@contextlib.contextmanager
def _client():
    keywords = {"walltime": "00:01:00", "job_extra_directives": ["--begin=now+30"]}
    if LIBRARY == "jobqueue":  # its manual's way to deal with walltimes
        keywords["worker_extra_args"] = ["--lifetime", "50s", "--lifetime-stagger", "4s"]
    with cluster_with(**keywords) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=_JOBS, maximum=_JOBS)
        yield client


def _figures(name, futures, expected, tasks):
    """Wait for the futures, and check their values. The work has this many good ``tasks``."""
    began = perf_counter()
    with contextlib.suppress(TimeoutError):
        wait(futures, _MOST_SECONDS)
    seconds, spent = perf_counter() - began, _LOG.stat().st_size * _STEP_SECONDS
    finished = {future: value for future, value in zip(futures, expected, strict=True)
                if future.status == "finished"}  # fmt: skip
    assert all(future.result(_MOST_SECONDS) == value for future, value in finished.items())
    return {
        f"{name}: core time in tasks, over undisturbed": spent / (tasks * _TASK_SECONDS),
        "  share of the results that were there at the end": len(finished) / len(futures),
        "  share that had failed": sum(it.status == "error" for it in futures) / len(futures),
        "  time until the end, s": seconds,
    }


def _simulate(number, log):
    if number % 50 == 25:
        _crash()
    _work(log)
    return number


def sweep():
    good = [number for number in range(300) if number % 50 != 25]
    with _client() as client:
        futures = client.map(_simulate, range(300), log=_LOG)
        return _figures("sweep", [futures[number] for number in good], good, len(good))


def _stage(block, log):
    _work(log)
    return block + 1


def pipeline():
    """Three stages on 80 chunks of 4 MB. Between them come an overlap and a global mean."""
    chunks, stage = 80, {"log": _LOG, "meta": numpy.empty((0, 0))}
    first = dask.array.zeros((chunks * 500, 1000), chunks=(500, -1)).map_blocks(_stage, **stage)
    second = first.map_overlap(_stage, depth={0: 1}, boundary="reflect", **stage)
    third = (second - second.mean()).map_blocks(_stage, **stage)
    crashes = [dask.delayed(_crash)(block) for block in second.to_delayed()[10::30, 0]]
    with _client() as client:
        total, *crashes = client.compute([third.sum(), *crashes], optimize_graph=False)
        return _figures("array pipeline", [total], [third.size], 3 * chunks)
