"""Hold a cluster to ``max_idle`` and ``max_core_hours``."""

import asyncio
from functools import partial
from time import monotonic

from ..dask_ext.scheduler import Scheduler
from ..errors import RAISE_BUDGET
from ..state import idleness
from ..state.cluster import ClusterState
from ..utils import units
from . import backlog
from .usage import Activity

_WARNING_SHARE = 0.8
_STIMULUS = "drmaa-budget"


class Spending:
    def __init__(self, scheduler: Scheduler, state: ClusterState, counts: backlog.Census) -> None:
        self._scheduler, self._state, self._census = scheduler, state, counts
        self._activity = Activity(scheduler, state)
        scheduler.add_plugin(self._activity, name="drmaa-activity")

    # Idleness

    async def wake_for_waiting_tasks(self) -> None:
        if any(each.target < each.wanted for each in self._state.sets):
            self._state.wake_for(*{needs for needs, _ in await self._census.work()})

    def rest_idle_pools(self, now: float) -> None:
        state, idle = self._state, []
        used, every_need = self._activity.look()
        state.wake(used)
        state.wake_for(*every_need)
        for pool in state.pools.values():
            pool.note_time(now)
            idle += [each for each in pool.sets if idleness.is_idle(pool, each, now)]
        if idle:
            connected = backlog.demand(self._scheduler, state, []).connected
            for each in idle:
                if not self._scheduler.broadcasts or each.spec.max_idle is None:
                    idleness.rest(each, connected)

    # The limit

    async def enforce_limit(self) -> None:
        state, limit = self._state, self._state.max_core_hours
        if limit is None:
            return
        hours = state.meter.core_hours(monotonic())
        state.note_spending(hours)
        remedy = f" {RAISE_BUDGET}"
        if state.over_budget:
            text = f"{state.over_budget} Its jobs are ended, and their results are lost."
            state.events.warn(text, ("spent", limit), remedy, condition=lambda: state.over_budget)
            await self._end_all()
        elif hours >= _WARNING_SHARE * limit:
            cores = state.meter.cores_running()
            lasts = units.clock((limit - hours) * 3600 / (cores or 1))
            left = f" At this size, the rest lasts {lasts}." if cores else ""
            state.events.warn(
                f"The cluster has used {_WARNING_SHARE:.0%} of its max_core_hours={limit:g}."
                f"{left} Then its jobs end, with their results.",
                ("nearly spent", limit),
                remedy,
                condition=lambda: state.max_core_hours == limit and not state.over_budget,
            )

    async def _end_all(self) -> None:
        """Tasks fail first, or their errors would tell only of lost workers."""
        state, scheduler = self._state, self._scheduler
        for each in state.sets:
            each.abandon("max_core_hours", monotonic())
        await backlog.fail_unfinished(scheduler, state.budget_error())
        addresses = [address for job in state.jobs() for address in job.addresses]
        # They also exit if the batch system does not answer.
        remove = partial(scheduler.remove_worker, expected=True, stimulus_id=_STIMULUS)
        await asyncio.gather(*map(remove, addresses))
