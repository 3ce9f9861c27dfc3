"""Say why a worker died: in a warning, in its job's record, and to whoever waits for its task."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState
from distributed.versions import get_versions

from .. import causes
from ..batch.jobs import State
from ..node import reports
from ..state.cluster import ClusterState
from ..state.jobs import Job
from . import tasks
from .cancellations import Cancellations, Held
from .presence import host_of, job_of

#: For a nanny or the batch system to tell the cause. Until then the task's error is held back.
_CAUSE_SECONDS = 15
_OUT_OF_MEMORY = "worker-restart-memory"  # an event of Dask's own nanny
_SILENT = (
    "It sent no heartbeat for Dask's distributed.scheduler.worker-ttl, as when a task holds "
    "Python's lock. Raise that setting."
)


#: Finds the log of a job's worker.
LogOf = Callable[[Job, WorkerState], Awaitable[str]]


@functools.cache
def versions() -> dict[str, str]:
    return causes.versions(get_versions()["packages"])


def other_versions(worker: WorkerState) -> str:
    return causes.other_versions(causes.versions(worker.versions.get("packages", {})), versions())


@dataclass
class _Life:
    """Of a worker in trouble. The cause of its death may come before or after its removal."""

    worker: WorkerState
    job: Job
    cause: str = ""


class Deaths(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler, state: ClusterState, log_of: LogOf) -> None:
        self._scheduler, self._state, self._log_of = scheduler, state, log_of
        self._lives: dict[WorkerState, _Life] = {}
        self._cancellations = Cancellations(scheduler)
        self._remove = scheduler.remove_worker
        self._soon = scheduler._ongoing_background_tasks.call_soon
        scheduler.remove_worker = self._remove_worker  # type: ignore[method-assign]

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if difference := other_versions(scheduler.workers[worker]):
            self._state.events.warn(f"Tasks may fail on some workers. {difference}")

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == reports.DIED:
            for life in self._find(lambda worker: worker.extra.get("mark") == msg["mark"]):
                self._died(life, msg["cause"])
        elif topic == _OUT_OF_MEMORY:
            for life in self._find(lambda worker: worker.address == msg["worker"]):
                self._died(life, _out_of_memory(life.worker))
        elif topic == reports.SPILL_FAILED:
            worker = self._scheduler.workers.get(msg["worker"])
            if worker and (job := job_of(worker, self._state)):
                worker.extra["spill_error"] = msg["cause"]
                self._tell(job, worker, "keeps all its data in memory", msg["cause"])
        elif topic == "scheduler" and msg.get("action") == "worker-ttl-timed-out":
            for life in self._find(lambda worker: worker.address in msg["workers"]):
                self._died(life, _SILENT)

    def _find(self, matches: Callable[[WorkerState], bool]) -> list[_Life]:
        """Among workers that are connected, or have lately gone."""
        workers = {*self._scheduler.workers.values(), *self._lives}
        return [life for each in filter(matches, workers) if (life := self._life(each))]

    def _life(self, worker: WorkerState) -> _Life | None:
        if worker not in self._lives and (job := job_of(worker, self._state)):
            self._lives[worker] = _Life(worker, job)
            asyncio.get_running_loop().call_later(4 * _CAUSE_SECONDS, self._lives.pop, worker)
        return self._lives.get(worker)

    def _died(self, life: _Life, cause: str) -> None:
        """The first report knows best. A nanny's last one tells only how the process ended."""
        if not life.cause:
            life.cause = cause
            self._tell(life.job, life.worker, "has died", cause)

    def _tell(self, job: Job, worker: WorkerState, what: str, cause: str) -> None:
        self._state.note_fault(job, f"A worker {what}. {cause}")

        async def warn() -> None:
            text = f"A worker of job {job.job_id} on {host_of(worker)} {what}. {cause}"
            log = await self._log_of(job, worker)
            self._state.events.warn(f"{text} Its log is {log}", topic=(job.array.pool, cause))

        if not self._state.closed:
            self._soon(warn)

    async def _remove_worker(self, address: str, *, expected: bool = False, **others: Any) -> Any:
        """Dask would now fail the tasks that have had their last try, before the cause is known."""
        worker = self._scheduler.workers.get(address)
        if expected or self._state.closed or not (life := worker and self._life(worker)):
            return await self._remove(address, expected=expected, **others)
        for task in life.worker.processing:
            if task.suspicious >= self._scheduler.allowed_failures:
                restore = tasks.restrict(task, [tasks.NOWHERE])
                self._soon(self._fail_with_cause, task, life, restore, task.suspicious + 1)
                task.suspicious = self._scheduler.allowed_failures - 1
        with self._cancellations.holding() as held:
            answer = await self._remove(address, **others)
        if held:
            self._soon(self._cancel_with_cause, held, life)
        return answer

    async def _fail_with_cause(
        self, task: TaskState, life: _Life, restore: Callable[[], None], tries: int
    ) -> None:
        story = await self._story(life)
        text = f"{tries} worker(s) died while running the task {task.key!r}.\nThe last {story}"
        restore()
        tasks.fail(self._scheduler, task, tasks.killed_worker(task, life.worker, tries, text))

    async def _cancel_with_cause(self, held: Held, life: _Life) -> None:
        story = await self._story(life)
        self._cancellations.send(held, f"The only worker that had the data has died. It {story}")

    async def _story(self, life: _Life) -> str:
        """Where and why it died, as soon as that is known."""
        job, deadline = life.job, monotonic() + _CAUSE_SECONDS
        while not (life.cause or job.state is State.ENDED) and monotonic() < deadline:
            await asyncio.sleep(0.05)
        lines = [
            f"was in job {job.job_id} on {host_of(life.worker)}. {life.cause or _end_of_job(life)}",
            other_versions(life.worker),
            f"Its log is {await self._log_of(job, life.worker)}",
        ]
        return "\n".join(filter(None, lines))


def _out_of_memory(worker: WorkerState) -> str:
    if spill_error := worker.extra.get("spill_error"):
        return f"It ran out of memory, because it could not move data to disk. {spill_error}"
    return causes.out_of_memory(worker.memory_limit)


def _end_of_job(life: _Life) -> str:
    """For a worker that had no nanny, or died together with it."""
    job, status = life.job, life.job.exit_status
    if not job.reason:
        return "It closed its connection, and gave no reason."
    ending = f"The whole job went: {'; '.join(filter(None, [job.reason, job.detail]))}."
    if "OUT_OF_MEMORY" in job.detail:  # Slurm's word
        return f"{ending} {_out_of_memory(life.worker)}"
    return f"{ending} {causes.exited(status, life.worker.memory_limit)}" if status else ending
