"""The keywords to use next time, where a request was far from what its jobs used."""

import math
from typing import Any

from .. import units
from .meter import Sums
from .pool import PoolState

#: Dask moves data to disk above this share of a worker's memory.
_TARGET = 0.6
_LEAST_MEMORY = 512 * units.MiB
_TIGHT = 0.9
#: Jobs that end sooner say nothing about idleness, as their start takes much of that.
_TELLING_SECONDS = 600


def keywords(pool: PoolState, sums: Sums) -> dict[str, Any]:
    """There are none where overrides or native options have set the sizes."""
    spec, request = pool.base.spec, pool.base.spec.request
    is_as_asked = sums.requests == {(spec.booked, request.memory)}
    if not is_as_asked or not (sums.worker_tasks or sums.out_of_memory):
        return {}
    cores, memory = _cores(pool, sums), _memory(pool, sums)
    advice = {
        "cores": cores,
        "job_cpu": request.cores != spec.cores and cores,
        "memory": memory,
        # dask-jobqueue's clusters round the request up by themselves.
        "job_mem": (request.memory or 0) > (spec.memory or 0) + 2 * _LEAST_MEMORY and memory,
        "walltime": _walltime(pool, sums),
        "max_idle": _max_idle(pool, sums),
    }
    return {name: value for name, value in advice.items() if value}


def _cores(pool: PoolState, sums: Sums) -> int | None:
    spec = pool.base.spec
    threaded = any(name.endswith("_NUM_THREADS") for name in spec.env)
    enough = sums.worker_tasks * spec.processes
    return enough if 2 * enough <= spec.request.cores and not threaded else None


def _memory(pool: PoolState, sums: Sums) -> str | None:
    spec = pool.base.spec
    enough = spec.processes * max(sums.worker_memory / _TARGET, _LEAST_MEMORY)
    if sums.memory and (sums.out_of_memory or sums.peak_memory > _TIGHT * sums.memory):
        return _rounded(2 * sums.memory)
    if sums.memory and 2 * enough <= sums.memory and not sums.out_of_memory:
        return _rounded(enough)
    return None


def _rounded(size: float) -> str:
    halves = math.ceil(size / _LEAST_MEMORY)
    return f"{halves * 512}MiB" if halves in (1, 3) else f"{math.ceil(halves / 2)}GiB"


def _walltime(pool: PoolState, sums: Sums) -> str | None:
    """A shorter job gets through the queue sooner. Only when all have ended is it known."""
    minutes = 10 * math.ceil(2 * sums.longest_run / 600)
    is_over = sums.endings.total() == sums.jobs
    return f"{minutes}m" if is_over and 2 * 60 * minutes < (pool.base.spec.walltime or 0) else None


def _max_idle(pool: PoolState, sums: Sums) -> str | None:
    idle = sums.task_seconds < sums.core_seconds / 10 and sums.longest_run > _TELLING_SECONDS
    return "5m" if idle and pool.base.spec.max_idle is None and not pool.adapts else None
