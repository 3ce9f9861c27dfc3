"""What jobs have cost, and what their workers made of it. An ended job leaves only its sums."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from .. import causes
from ..backends.jobs import Reason, Size, State
from ..utils import units
from .events import Change, Event, JobEvent
from .jobs import JobStatus
from .pool import PoolState


@dataclass
class Sums:
    """Of a pool's jobs. Times are seconds, and sizes are bytes on one node."""

    jobs: int = 0
    endings: Counter[str] = field(default_factory=Counter)
    core_seconds: float = 0
    gpu_seconds: float = 0
    task_seconds: float = 0
    started: int = 0
    waited: float = 0
    longest_wait: float = 0
    longest_run: float = 0
    #: Of the node that came closest to its request, with that request.
    peak_memory: int = 0
    memory: int | None = None
    #: The most that one worker has had, of memory and of tasks or subprocesses at a time.
    worker_memory: int = 0
    worker_tasks: int = 0
    out_of_memory: bool = False
    #: Each size and memory that was asked for.
    requests: set[tuple[Size, int | None]] = field(default_factory=set)

    def add_run(self, job: JobStatus, now: float, count: int = 1) -> None:
        if (seconds := job.runtime(now)) is None:
            return
        started = (job.ended_at or now) - seconds if job.started_at is None else job.started_at
        wait = max(0, started - job.array.submitted_at)
        self.started += count
        self.waited, self.longest_wait = self.waited + count * wait, max(self.longest_wait, wait)
        self.longest_run = max(self.longest_run, seconds)
        self.core_seconds += count * seconds * job.size.cores
        self.gpu_seconds += count * seconds * job.size.gpus

    def add_memory(self, peak: int, asked: int | None) -> None:
        if peak / (asked or 1) > self.peak_memory / (self.memory or 1):
            self.peak_memory, self.memory = peak, asked


class Meter:
    def __init__(self) -> None:
        self._pools: defaultdict[str, Sums] = defaultdict(Sums)
        #: By job id: those that have started, and the peak memory of each worker, by node and name.
        self._running: dict[str, JobStatus] = {}
        self._peaks: dict[str, dict[int, dict[object, int]]] = {}
        #: By key: a running task's pool, and for how long it has run.
        self.tasks: dict[Hashable, tuple[str, float]] = {}

    def record(self, event: Event) -> None:
        if not isinstance(event, JobEvent):
            return
        change, job_ids, job = event
        sums = self._pools[job.array.pool]
        if (
            job.cause and job.cause.kind is causes.Kind.OUT_OF_MEMORY
        ):  # before it could report its peak
            sums.out_of_memory, array = True, job.array
            sums.add_memory((array.memory or 0) * array.nodes // array.workers, array.memory)
        if change is Change.SUBMITTED:
            sums.jobs += len(job_ids)
            sums.requests.add((job.array.size, job.array.memory))
        elif change is Change.ENDED:
            sums.endings[str(job.reason or Reason.EXITED)] += len(job_ids)
            sums.add_run(job, job.ended_at or 0, len(job_ids))
            for job_id in job_ids:
                self._running.pop(job_id, None)
                self._peaks.pop(job_id, None)
        elif job.started_at is not None:
            self._running.update(dict.fromkeys(job_ids, job))
        elif job.state is State.QUEUED:  # it was put back
            for job_id in job_ids:
                self._running.pop(job_id, None)

    def note_task(self, pool: str, seconds: float, at_a_time: int) -> None:
        sums = self._pools[pool]
        sums.task_seconds += seconds
        sums.worker_tasks = max(sums.worker_tasks, at_a_time)

    def note_memory(self, job_id: str, node: int, worker: object, peak: int) -> None:
        if job := self._running.get(job_id):
            peaks = self._peaks.setdefault(job_id, {}).setdefault(node, {})
            peaks[worker] = max(peak, peaks.get(worker, 0))
            sums = self._pools[job.array.pool]
            sums.worker_memory = max(sums.worker_memory, peak)
            sums.add_memory(sum(peaks.values()), job.array.memory)

    def core_hours(self, now: float) -> float:
        return sum(each.core_seconds for each in self.sums(now).values()) / 3600

    def cores_running(self) -> int:
        return sum(job.size.cores for job in self._running.values())

    def sums(self, now: float) -> defaultdict[str, Sums]:
        """By pool, with the jobs and tasks that run now."""
        pools = defaultdict(Sums, {name: replace(sums) for name, sums in self._pools.items()})
        for job in self._running.values():
            pools[job.array.pool].add_run(job, now)
        for name, seconds in self.tasks.values():
            pools[name].task_seconds += seconds
        return pools


def total(pools: Iterable[Sums]) -> Sums:
    whole = Sums()
    for each in pools:
        for name in ("jobs", "endings", "core_seconds", "gpu_seconds", "task_seconds", "started",
                     "waited"):  # fmt: skip
            setattr(whole, name, getattr(whole, name) + getattr(each, name))
        whole.longest_wait = max(whole.longest_wait, each.longest_wait)
        whole.add_memory(each.peak_memory, each.memory)
    return whole


def figures(sums: Sums) -> dict[str, Any]:
    """As users get them."""
    return {
        "core_hours": sums.core_seconds / 3600,
        "gpu_hours": sums.gpu_seconds / 3600,
        # A task that has seceded counts, though it holds no core.
        "busy": min(1.0, sums.task_seconds / sums.core_seconds) if sums.core_seconds else 0.0,
        "peak_memory": sums.peak_memory,
        "memory": sums.memory,
        "mean_queue_wait": sums.waited / (sums.started or 1),
        "longest_queue_wait": sums.longest_wait,
        "jobs": sums.jobs,
        "endings": dict(sums.endings),
    }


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
