"""Size the **large jobs** that a pool submits for tasks which need more memory than it has.

A large job has one worker, with the cores of one ordinary worker. Its memory is that of an ordinary
worker, doubled as often as it takes, and at most ``max_memory``. Each size has a job set of its
own in the pool, and takes only the tasks for which it is the right size.
"""

import math
from collections.abc import Iterable

from ..config import worker_args
from ..config.job import Needs, resolve
from ..config.options import JobOptions
from ..utils import annotations, units
from .cluster import ClusterState
from .job_set import JobSet
from .policy import Policy
from .pool import PoolState

#: A task may need this fraction of a large job. Above it, Dask would pause the worker.
_USABLE_FRACTION = 0.8
#: Where the doubling starts if the pool leaves its memory to the site.
_FIRST_SIZE = 1024 * units.MiB
#: A large job is costly, and may keep ordinary ones from coming, so it is soon released.
IDLE_SECONDS = 10
_TARGET_SECONDS, _LINGER_SECONDS = 5, 1.5


def size_for(pool: PoolState, needs: Needs) -> int | None:
    """Return the memory of the large job for such a task, or None if it needs or gets none."""
    spec, needed = pool.base.spec, dict(needs).get(annotations.MEMORY, 0)
    limit = spec.max_memory or math.inf
    if not spec.all_resources.get(annotations.MEMORY, 0) < needed <= limit:
        return None
    size = spec.worker_memory or _FIRST_SIZE
    while _USABLE_FRACTION * size < needed:
        size *= 2
    return int(min(size, limit))


def is_sized_for(pool: PoolState, job_set: JobSet, needs: Needs) -> bool:
    """Return whether a set has the pool's large jobs for such a task."""
    return job_set in pool.large_sets and job_set.spec.memory == size_for(pool, needs)


def refuses(pool: PoolState, job_set: JobSet, needs: Needs) -> bool:
    """Return whether a set has large jobs that are not for such a task."""
    return job_set in pool.large_sets and not is_sized_for(pool, job_set, needs)


def add_sets(state: ClusterState, every_need: Iterable[Needs]) -> None:
    """Add the sets of large jobs that such tasks could use. They want no job yet."""
    if state.places is not None:  # an allocation has no more memory to give
        return
    for needs in every_need:
        for pool in state.pools.values():
            is_allowed = pool.base.spec.max_memory or pool.has_unlimited_memory
            size = size_for(pool, needs) if is_allowed else None
            if size and not any(is_sized_for(pool, job_set, needs) for job_set in pool.sets):
                options = _enlarged(pool.base, size)
                if resolve(options, state.template).slots(needs):
                    policy = Policy(_TARGET_SECONDS, _LINGER_SECONDS, IDLE_SECONDS)
                    pool.large_sets[state.add_set(pool.name, options)] = policy


def _enlarged(base: JobSet, memory: int) -> JobOptions:
    spec = base.spec
    overrides = {
        "memory": memory,
        "nodes": 1,
        "processes": 1,
        "cores": spec.cores // spec.processes,
    }
    overrides["gpus"] = math.ceil(spec.gpus / spec.processes)
    # These come last, and so win over any that the user has given for ordinary jobs.
    arguments = []
    if worker_args.take(spec.worker_extra_args, "--memory-limit")[0]:
        arguments += [f"--memory-limit={memory}"]
    if annotations.MEMORY in spec.resources:
        arguments += [f"--resources={annotations.MEMORY}={memory}"]
    return base.options.changed({**overrides, "args": arguments})
