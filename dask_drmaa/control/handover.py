"""Get a leaving job's results to safety, without sending any worker more than it has room for.

Each result that is not stored goes to the first of these that can take it:

1. A staying worker of the same pool that has plenty of room.
2. The store.
3. Any worker in which it fits at all, if need be after that worker has spilled to disk.
"""

import asyncio
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from time import monotonic

from distributed.scheduler import TaskState, WorkerState

from ..dask_ext import retirement
from ..dask_ext.removal import BATCH_SECONDS, WORKERS_PER_BATCH
from ..dask_ext.scheduler import Scheduler
from ..dask_ext.store_scheduler import is_only_in_store
from .results import ResultStore

#: A worker has plenty of room below this fraction of its memory, at which Dask begins to spill.
_PLENTY = 0.6
#: A result fits below this fraction. A little higher, Dask would pause the worker.
_FITS = 0.75
#: The same for a worker with next to no data of its own. A little higher, its nanny would kill it.
_FITS_ALONE = 0.9
#: A result that has not arrived is asked for again, since its recipient may have paused or gone.
_ROUND_SECONDS = 2
#: How long ``who_has`` waits for stored results to be loaded.
_LOAD_SECONDS = 30
_STIMULUS = "drmaa-hand-over"


class Recipients:
    """What all hand-overs share: the bytes on their way to each worker, and the event loop."""

    def __init__(self, scheduler: Scheduler, store: ResultStore) -> None:
        self.scheduler, self.store = scheduler, store
        self.incoming: Counter[WorkerState] = Counter()
        self._batch = asyncio.Semaphore(WORKERS_PER_BATCH)

    async def wait_for_turn(self, workers: int) -> None:
        """Let only a batch of workers be dealt with at a time, since hundreds may leave at once."""
        for _ in range(workers):
            async with self._batch:
                await asyncio.sleep(BATCH_SECONDS / workers)

    def room(self, worker: WorkerState, fraction: float) -> float:
        """Return the bytes that a worker can take before it fills that fraction of its memory."""
        limit = worker.memory_limit or 2**50
        return fraction * limit - retirement.memory_in_use(worker) - self.incoming[worker]

    async def bring_back(self, keys: Collection[object]) -> None:
        """Bring stored results into workers that have room, for a client that asks where they are.

        Such a client either wants to fetch them from there, or to run its own code beside them.
        """
        scheduler, moves, deadline = self.scheduler, _Moves(self), monotonic() + _LOAD_SECONDS
        tasks = (scheduler.tasks.get(key) for key in keys)  # type: ignore[call-overload]
        if held := [task for task in tasks if is_only_in_store(scheduler, task)]:
            try:
                # A result of a task that has needed a GPU may be loadable only beside one.
                for names, alike in groupby(sorted(held, key=_resource_names), _resource_names):
                    workers = [it for it in scheduler.running if it.resources.keys() >= set(names)]
                    moves.start(alike, workers, TaskState.get_nbytes, lambda _: _FITS)
                moves.ask()
                while moves.settle() and monotonic() < deadline:
                    await asyncio.sleep(0.05)
            finally:
                moves.clear()


class _Moves:
    """Results that are on their way to other workers."""

    def __init__(self, recipients: Recipients) -> None:
        self._recipients, self._scheduler = recipients, recipients.scheduler
        #: For each result: its recipient, and the bytes that are set aside there.
        self.under_way: dict[TaskState, tuple[WorkerState, int]] = {}

    def start(
        self,
        tasks: Iterable[TaskState],
        workers: Collection[WorkerState],
        need: Callable[[TaskState], float],
        fraction: Callable[[WorkerState], float],
        weight: float = 1,
    ) -> list[TaskState]:
        """Choose the roomiest worker for each result, and return the results that fit nowhere.

        A result fits if there is room for its ``need``. It is then taken to fill ``weight`` times
        the size that Dask has estimated.
        """
        if not (tasks := list(tasks)) or not workers:
            return tasks
        room = self._recipients.room
        heap = [(-room(worker, fraction(worker)), worker.address, worker) for worker in workers]
        heapq.heapify(heap)
        left = []
        for task in tasks:
            negative_room, address, worker = heap[0]
            if need(task) > -negative_room:
                left.append(task)
                continue
            size = math.ceil(weight * task.get_nbytes())
            heapq.heapreplace(heap, (negative_room + size, address, worker))
            self.under_way[task] = worker, size
            self._recipients.incoming[worker] += size
        return left

    def ask(self) -> None:
        """Tell the recipients to fetch their results."""
        keys = defaultdict(list)
        for task, (recipient, _) in self.under_way.items():
            keys[recipient.address].append(task.key)
        for address in keys:
            self._scheduler.request_acquire_replicas(address, keys[address], stimulus_id=_STIMULUS)

    def settle(self) -> bool:
        """Forget the moves that have ended or cannot go on, and return whether any is left."""
        for task, (recipient, _) in list(self.under_way.items()):
            is_over = not task.who_has or recipient in task.who_has
            if is_over or recipient not in self._scheduler.running:
                self._forget(task)
        return bool(self.under_way)

    def clear(self) -> None:
        for task in list(self.under_way):
            self._forget(task)

    def _forget(self, task: TaskState) -> None:
        recipient, size = self.under_way.pop(task)
        self._recipients.incoming[recipient] -= size
        if not self._recipients.incoming[recipient]:
            del self._recipients.incoming[recipient]


