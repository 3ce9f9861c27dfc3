"""One round of adaptive scaling: share the waiting tasks out to job sets, and resize those."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..backends.jobs import Reason, State
from ..config import hints
from ..config.job import Needs, resolve
from .cluster import ClusterState
from .job_set import JobSet
from .policy import Connected, Decision, Policy, Situation, Work
from .pool import DEFAULT_POOL, AdaptiveSettings, PoolState

_ROUND_SECONDS = 0.5


@dataclass(frozen=True)
class Demand:
    """What the scheduler shows at one moment."""

    work: Sequence[tuple[Needs, Work]]
    #: Tasks that wait for other tasks.
    blocked: int
    #: By job id.
    connected: Mapping[str, Connected]


class Round:
    """The pools take turns in one, so that tasks are routed once, however many pools there are."""

    def __init__(self, state: ClusterState, demand: Demand, now: float) -> None:
        self._state, self._demand, self._began = state, demand, now
        routes = _routes(state, {needs for needs, _ in demand.work})
        self._work: dict[JobSet, list[tuple[Work, int]]] = {}
        for needs, work in demand.work:
            if taker := routes[needs]:
                self._work.setdefault(taker, []).append((work, taker.spec.slots(needs)))
        self._room = _room_in_plain_jobs(state, demand)
        self._yet_to_come = {pool for pool in state.pools.values() if pool.adapts}

    def serves(self, pool: PoolState, now: float) -> bool:
        """Whether the pool may have its turn in this round, or needs a new one."""
        jobs = (job for each in pool.sets for job in each.jobs.values() if job.addresses)
        is_fresh = now < self._began + _ROUND_SECONDS and pool in self._yet_to_come
        return is_fresh and all(job.job_id in self._demand.connected for job in jobs)

    def adapt(
        self, pool: PoolState, settings: AdaptiveSettings, now: float
    ) -> list[dict[str, Any]]:
        """The changes that were made, as ``cluster.decisions`` shows them."""
        self._yet_to_come.discard(pool)
        if pool.policies is None:
            return []
        for gone in pool.policies.keys() - set(pool.sets):
            del pool.policies[gone]
        changes = []
        for each in pool.sets:
            new = Policy(settings.target_duration, settings.linger, settings.idle_timeout)
            situation = self._situation(pool, each, settings, now)
            decision = pool.policies.setdefault(each, new).decide(situation, now)
            if decision and (change := _carry_out(self._state, each, decision, now)):
                changes.append(change)
        return changes

    def _situation(
        self, pool: PoolState, job_set: JobSet, settings: AdaptiveSettings, now: float
    ) -> Situation:
        demand, work = self._demand, self._work.get(job_set, [])
        minimum, maximum = _bounds(pool, job_set, settings, has_work=bool(work))
        staying = [job for job in job_set.jobs.values() if job.reason is None]
        return Situation(
            work=work,
            blocked=demand.blocked / job_set.spec.slots(()),
            wanted=job_set.wanted,
            connected=[demand.connected[job.job_id] for job in staying if job.addresses],
            starting=sum(job.state is State.STARTING for job in staying),
            queue_wait=job_set.queue_wait(now),
            minimum=max(minimum, min(_awaiting_a_taker(job_set, demand), job_set.wanted)),
            maximum=maximum,
            room_elsewhere=self._room if job_set.spec.specialised else 0,
        )


def add_sets_for_large_tasks(state: ClusterState, demand: Demand) -> None:
    """For ``SGECluster``: a job that fits each task whose ``memory`` resource no pool has."""
    base = state.pools[DEFAULT_POOL].base
    every_need = {needs for needs, _ in demand.work}
    for needs in sorted(every_need, key=lambda needs: -dict(needs).get("memory", 0)):
        if (memory := dict(needs).get("memory")) and not _routes(state, [needs])[needs]:
            # Half is for the tasks' working memory, and half for the results that Dask keeps.
            total = max(4 * memory, base.spec.memory or 0, 2**30)
            overrides = {"memory": total, "processes": 1, "resources": base.spec.resources}
            options = base.options.changed(hints.sge_overrides((), overrides, 1))
            if resolve(options, state.template).slots(needs):
                state.add_set(DEFAULT_POOL, options)


def _routes(state: ClusterState, every_need: Iterable[Needs]) -> dict[Needs, JobSet | None]:
    """For each, the one set that grows: not paused, then with the fewest GPUs and resources."""
    routes = {}
    for needs, able in state.able(every_need).items():
        growing = [each for each in able if state.pools[each.pool].grows_for(each, needs)]
        routes[needs] = min(growing, key=_preference, default=None)
    return routes


def _preference(job_set: JobSet) -> tuple[float, ...]:
    spec = job_set.spec
    return bool(job_set.retries.paused_by), spec.gpus, sum(spec.resources.values())


def _bounds(
    pool: PoolState, job_set: JobSet, settings: AdaptiveSettings, has_work: bool
) -> tuple[int, float]:
    """In jobs of this set. All sets of a pool share its minimum and maximum."""
    size, is_base, most = job_set.spec.workers, job_set is pool.base, settings.maximum
    taken = pool.wanted("workers") - job_set.wanted * size
    minimum = math.ceil(max(0, settings.minimum - taken) / size) if is_base else 0
    if most == math.inf:
        return minimum, math.inf

    def room(workers: int) -> int:
        # One job may have more workers than a maximum allows, and is better than none.
        return max(int(most - workers) // size, int(most > workers))

    # Tasks that only an added set can run get a job even at the maximum. Another job is released
    # only once this one connects, so that its data can move there.
    others = [each for each in pool.sets if each is not job_set]
    present = sum(len(job.addresses) for each in others for job in each.counted())
    needed = int(has_work and not is_base and most > 0)
    return minimum, max(room(taken), min(job_set.wanted, room(present)), needed, minimum)


def _awaiting_a_taker(job_set: JobSet, demand: Demand) -> int:
    """Jobs that must go and still hold data, so that their successors are of use without tasks."""
    leaving = [job for job in job_set.to_drain() if job.reason is not Reason.STOPPED]
    return sum(demand.connected[job.job_id].data > 0 for job in leaving)


def _room_in_plain_jobs(state: ClusterState, demand: Demand) -> float:
    """Bytes that they could take over, so that no job with GPUs is kept just to hold data."""
    plain = [each for each in state.sets if not each.spec.specialised]
    jobs = [demand.connected[job.job_id] for s in plain for job in s.counted() if job.addresses]
    return sum(max(0, job.memory / 2 - job.data - job.unmeasured) for job in jobs)


def _carry_out(
    state: ClusterState, job_set: JobSet, decision: Decision, now: float
) -> dict[str, Any] | None:
    before = job_set.wanted
    job_set.stop([job_set.jobs[job_id] for job_id in decision.release], now, by_adaptive=True)
    state.resize(job_set, decision.wanted, by_adaptive=True)
    if job_set.wanted == before:
        return None
    return {
        "status": "up" if job_set.wanted > before else "down",
        "pool": job_set.pool,
        "jobs": job_set.wanted,
        "reason": decision.reason,
    }
