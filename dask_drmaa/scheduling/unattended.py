"""Warn of a task that fails with no client to raise in, such as one of ``fire_and_forget``."""

from typing import Any

from distributed import Scheduler, SchedulerPlugin

from ..state.events import EventStream
from . import news


class UnattendedFailures(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish != "erred" or start != "processing":
            return
        task = self._scheduler.tasks.get(key)
        if task and not (news.people(self._scheduler) and (task.who_wants or task.dependents)):
            error = task.exception_text or "its worker has died."
            self._events.warn(
                f"The task {key!r} has failed, and no client is waiting for it: {error:.500}",
                topic=("unattended", task.prefix.name, error.partition("(")[0]),
            )
