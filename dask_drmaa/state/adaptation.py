"""One round of adaptive scaling: assign the waiting tasks to job sets, and resize the sets."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..backends.jobs import Reason, State
from ..config.job import Needs
from ..utils import annotations
from . import large_jobs
from .cluster import ClusterState
from .job_set import JobSet
from .policy import Decision, JobLoad, Policy, PolicyInput, Work
from .pool import AdaptiveSettings, PoolState

#: After this long, a round's view of the scheduler is too old to use.
_ROUND_SECONDS = 0.5


@dataclass(frozen=True)
class Demand:
    """The scheduler's tasks and workers at one moment."""

    #: The tasks that could run now, grouped by the resources that they need.
    work: Sequence[tuple[Needs, Work]]
    #: The number of tasks that wait for other tasks.
    blocked: int
    #: The load of each job that has workers, by job id.
    connected: Mapping[str, JobLoad]


class Round:
    """Assigns the waiting tasks to job sets, and then gives each adapting pool one turn.

    The pools share a round so that tasks are routed only once, however many pools there are.
    """

    def __init__(self, state: ClusterState, demand: Demand, now: float) -> None:
        self._state, self._demand, self._began = state, demand, now
        routes = _routes(state, {needs for needs, _ in demand.work})
        self._work: dict[JobSet, list[tuple[Work, int]]] = {}
        for needs, work in demand.work:
            if job_set := routes[needs]:
                self._work.setdefault(job_set, []).append((work, job_set.spec.slots(needs)))
        self._room = _room_in_plain_jobs(state, demand)
        self._awaiting_turn = {pool for pool in state.pools.values() if pool.adapts}

    def serves(self, pool: PoolState, now: float) -> bool:
        """Return whether the pool may take its turn in this round. If not, it needs a new one."""
        jobs = (job for job_set in pool.sets for job in job_set.jobs.values() if job.addresses)
        is_fresh = now < self._began + _ROUND_SECONDS and pool in self._awaiting_turn
        return is_fresh and all(job.job_id in self._demand.connected for job in jobs)

    def adapt(
        self, pool: PoolState, settings: AdaptiveSettings, now: float
    ) -> list[dict[str, Any]]:
        """Resize the pool's job sets, and return the changes as ``cluster.decisions`` has them."""
        self._awaiting_turn.discard(pool)
        if pool.policies is None:
            return []
        for gone in pool.policies.keys() - set(pool.sets):
            del pool.policies[gone]
        for new in set(pool.sets) - pool.policies.keys() - pool.large_sets.keys():
            pool.policies[new] = Policy(
                settings.target_duration, settings.linger, settings.idle_timeout
            )
        policies = {it: pool.policies[it] for it in pool.sets if it in pool.policies}
        return self._resize(pool, policies, settings, now)

    def adapt_large_sets(self, pool: PoolState, now: float) -> list[dict[str, Any]]:
        """Do the same for the pool's large jobs. A fixed pool may have one for each worker."""
        fixed = AdaptiveSettings(0, max(1, 2 * pool.status().wanted), 0, 0, None)
        return self._resize(pool, pool.large_sets, pool.settings or fixed, now)

    def _resize(
        self,
        pool: PoolState,
        policies: Mapping[JobSet, Policy],
        settings: AdaptiveSettings,
        now: float,
    ) -> list[dict[str, Any]]:
        changes = []
        for job_set, policy in policies.items():
            decision = policy.decide(self._situation(pool, job_set, settings, now), now)
            if decision and (change := _carry_out(self._state, job_set, decision, now)):
                changes.append(change)
        return changes

    def _situation(
        self, pool: PoolState, job_set: JobSet, settings: AdaptiveSettings, now: float
    ) -> PolicyInput:
        """Collect the facts on which the policy decides the size of one job set."""
        demand, work = self._demand, self._work.get(job_set, [])
        minimum, maximum = _bounds(pool, job_set, settings, has_work=bool(work))
        is_large = job_set in pool.large_sets  # it takes no other tasks, and so waits for none
        staying = [job for job in job_set.jobs.values() if job.reason is None]
        return PolicyInput(
            work=work,
            blocked=0 if is_large else demand.blocked / job_set.spec.slots(()),
            wanted=job_set.wanted,
            connected=[demand.connected[job.job_id] for job in staying if job.addresses],
            starting=sum(job.state is State.STARTING for job in staying),
            queue_wait=job_set.queue_wait(now),
            minimum=max(minimum, min(_leaving_with_data(job_set, demand), job_set.wanted)),
            maximum=maximum,
            room_elsewhere=self._room if job_set.spec.specialised else 0,
        )


