"""Explain why a worker died or could not read a task: in a warning, its job and the error."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import distributed
from distributed.scheduler import TaskState, WorkerState

from .. import causes
from ..backends.jobs import State
from ..causes import Cause, Kind
from ..config.job import JobSpec
from ..dask_ext import internals, tasks
from ..dask_ext.reports import DIED, OUT_OF_MEMORY, SPILL_FAILED, UNREADABLE
from ..dask_ext.scheduler import Scheduler, reschedule, run_soon
from ..state.cluster import ClusterState
from ..state.events import QUIET_SECONDS
from ..state.jobs import Job
from ..utils import crash_record
from . import failures
from .history import JobRecord
from .liveness import find_job, host_of, job_of

#: How long a dead worker's tasks are held back, for a nanny or the batch system to say why.
_CAUSE_SECONDS = 15
_MODULE_ADVICE = (
    "Put the module in a directory that the nodes share and that is on sys.path before jobs are "
    "submitted, install it for their Python, or send it with client.upload_file()."
)
_OLD_CODE_ADVICE = (
    "If the nodes have older code than the driver, call client.restart() or update their packages."
)


@dataclass
class Death:
    """A worker that has died. Its cause may be reported before or after Dask removes it."""

    worker: WorkerState
    job: Job
    spec: JobSpec
    cause: Cause | None = None
    #: Whether our nanny has reported the death, and what it has found the worker running.
    is_reported: bool = False
    record: crash_record.Contents | None = None

    def kind(self) -> Kind | None:
        """Return how the worker died, or None if nothing suggests that a task was the cause."""
        if self.cause:
            return self.cause.kind
        if self.job.cause == causes.OVER_MEMORY_LIMIT:
            return Kind.OUT_OF_MEMORY
        if not self.worker.nanny and self.job.exit_status:
            kind = causes.from_exit_status(self.job.exit_status).kind
            return None if kind in (Kind.KILLED, Kind.SIGKILLED) else kind  # as by a cancellation
        return None


class Deaths(distributed.SchedulerPlugin):
    """Collects the causes of workers' deaths from their nannies, Dask and the batch system."""

    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, state
        self._deaths: dict[WorkerState, Death] = {}

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        """Warn if the new worker has other versions of Python or Dask."""
        if mismatch := _version_mismatch(scheduler.workers[worker]):
            self._state.events.warn(
                f"Tasks may fail on some workers. {mismatch}",
                condition=lambda: worker in scheduler.workers,
                quiet_seconds=QUIET_SECONDS,
            )

    def log_event(self, topic: str, msg: Any) -> None:
        """Take a cause from an event of a worker, a nanny or the scheduler."""
        if topic == DIED:
            for death in self._find(lambda worker: worker.extra.get("token") == msg["token"]):
                if msg.get("out_of_memory"):
                    self._set_cause(death, _out_of_memory(death.worker))
                elif msg["cause"]:
                    self._set_cause(death, Cause.from_event(msg["cause"]))
                if "record" in msg:  # a worker's own report of its death has none
                    death.is_reported = True
                    death.record = msg["record"] and crash_record.Contents(*msg["record"])
        elif topic == OUT_OF_MEMORY:
            for death in self._find(lambda worker: worker.address == msg["worker"]):
                self._set_cause(death, _out_of_memory(death.worker))
        elif topic == SPILL_FAILED:
            worker = self._scheduler.workers.get(msg["worker"])
            if worker and (job := job_of(worker, self._state)):
                worker.extra["spill_failure"] = msg["cause"]
                cause = Cause.from_event(msg["cause"])
                self._warn(job, worker, "keeps all its data in memory", cause)
        elif topic == "scheduler" and msg.get("action") == "worker-ttl-timed-out":
            for death in self._find(lambda worker: worker.address in msg["workers"]):
                self._set_cause(death, causes.NO_HEARTBEAT)

    def _find(self, matches: Callable[[WorkerState], bool]) -> list[Death]:
        """Look among the workers that are connected or were recently lost."""
        workers = {*self._scheduler.workers.values(), *self._deaths}
        return [death for worker in filter(matches, workers) if (death := self.death_of(worker))]

    def death_of(self, worker: WorkerState) -> Death | None:
        """Return the record of a worker's death, or None if the worker is in none of our jobs."""
        found = find_job(worker, self._state)
        if worker not in self._deaths and found:
            self._deaths[worker] = Death(worker, found[1], found[0].spec)
            asyncio.get_running_loop().call_later(4 * _CAUSE_SECONDS, self._deaths.pop, worker)
        return self._deaths.get(worker)

    def _set_cause(self, death: Death, cause: Cause) -> None:
        """Keep the first cause. The nanny's report comes last, and has only the exit status."""
        if not death.cause:
            death.cause = cause
            self._warn(death.job, death.worker, "has died", cause)

    def _warn(self, job: Job, worker: WorkerState, what: str, cause: Cause) -> None:
        self._state.note_cause(job, cause.after(f"A worker {what}."))

        async def warn() -> None:
            text = f"A worker of job {job.job_id} on {host_of(worker)} {what}. {cause}"
            log = await _log_of(job, worker)
            self._state.events.warn(f"{text} Its log is {log}", topic=(job.array.pool, cause))

        if not self._state.closed:
            run_soon(self._scheduler, warn)

    async def report(self, death: Death) -> str:
        """Say where and why the worker died, as soon as that is known."""
        job, worker, deadline = death.job, death.worker, monotonic() + _CAUSE_SECONDS
        while not self._is_explained(death) and monotonic() < deadline:
            await asyncio.sleep(0.05)
        lines = [
            f"was in job {job.job_id} on {host_of(worker)}. {death.cause or _end_of_job(death)}",
            _version_mismatch(worker),
            f"Its log is {await _log_of(job, worker)}",
        ]
        return "\n".join(filter(None, lines))

    def _is_explained(self, death: Death) -> bool:
        """Return whether nothing more can be learnt. A nanny reports before it starts a worker."""
        worker = death.worker
        is_restarted = self._scheduler.aliases.get(worker.name, worker.address) != worker.address
        is_told = death.is_reported or (death.cause and not worker.nanny)
        return bool(is_told or is_restarted or death.job.state is State.ENDED)


