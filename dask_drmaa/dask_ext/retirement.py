"""Move workers' results elsewhere and remove the workers, hundreds at a time.

Dask's ``retire_workers`` compares every worker for each result, plans all moves anew for each call,
and does both in one turn of the event loop. It also takes a copy on a leaving worker to be safe.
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

from .scheduler import BATCH_SECONDS, NO_ANSWER, WORKERS_PER_BATCH, Scheduler
from .worker import unstarted_tasks

#: Dask's own stimulus begins with this too.
STIMULUS = "retire-workers"
#: A result that has not arrived is asked for again, since its taker may have paused or gone.
_AGAIN_SECONDS = 2

#: Results on their way: to which worker, and of how many bytes.
_Moves = dict[TaskState, tuple[WorkerState, int]]


def sole_results(scheduler: Scheduler, worker: WorkerState) -> Iterator[TaskState]:
    """Those of which no staying worker has a copy."""
    return (task for task in worker.has_what if scheduler.running.isdisjoint(task.who_has or ()))


class Retirement:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._turns = asyncio.Semaphore(WORKERS_PER_BATCH)
        #: Bytes on their way to each worker.
        self._incoming: Counter[WorkerState] = Counter()

    async def retire(self, addresses: Sequence[str], all_or_none: bool = False) -> None:
        """A worker whose results have nowhere to go stays, and with ``all_or_none`` the others."""
        async with self._scheduler.replica_lock(STIMULUS):  # keeps out rebalance()
            if all_or_none and len(addresses) > 1:
                emptying = (self._retire(address, remove=False) for address in addresses)
                if not all(await asyncio.gather(*emptying)):
                    return
            await asyncio.gather(*map(self._retire, addresses))

    async def _retire(self, address: str, remove: bool = True) -> bool:
        """False if it still has results."""
        scheduler, ask_at = self._scheduler, -math.inf
        moves: _Moves = {}
        try:
            while worker := await self._turn_of(address):
                # Its own copies must not count, and a late message may have set it running again.
                fence(scheduler, worker)
                if not any(sole_results(scheduler, worker)):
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

    async def _turn_of(self, address: str) -> WorkerState | None:
        async with self._turns:
            await asyncio.sleep(BATCH_SECONDS)
        return self._scheduler.workers.get(address)

    def _plan(self, worker: WorkerState, earlier: _Moves) -> _Moves:
        """A result keeps its taker while that runs, and otherwise goes to the emptiest worker."""
        running, incoming = self._scheduler.running, self._incoming
        if worker.resources:  # such as GPUs, without which its results may not load
            pool = worker.extra.get("pool")
            running = {each for each in running if each.extra.get("pool") == pool} or running
        heap = [(_memory(each) + incoming[each], each.address, each) for each in running]
        heapq.heapify(heap)
        moves: _Moves = {}
        for task in sole_results(self._scheduler, worker):
            taker, size = earlier.get(task, (worker, task.get_nbytes()))
            if taker not in running:
                memory, address, taker = heap[0]
                heapq.heapreplace(heap, (memory + size, address, taker))
            moves[task] = taker, size
            incoming[taker] += size
        return moves

    def _ask(self, moves: _Moves) -> None:
        keys = defaultdict(list)
        for task, (taker, _) in moves.items():
            keys[taker.address].append(task.key)
        for address in keys:
            self._scheduler.request_acquire_replicas(address, keys[address], stimulus_id=STIMULUS)

    def _forget(self, moves: _Moves) -> None:
        for taker, size in moves.values():
            self._incoming[taker] -= size
            if not self._incoming[taker]:
                del self._incoming[taker]


def _memory(worker: WorkerState) -> int:
    """As Dask's ``memory.optimistic``, which is slow to work out."""
    return worker.nbytes + worker._memory_unmanaged_old


_FENCE_STIMULUS = "drmaa-fence"


def fence(scheduler: Scheduler, worker: WorkerState) -> None:
    _set_status(scheduler, worker, Status.closing_gracefully)


def reopen(scheduler: Scheduler, worker: WorkerState) -> None:
    """Tasks that went elsewhere and still lack its results come back: those may never move."""
    if worker.status != Status.closing_gracefully:
        return
    _set_status(scheduler, worker, Status.running)
    only_here = [result for result in worker.has_what if result.who_has == {worker}]
    for task in {task for result in only_here for task in result.waiters or ()}:
        if task.processing_on and task.processing_on is not worker:
            scheduler.reschedule(task.key, task.processing_on.address, stimulus_id=_FENCE_STIMULUS)


def _set_status(scheduler: Scheduler, worker: WorkerState, status: Status) -> None:
    if worker.status != status:
        scheduler.handle_worker_status_change(status, worker, _FENCE_STIMULUS)
        message = {"op": "worker-status-change", "status": status.name}
        scheduler.worker_send(worker.address, {**message, "stimulus_id": _FENCE_STIMULUS})


async def give_back_tasks(scheduler: Scheduler, worker: WorkerState) -> None:
    """Only the worker knows which of its tasks have started."""
    if not worker.processing:
        return
    with contextlib.suppress(*NO_ANSWER):  # the next round asks again
        for key in await scheduler.run_on(worker.address, unstarted_tasks, 5) or ():
            if key in scheduler.tasks:
                scheduler.reschedule(key, worker.address, stimulus_id=_FENCE_STIMULUS)


def end_actors(scheduler: Scheduler, worker: WorkerState) -> None:
    """No worker is retired while it has one, and its data would go with the job."""
    actors, worker.actors = worker.actors, set()
    scheduler.transitions({task.key: "erred" for task in actors}, _FENCE_STIMULUS)
