"""Add up what jobs have cost and how well they were used, and advise on better requests.

An ended job is kept only in the totals of its pool, so memory does not grow with the job count.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .. import causes
from ..backends.jobs import Reason, Size, State
from ..utils import units
from .events import Change, Event, JobEvent
from .jobs import JobStatus
from .pool import PoolState


@dataclass
class Totals:
    """The totals over a pool's jobs. Times are in seconds, and memory is in bytes on one node."""

    #: The number of jobs that were submitted.
    jobs: int = 0
    #: The number of jobs that have ended, by reason.
    endings: Counter[str] = field(default_factory=Counter)
    #: How many of those have failed.
    failed_jobs: int = 0
    core_seconds: float = 0
    gpu_seconds: float = 0
    task_seconds: float = 0
    #: The runs of tasks that were interrupted or whose results were lost, and their time.
    repeated_tasks: int = 0
    repeated_seconds: float = 0
    #: The number of jobs that have started.
    started: int = 0
    #: The sum of their waits in the queue.
    waited: float = 0
    longest_wait: float = 0
    longest_run: float = 0
    #: The peak of the node that came closest to its requested memory.
    peak_memory: int = 0
    #: The memory that was requested for that node.
    memory: int | None = None
    #: The highest peak of any one worker.
    worker_memory: int = 0
    #: The most tasks, or threads of subprocesses, that one worker has run at a time.
    worker_tasks: int = 0
    out_of_memory: bool = False
    #: The memory of the largest large job in which a task has finished, and all such tasks' time.
    large_memory: int = 0
    large_task_seconds: float = 0
    #: Each distinct request, as its size and its memory.
    requests: set[tuple[Size, int | None]] = field(default_factory=set)

    def add_run(self, job: JobStatus, now: float, count: int = 1) -> None:
        """Add the queue wait and run time of ``count`` such jobs, if they have started."""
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
        """Keep a node's peak if it is a larger fraction of its request than any before."""
        if peak / (asked or 1) > self.peak_memory / (self.memory or 1):
            self.peak_memory, self.memory = peak, asked


