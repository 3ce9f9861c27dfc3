"""All state of a cluster: its template, its pools, their jobs, and its events."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..causes import Cause
from ..config.job import Needs, resolve
from ..config.options import JobOptions
from ..config.places import Place
from ..errors import RAISE_BUDGET, BatchSystemError
from ..utils import annotations
from ..utils.output import counted
from .events import Change, EventStream
from .job_set import JobSet, Load
from .jobs import Job
from .meter import Meter
from .pool import DEFAULT_POOL, PoolState

#: What an adapting pool without a maximum is expected to grow to.
_WORKERS_WITHOUT_MAXIMUM = 64


class ClusterState:
    """A cluster's pools, and the limits on jobs and core-hours that they share."""

    def __init__(
        self, template: dict[str, Any], max_jobs: int, places: Sequence[Place] | None = None
    ) -> None:
        #: The DRMAA job template. The user may change it at any time, from any thread.
        self.template = template
        self.events = EventStream()
        self.meter = Meter()
        self.events.subscribe(self.meter.record)
        self.max_core_hours: float | None = None
        #: Empty until ``max_core_hours`` is used up, and then the sentence that says so. From then
        #: on no job is submitted.
        self.over_budget = ""
        self.pools: dict[str, PoolState] = {}
        self.closed = False
        #: Whether the scheduler is handing over to its successor, which submits any further jobs.
        self.is_moving = False
        #: Inside an allocation: where jobs can run, the best place first. Otherwise None.
        self.places = places
        #: Inside an allocation: shortly before it ends, and kills the running tasks.
        self.allocation_deadline = math.inf
        #: For each host of the allocation that cannot be used, a sentence that says why.
        self.unused_hosts: dict[str, str] = {}
        self._max_jobs = max_jobs
        #: The ``repr`` of the template from which the sets' specs were last resolved.
        self._resolved_template = ""

    # Queries

    @property
    def sets(self) -> list[JobSet]:
        """The job sets of all pools."""
        return [job_set for pool in self.pools.values() for job_set in pool.sets]

    @property
    def job_limit(self) -> int:
        """The most jobs that may be wanted: ``max_jobs``, or fewer in a small allocation."""
        return self._max_jobs if self.places is None else min(self._max_jobs, len(self.places))

    @property
    def room(self) -> int:
        """How many more jobs may be wanted."""
        return max(0, self.job_limit - sum(job_set.wanted for job_set in self.sets))

    def jobs(self) -> list[Job]:
        """Return all jobs that have not ended."""
        return [job for job_set in self.sets for job in job_set.jobs.values()]

    def find(self, name: object) -> tuple[JobSet, Job] | None:
        """Return the set and the live job that has this id, or has a worker of this name."""
        for job_id in (str(name), re.sub(r"-\d+$", "", str(name))):
            for job_set in self.sets:
                if job_id in job_set.jobs:
                    return job_set, job_set.jobs[job_id]
        return None

    def note_cause(self, job: Job, cause: Cause) -> None:
        """Record what has gone wrong inside a job, unless the job has ended meanwhile."""
        if found := self.find(job.job_id):
            job.cause = cause
            found[0].emit(Change.UPDATED, job)

    def capable_sets(self, all_needs: Iterable[Needs]) -> dict[Needs, list[JobSet]]:
        """Map the needs of each task to the sets whose jobs could run that task."""
        sets, by_resource = self.sets, defaultdict(list)
        for job_set in sets:
            for name in (*job_set.spec.all_resources, annotations.DURATION):
                by_resource[name].append(job_set)
        # There may be many pools, so look only at the sets that have a task's first resource.
        candidates = {needs: by_resource[needs[0][0]] if needs else sets for needs in all_needs}
        return {
            needs: [job_set for job_set in candidates[needs] if job_set.can_run(needs)]
            for needs in candidates
        }

    def expected_threads(self) -> int:
        """Return the threads that the default pool wants, or may grow to if it adapts."""
        pool = self.pools[DEFAULT_POOL]
        most = pool.settings.maximum if pool.settings else math.inf if pool.adapts else 0
        workers = max(
            pool.wanted("workers"), _WORKERS_WITHOUT_MAXIMUM if most == math.inf else most
        )
        return int(min(workers, self.job_limit * pool.base.spec.workers)) * pool.base.spec.threads

    def check_size(self, jobs: float, instead_of: Collection[JobSet] = ()) -> None:
        """Raise ValueError if this many more jobs would exceed ``max_jobs`` or the allocation.

        The new jobs replace those that the sets in ``instead_of`` want.
        """
        others = sum(job_set.wanted for job_set in self.sets if job_set not in instead_of)
        total = math.ceil(jobs) + others
        if self.places is not None and total > len(self.places):
            raise ValueError(f"That would be {total:,} jobs. {self.describe_room()}")
        if total > self._max_jobs:
            raise ValueError(
                f"That would be {total:,} jobs, and max_jobs is {self._max_jobs:,}. "
                "Ask for fewer, or raise max_jobs=."
            )

    def budget_error(self) -> BatchSystemError:
        """Return the error which says that ``max_core_hours`` is used up."""
        return BatchSystemError(f"{self.over_budget} {RAISE_BUDGET}")

    def require_budget(self) -> None:
        """Raise if ``max_core_hours`` is used up."""
        if self.over_budget:
            raise self.budget_error()

    def may_submit(self) -> bool:
        """Return whether the budget, and the allocation if there is one, allow another job."""
        has_place = self.places is None or bool(self.free_place())
        return has_place and not (self.over_budget or self.is_moving)

    def describe_room(self) -> str:
        """Return a message that says how many jobs fit in the allocation, and why no more do."""
        spec, jobs = next(iter(self.pools.values())).base.spec, len(self.places or ())
        room = (
            f"The allocation has room for {counted(jobs, 'job')}, which is "
            f"{counted(jobs * spec.workers, 'worker')} with cores={spec.cores} and "
            f"processes={spec.processes}."
        )
        advice = "For more workers, make the cluster with more processes= or fewer cores=."
        return "\n".join([room, *(self.unused_hosts.values() or [advice])])

    def free_place(self) -> Place | None:
        """Return the place in the allocation for the next job, or None if all are taken.

        An empty place is best. Failing that, a successor shares the place of a job that is leaving,
        so that it can take over that job's results.
        """
        jobs = self.jobs()
        taken = {job.array.place for job in jobs if not job.departure}
        occupied = {job.array.place for job in jobs}
        free = (place for place in self.places or () if place not in taken)
        return min(free, key=occupied.__contains__, default=None)

    # Pools and their sets

    def add_pool(self, name: str, options: JobOptions) -> None:
        """Add a pool that wants no jobs yet."""
        if name in self.pools:
            raise ValueError(f"Bad name={name!r}: the cluster already has a pool of that name.")
        base = JobSet(name, options, resolve(options, self.template), self.events)
        self.pools = {**self.pools, name: PoolState(base)}  # other threads may be iterating

    def add_set(self, pool: str, options: JobOptions) -> JobSet:
        """Add a set to a pool, for jobs whose options differ from the pool's own."""
        added = JobSet(pool, options, resolve(options, self.template), self.events)
        self.pools[pool].sets.append(added)
        return added

    def set_with(self, pool: str, options: JobOptions) -> JobSet:
        """Return a pool's set with these options, and add one if there is none."""
        same = (job_set for job_set in self.pools[pool].sets if job_set.options == options)
        return next(same, None) or self.add_set(pool, options)

    def prune(self) -> None:
        """Forget the added sets that neither want nor have any job.

        Those of large jobs stay, but a later task gets another try after a pause.
        """
        for pool in self.pools.values():
            unused = [job_set for job_set in pool.sets[1:] if not (job_set.wanted or job_set.jobs)]
            for job_set in unused:
                if job_set in pool.large_sets:
                    job_set.retries.reset()
                else:
                    pool.sets = [other for other in pool.sets if other is not job_set]

    def restore(self, job_set: JobSet) -> None:
        """Put back a set that ``prune`` may have forgotten, because jobs of it have turned up."""
        if job_set not in (sets := self.pools[job_set.pool].sets):
            sets.append(job_set)

    def follow_template(self) -> None:
        """Resolve each set's spec again if the template has changed."""
        if (text := repr(self.template)) != self._resolved_template:
            self._resolved_template = text
            for job_set in self.sets:
                with contextlib.suppress(TypeError, ValueError):  # the next submission raises it
                    job_set.spec = resolve(job_set.options, self.template)

    # Changes to what is wanted

    def scale(self, name: str, amount: int, unit: str, by_adaptive: bool, load: Load) -> None:
        """Make a pool want ``amount`` of ``unit``: "workers", "jobs", "cores" or "memory".

        A call by the user also turns off adaptive scaling, ends any pause, and wakes the pool.
        """
        pool = self.pools[name]
        if amount:
            self.check_size(amount / pool.base.spec.size(unit), instead_of=pool.sets)
        if amount and not by_adaptive:
            self.require_budget()
        if not by_adaptive:
            pool.set_adaptive(False)
            pool.resume()
            pool.wake()
        for job_set, jobs in pool.sizes_for(amount, unit, load).items():
            self.resize(job_set, jobs, by_adaptive)

    def limit_spending(self, core_hours: float | None, now: float) -> None:
        """Set ``max_core_hours``, and check what has been spent against the new limit."""
        self.max_core_hours, self.over_budget = core_hours, ""
        self.note_spending(self.meter.core_hours(now))

    def note_spending(self, core_hours: float) -> None:
        """Set ``over_budget`` if the core-hours spent so far have reached the limit."""
        if (limit := self.max_core_hours) and core_hours >= limit:
            self.over_budget = f"The cluster has used up its max_core_hours={limit:g}."

    def wake(self, pools: Iterable[str]) -> None:
        """Wake the pools with these names."""
        for name in pools:
            self.pools[name].wake()

    def wake_for(self, *all_needs: Needs) -> None:
        """Wake the pools that would submit jobs for tasks with these needs.

        A pool with GPUs or other resources wakes only if no other would run the task.
        """
        for needs, capable in self.capable_sets(all_needs).items():
            willing = [
                job_set
                for job_set in capable
                if self.pools[job_set.pool].would_submit(job_set, needs)
            ]
            plain = [job_set for job_set in willing if not job_set.spec.specialised]
            self.wake(job_set.pool for job_set in plain or willing)

    def resize(self, job_set: JobSet, jobs: int, by_adaptive: bool) -> None:
        """Resize a set, but let it grow only up to ``max_jobs`` or a full allocation."""
        job_set.resize(min(jobs, job_set.wanted + self.room), by_adaptive)

    def stop(
        self, workers: Collection[str], by_adaptive: bool, at_once: bool, now: float, load: Load
    ) -> list[str]:
        """Stop the jobs that these worker names, addresses or job ids belong to.

        Return the ids of those jobs. With ``at_once``, they are cancelled without draining.
        """
        by_address = {address: job.job_id for job in self.jobs() for address in job.addresses}
        names = set(workers)
        found = dict.fromkeys(self.find(by_address.get(name, name)) for name in workers)
        chosen: dict[JobSet, list[Job]] = {}
        for job_set, job in filter(None, found):
            # Dask's Adaptive counts workers. If we ended a job for one of its several workers,
            # Adaptive would ask for the others again.
            if not by_adaptive or names.issuperset(job.array.worker_names(job.job_id)):
                chosen.setdefault(job_set, []).append(job)
        for job_set, jobs in chosen.items():
            if by_adaptive:
                # Let any surplus from the user's own scaling leave first. It must not get an
                # optional departure, which would allow it to stay.
                job_set.review(now, load)
            job_set.stop(jobs, now, by_adaptive, deadline=now if at_once else math.inf)
            job_set.review(now, load)  # so that the next call finds any surplus already leaving
        return [job.job_id for jobs in chosen.values() for job in jobs]

    def stop_all(self, deadline: float, now: float) -> None:
        """Want no jobs, and give those with workers until ``deadline`` to end by themselves."""
        for job_set in self.sets:
            job_set.stop(list(job_set.jobs.values()), now, deadline=deadline)
            job_set.resize(0)

    def end_all(self, now: float) -> None:
        """Mark every job as ended, when the keeper has taken over cancelling them."""
        self.stop_all(now, now)
        for job_set in self.sets:
            job_set.end(list(job_set.jobs.values()), now)
