"""Know which results have a record in the store, and for how long each record is needed.

A record normally goes when Dask releases its result. But Dask releases a task's inputs as soon as
the task ends, and if that task's own result were then lost, all its inputs would be computed again.
So a released result's record is **retained** until everything that was made from it is stored too,
and for as long as a task that needs it has failed.
"""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

import distributed
from distributed import SchedulerPlugin
from distributed.scheduler import TaskState

from ...dask_ext.removal import give_up_results
from ...dask_ext.scheduler import Scheduler
from ...dask_ext.store_scheduler import is_only_in_store
from ...state.events import EventStream
from ...store.index import Index
from ...store.records import Location
from ...utils import units

_IN_NEED = ("memory", "erred")


class Catalog(SchedulerPlugin):
    """The store's index, kept in step with the scheduler's tasks.

    Records belong to task objects and not to keys. A key that is forgotten and submitted again has
    a new task object, and so cannot find the old result.
    """

    def __init__(
        self, scheduler: Scheduler, events: EventStream, directory: str, max_store: int
    ) -> None:
        self._scheduler, self._events, self.max_store = scheduler, events, max_store
        self.index: Index[TaskState] = Index(directory, max_store)
        #: False while the directory gives the scheduler errors or no answer.
        self.is_readable = True
        #: The free bytes for which a result waits, and which compaction could provide.
        self.space_needed = 0
        #: Results that cannot be pickled, or whose records could not be unpickled.
        self.unstorable: set[TaskState] = set()
        #: The seconds that it would take to compute each result in memory again.
        self.costs: dict[TaskState, float] = {}
        #: For each retained record: a result that was made from it and is not stored, once known.
        self._retained: dict[TaskState, TaskState | None] = {}
        #: For a detached cluster: returns when its journal has all changes to the index so far.
        self.flush_journal: Callable[[], Awaitable[object]] | None = None

    def has_record(self, task: TaskState) -> bool:
        return task in self.index.locations

    def is_safe(self, task: TaskState) -> bool:
        """Return whether a result would outlive its workers."""
        return self.is_readable and task in self.index.locations

    def drop(self, task: TaskState) -> None:
        """Make garbage of a result's record, if it has one."""
        self.index.remove(task)
        self._retained.pop(task, None)

    def adopt(self, records: dict[TaskState, Location], file_sizes: dict[str, int]) -> None:
        """Take over an earlier scheduler's files, and the records of tasks that are released."""
        for path, size in file_sizes.items():
            self.index.adopt(path, size)
        for task, location in records.items():
            self.index.add(task, location)
            self._retained[task] = None

    # Following the scheduler

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if start == "memory":
            task = self._scheduler.tasks[key]
            self.costs.pop(task, None)
            # A result that is released while it is wanted is meant to be computed again.
            is_wanted = task.who_wants or task.waiters
            if finish == "released" and task.dependents and not is_wanted and self.has_record(task):
                self._retained[task] = None
            else:
                self.drop(task)
        elif self._retained and start == "released":
            task = self._scheduler.tasks[key]
            if finish == "memory":  # it was needed again, and has come from its record
                self._retained.pop(task, None)
            else:
                self.drop(task)
        if finish == "forgotten" and self.unstorable:
            self.unstorable.discard(self._scheduler.tasks[key])

    def update_graph(
        self, scheduler: distributed.Scheduler, *, tasks: Collection[Any], **_: Any
    ) -> None:
        """Let a released task that the user submits again run again, as it would without us."""
        if self._retained:
            for task in self._retained.keys() & map(scheduler.tasks.get, tasks):
                self.drop(task)

    def before_retry(self, tasks: Collection[TaskState]) -> None:
        """Let the released inputs of retried tasks run again too. The user may have fixed one."""
        if not self._retained:
            return
        seen, stack = set(tasks), list(tasks)
        while stack:
            for source in stack.pop().dependencies - seen:
                if source.state != "memory":
                    self.drop(source)
                    seen.add(source)
                    stack.append(source)

    # Retained records

    def review_retained(self) -> list[TaskState]:
        """Drop the retained records that have done their job.

        Returns the results that are worth storing because that would free a larger record.
        """
        worth_storing, dead_ends = [], set[TaskState]()
        for task, descendant in list(self._retained.items()):
            if descendant and descendant.state in _IN_NEED and not self.has_record(descendant):
                continue
            descendant = self._retained[task] = self._find_unstored_descendant(task, dead_ends)
            if descendant is None:
                self.drop(task)
            elif descendant.get_nbytes() <= max(self.index.locations[task].size, units.MiB):
                worth_storing.append(descendant)
        return worth_storing

    def drop_retained(self) -> None:
        for task in list(self._retained):
            self.drop(task)

    def _find_unstored_descendant(
        self, task: TaskState, dead_ends: set[TaskState]
    ) -> TaskState | None:
        """Return a result whose loss, or a failed task whose retry, would need this task again.

        ``dead_ends`` collects the tasks that are known to lead to no such result.
        """
        seen, stack = set(), list(task.dependents)
        while stack:
            descendant = stack.pop()
            if descendant in seen or descendant in dead_ends or self.has_record(descendant):
                continue
            if descendant.state in _IN_NEED:
                return descendant
            seen.add(descendant)
            stack += descendant.dependents if descendant.state == "released" else ()
        dead_ends |= seen
        return None

    # Trouble

    def lose(self, records: dict[TaskState, Location], why: str) -> None:
        """Give up these records. Dask computes again the results that no worker has."""
        current = [task for task in records if self.index.locations.get(task) == records[task]]
        for task in current:
            self.drop(task)
        lost = [task for task in current if is_only_in_store(self._scheduler, task)]
        give_up_results(self._scheduler, lost, f"The store had the only copy of the data: {why}")

    def warn(self, trouble: str) -> None:
        """Warn of trouble with the directory. All its signs together bring one warning."""
        self._events.warn(
            f"The store in {self.index.directory} {trouble}. Results that it cannot keep are only "
            "in the workers' memory, and are computed again if they are lost. Scattered data "
            "cannot be computed again. Another place can be given in store_directory=.",
            topic="store",
        )

    def warn_full(self) -> None:
        if self.index.limit < self.max_store:
            self.warn("may take no more of its file system, which is nearly full")
        else:
            self._events.warn(
                f"Some results do not fit in the store, whose max_store is "
                f"{units.short_size(self.max_store)}. They are only in the workers' "
                "memory, so jobs stay to hold them. Release futures that you no longer need, or "
                "raise max_store=."
            )
