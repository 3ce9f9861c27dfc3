"""Find more time for tasks that read ``time_left()``, save their state and raise ``Reschedule``."""

import asyncio
import math
from typing import Any
from weakref import WeakKeyDictionary

from distributed import SchedulerPlugin
from distributed.scheduler import TaskState

from ..dask_ext import tasks
from ..dask_ext.reports import RESCHEDULED
from ..dask_ext.scheduler import Scheduler, run_soon
from ..state.events import EventStream
from ..utils import annotations
from ..utils.backoff import Backoff
from .placement import Placement

#: A run that is shorter than this has probably done no work.
_FUTILE_SECONDS = 1
#: After this many such runs in a row, the task brings a warning, and no more fresh jobs.
FUTILE_RUNS = 100
#: The pauses before its further runs.
_BACKOFF = Backoff(0.01, longest=60, factor=1.1)


class Checkpoints(SchedulerPlugin):
    """Sends such a task to a job with twice as much time left, or slows it if nothing helps."""

    def __init__(self, scheduler: Scheduler, events: EventStream, rules: Placement) -> None:
        self._scheduler, self._events, self._rules = scheduler, events, rules
        self._futile_runs: WeakKeyDictionary[TaskState, int] = WeakKeyDictionary()

    def log_event(self, topic: str, msg: Any) -> None:
        task = self._scheduler.tasks.get(msg["key"]) if topic == RESCHEDULED else None
        if not (task and (worker := task.processing_on)):
            return
        is_futile = msg["seconds"] < _FUTILE_SECONDS
        count = self._futile_runs[task] = self._futile_runs.get(task, 0) + 1 if is_futile else 0
        if count >= FUTILE_RUNS:
            self._events.warn(
                f"The task {task.key!r} keeps raising Reschedule as soon as it starts, so its "
                "starts are slowed down. If it waits for more time_left(), raise walltime= or "
                "task_timeout=."
            )
            self._rules.hold([task])
            run_soon(
                self._scheduler, self._release, task, _BACKOFF.pause_number(count - FUTILE_RUNS)
            )
        elif msg["by_walltime"] and not self._rules.is_fresh(worker):
            seconds = math.ceil(max(self._rules.time_left(worker), 0))
            tasks.annotate(task, annotations.NEEDS_SECONDS, 2 * seconds + 1)

    async def _release(self, task: TaskState, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._rules.release([task])
