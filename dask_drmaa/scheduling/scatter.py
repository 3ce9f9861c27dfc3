"""Let ``scatter`` wait for a job, where Dask would give up after its timeout for connecting."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler


class Scatters:
    def __init__(self, scheduler: Scheduler, expects_worker: Callable[[], Awaitable[bool]]) -> None:
        """``expects_worker`` says whether one has been asked for, and raises if none can come."""
        self._scheduler, self._expects_worker = scheduler, expects_worker
        #: Calls that wait for a first worker. Adaptive scaling starts a job for them.
        self.waiting = 0
        scheduler.handlers["scatter"] = self._scatter

    async def _scatter(self, comm: Any, timeout: float = 2, **request: Any) -> Any:
        self.waiting += 1
        try:
            await self._wait(comm, timeout)
        finally:
            self.waiting -= 1
        return await self._scheduler.scatter(timeout=timeout, **request)

    async def _wait(self, comm: Any, timeout: float) -> None:
        # A client does not say whether its timeout is the user's own or the default.
        patient = timeout == parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        deadline = monotonic() + timeout
        while not self._scheduler.running:
            expected = await self._expects_worker()
            if comm.closed() or (monotonic() > deadline and not (expected and patient)):
                advice = "Leave out timeout=, or call client.wait_for_workers(1) first."
                cause = advice if expected else "None is asked for: call scale() or adapt() first."
                raise TimeoutError(f"scatter found no worker in {timeout:g} s. {cause}")
            await asyncio.sleep(0.1)