class Meter:
    """Keeps the totals of each pool, from job events and from the workers' reports."""

    def __init__(self) -> None:
        self._pools: defaultdict[str, Totals] = defaultdict(Totals)
        #: The status of each job that has started and not ended, by job id.
        self._running: dict[str, JobStatus] = {}
        #: The peak memory of each worker, by job id, node number and worker name.
        self._peaks: dict[str, dict[int, dict[object, int]]] = {}
        #: For each running task, by key: its pool, and the seconds for which it has run.
        self.tasks: dict[Hashable, tuple[str, float]] = {}
        #: The number of results in the store, and the bytes of its files.
        self.stored_results = self.stored_bytes = 0

    def record(self, event: Event) -> None:
        """Update the totals from one of the cluster's events."""
        if not isinstance(event, JobEvent):
            return
        change, job_ids, job = event
        totals = self._pools[job.array.pool]
        if job.cause and job.cause.kind is causes.Kind.OUT_OF_MEMORY:
            # The worker died before it could report its peak, so take its share of the request.
            totals.out_of_memory, array = True, job.array
            totals.add_memory((array.memory or 0) * array.nodes // array.workers, array.memory)
        if change is Change.SUBMITTED:
            totals.jobs += len(job_ids)
            totals.requests.add((job.array.size, job.array.memory))
        elif change is Change.ENDED:
            totals.endings[str(job.reason or Reason.EXITED)] += len(job_ids)
            totals.failed_jobs += len(job_ids) if job.failed else 0
            totals.add_run(job, job.ended_at or 0, len(job_ids))
            for job_id in job_ids:
                self._running.pop(job_id, None)
                self._peaks.pop(job_id, None)
        elif job.started_at is not None:
            self._running.update(dict.fromkeys(job_ids, job))
        elif job.state is State.QUEUED:  # the job may have been requeued
            for job_id in job_ids:
                self._running.pop(job_id, None)

    def note_task(self, pool: str, seconds: float, at_a_time: int) -> None:
        """Add a task's run time, and note how many tasks its worker ran at a time."""
        totals = self._pools[pool]
        totals.task_seconds += seconds
        totals.worker_tasks = max(totals.worker_tasks, at_a_time)

    def note_large_task(self, pool: str, seconds: float, memory: int) -> None:
        """Note that a task has finished in a large job with that much memory."""
        totals = self._pools[pool]
        totals.large_memory = max(totals.large_memory, memory)
        totals.large_task_seconds += seconds

    def note_repeat(self, pool: str, seconds: float) -> None:
        """Count a run that would not have been needed if no job or worker had ended."""
        self._pools[pool].repeated_tasks += 1
        self._pools[pool].repeated_seconds += seconds

    def note_store(self, results: int, nbytes: int) -> None:
        self.stored_results, self.stored_bytes = results, nbytes

    def note_memory(self, job_id: str, node: int, worker: object, peak: int) -> None:
        """Note a worker's peak memory. A node's peak is taken as the sum of its workers' peaks."""
        if job := self._running.get(job_id):
            peaks = self._peaks.setdefault(job_id, {}).setdefault(node, {})
            peaks[worker] = max(peak, peaks.get(worker, 0))
            totals = self._pools[job.array.pool]
            totals.worker_memory = max(totals.worker_memory, peak)
            totals.add_memory(sum(peaks.values()), job.array.memory)

    def core_hours(self, now: float) -> float:
        """Return the core-hours that the whole cluster has used so far."""
        return sum(totals.core_seconds for totals in self.totals(now).values()) / 3600

    def failed_jobs(self) -> int:
        """Return how many jobs have failed in all pools. Any thread may call this."""
        return sum(totals.failed_jobs for totals in self._pools.copy().values())

    def cores_running(self) -> int:
        """Return the number of cores that are being charged for."""
        return sum(job.size.cores for job in self._running.values())

    def totals(self, now: float) -> defaultdict[str, Totals]:
        """Return a copy of each pool's totals that includes the jobs and tasks that still run."""
        pools = defaultdict(Totals, {name: replace(totals) for name, totals in self._pools.items()})
        for job in self._running.values():
            pools[job.array.pool].add_run(job, now)
        for name, seconds in self.tasks.values():
            pools[name].task_seconds += seconds
        return pools

    def saved(self, now: float) -> dict[str, dict[str, Any]]:
        """Return each pool's totals as built-in types, as if its jobs were stopped now."""
        pools = {}
        for name, totals in self.totals(now).items():
            stopped = Counter({str(Reason.STOPPED): totals.jobs - totals.endings.total()})
            requests = [(*size, memory) for size, memory in totals.requests]
            endings = dict(totals.endings + stopped)
            pools[name] = {**vars(totals), "endings": endings, "requests": requests}
        return pools

    def restore(self, pools: Mapping[str, Mapping[str, Any]]) -> None:
        """Go on from what ``saved`` has returned for an earlier scheduler."""
        for name, values in pools.items():
            totals = self._pools[name] = Totals(**values)
            totals.endings = Counter(values["endings"])
            totals.requests = {(Size(*size), memory) for *size, memory in values["requests"]}

    def discount_adopted(self, pool: str, jobs: int) -> None:
        """Take out jobs that an earlier scheduler has counted, and that now come as new ones."""
        self._pools[pool].jobs -= jobs
        self._pools[pool].endings -= Counter({str(Reason.STOPPED): jobs})


def combine(pools: Iterable[Totals]) -> Totals:
    """Combine the totals of several pools, as far as ``figures`` reports them."""
    whole = Totals()
    for totals in pools:
        for name in ("jobs", "endings", "core_seconds", "gpu_seconds", "task_seconds", "started",
                     "waited", "repeated_tasks", "repeated_seconds"):  # fmt: skip
            setattr(whole, name, getattr(whole, name) + getattr(totals, name))
        whole.longest_wait = max(whole.longest_wait, totals.longest_wait)
        whole.add_memory(totals.peak_memory, totals.memory)
    return whole


def figures(totals: Totals) -> dict[str, Any]:
    """Return the totals in the form that ``usage()`` and usage.json give them."""
    return {
        "core_hours": totals.core_seconds / 3600,
        "gpu_hours": totals.gpu_seconds / 3600,
        # A task that has seceded counts though it holds no core, so the ratio can exceed 1.
        "busy": min(1.0, totals.task_seconds / totals.core_seconds) if totals.core_seconds else 0.0,
        "repeated_tasks": totals.repeated_tasks,
        "repeated_core_hours": totals.repeated_seconds / 3600,
        "peak_memory": totals.peak_memory,
        "memory": totals.memory,
        "mean_queue_wait": totals.waited / (totals.started or 1),
        "longest_queue_wait": totals.longest_wait,
        "jobs": totals.jobs,
        "endings": dict(totals.endings),
    }


#: Dask spills results to disk above this fraction of a worker's memory.
_SPILL_FRACTION = 0.6
#: The least memory to advise for one worker.
_LEAST_MEMORY = 512 * units.MiB
#: A peak above this fraction of the request calls for more memory.
_TIGHT_FRACTION = 0.9
#: A job that ends within this many seconds spends much of its time starting, and only looks idle.
_SHORTEST_RUN_FOR_IDLE_ADVICE = 600


def advise(pool: PoolState, totals: Totals) -> dict[str, Any]:
    """Return better values for the job keywords whose requests were far from what was used.

    There is no advice before a task has run, or if overrides or native options have set the size of
    any job. If tasks have needed large jobs, the advice is the size of those: for all jobs if they
    did most of the work.
    """
    if totals.large_memory:
        is_usual = totals.large_task_seconds > totals.task_seconds / 2
        size = totals.large_memory * (pool.base.spec.processes if is_usual else 1)
        return {"memory" if is_usual else "max_memory": _round_memory_up(size)}
    spec, request = pool.base.spec, pool.base.spec.request
    is_as_asked = totals.requests == {(spec.booked, request.memory)}
    if not is_as_asked or not (totals.worker_tasks or totals.out_of_memory):
        return {}
    cores, memory = _advise_cores(pool, totals), _advise_memory(pool, totals)
    # A small excess is not the user's doing: dask-jobqueue's clusters round the request up.
    has_job_mem = (request.memory or 0) > (spec.memory or 0) + 2 * _LEAST_MEMORY
    advice = {
        "cores": cores,
        "job_cpu": cores if request.cores != spec.cores else None,
        "memory": memory,
        "job_mem": memory if has_job_mem else None,
        "walltime": _advise_walltime(pool, totals),
        "max_idle": _advise_max_idle(pool, totals),
    }
    return {name: value for name, value in advice.items() if value}


def _advise_cores(pool: PoolState, totals: Totals) -> int | None:
    """Return the cores that were used, if that is at most half of the request.

    There is no advice if a variable such as OMP_NUM_THREADS lets one task use several cores.
    """
    spec = pool.base.spec
    threaded = any(name.endswith("_NUM_THREADS") for name in spec.env)
    enough = totals.worker_tasks * spec.processes
    return enough if 2 * enough <= spec.request.cores and not threaded else None


def _advise_memory(pool: PoolState, totals: Totals) -> str | None:
    """Return twice the request if memory was tight, or what would do if that is half or less."""
    spec = pool.base.spec
    enough = spec.processes * max(totals.worker_memory / _SPILL_FRACTION, _LEAST_MEMORY)
    if totals.memory and (
        totals.out_of_memory or totals.peak_memory > _TIGHT_FRACTION * totals.memory
    ):
        return _round_memory_up(2 * totals.memory)
    if totals.memory and 2 * enough <= totals.memory and not totals.out_of_memory:
        return _round_memory_up(enough)
    return None


def _round_memory_up(size: float) -> str:
    """Round bytes up to 512MiB, 1GiB, 1536MiB or whole GiB, and write them as for ``memory=``."""
    halves = math.ceil(size / _LEAST_MEMORY)
    return f"{halves * 512}MiB" if halves in (1, 3) else f"{math.ceil(halves / 2)}GiB"


def _advise_walltime(pool: PoolState, totals: Totals) -> str | None:
    """Return about twice the longest run, if that is less than half of the walltime.

    A shorter job gets through the queue sooner. The time that the work needs is known only when all
    jobs have ended, and no task was interrupted.
    """
    spec = pool.base.spec
    minutes = 10 * math.ceil(2 * max(totals.longest_run, spec.task_duration or 0) / 600)
    is_known = totals.endings.total() == totals.jobs and not totals.repeated_tasks
    return f"{minutes}m" if is_known and 2 * 60 * minutes < (spec.walltime or 0) else None


def _advise_max_idle(pool: PoolState, totals: Totals) -> str | None:
    """Return a ``max_idle`` for a pool of fixed size that was busy under a tenth of the time."""
    idle = (
        totals.task_seconds < totals.core_seconds / 10
        and totals.longest_run > _SHORTEST_RUN_FOR_IDLE_ADVICE
    )
    return "5m" if idle and pool.base.spec.max_idle is None and not pool.adapts else None