class UnreadableTasks(distributed.SchedulerPlugin):
    """Tries a task that a worker cannot unpickle on workers that differ, and then fails it."""

    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, state
        #: For each task: the kind and host of each job that could not read it.
        self._tried: WeakKeyDictionary[TaskState, set[tuple[int, str]]] = WeakKeyDictionary()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == UNREADABLE:
            run_soon(self._scheduler, self._retry_or_fail, **msg)

    async def _retry_or_fail(self, key: Any, worker: str, error: str, lacks_module: bool) -> None:
        scheduler, reader = self._scheduler, self._scheduler.workers.get(worker)
        job = job_of(reader, self._state) if reader else None
        log = await _log_of(job, reader) if job and reader else ""
        task = scheduler.tasks.get(key)
        if not (reader and task and task.processing_on is reader):
            return
        if job:
            cause = Cause(Kind.UNREADABLE_TASK, f"A task cannot be unpickled here: {error}")
            self._state.note_cause(job, cause)
        tried = self._tried.setdefault(task, set())
        tried.add(self._kind_and_host(reader))
        if len(tried) <= scheduler.allowed_failures and (others := self._untried(task)):
            restore = tasks.restrict(task, [other.address for other in others])
            reschedule(scheduler, key, worker, "drmaa-unreadable")
            restore()
            return
        where = f"job {job.job_id} on {host_of(reader)}" if job else worker
        lines = [
            f"The task {key!r} cannot be unpickled in {where}: {error}",
            _version_mismatch(reader) or (_MODULE_ADVICE if lacks_module else _OLD_CODE_ADVICE),
            log and f"Its log is {log}",
        ]
        text, tries = "\n".join(filter(None, lines)), len(self._tried.pop(task))
        tasks.fail(scheduler, task, tasks.killed_worker(task, reader, tries, text))

    def _untried(self, task: TaskState) -> list[WorkerState]:
        """Return workers of another kind of job, which may have another Python, or else hosts."""
        tried, valid = self._tried[task], self._scheduler.valid_workers(task)
        allowed = self._scheduler.running if valid is None else valid
        untried = [worker for worker in allowed if self._kind_and_host(worker) not in tried]
        kinds = {kind for kind, _ in tried}
        return [
            worker for worker in untried if self._kind_and_host(worker)[0] not in kinds
        ] or untried

    def _kind_and_host(self, worker: WorkerState) -> tuple[int, str]:
        job = job_of(worker, self._state)
        return job.array.kind if job else 0, host_of(worker)


def spill_failure(worker: WorkerState) -> Cause | None:
    """Return why the worker cannot spill data to disk, if it has reported that."""
    event = worker.extra.get("spill_failure")
    return Cause.from_event(event) if event else None


def _out_of_memory(worker: WorkerState) -> Cause:
    return causes.out_of_memory(worker.memory_limit, spill_failure(worker))


def _version_mismatch(worker: WorkerState) -> str:
    return internals.version_mismatch(
        worker.versions.get("packages", {}), internals.installed_versions()
    )


async def _log_of(job: Job, worker: WorkerState) -> str:
    return await failures.log_of(JobRecord(job.job_id, job), worker.extra.get("job_node"))


def _end_of_job(death: Death) -> str:
    """Explain the death of a worker that had no nanny, or died together with its nanny."""
    job, status = death.job, death.job.exit_status
    if not job.reason:
        return "It closed its connection, and gave no reason."
    ending = f"The whole job ended: {'; '.join(filter(None, [job.reason, job.detail]))}."
    # Only the batch system's own verdict counts. Any other cause may be an earlier worker's.
    if job.cause == causes.OVER_MEMORY_LIMIT:
        return f"{ending} {_out_of_memory(death.worker)}"
    if status:
        return f"{ending} {causes.from_exit_status(status, death.worker.memory_limit)}"
    return ending
