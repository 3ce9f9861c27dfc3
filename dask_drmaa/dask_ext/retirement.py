"""Drain workers and retire them, hundreds at a time.

Dask's ``retire_workers`` compares every worker for each result, plans all moves anew for each call,
and does both without letting the event loop run. It also takes a copy on another leaving worker to
be safe.
"""

import asyncio
import contextlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from time import monotonic

from distributed import Status
from distributed.scheduler import TaskState, WorkerState

from .scheduler import (
    BATCH_SECONDS,
    NO_ANSWER,
    WORKERS_PER_BATCH,
    Scheduler,
    replica_lock,
    reschedule,
    run_on,
)
from .worker import unstarted_tasks

#: Dask's own stimulus begins with this too.
STIMULUS = "retire-workers"
_ASSIGNING_STIMULUS = "drmaa-fence"
#: A result that has not arrived is asked for again, since its recipient may have paused or gone.
_AGAIN_SECONDS = 2

#: Results on their way: to which worker, and of how many bytes.
_Moves = dict[TaskState, tuple[WorkerState, int]]


def unreplicated_results(scheduler: Scheduler, worker: WorkerState) -> Iterator[TaskState]:
    """Return the worker's results of which no staying worker has a copy."""
    return (task for task in worker.has_what if scheduler.running.isdisjoint(task.who_has or ()))


class Retirement:
    """Copies leaving workers' results to the emptiest staying ones, and removes the workers."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._batch = asyncio.Semaphore(WORKERS_PER_BATCH)
        #: Bytes on their way to each worker.
        self._incoming: Counter[WorkerState] = Counter()

    async def retire(self, addresses: Sequence[str], all_or_none: bool = False) -> None:
        """Retire these workers.

        A worker whose results have nowhere to go stays, and with ``all_or_none`` so do the others.
        """
        async with replica_lock(self._scheduler, STIMULUS):  # keeps out rebalance()
            if all_or_none and len(addresses) > 1:
                emptying = (self._retire(address, remove=False) for address in addresses)
                if not all(await asyncio.gather(*emptying)):
                    return
            await asyncio.gather(*map(self._retire, addresses))

    async def _retire(self, address: str, remove: bool = True) -> bool:
        """Move one worker's results, and return whether it has none left."""
        scheduler, ask_at = self._scheduler, -math.inf
        moves: _Moves = {}
        try:
            while worker := await self._wait_for_batch(address):
                # Its own copies must not count, and a late message may have set it running again.
                stop_assigning(scheduler, worker)
                if not any(unreplicated_results(scheduler, worker)):
                    if remove:
                        await scheduler.remove_worker(address, expected=True, stimulus_id=STIMULUS)
                    break
                if worker.actors or not scheduler.running:
                    return False
                if monotonic() >= ask_at:
                    self._forget(moves)
                    moves = self._plan(worker, moves)
                    self._ask(moves)
                    ask_at = monotonic() + _AGAIN_SECONDS
        finally:
            self._forget(moves)
        return True

    async def _wait_for_batch(self, address: str) -> WorkerState | None:
        """Wait until this worker is in a batch, and return it if it is still connected."""
        async with self._batch:
            await asyncio.sleep(BATCH_SECONDS)
        return self._scheduler.workers.get(address)

    def _plan(self, worker: WorkerState, earlier: _Moves) -> _Moves:
        """Choose each result's recipient: the earlier one if it still runs, or the emptiest."""
        running, incoming = self._scheduler.running, self._incoming
        if worker.resources:  # such as GPUs, without which its results may not load
            pool = worker.extra.get("pool")
            running = {other for other in running if other.extra.get("pool") == pool} or running
        heap = [(_memory(other) + incoming[other], other.address, other) for other in running]
        heapq.heapify(heap)
        moves: _Moves = {}
        for task in unreplicated_results(self._scheduler, worker):
            recipient, size = earlier.get(task, (worker, task.get_nbytes()))
            if recipient not in running:
                memory, address, recipient = heap[0]
                heapq.heapreplace(heap, (memory + size, address, recipient))
            moves[task] = recipient, size
            incoming[recipient] += size
        return moves

    def _ask(self, moves: _Moves) -> None:
        """Tell the recipients to fetch their results."""
        keys = defaultdict(list)
        for task, (recipient, _) in moves.items():
            keys[recipient.address].append(task.key)
        for address in keys:
            self._scheduler.request_acquire_replicas(address, keys[address], stimulus_id=STIMULUS)

    def _forget(self, moves: _Moves) -> None:
        """Stop counting these moves as incoming bytes."""
        for recipient, size in moves.values():
            self._incoming[recipient] -= size
            if not self._incoming[recipient]:
                del self._incoming[recipient]


def _memory(worker: WorkerState) -> int:
    """Return about what Dask's ``memory.optimistic`` does, which is slow to work out."""
    return worker.nbytes + worker._memory_unmanaged_old


def stop_assigning(scheduler: Scheduler, worker: WorkerState) -> None:
    """Give the worker no new tasks or data. Its running tasks go on."""
    _set_status(scheduler, worker, Status.closing_gracefully)


def resume_assigning(scheduler: Scheduler, worker: WorkerState) -> None:
    """Undo ``stop_assigning``.

    Tasks that went elsewhere and still lack this worker's results come back, since those results
    may never move.
    """
    if worker.status != Status.closing_gracefully:
        return
    _set_status(scheduler, worker, Status.running)
    only_here = [result for result in worker.has_what if result.who_has == {worker}]
    for task in {task for result in only_here for task in result.waiters or ()}:
        if task.processing_on and task.processing_on is not worker:
            reschedule(
                scheduler, task.key, task.processing_on.address, stimulus_id=_ASSIGNING_STIMULUS
            )


def _set_status(scheduler: Scheduler, worker: WorkerState, status: Status) -> None:
    if worker.status != status:
        scheduler.handle_worker_status_change(status, worker, _ASSIGNING_STIMULUS)
        message = {"op": "worker-status-change", "status": status.name}
        scheduler.worker_send(worker.address, {**message, "stimulus_id": _ASSIGNING_STIMULUS})


async def reschedule_unstarted(scheduler: Scheduler, worker: WorkerState) -> None:
    """Move the tasks that the worker has not started. Only the worker knows which those are."""
    if not worker.processing:
        return
    with contextlib.suppress(*NO_ANSWER):  # the next round asks again
        for key in await run_on(scheduler, worker.address, unstarted_tasks, 5) or ():
            if key in scheduler.tasks:
                reschedule(scheduler, key, worker.address, stimulus_id=_ASSIGNING_STIMULUS)


def end_actors(scheduler: Scheduler, worker: WorkerState) -> None:
    """Fail the worker's actors. It cannot be retired with one, and would lose its data."""
    actors, worker.actors = worker.actors, set()
    scheduler.transitions({task.key: "erred" for task in actors}, _ASSIGNING_STIMULUS)
