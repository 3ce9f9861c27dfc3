"""Let the controller keep a task off some workers, on each of the paths by which Dask picks one."""

from collections.abc import Set
from typing import Any, Protocol

from dask.typing import Key
from distributed.scheduler import RecsMsgs, TaskState, WorkerState

from ..utils import annotations
from .hooks import Hooks
from .store_scheduler import StoreScheduler


class Rules(Protocol):
    """What the scheduler asks about a task that is ready to run."""

    def unfit_workers(self, task: TaskState) -> Set[WorkerState]: ...

    def may_queue(self, task: TaskState) -> bool:
        """Return whether the task may wait in Dask's queue, where it holds up those behind it."""

    def seconds_needed(self, task: TaskState, worker: WorkerState) -> float:
        """Return how much time the worker's job must have left when the task starts."""


class PlacingScheduler(StoreScheduler):
    """The overrides that apply the ``Rules``."""

    # The user's own scheduler class shares these names, hence the prefix.
    drmaa_hooks: Hooks
    drmaa_rules: Rules

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        #: Workers with free threads that Dask has been told are full, for a task they cannot take.
        self._set_aside: set[WorkerState] = set()
        super().__init__(*arguments, **keywords)

    def is_rootish(self, ts: TaskState) -> bool:
        return super().is_rootish(ts) and self.drmaa_rules.may_queue(ts)

    def valid_workers(self, ts: TaskState) -> set[WorkerState] | None:
        valid = super().valid_workers(ts)
        if unfit := self.drmaa_rules.unfit_workers(ts):
            return (self.running if valid is None else valid) - unfit
        return valid

    def decide_worker_non_rootish(self, ts: TaskState) -> WorkerState | None:
        """Apply the rules to a task with ``allow_other_workers`` too."""
        worker, unfit = super().decide_worker_non_rootish(ts), self.drmaa_rules.unfit_workers(ts)
        if worker not in unfit:
            return worker
        return min(self.running - unfit, key=lambda it: self.worker_objective(ts, it), default=None)

    def decide_worker_rootish_queuing_disabled(self, ts: TaskState) -> WorkerState | None:
        worker = super().decide_worker_rootish_queuing_disabled(ts)
        is_unfit = worker in self.drmaa_rules.unfit_workers(ts)
        return self.decide_worker_non_rootish(ts) if is_unfit else worker

    def _place_ready_task(self, key: Key, stimulus_id: str) -> RecsMsgs:
        self.drmaa_hooks.before_placing(task := self.tasks[key])
        if self.drmaa_rules.unfit_workers(task) and self.is_rootish(task):
            self._set_aside_unfit(task)
        return self._transition_waiting_processing(key, stimulus_id)

    def _place_queued_task(self, key: Key, stimulus_id: str) -> RecsMsgs:
        self._set_aside_unfit(self.tasks[key])
        return self._transition_queued_processing(key, stimulus_id)

    def _set_aside_unfit(self, task: TaskState) -> None:
        """Hide workers from Dask's queue, which picks a worker without looking at the task."""
        if unfit := self.idle_task_count & self.drmaa_rules.unfit_workers(task):
            self.idle_task_count -= unfit
            self._set_aside |= unfit

    def _task_to_msg(self, ts: TaskState, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        message = super()._task_to_msg(ts, *arguments, **keywords)
        if seconds := ts.processing_on and self.drmaa_rules.seconds_needed(ts, ts.processing_on):
            start_with = {annotations.START_WITH_SECONDS: seconds}
            message["annotations"] = {**message["annotations"], **start_with}
        return message

    _TRANSITIONS_TABLE = {
        **StoreScheduler._TRANSITIONS_TABLE,
        ("waiting", "processing"): _place_ready_task,
        ("queued", "processing"): _place_queued_task,
    }


def offer_queued_tasks_again(scheduler: PlacingScheduler, stimulus_id: str) -> None:
    """Bring back the workers that were set aside, since other tasks may head the queue by now."""
    workers, scheduler._set_aside = scheduler._set_aside, set()
    for worker in workers & scheduler.running:
        scheduler.check_idle_saturated(worker)
    if workers:
        scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)


def offer_unrunnable_tasks(
    scheduler: PlacingScheduler, worker: WorkerState, stimulus_id: str
) -> None:
    """Give a worker the waiting tasks that it has become able to run."""
    if worker in scheduler.running:
        runnable = scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
        scheduler.transitions(runnable, stimulus_id)
