"""A worker's side of the store: it writes what the scheduler asks for, and loads its own inputs."""

import asyncio
import contextlib
from collections.abc import Collection, Sequence
from functools import partial
from time import monotonic
from typing import Any

import distributed
from dask.typing import Key

from ..store import records, watchdog
from ..store.records import Location, Outcome
from ..utils import background

# Messages on a worker's stream.
WRITE = "drmaa-write"
WRITTEN = "drmaa-written"
STALLED = "drmaa-stalled"

#: A result is written as soon as it is ready if it has taken this long to compute.
COSTLY_SECONDS = 1
#: The next task waits for that write for at most this fraction of the time, and this many seconds.
_DELAY_FRACTION, _DELAY_SECONDS = 0.1, 2


class WorkerStore:
    """Does a worker's reading and writing, in threads that may hang without harm."""

    def __init__(self, worker: distributed.Worker) -> None:
        self._worker = worker
        self._writes: set[asyncio.Task[None]] = set()
        self._delays: set[asyncio.Task[None]] = set()
        # Dask would await a coroutine, and read no other message from the scheduler meanwhile.
        worker.stream_handlers[WRITE] = lambda **request: background.start(
            self._write(**request), self._writes
        )

    async def _write(self, space: Sequence[Any], keys: Sequence[Key]) -> None:
        """Write results to the space that the scheduler has reserved, and tell it the outcomes."""
        worker, began = self._worker, monotonic()
        reply: dict[str, Any] = {"op": WRITTEN}
        try:
            values = {key: worker.data[key] for key in keys if key in worker.data}
            write = partial(records.write, values.values(), Location(*space))
            outcomes = dict(zip(values, await watchdog.run(write, self._stalled), strict=True))
            reply["outcomes"] = [tuple(outcomes.get(key, Outcome())) for key in keys]
        except Exception as error:
            reply["error"] = str(getattr(error, "strerror", None) or repr(error))
        worker.batched_send({**reply, "seconds": monotonic() - began})

    def _stalled(self, seconds: int) -> None:
        if seconds == watchdog.STALL_SECONDS:
            self._worker.batched_send({"op": STALLED})

    async def load(self, keys: Collection[Key]) -> dict[Key, object]:
        """Return those of the stored results that this worker can read, whatever goes wrong."""
        with contextlib.suppress(Exception, SystemExit):
            found = await self._worker.scheduler.drmaa_locate(keys=list(keys))
            locations = {key: Location(*location) for key, location in found}
            read = partial(records.read, locations, records.load)
            values, _ = await watchdog.run(read, watchdog.give_up)
            return values
        return {}

    def task_finished(self, key: Key, seconds: float) -> None:
        """Make the next task wait a moment for a costly result's record.

        Otherwise a task that crashes at once would also destroy the previous task's result.
        """
        if seconds >= COSTLY_SECONDS:
            background.start(self._delay(key, seconds), self._delays)

    async def _delay(self, key: Key, seconds: float) -> None:
        longest = min(_DELAY_FRACTION * seconds, _DELAY_SECONDS)
        with contextlib.suppress(OSError, RuntimeError, asyncio.TimeoutError):
            wait = self._worker.scheduler.drmaa_await_record(key=key, seconds=longest)
            await asyncio.wait_for(wait, longest)

    async def wait_for_delays(self) -> bool:
        """Wait before a task starts, and return whether there was anything to wait for."""
        if delays := set(self._delays):
            await asyncio.wait(delays)
        return bool(delays)
