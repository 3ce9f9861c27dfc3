"""Report trouble with the user's tasks: edited modules, unseen failures and unmovable results."""

import asyncio
from functools import partial
from typing import Any

import distributed
from distributed import SchedulerPlugin

from ..dask_ext import tasks
from ..dask_ext.scheduler import Scheduler, user_clients
from ..dask_ext.store_scheduler import is_only_in_store
from ..dask_ext.worker import IMPORTED, UNMOVABLE
from ..errors import BatchSystemError
from ..state.events import EventStream
from ..utils import modules
from .results import ResultStore


class EditedModules(SchedulerPlugin):
    """Warns when a file that workers have imported changes, so new workers would run other code."""

    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        #: By path: a digest of each version that workers have run since the last fresh start.
        self._imported: dict[str, set[str]] = {}
        self._edited: set[str] = set()

    def log_event(self, topic: str, msg: Any) -> None:
        for path, digest in msg["files"] if topic == IMPORTED else ():
            if digest:
                self._imported.setdefault(path, set()).add(digest)

    def restart(self, scheduler: distributed.Scheduler) -> None:
        self._imported, self._edited = {}, set()

    async def run(self) -> None:
        """Compare the imported files with what is on disk now."""
        if not (self._scheduler.workers or self._scheduler.tasks):
            self.restart(self._scheduler)
        paths = list(self._imported)
        digests = await asyncio.to_thread(list, map(modules.digest, paths)) if paths else []
        self._edited = {
            path
            for path, digest in zip(paths, digests, strict=True)
            if len(self._imported.get(path, set()) | {digest} - {None}) > 1
        }
        for path in sorted(self._edited):
            self._events.warn(
                f"{path} has changed since workers imported it. They keep the old code, and "
                "workers that start later get the new, so one computation can give two "
                "answers. Call client.restart(), which drops all results.",
                condition=partial(self._is_edited, path),
            )

    def _is_edited(self, path: str) -> bool:
        return path in self._edited


class UnattendedFailures(SchedulerPlugin):
    """Warns of a task that fails with no client to raise in, as one of ``fire_and_forget``."""

    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish != "erred" or start != "processing":
            return
        task = self._scheduler.tasks.get(key)
        if task and not (user_clients(self._scheduler) and (task.who_wants or task.dependents)):
            error = task.exception_text or "its worker has died."
            self._events.warn(
                f"The task {key!r} has failed, and no client is waiting for it: {error:.500}",
                topic=("unattended", task.prefix.name, error.partition("(")[0]),
            )


class UnmovableResults(SchedulerPlugin):
    """Deals with results that a worker needs and cannot unpickle. Dask would wait for ever."""

    def __init__(self, scheduler: Scheduler, store: ResultStore) -> None:
        self._scheduler, self._store = scheduler, store

    def log_event(self, topic: str, msg: Any) -> None:
        scheduler = self._scheduler
        if topic != UNMOVABLE or not (worker := scheduler.workers.get(msg["worker"])):
            return
        for result in filter(None, map(scheduler.tasks.get, msg["keys"])):
            is_stored = is_only_in_store(scheduler, result)
            if is_stored and result.run_spec and not result.has_lost_dependencies:
                self._store.compute_again(result)
            # A result of a leaving worker is computed again when that has gone.
            elif is_stored or not scheduler.running.isdisjoint(result.who_has or ()):
                for task in worker.processing.intersection(result.waiters or ()):
                    text = (
                        f"The task {task.key!r} needs the result {result.key!r}, which cannot be "
                        f"sent to its worker: {msg['error']}\nReturn a value that can be pickled, "
                        "or keep both tasks on one worker with workers=."
                    )
                    tasks.fail(scheduler, task, BatchSystemError(text))
