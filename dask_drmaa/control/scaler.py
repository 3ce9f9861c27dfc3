"""Run the rounds of adaptive scaling, and let a scatter wait for a first worker."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import dask.config
from dask.utils import parse_timedelta

from ..dask_ext.scheduler import Scheduler
from ..state import large_jobs
from ..state.adaptation import Demand, Round
from ..state.cluster import ClusterState
from ..state.events import ScalingEvent
from ..state.policy import Work
from ..state.pool import AdaptiveSettings, PoolState
from . import backlog
from .backlog import TaskCounter
from .results import ResultStore

#: Data can go wherever a task without resources could run.
_NO_NEEDS = ()


class WaitingScatters:
    """Lets ``scatter`` wait for a queued job, and counts that wait as demand for one."""

    def __init__(
        self,
        scheduler: Scheduler,
        state: ClusterState,
        expects_worker: Callable[[float], Awaitable[bool]],
    ) -> None:
        """``expects_worker`` gets the seconds waited. It raises if the jobs cannot start."""
        self._scheduler, self._state, self._expects_worker = scheduler, state, expects_worker
        self._looked_at = -math.inf

    @property
    def waiting(self) -> bool:
        """Whether a scatter is waiting for a first worker."""
        return not self._scheduler.running and monotonic() < self._looked_at + 1

    async def _look_for_worker(self, waited: float) -> bool:
        """Return whether a worker is coming. A waiting scatter asks ten times a second."""
        self._looked_at = monotonic()
        return await self._expects_worker(waited)

    async def before_direct_scatter(self) -> None:
        """Wake the pools that could take the data, and raise if their jobs cannot start."""
        self._state.wake_for(_NO_NEEDS)
        if not self._scheduler.running:
            await self._look_for_worker(0)

    async def before_scatter(self, comm: Any, timeout: float) -> None:
        """Wait until a worker is up. Only a timeout of the user's own applies to a queued job."""
        self._state.wake_for(_NO_NEEDS)
        # A client does not say whether its timeout is the user's own or the default.
        patient = timeout == parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        began = since = monotonic()
        while not self._scheduler.running:
            expected = await self._look_for_worker(monotonic() - began)
            if expected and patient:
                since = monotonic()
            if (comm and comm.closed()) or monotonic() > since + timeout:
                why = self._why(expected)
                raise TimeoutError(f"scatter found no worker in {timeout:g} s. {why}")
            await asyncio.sleep(0.1)

    def _why(self, expected: bool) -> str:
        """Return the advice for a scatter that has timed out."""
        if expected:
            return "Leave out timeout=, or call client.wait_for_workers(1) first."
        if self._scheduler.workers:
            return "Every worker is leaving, or has paused because its memory is nearly full."
        return "None has been asked for: call scale() or adapt() on the cluster first."


class Scaler:
    """Adapts each pool, on a view of the scheduler that all pools share for one round."""

    def __init__(
        self,
        scheduler: Scheduler,
        state: ClusterState,
        counter: TaskCounter,
        scatters: WaitingScatters,
        store: ResultStore,
    ) -> None:
        self._scheduler, self._state, self._store = scheduler, state, store
        self._counter, self._scatters = counter, scatters
        self._round: Round | None = None

    async def adapt(self, pool: PoolState, settings: AdaptiveSettings) -> list[ScalingEvent]:
        """Resize one pool, and return the decisions."""
        if pool.policies is None:  # the user has scaled it since this round was due
            return []
        state, policies, pool.settings = self._state, pool.policies, settings
        if not ((shared := self._round) and shared.serves(pool, monotonic())):
            demand = await self._demand()
            if state.closed or policies is not pool.policies:  # someone has taken over
                return []
            state.follow_template()
            self._round = shared = Round(state, demand, monotonic())
        return self._emit(shared.adapt(pool, settings, monotonic()))

    async def adapt_large_jobs(self) -> None:
        """Submit large jobs for the tasks that need them, and release those that are idle."""
        state, pools = self._state, self._state.pools.values()
        if any(pool.base.spec.max_memory or pool.has_unlimited_memory for pool in pools):
            large_jobs.add_sets(state, {needs for needs, _ in await self._counter.work()})
        if any(pool.large_sets for pool in pools):
            this_round = Round(state, await self._demand(), monotonic())
            for pool in [] if state.closed else pools:
                self._emit(this_round.adapt_large_sets(pool, monotonic()))

    def _emit(self, decisions: list[dict[str, Any]]) -> list[ScalingEvent]:
        events = [ScalingEvent(time.time(), decision) for decision in decisions]
        for event in events:
            self._state.events.emit(event)
        return events

    async def _demand(self) -> Demand:
        work = await self._counter.work()
        if self._scatters.waiting:  # for a first worker
            work.append(((), Work(1, 0, seen=False)))
        return backlog.demand(self._scheduler, self._state, work, self._store.storable_bytes())
