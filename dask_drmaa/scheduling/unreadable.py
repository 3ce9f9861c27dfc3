"""Tasks that a worker cannot unpickle: try them on workers that differ, and then fail them."""

from typing import Any
from weakref import WeakKeyDictionary

from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from ..node import reports
from ..state.cluster import ClusterState
from . import tasks
from .deaths import LogOf, other_versions
from .presence import host_of, job_of

_STIMULUS = "drmaa-unreadable"
_MODULE_ADVICE = (
    "Put the module in a folder that the nodes share and that is on sys.path before jobs are "
    "submitted, install it for their Python, or send it with client.upload_file()."
)
_OTHER_ADVICE = (
    "If the nodes have older code than the driver, call client.restart() or update their packages."
)


class UnreadableTasks(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler, state: ClusterState, log_of: LogOf) -> None:
        self._scheduler, self._state, self._log_of = scheduler, state, log_of
        #: For each task: the kind and host of each job that could not read it.
        self._refusals: WeakKeyDictionary[TaskState, set[tuple[int, object]]] = WeakKeyDictionary()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == reports.UNREADABLE:
            self._scheduler._ongoing_background_tasks.call_soon(self._refused, **msg)

    async def _refused(self, key: Any, worker: str, error: str) -> None:
        refuser = self._scheduler.workers.get(worker)
        job = job_of(refuser, self._state) if refuser else None
        log = await self._log_of(job, refuser) if job and refuser else ""
        task = self._scheduler.tasks.get(key)
        if not (refuser and task and task.processing_on is refuser):
            return
        if job:
            self._state.note_fault(job, f"A task cannot be unpickled here: {error}")
        refusals = self._refusals.setdefault(task, set())
        refusals.add(self._place(refuser))
        if len(refusals) <= self._scheduler.allowed_failures and (others := self._untried(task)):
            restore = tasks.restrict(task, [each.address for each in others])
            self._scheduler._reschedule(key, worker, stimulus_id=_STIMULUS)
            restore()
            return
        where = f"job {job.job_id} on {host_of(refuser)}" if job else worker
        advice = _MODULE_ADVICE if error.startswith("ModuleNotFoundError") else _OTHER_ADVICE
        lines = [
            f"The task {key!r} cannot be unpickled in {where}: {error}",
            other_versions(refuser) or advice,
            log and f"Its log is {log}",
        ]
        text, tries = "\n".join(filter(None, lines)), len(self._refusals.pop(task))
        tasks.fail(self._scheduler, task, tasks.killed_worker(task, refuser, tries, text))

    def _untried(self, task: TaskState) -> list[WorkerState]:
        """Another kind of job may have another Python, and another host the folder that lacks."""
        refusals, valid = self._refusals[task], self._scheduler.valid_workers(task)
        allowed = self._scheduler.running if valid is None else valid
        untried = [each for each in allowed if self._place(each) not in refusals]
        kinds = {kind for kind, _ in refusals}
        return [each for each in untried if self._place(each)[0] not in kinds] or untried

    def _place(self, worker: WorkerState) -> tuple[int, object]:
        job = job_of(worker, self._state)
        return job.array.kind if job else 0, host_of(worker)
