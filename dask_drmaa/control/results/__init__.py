"""Keep the cluster's results on disk, so that they outlive the jobs that have computed them.

``catalog`` knows what is stored, ``saving`` has workers write, ``loading`` reads for clients, and
``upkeep`` looks after the files. The rest of the controller uses ``ResultStore``.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from time import monotonic
from typing import Any

from distributed import Status
from distributed.scheduler import TaskState, WorkerState

from ...dask_ext import shuffles
from ...dask_ext.retirement import drop_copies
from ...dask_ext.scheduler import Scheduler, is_working
from ...state.cluster import ClusterState
from ...utils.periodic import PeriodicTask
from ..deaths import spill_failure
from .catalog import Catalog
from .loading import Loader
from .saving import Saver
from .upkeep import Upkeep

#: How long ``scatter``, or a task that may crash, waits for data to be stored.
_WAIT_SECONDS = 2
_COSTLY_SECONDS_AT_RISK = 0.05


class ResultStore:
    """A cluster's store. With a ``max_store`` of 0 it keeps nothing, and touches no file."""

    def __init__(
        self,
        scheduler: Scheduler,
        state: ClusterState,
        directory: str,
        max_store: int,
        create_directory: Callable[[], None],
    ) -> None:
        self._scheduler, self._meter = scheduler, state.meter
        self._catalog = catalog = Catalog(scheduler, state.events, directory, max_store)
        self._saver = saver = Saver(scheduler, catalog)
        self._upkeep = Upkeep(catalog, saver, create_directory)
        self.is_on = max_store > 0
        self._checking: PeriodicTask | None = None
        scheduler.add_plugin(catalog, name="drmaa-catalog")
        scheduler.add_plugin(saver, name="drmaa-saver")
        self.has_record, self.is_safe = catalog.has_record, catalog.is_safe
        self.before_retry, self.adopt, self.index = (
            catalog.before_retry,
            catalog.adopt,
            catalog.index,
        )
        self.wait = saver.wait
        self.save, self.is_saving, self.size = saver.save, saver.is_saving, saver.size
        self.scattered, self.read = saver.scattered, Loader(scheduler, catalog, saver).read

    def start_loops(self) -> list[PeriodicTask]:
        if not self.is_on:
            return []
        self._checking = PeriodicTask(self._upkeep.check, 5)
        self._checking.wake()
        return [
            self._checking,
            PeriodicTask(self._review, 0.5),
            PeriodicTask(self._upkeep.compact, 1),
        ]

    async def _review(self) -> None:
        await self._saver.review()
        self._free_memory()
        self._meter.note_store(len(self._catalog.index.locations), self._catalog.index.written)

    def _free_memory(self) -> None:
        """Make workers that are out of memory drop the stored results that no task waits for."""
        for worker in self._scheduler.workers.values():
            if worker.status == Status.paused or spill_failure(worker):
                spare = [
                    task for task in worker.has_what if self.is_safe(task) and not task.waiters
                ]
                if spare:
                    drop_copies(self._scheduler, worker, spare)

    async def check(self) -> None:
        """Return when the files have been seen to be there, or the store has stopped counting."""
        asked_at, catalog = monotonic(), self._catalog
        while self._checking and catalog.index.locations and catalog.is_readable:
            if self._upkeep.checked_at >= asked_at:
                return
            self._checking.wake()
            await asyncio.sleep(0.01)

    async def wait_for_scattered(self, keys: Collection[Any]) -> None:
        tasks = filter(None, map(self._scheduler.tasks.get, keys))
        await self._saver.wait(list(tasks), _WAIT_SECONDS)

    async def save_soon(self, results: Iterable[TaskState]) -> None:
        """Store those of these results that are quick to write, and wait a moment for that."""
        self.save(unsafe := list(results), worth=_WAIT_SECONDS)
        await self._saver.wait(unsafe, _WAIT_SECONDS)

    def lower_cost_threshold(self) -> None:
        """Store cheaper results from now on, as when tasks kill workers or nobody is watching."""
        self._saver.costly_seconds = _COSTLY_SECONDS_AT_RISK

    def follow(
        self, on_change: Callable[[TaskState], object], flush: Callable[[], Awaitable[object]]
    ) -> None:
        """Tell a journal of each record that comes or goes, and let it write before files go."""
        self.index.on_change, self._catalog.flush_journal = on_change, flush

    def compute_again(self, task: TaskState) -> None:
        """Compute again a result whose record cannot be unpickled, and keep it in memory."""
        self._catalog.unstorable.add(task)
        self._catalog.lose({task: self._catalog.index.locations[task]}, "it cannot be unpickled")

    def at_risk(self, workers: Iterable[WorkerState]) -> set[TaskState]:
        """Return these leaving workers' results that are neither stored nor on a staying worker.

        Actors and the bookkeeping of shuffles do not count, since nothing can save them.
        """
        running = self._scheduler.running
        return {
            task
            for worker in workers
            for task in worker.has_what
            if not self.is_safe(task)
            and running.isdisjoint(task.who_has or ())
            and not (task.actor or shuffles.is_bookkeeping(task))
        }

    def storable_bytes(self) -> dict[WorkerState, float]:
        """Return for each worker the bytes of its results that are stored, or could be.

        No job has to stay for those. If not all fit, each worker gets its share of the space,
        and a warning says why the jobs of an idle cluster stay.
        """
        catalog, saver = self._catalog, self._saver
        workers = self._scheduler.workers.values()
        if not self.is_on:
            return dict.fromkeys(workers, 0)
        room = max(0, catalog.index.capacity - catalog.index.live)
        has_trouble = catalog.unstorable or saver.sizes or not all(map(saver.can_write, workers))
        if not has_trouble and sum(it.nbytes for it in workers) <= room:  # no need to count
            return {worker: worker.nbytes for worker in workers}

        stored = dict.fromkeys(workers, 0)
        writable = dict.fromkeys(workers, 0)
        needed, is_any_too_large = 0, False
        for worker in workers:
            can_write = saver.can_write(worker)
            for task in worker.has_what:
                if self.is_safe(task):
                    stored[worker] += task.get_nbytes()
                elif saver.size(task) > room:
                    is_any_too_large = True
                elif can_write and task not in catalog.unstorable:
                    writable[worker] += task.get_nbytes()
                    needed += saver.size(task)
        if (needed > room or is_any_too_large) and not is_working(self._scheduler):
            catalog.warn_full()
        share = 1 if needed <= room else room / needed
        return {worker: stored[worker] + share * writable[worker] for worker in workers}