def _routes(state: ClusterState, every_need: Iterable[Needs]) -> dict[Needs, JobSet | None]:
    """Return the job set that grows for each of these needs, or None if no set can."""
    routes = {}
    for needs, able in state.capable_sets(every_need).items():
        growing = _growing_sets([(state.pools[it.pool], it) for it in able], needs)
        routes[needs] = min(growing, key=partial(_preference, needs), default=None)
    return routes


def _growing_sets(able: list[tuple[PoolState, JobSet]], needs: Needs) -> list[JobSet]:
    """Return those of the able sets that may grow for such tasks. Large jobs are a last resort."""
    ordinary = [(pool, it) for pool, it in able if it not in pool.large_sets]
    serving = [(pool, it) for pool, it in ordinary if pool.would_submit(it, needs)]
    # If jobs for plain tasks can run these too, no other jobs are started for them.
    is_plain = any(it is pool.base and not it.spec.specialised for pool, it in serving)
    growing = [it for pool, it in ordinary if pool.grows_for(it, () if is_plain else needs)]
    if any(pool.is_meant_for(it, needs) for pool, it in serving):
        return growing
    large = [(pool, it) for pool, it in able if large_jobs.is_sized_for(pool, it, needs)]
    return [it for pool, it in large if pool.grows_for(it, needs)] or growing


def _preference(needs: Needs, job_set: JobSet) -> tuple[float, ...]:
    """Rank job sets: unpaused ones first, then those with the least that the tasks do not need."""
    spec = job_set.spec
    memory = spec.worker_memory if annotations.MEMORY in dict(needs) else 0
    return bool(job_set.retries.paused_by), spec.gpus, sum(spec.resources.values()), memory


def _bounds(
    pool: PoolState, job_set: JobSet, settings: AdaptiveSettings, has_work: bool
) -> tuple[int, float]:
    """Return the fewest and the most jobs that a job set may have.

    All sets of a pool share the pool's minimum and maximum, which count workers.
    """
    size, is_base, most = job_set.spec.workers, job_set is pool.base, settings.maximum
    taken = pool.wanted("workers") - job_set.wanted * size
    minimum = math.ceil(max(0, settings.minimum - taken) / size) if is_base else 0
    if most == math.inf:
        return minimum, math.inf

    def room(workers: int) -> int:
        # If even one job has more workers than the maximum leaves room for, allow that one job.
        return max(int(most - workers) // size, int(most > workers))

    # Tasks that only an added set can run get a job even at the maximum. Another job is released
    # only once the new one connects, so that the old job's data can move there.
    others = [other for other in pool.sets if other is not job_set]
    present = sum(len(job.addresses) for other in others for job in other.active_jobs())
    needed = int(has_work and not is_base and most > 0)
    return minimum, max(room(taken), min(job_set.wanted, room(present)), needed, minimum)


def _leaving_with_data(job_set: JobSet, demand: Demand) -> int:
    """Count the jobs that are forced to end, and have results that the store cannot take.

    Their successors are needed to take those, even if no task waits.
    """
    leaving = [job for job in job_set.to_drain() if job.reason is not Reason.STOPPED]
    return sum(demand.connected[job.job_id].held > 0 for job in leaving)


def _room_in_plain_jobs(state: ClusterState, demand: Demand) -> float:
    """Return how many more bytes the jobs without GPUs or resources could hold.

    A job with GPUs is not kept just to hold data that fits there.
    """
    plain = [job for jobs in state.sets if not jobs.spec.specialised for job in jobs.active_jobs()]
    jobs = [demand.connected[job.job_id] for job in plain if job.addresses]
    return sum(max(0, job.memory / 2 - job.data - job.unmeasured) for job in jobs)


def _carry_out(
    state: ClusterState, job_set: JobSet, decision: Decision, now: float
) -> dict[str, Any] | None:
    """Apply a decision to a job set, and describe the change in its size, if there is one."""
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
