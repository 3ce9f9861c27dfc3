"""Read stored results for clients, and for workers that cannot read them themselves.

Only the scheduler decides that a record is lost. A worker that fails to read one asks the scheduler
for it, so one node with a broken mount destroys nothing.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from distributed.protocol import Serialized
from distributed.scheduler import TaskState

from ...dask_ext import transfers
from ...dask_ext.scheduler import Scheduler
from ...dask_ext.store_scheduler import is_only_in_store
from ...dask_ext.tasks import can_compute
from ...errors import BatchSystemError
from ...store import records, watchdog
from ...store.records import DamagedError, Location, Reader
from ...utils import units
from .catalog import Catalog
from .saving import Saver

_T = TypeVar("_T")

#: Fewer bytes than this pass through any scheduler, without a look at its memory.
_SMALL_BYTES = 16 * units.MiB


class Loader:
    """Answers for the results that are only in the store."""

    def __init__(self, scheduler: Scheduler, catalog: Catalog, saver: Saver) -> None:
        self._scheduler, self._catalog, self._saver = scheduler, catalog, saver
        self._locations = catalog.index.locations
        scheduler.handlers["drmaa_locate"] = self._locate

    def _locate(self, keys: Collection[Any]) -> list[tuple[Any, tuple[Any, ...]]]:
        """Tell a worker where the records of these keys are."""
        found = ((key, self._locations.get(self._scheduler.tasks.get(key))) for key in keys)  # type: ignore[arg-type]
        return [(key, tuple(location)) for key, location in found if location]

    async def read(self, keys: Collection[Any]) -> dict[Any, object]:
        """Return, ready to be sent, those of the results that must come from the store.

        A result whose record is lost is left out, and Dask computes it again.
        """
        tasks = [task for task in map(self._scheduler.tasks.get, keys) if task and task.who_has]
        size = sum(map(self._size, tasks))
        if size > _SMALL_BYTES and size > (room := transfers.room_to_relay()):
            pickles: dict[TaskState, Any] = await self._references(tasks, room)
        else:
            held = [task for task in tasks if is_only_in_store(self._scheduler, task)]
            pickles = await self._read(held, records.pickled)
        header = {"serializer": "pickle", "writeable": ()}
        return {task.key: Serialized(dict(header), [data]) for task, data in pickles.items()}

    def _size(self, task: TaskState) -> int:
        location = self._locations.get(task)
        return location.size if location else self._saver.size(task)

    async def _references(self, tasks: list[TaskState], room: float) -> dict[TaskState, bytes]:
        """Have the client read the store itself, because the scheduler has too little memory."""
        self._saver.save(tasks)
        await self._saver.wait(tasks)
        size = sum(self._size(task) for task in tasks if not self._catalog.has_record(task))
        if size > room:
            raise BatchSystemError(
                f"These results take {units.short_size(size)}, but only "
                f"{units.short_size(max(0, room))} fit through the scheduler's memory, and the "
                "store cannot take them. Gather fewer at a time, use "
                "client.gather(futures, direct=True), or give the scheduler more memory."
            )
        intact = await self._read(tasks, records.verify)
        stored = filter(self._catalog.has_record, intact)
        return {task: records.reference(self._locations[task]) for task in stored}

    async def _read(
        self, tasks: Sequence[TaskState], decode: Callable[[Reader], _T]
    ) -> dict[TaskState, _T]:
        """Read these results' records, until each has either been read or been given up."""
        values: dict[TaskState, _T] = {}
        began = monotonic()
        while locations := {
            task: self._locations[task]
            for task in tasks
            if task in self._locations and task not in values
        }:
            # One file that hangs must not hold up the others.
            files = [{task: locations[task] for task in group}
                     for group in records.by_file(locations).values()]  # fmt: skip
            for read in await asyncio.gather(*(self._read_file(it, decode, began) for it in files)):
                values.update(read)
        return values

    async def _read_file(
        self, locations: dict[TaskState, Location], decode: Callable[[Reader], _T], began: float
    ) -> dict[TaskState, _T]:
        def on_stall(seconds: int) -> None:
            if not self._wait_or_lose(locations, f"no answer in {seconds} s", began):
                watchdog.give_up(seconds)

        try:
            values, errors = await watchdog.run(partial(records.read, locations, decode), on_stall)
        except TimeoutError:
            return {}
        # A record that has moved meanwhile is read again from its new place.
        errors = {task: errors[task] for task in errors if self._is_current(task, locations[task])}
        final = DamagedError, FileNotFoundError
        if damaged := [task for task, error in errors.items() if isinstance(error, final)]:
            why = str(errors[damaged[0]])
            self._catalog.warn(f"has lost a result: {why}")
            self._catalog.lose({task: locations[task] for task in damaged}, why)
        if others := {task: locations[task] for task in errors.keys() - damaged}:
            self._wait_or_lose(others, str(errors[next(iter(others))]), began)
            await asyncio.sleep(1)
        return values

    def _wait_or_lose(self, locations: dict[TaskState, Location], error: str, began: float) -> bool:
        """Give up the records that cannot be read now, if computing them again is the quicker way.

        That is so once the wait has been as long as the computation was. Returns whether any of the
        records is still worth waiting for.
        """
        self._catalog.warn(f"cannot be read ({error})")
        waited = monotonic() - began
        overdue = {task: locations[task] for task in locations if waited > self._cost(task)}
        self._catalog.lose(overdue, error)
        return any(self._is_current(task, location) for task, location in locations.items())

    def _is_current(self, task: TaskState, location: Location) -> bool:
        return self._locations.get(task) == location

    def _cost(self, task: TaskState) -> float:
        if not can_compute(task):
            return math.inf
        return max(watchdog.STALL_SECONDS, self._catalog.costs.get(task, 0))
