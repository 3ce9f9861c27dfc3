"""A pool: jobs that are scaled together under one name."""

import math
from typing import NamedTuple

from ..config.job import JobSpec, Needs
from .job_set import JobSet, Load, cost_of_losing
from .policy import Policy

DEFAULT_POOL = "default"


class AdaptiveSettings(NamedTuple):
    #: In workers.
    minimum: int
    maximum: float
    #: A job must have this many seconds of work to be worth asking for.
    target_duration: float
    #: Queued jobs outlast a gap this long between two computations.
    linger: float
    idle_timeout: float | None


class PoolStatus(NamedTuple):
    spec: JobSpec
    #: Workers that are wanted, and how many of them have no job yet.
    wanted: int
    unsubmitted: int
    #: Whether submission has stopped for a fault, until it is resumed.
    paused: bool
    #: Whether a policy sizes it, and that policy's settings if it is our own.
    adapts: bool
    settings: AdaptiveSettings | None
    #: Whether it has fewer jobs than are wanted, until its next task.
    idle: bool


class PoolState:
    def __init__(self, base: JobSet) -> None:
        self.name = base.pool
        #: Jobs with the pool's own options. Only this set grows when the pool is scaled.
        self.base = base
        #: The base, and then a set for each call of ``start_workers`` with overrides.
        self.sets = [base]
        #: While the pool adapts: what the policy remembers of each set.
        self.policies: dict[JobSet, Policy] | None = None
        self.settings: AdaptiveSettings | None = None
        #: When it last had a task, was scaled or was waited for.
        self.used_at = -math.inf
        self._woken = True

    @property
    def adapts(self) -> bool:
        return self.policies is not None

    def wanted(self, unit: str) -> int:
        return sum(each.wanted * each.spec.size(unit) for each in self.sets)

    def grows_for(self, job_set: JobSet, needs: Needs) -> bool:
        """Whether adaptive scaling may add jobs to a set that can run tasks with these needs."""
        plain = job_set is self.base and (self.name == DEFAULT_POOL or not job_set.spec.specialised)
        may_grow = self.adapts and (self.settings is None or self.settings.maximum > 0)
        return may_grow and bool(needs or plain)

    def would_submit(self, job_set: JobSet, needs: Needs) -> bool:
        """Whether such tasks can count on new jobs of that set, at least once the pool is awake."""
        asked_for = bool(job_set.wanted) or self.grows_for(job_set, needs)
        return asked_for and not job_set.retries.paused_by

    def status(self) -> PoolStatus:
        unsubmitted = sum(each.missing() * each.spec.workers for each in self.sets)
        paused = any(each.is_paused() for each in self.sets)
        wanted = self.wanted("workers")
        idle = any(each.target < each.wanted for each in self.sets)
        spec, settings = self.base.spec, self.settings
        return PoolStatus(spec, wanted, unsubmitted, paused, self.adapts, settings, idle)

    def wake(self) -> None:
        """It is in use, so all wanted jobs come back."""
        self._woken = True
        for each in [each for each in self.sets if each.cap < math.inf]:
            each.cap = math.inf
            for job in each.jobs.values():
                job.expired = job.immovable = False

    def note_time(self, now: float) -> None:
        """Time without any worker is not idle, since a place in the queue costs nothing."""
        if self._woken or not any(job.addresses for s in self.sets for job in s.jobs.values()):
            self.used_at, self._woken = now, False

    def set_adaptive(self, adaptive: bool, settings: AdaptiveSettings | None = None) -> None:
        self.policies, self.settings = {} if adaptive else None, settings
        if adaptive:
            self.resume()
        if adaptive and (settings is None or settings.minimum):
            self.wake()

    def resume(self) -> None:
        """Submit again after a pause."""
        for each in self.sets:
            if each.retries.paused_by and each is not self.base:
                # With its overrides, they would fail again.
                each.resize(each.wanted - each.missing())
            each.retries.reset()

    def sizes_for(self, amount: int, unit: str, load: Load) -> dict[JobSet, int]:
        """The jobs of each set that come to at least ``amount``, at the least loss."""
        if not amount:
            return dict.fromkeys(self.sets, 0)
        sizes = {each: each.wanted for each in self.sets}
        excess = self.wanted(unit) - amount
        if excess < 0 or len(self.sets) == 1:
            sizes[self.base] += math.ceil(-excess / self.base.spec.size(unit))
            return sizes
        for each in self._cheapest_first(load):
            if sizes[each] and each.spec.size(unit) <= excess:
                sizes[each] -= 1
                excess -= each.spec.size(unit)
        return sizes

    def _cheapest_first(self, load: Load) -> list[JobSet]:
        """Each set once for each of its wanted jobs, in the order in which to give those up."""
        unsubmitted = [each for each in self.sets for _ in range(each.missing())]
        costs = [(cost_of_losing(job, load), each) for each in self.sets for job in each.counted()]
        return unsubmitted + [each for _, each in sorted(costs, key=lambda pair: pair[0])]