class HandOver:
    """The hand-over of one job's results. Call ``advance`` until nothing is at risk."""

    def __init__(self, recipients: Recipients) -> None:
        self._recipients, self._moves = recipients, _Moves(recipients)
        self._scheduler, self._store = recipients.scheduler, recipients.store
        #: The results that were at risk at the last call of ``advance``.
        self._at_risk: set[TaskState] = set()
        self._round_at = -math.inf
        #: When a result was last added, handed over or being written, or no worker was up.
        self.progress_at = -math.inf

    @property
    def is_saving(self) -> bool:
        """Whether results are being written to the store."""
        return any(map(self._store.is_saving, self._at_risk))

    @property
    def is_moving(self) -> bool:
        """Whether other workers have been asked to fetch results."""
        return bool(self._moves.under_way)

    async def advance(self, workers: Sequence[WorkerState]) -> None:
        """Find a place for each result of these workers that is at risk."""
        earlier, self._at_risk = self._at_risk, self._store.at_risk(workers)
        if self._at_risk != earlier or self.is_saving or not self._scheduler.running:
            self.progress_at = monotonic()
        self._moves.settle()
        is_due = monotonic() >= self._round_at + _ROUND_SECONDS
        if wanted := self._at_risk if is_due else self._at_risk - earlier:
            self._round_at = monotonic() if is_due else self._round_at
            await self._recipients.wait_for_turn(len(workers))
            for worker in workers:
                await self._place(
                    [task for task in worker.has_what if task in wanted], worker, earlier
                )
            self._moves.settle()
            self._moves.ask()

    async def _place(
        self, tasks: list[TaskState], sender: WorkerState, overdue: set[TaskState]
    ) -> None:
        """Start to move or store these results. For those that are ``overdue``, try both."""
        store, moves, running = self._store, self._moves, self._scheduler.running
        pool = [it for it in running if it.extra.get("pool") == sender.extra.get("pool")]
        # Dask knows the size of arrays and frames, but takes most other objects for tiny.
        weight = max(1, retirement.memory_in_use(sender) / max(1, sender.nbytes))

        left = [task for task in tasks if task not in moves.under_way]
        left = moves.start(
            left, pool, lambda task: max(2, weight) * task.get_nbytes(), lambda _: _PLENTY, weight
        )
        store.save({*left, *overdue.intersection(tasks)})
        await asyncio.sleep(0)  # the store now refuses what it has no space for

        # Another pool may lack what it takes to load these results, such as GPUs.
        others = running.intersection(pool) or running
        left = [task for task in left if task.who_has and not store.is_safe(task)]
        left = [task for task in left if task in overdue or not store.is_saving(task)]
        left = moves.start(left, others, self._peak_size, _fraction_that_fits, weight)
        if others and (stuck := [task for task in left if not store.is_saving(task)]):
            self._make_room(others, min(map(self._peak_size, stuck)))

    def _peak_size(self, task: TaskState) -> int:
        """Return the most memory that receiving a result takes. Only arrays need no second copy."""
        is_array = "ndarray" in (task.type or task.prefix.name)  # scattered data has no type
        return self._store.size(task) * (1 if is_array else 2)

    def _make_room(self, workers: Collection[WorkerState], size: int) -> None:
        """Ask the largest of these workers to spill enough for a result of this size."""
        worker = max(workers, key=lambda it: (it.memory_limit, self._recipients.room(it, _FITS)))
        if size < _FITS_ALONE * worker.memory_limit and not self._recipients.incoming[worker]:
            lack = size - self._recipients.room(worker, _FITS)
            retirement.ask_to_spill(self._scheduler, worker, math.ceil(lack))

    def close(self) -> None:
        self._moves.clear()


def _resource_names(task: TaskState) -> list[str]:
    return sorted(task.resource_restrictions or ())


def _fraction_that_fits(worker: WorkerState) -> float:
    return _FITS if retirement.results_in_memory(worker) > worker.memory_limit / 10 else _FITS_ALONE
