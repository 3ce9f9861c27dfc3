"""Adaptive scaling for queues: show the policy the scheduler, and carry out what it decides."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import distributed
from distributed import Scheduler, Status

from . import backlog, checks, compat, units
from .jobs import Job, State
from .kinds import Needs
from .policy import Connected, Decision, Policy, Situation, Work
from .pool import Pool

if TYPE_CHECKING:
    from .cluster import DRMAACluster
    from .scaling import WorkerPool


class Adaptive(distributed.Adaptive):
    """Dask's adaptive scaling, with a policy for workers that take long to get.

    Made by ``cluster.adapt()``. ``minimum`` and ``maximum`` count workers. ``idle_timeout`` is how
    long an idle job is kept; by default, about as long as jobs have waited in the queue.
    """

    cluster: DRMAACluster

    def __init__(
        self,
        cluster: DRMAACluster,
        *legacy: Any,
        pool: WorkerPool | None = None,
        **keywords: Any,
    ) -> None:
        self.state = "inactive"  # Dask's __del__ reads it, even after an error here
        cluster, keywords = compat.adaptive_arguments(cluster, legacy, keywords, by_hand=not pool)
        values = {k: v for k, v in checks.apply(_CHECKS, keywords).items() if v is not None}
        if values.get("minimum", 0) > values.get("maximum", math.inf):
            raise ValueError(f"Bad minimum={values['minimum']}: it is above the maximum.")
        self._group = pool or cluster._main
        self._idle_timeout = values.pop("idle_timeout", None)
        self._policies: dict[Pool, Policy] = {}
        self._group.check_size(values.get("minimum", 0) / self._group.kind.options.processes)
        super().__init__(cluster, **{"interval": 0.5, **values})
        self._group.hand_over_to(self)

    async def adapt(self) -> None:
        if self._adapting:
            return
        self._adapting = True
        try:
            work = await backlog.runnable(self.cluster.scheduler)
            if self.state != "stopped":  # a manual scale() may have come in between
                self._adapt(work)
        finally:
            self._adapting = False

    def _adapt(self, work: list[tuple[Needs, Work]]) -> None:
        self.cluster._provide_for({needs for needs, _ in work}, self._group)
        routed: dict[Pool | None, list[tuple[Needs, Work]]] = {}
        for needs, each in work:
            routed.setdefault(self._route(needs), []).append((needs, each))
        pools = self._group.pools
        self._policies = {pool: self._policies.get(pool) or self._new_policy() for pool in pools}
        for pool in pools:
            mine = [(each, pool.kind.slots(needs)) for needs, each in routed.get(pool, ())]
            situation = self._situation(pool, mine, others=[p for p in pools if p is not pool])
            if decision := self._policies[pool].decide(situation, time.monotonic()):
                self._carry_out(pool, decision)

    def _new_policy(self) -> Policy:
        linger = self.wait_count * (self.interval or 0)
        return Policy(self.target_duration, linger, self._idle_timeout)

    def _route(self, needs: Needs) -> Pool | None:
        """The one pool that grows for these tasks: the most modest that works."""
        able = [
            pool
            for group in self.cluster._groups.values()
            if group.adapts
            for pool in group.pools
            if pool.kind.slots(needs) and (needs or group.takes_plain_tasks(pool))
        ]
        return min(able, key=_preference) if able else None

    def _situation(
        self, pool: Pool, work: Sequence[tuple[Work, int]], others: list[Pool]
    ) -> Situation:
        scheduler = self.cluster.scheduler
        minimum, maximum = self._bounds(pool, others, has_work=bool(work))
        staying = [job for job in pool.jobs.values() if job.reason is None]
        pinned = backlog.needed_by_extensions(scheduler)
        return Situation(
            work=work,
            blocked=backlog.blocked(scheduler) / pool.kind.slots(()),
            wanted=pool.wanted,
            connected=[_view(scheduler, j, pinned, bool(work)) for j in staying if j.addresses],
            starting=sum(job.state is State.STARTING for job in staying),
            queue_wait=pool.queue_wait(time.monotonic()),
            minimum=minimum,
            maximum=maximum,
            room_elsewhere=self._room_beside(pool),
        )

    def _bounds(self, pool: Pool, others: list[Pool], has_work: bool) -> tuple[int, float]:
        """In jobs, of one kind. All kinds of a named pool share its minimum and maximum."""
        processes, is_first = pool.kind.options.processes, pool is self._group.pools[0]
        taken = sum(other.wanted * other.kind.options.processes for other in others)
        minimum = math.ceil(max(0, self.minimum - taken) / processes) if is_first else 0
        if self.maximum == math.inf:
            return minimum, math.inf

        def room(workers: int) -> int:
            # One job may have more workers than a maximum allows, and is better than none.
            return max(int(self.maximum - workers) // processes, int(self.maximum > workers))

        # Tasks that only an added kind can run get a job even at the maximum. Another job makes
        # way when that is up, and so can take its data.
        present = sum(len(job.addresses) for other in others for job in other.counted())
        needed = int(has_work and not is_first and self.maximum > 0)
        return minimum, max(room(taken), min(pool.wanted, room(present)), needed, minimum)

    def _room_beside(self, pool: Pool) -> float:
        """A precious job should not live on only to hold data, nor be handed any."""
        views = [
            _view(self.cluster.scheduler, job, set(), has_work=True)
            for other in self.cluster._fleet.pools
            if other is not pool and pool.kind.special and not other.kind.special
            for job in other.jobs.values()
            if job.counts and job.addresses
        ]
        return sum(max(0, view.memory / 2 - view.data) for view in views)

    def _carry_out(self, pool: Pool, decision: Decision) -> None:
        before = pool.wanted
        for job_id in decision.release:
            pool.stop(pool.jobs[job_id], time.monotonic(), may_stay=True)
        self._group.resize(pool, decision.wanted, may_stay=True)
        if pool.wanted != before:
            entry = {
                "status": "up" if pool.wanted > before else "down",
                "pool": pool.kind.pool,
                "jobs": pool.wanted,
                "reason": decision.reason,
            }
            self.log.append((time.time(), entry))
            self.cluster._decisions.append(self.log[-1])


def _preference(pool: Pool) -> tuple[float, ...]:
    options = pool.kind.options
    return bool(pool.retries.paused_by), options.gpus, sum(options.worker_resources.values())


def _view(scheduler: Scheduler, job: Job, pinned: set[str], has_work: bool) -> Connected:
    workers = [scheduler.workers[address] for address in job.addresses]
    # Dask's count of bytes can be far too low, so a worker that pauses at work is full. One that
    # pauses with no data shows that more like it would pause too.
    full = [each for each in workers if has_work and each.nbytes and each.status == Status.paused]
    return Connected(
        job.job_id,
        busy=any(each.processing or each.address in pinned for each in workers),
        data=sum(each.memory_limit if each in full else each.nbytes for each in workers),
        memory=sum(each.memory_limit or math.inf for each in workers),
    )


def _limit(value: Any) -> float:
    return math.inf if value == math.inf else checks.count(value)


_CHECKS: dict[str, checks.Check] = {
    "minimum": checks.count,
    "maximum": _limit,
    "idle_timeout": lambda value: 0 if value == 0 else units.timeout(value),
    "interval": lambda value: 0 if value == 0 else units.timeout(value),
    "wait_count": checks.count,
    "target_duration": units.timeout,
}
