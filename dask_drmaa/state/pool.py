"""A pool: the job sets that are scaled together under one name."""

import math
from typing import NamedTuple

from ..config.job import JobSpec, Needs
from ..utils import annotations
from .job_set import JobSet, Load, cost_of_losing
from .policy import Policy

DEFAULT_POOL = "default"


class AdaptiveSettings(NamedTuple):
    """The arguments of ``adapt``, for our own policy. Times are in seconds."""

    #: The minimum and the maximum count workers, not jobs.
    minimum: int
    maximum: float
    #: A job must have this much work to be worth submitting.
    target_duration: float
    #: How long queued jobs are kept without tasks, so that they outlast a gap between computations.
    linger: float
    #: How long a job may be idle before it is released. With None, the queue wait decides.
    idle_timeout: float | None


class PoolStatus(NamedTuple):
    """A pool at one moment, as the displays and the command line show it."""

    spec: JobSpec
    #: The number of workers that are wanted, other than in large jobs.
    wanted: int
    #: The number of workers whose jobs have yet to be submitted.
    unsubmitted: int
    #: Whether submission has stopped after failures, until the user resumes it.
    paused: bool
    #: Whether the pool scales adaptively.
    adapts: bool
    #: None unless the adaptive policy is our own.
    settings: AdaptiveSettings | None
    #: Whether the pool has fewer jobs than are wanted, until its next task.
    idle: bool


