"""Run each pool's turns of adaptive scaling, on a view of the scheduler that the pools share."""

import time

from distributed import Scheduler

from ..scheduling import backlog
from ..scheduling.census import Census
from ..scheduling.scatter import Scatters
from ..state.adaptation import Demand, Round, add_sets_for_large_tasks
from ..state.cluster import ClusterState
from ..state.events import ScalingEvent
from ..state.policy import Work
from ..state.pool import AdaptiveSettings, PoolState


class Scaler:
    def __init__(
        self, scheduler: Scheduler, state: ClusterState, census: Census, scatters: Scatters
    ) -> None:
        self._scheduler, self._state = scheduler, state
        self._census, self._scatters = census, scatters
        self._round: Round | None = None

    async def adapt(
        self, pool: PoolState, settings: AdaptiveSettings, fit_large_tasks: bool
    ) -> list[ScalingEvent]:
        if pool.policies is None:  # a person has scaled it since this round was due
            return []
        state, policies, pool.settings = self._state, pool.policies, settings
        shared = None if fit_large_tasks else self._round
        if not (shared and shared.serves(pool, time.monotonic())):
            demand = await self._demand()
            if state.closed or policies is not pool.policies:  # someone has taken over
                return []
            state.follow_template()
            if fit_large_tasks:
                add_sets_for_large_tasks(state, demand)
            self._round = shared = Round(state, demand, time.monotonic())
        decisions = shared.adapt(pool, settings, time.monotonic())
        events = [ScalingEvent(time.time(), decision) for decision in decisions]
        for event in events:
            state.events.emit(event)
        return events

    async def _demand(self) -> Demand:
        work = await self._census.work()
        if self._scatters.waiting:  # for a first worker
            work.append(((), Work(1, 0, seen=False)))
        return backlog.demand(self._scheduler, self._state, work)
