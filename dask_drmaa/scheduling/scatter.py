"""Let ``scatter`` wait for a job, where Dask would give up after its timeout for connecting."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler

from ..state.cluster import ClusterState
from .waits import unlogged

#: A worker may leave while the data is on its way there.
_TRIES = 3
#: Data can go wherever a task without resources could run.
_NO_NEEDS = ()


class Scatters:
    def __init__(
        self,
        scheduler: Scheduler,
        state: ClusterState,
        expects_worker: Callable[[float], Awaitable[bool]],
    ) -> None:
        """``expects_worker`` is told the seconds waited. It raises if the jobs cannot start."""
        self._scheduler, self._state, self._expects_worker = scheduler, state, expects_worker
        self._looked_at = -math.inf
        scheduler.handlers["scatter"] = unlogged(self._scatter)
        scheduler.handlers["ncores_running"] = unlogged(self._offer_workers)

    @property
    def waiting(self) -> bool:
        """Whether one waits for a first worker. Adaptive scaling starts a job for it."""
        return not self._scheduler.running and monotonic() < self._looked_at + 1

    async def _look_for_worker(self, waited: float) -> bool:
        """Whether one is coming. Each kind of scatter asks ten times a second."""
        self._looked_at = monotonic()
        return await self._expects_worker(waited)

    async def _offer_workers(self, workers: Any = None) -> Any:
        """A client that scatters directly asks this until there are some."""
        self._state.wake_for(_NO_NEEDS)
        if not self._scheduler.running:
            await self._look_for_worker(0)
        return self._scheduler.get_ncores_running(workers)

    async def _scatter(self, comm: Any, timeout: float = 2, **request: Any) -> Any:
        self._state.wake_for(_NO_NEEDS)
        for tries_left in reversed(range(_TRIES)):
            await self._wait(comm, timeout)
            chosen = set(self._scheduler.running)
            try:
                return await self._scheduler.scatter(timeout=timeout, **request)
            except (OSError, KeyError):
                await asyncio.sleep(1)  # its other connection tells that it has gone
                if not tries_left or request.get("workers") or chosen <= self._scheduler.running:
                    raise
        return None

    async def _wait(self, comm: Any, timeout: float) -> None:
        # A client does not say whether its timeout is the user's own or the default.
        patient = timeout == parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        began = since = monotonic()
        while not self._scheduler.running:
            expected = await self._look_for_worker(monotonic() - began)
            if expected and patient:
                since = monotonic()
            if comm.closed() or monotonic() > since + timeout:
                why = self._why(expected)
                raise TimeoutError(f"scatter found no worker in {timeout:g} s. {why}")
            await asyncio.sleep(0.1)

    def _why(self, expected: bool) -> str:
        if expected:
            return "Leave out timeout=, or call client.wait_for_workers(1) first."
        if self._scheduler.workers:
            return "Every worker is leaving, or has paused because its memory is nearly full."
        return "None has been asked for: call scale() or adapt() on the cluster first."