class PoolState:
    """A pool's job sets, and whether the pool adapts or is idle."""

    def __init__(self, base: JobSet) -> None:
        self.name = base.pool
        #: The set with the pool's own options. Only this set grows when the user scales the pool.
        self.base = base
        #: The base set, and then sets for large jobs and for ``start_workers`` with overrides.
        self.sets = [base]
        #: Those of ``sets`` that hold large jobs, each with the policy that sizes it. They follow
        #: their tasks, whether or not the pool adapts. See ``large_jobs``.
        self.large_sets: dict[JobSet, Policy] = {}
        #: Whether the pool may have large jobs while it adapts, even without ``max_memory``.
        self.has_unlimited_memory = False
        #: The adaptive policy of each other set, or None if the pool does not adapt.
        self.policies: dict[JobSet, Policy] | None = None
        self.settings: AdaptiveSettings | None = None
        #: When the pool last had a task, was scaled, or had a client waiting for its workers.
        self.used_at = -math.inf
        #: Whether the pool was used since the last ``note_time``. ``wake`` is not given the time.
        self._woken = True
        #: Whether a detached cluster has done all its work, and nobody is attached to give it more.
        self.has_finished = False

    @property
    def adapts(self) -> bool:
        return self.policies is not None

    def wanted(self, unit: str) -> int:
        """Return the wanted size in ``unit``: "workers", "jobs", "cores" or "memory"."""
        return sum(job_set.wanted * job_set.spec.size(unit) for job_set in self.sets)

    def grows_for(self, job_set: JobSet, needs: Needs) -> bool:
        """Return whether adaptive scaling may add jobs to a set for tasks with these needs.

        The caller has checked that the set can run them. Tasks without needs make only the base set
        grow, and not in an added pool whose jobs have GPUs or other resources.
        """
        plain = job_set is self.base and (self.name == DEFAULT_POOL or not job_set.spec.specialised)
        may_grow = self.adapts and (self.settings is None or self.settings.maximum > 0)
        if job_set in self.large_sets and job_set.spec.max_memory:
            may_grow = may_grow or bool(self.base.wanted)
        return may_grow and (plain or self.is_meant_for(job_set, needs))

    def is_meant_for(self, job_set: JobSet, needs: Needs) -> bool:
        """Return whether a set is worth using for these needs.

        A named pool's GPU jobs are not for tasks that need only more memory or time.
        """
        names = {name for name, _ in needs}
        has_spare_gpus = job_set.spec.gpus and self.name != DEFAULT_POOL
        implicit = {annotations.MEMORY, annotations.DURATION} - job_set.spec.resources.keys()
        return bool(names - implicit if has_spare_gpus else names)

    def would_submit(self, job_set: JobSet, needs: Needs) -> bool:
        """Return whether such tasks can count on new jobs in a set, once the pool is awake."""
        asked_for = bool(job_set.wanted) or self.grows_for(job_set, needs)
        return asked_for and not job_set.retries.paused_by

    def status(self) -> PoolStatus:
        ordinary = [job_set for job_set in self.sets if job_set not in self.large_sets]
        unsubmitted = sum(job_set.missing() * job_set.spec.workers for job_set in ordinary)
        paused = any(job_set.is_paused() for job_set in self.sets)
        wanted = sum(job_set.wanted * job_set.spec.workers for job_set in ordinary)
        idle = any(job_set.is_capped for job_set in self.sets)
        spec, settings = self.base.spec, self.settings
        return PoolStatus(spec, wanted, unsubmitted, paused, self.adapts, settings, idle)

    def wake(self) -> None:
        """Note that the pool is in use, and lift the caps so that all wanted jobs come back."""
        self._woken, self.has_finished = True, False
        for job_set in self.sets:
            if job_set.cap < math.inf:
                job_set.cap = math.inf
                for job in job_set.jobs.values():
                    job.renewal_due = job.has_stuck_results = False

    def note_time(self, now: float) -> None:
        """Set ``used_at`` to now if the pool was woken since the last call, or has no worker.

        Time without any worker does not count as idle, since a place in the queue costs nothing.
        """
        jobs = (job for job_set in self.sets for job in job_set.jobs.values())
        if self._woken or not any(job.addresses for job in jobs):
            self.used_at, self._woken = now, False

    def set_adaptive(self, adaptive: bool, settings: AdaptiveSettings | None = None) -> None:
        """Turn adaptive scaling on or off. ``settings`` is None for a policy that is not ours.

        Turning it on ends any pause. It also wakes the pool, unless our policy has a minimum of 0.
        """
        self.policies, self.settings = {} if adaptive else None, settings
        if adaptive:
            self.resume()
        if adaptive and (settings is None or settings.minimum):
            self.wake()

    def resume(self) -> None:
        """End any pause, so that jobs are submitted again."""
        for job_set in self.sets:
            if job_set.retries.paused_by and job_set is not self.base:
                # Give up the missing jobs, which would fail again with the same overrides.
                job_set.resize(job_set.wanted - job_set.missing())
            job_set.retries.reset()

    def sizes_for(self, amount: int, unit: str, load: Load) -> dict[JobSet, int]:
        """Return how many jobs each set should want, for the pool to have ``amount`` of ``unit``.

        Sizes are rounded up to whole jobs. A pool grows in its base set, and shrinks by the jobs
        that cost least to lose. Large jobs come on top.
        """
        if not amount:
            return dict.fromkeys(self.sets, 0)
        sizes = {job_set: job_set.wanted for job_set in self.sets if job_set not in self.large_sets}
        excess = sum(jobs * job_set.spec.size(unit) for job_set, jobs in sizes.items()) - amount
        if excess < 0 or len(sizes) == 1:
            sizes[self.base] += math.ceil(-excess / self.base.spec.size(unit))
            return sizes
        for job_set in self._cheapest_first(load):
            if sizes.get(job_set) and job_set.spec.size(unit) <= excess:
                sizes[job_set] -= 1
                excess -= job_set.spec.size(unit)
        return sizes

    def _cheapest_first(self, load: Load) -> list[JobSet]:
        """List each set once for each of its jobs, in the order in which to give those jobs up."""
        unsubmitted = [job_set for job_set in self.sets for _ in range(job_set.missing())]
        costs = [
            (cost_of_losing(job, load), job_set)
            for job_set in self.sets
            for job in job_set.active_jobs()
        ]
        return unsubmitted + [job_set for _, job_set in sorted(costs, key=lambda pair: pair[0])]
