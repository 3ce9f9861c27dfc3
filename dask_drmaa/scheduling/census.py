"""Count the tasks that could run now, by what they need, in a small share of the time."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import chain, islice
from time import monotonic

from distributed import Scheduler
from distributed.scheduler import TaskPrefix, TaskState

from ..spec.job import Needs
from ..state.policy import Work
from . import tasks
from .activity import needs_of

#: Tasks looked at in one turn of the event loop.
_TURN = 2000
#: A count stands for this long for each task in it: some forty times as long as it took.
_SECONDS_A_TASK = 4e-5

#: Of tasks: their name, their needs, and the workers or hosts to which they are tied.
_Kind = tuple[TaskPrefix, Needs, frozenset[str] | None]


class Census:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: Tasks that no connected worker can run, and those that run or wait for a thread.
        self._stranded: Counter[_Kind] = Counter()
        self._others: Counter[_Kind] = Counter()
        self._sizes = 0, 0, 0
        self._stands_until = -math.inf
        self._counting = asyncio.Lock()

    async def work(self) -> list[tuple[Needs, Work]]:
        """Running tasks, and those that wait only for a worker, if a new one could help them."""
        await self._refresh()
        return [
            (needs, Work(count, tasks.seconds(prefix), prefix.duration_average >= 0))
            for (prefix, needs, places), count in (self._stranded + self._others).items()
            if not places
        ]

    async def stranded(self) -> tuple[set[Needs], set[frozenset[str]]]:
        """Of tasks that no connected worker can run: their needs, and absent workers they await."""
        await self._refresh()
        scheduler = self._scheduler
        kinds = [kind for kind in self._stranded if tasks.NOWHERE not in (kind[2] or ())]
        needs = {needs for _, needs, _ in kinds}
        if scheduler.queued and not scheduler.workers:
            needs.add(())
        awaited = {places for _, _, places in kinds if places}
        present = {*scheduler.workers, *scheduler.aliases, *scheduler.host_info} if awaited else ()
        return needs, {each for each in awaited if each.isdisjoint(present)}

    async def _refresh(self) -> None:
        """Count again if the last count is old, or if a tenth of the tasks has come or gone."""
        async with self._counting:
            scheduler, workers = self._scheduler, self._scheduler.workers.values()
            queued, assigned = len(scheduler.queued), sum(len(each.processing) for each in workers)
            sizes = len(scheduler.unrunnable), assigned, queued
            change = sum(abs(now - then) for now, then in zip(sizes, self._sizes, strict=True))
            if monotonic() < self._stands_until and change <= sum(sizes) / 10:
                return
            # Dask queues only tasks without needs, and there may be millions, so a sample will do.
            sample = Counter(map(_kind, islice(scheduler.queued, _TURN)))
            others = Counter({kind: n * queued // sample.total() for kind, n in sample.items()})
            # A task that has seceded holds no thread.
            running = list(chain.from_iterable(w.processing - w.long_running for w in workers))
            self._stranded = await _count(scheduler.unrunnable)
            self._others, self._sizes = others + await _count(running), sizes
            looked_at = sum(sizes) - queued + sample.total()
            self._stands_until = monotonic() + looked_at * _SECONDS_A_TASK


async def fail_stranded(scheduler: Scheduler, error: Exception, needs: Needs) -> None:
    """Raise ``error`` in whoever waits for a stranded task with these needs."""
    stranded = ("no-worker",) if scheduler.workers else ("no-worker", "queued")
    await _fail(scheduler, error, lambda task: task.state in stranded and needs_of(task) == needs)


async def fail_unfinished(scheduler: Scheduler, error: Exception) -> None:
    if scheduler.unrunnable or scheduler.queued or scheduler.workers:
        unfinished = "no-worker", "queued", "processing"
        await _fail(scheduler, error, lambda task: task.state in unfinished)


async def _fail(
    scheduler: Scheduler, error: Exception, chosen: Callable[[TaskState], bool]
) -> None:
    """A task for which no connected client waits is kept, to run once the cause has been fixed."""
    clients = [scheduler.clients[id] for id in scheduler.client_comms if id in scheduler.clients]
    awaited = further = {task for client in clients for task in client.wants_what}
    while further:
        inputs: set[TaskState] = set()
        async for turn in _in_turns(further):
            inputs.update(each for task in turn for each in task.waiting_on or ())
        further = inputs - awaited
        awaited |= further
    async for turn in _in_turns(awaited):
        for task in turn:
            if chosen(task):
                tasks.fail(scheduler, task, error)


async def _count(many: Iterable[TaskState]) -> Counter[_Kind]:
    counts: Counter[_Kind] = Counter()
    async for turn in _in_turns(many):
        counts.update(map(_kind, turn))
    return counts


async def _in_turns(many: Iterable[TaskState]) -> AsyncIterator[list[TaskState]]:
    remaining = iter(list(many))
    while turn := list(islice(remaining, _TURN)):
        yield turn
        await asyncio.sleep(0)


def _kind(task: TaskState) -> _Kind:
    needs = needs_of(task)
    # Dask takes a name that no connected worker has for that of a host.
    if (task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions:
        places = *(task.worker_restrictions or ()), *(task.host_restrictions or ())
        return task.prefix, needs, frozenset(map(str, places))
    return task.prefix, needs, None
