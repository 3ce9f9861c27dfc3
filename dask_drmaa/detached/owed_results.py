"""Get the results of owed work into the store, and keep the data that it is computed from."""

from collections.abc import Collection
from time import monotonic

from distributed.scheduler import TaskState

from ..control.interface import TaskCounts
from ..control.results import ResultStore
from ..dask_ext import owed
from ..dask_ext.scheduler import Scheduler
from ..dask_ext.tasks import can_compute
from ..errors import BatchSystemError

#: The pseudo-client that keeps scattered data for as long as owed work may need it again.
KEPT_INPUTS = "drmaa-kept-inputs"
#: The result of a task that is quicker than this may wait that long to be stored. Storing it at
#: once would add a tenth to what the task costs.
_TINY_SECONDS, _LONGEST_UNSTORED = 0.005, 60
#: How long a scheduler that is ending waits for its workers to store their results.
_STORING_SECONDS = 5


class OwedResults:
    """Asks the store for more than it keeps by itself, so that a kill repeats little."""

    def __init__(self, scheduler: Scheduler, store: ResultStore) -> None:
        self._scheduler, self._store = scheduler, store
        #: Data that nothing could compute again, and that no confirmation has waited for yet.
        self._irreplaceable: set[TaskState] = set()
        #: The owed results of tiny tasks, and the monotonic time by which they are to be stored.
        self._tiny: list[TaskState] = []
        self._tiny_due = 0.0

    def note_finished(self, task: TaskState, seconds: float) -> None:
        """Store the result of an owed task that has run for this long."""
        if seconds >= _TINY_SECONDS:
            self._store.save([task])
        else:
            self._tiny.append(task)

    def store_tiny_results(self, counts: TaskCounts) -> None:
        """Store the results of tiny tasks, unless that would take time from running tasks."""
        if not (self._tiny and counts.running) or monotonic() >= self._tiny_due:
            self._store.save(self._tiny)
            self._tiny, self._tiny_due = [], monotonic() + _LONGEST_UNSTORED

    async def store_now(self, tasks: Collection[TaskState]) -> None:
        """Have the workers store what they have of these tasks, and wait a moment for that."""
        workers = self._scheduler.workers.values()
        results = [task for worker in workers for task in worker.has_what if task in tasks]
        self._store.save(results)
        await self._store.wait(results, _STORING_SECONDS)

    def are_stored(self) -> bool:
        """Return whether the store has every published result."""
        published = owed.published_tasks(self._scheduler)
        return all(task.state != "memory" or self._store.is_safe(task) for task in published)

    # Data that nothing could compute again

    def keep_if_irreplaceable(self, task: TaskState) -> None:
        """Keep such data until the work that needs it is done and stored.

        Dask would drop it as soon as its tasks have run, when their results may not be on disk.
        """
        if task.state != "memory" or can_compute(task) or not self._store.is_on:
            return
        if task not in owed.wanted_by(self._scheduler, KEPT_INPUTS):
            self._irreplaceable.add(task)
            self._store.save([task])
            if task.dependents:
                self._scheduler.client_desires_keys([task.key], KEPT_INPUTS)

    def release_inputs(self, may_run_more: bool) -> None:
        """Let go of the data that no task needs, and of all once the work is done and stored."""
        self._irreplaceable = {task for task in self._irreplaceable if task.who_has}
        if kept := owed.wanted_by(self._scheduler, KEPT_INPUTS):
            is_over = not may_run_more and self.are_stored()
            if unused := [task.key for task in kept if is_over or not task.dependents]:
                self._scheduler.client_releases_keys(unused, KEPT_INPUTS)

    async def wait_for_irreplaceable(self) -> bool:
        """Wait until such data is stored, or raise. Return whether there was any to wait for."""
        unstored = [task for task in self._irreplaceable if not self._store.has_record(task)]
        self._irreplaceable.clear()
        await self._store.wait(unstored)
        if lacking := [it for it in unstored if it.who_has and not self._store.has_record(it)]:
            raise BatchSystemError(
                "The work has been accepted, but would not survive its scheduler: the store has "
                f"not taken the data {lacking[0].key!r}, which cannot be computed again. See the "
                "warning about the store, and max_store=."
            )
        return bool(unstored)
