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
from . import workers
from .events import EventStream
from .job_set import JobSet, Load
from .jobs import Job
from .meter import Meter
from .pool import PoolState


class ClusterState:
    def __init__(
        self, template: dict[str, Any], max_jobs: int, places: Sequence[Place] | None = None
    ) -> None:
        #: The user may change this at any time, from any thread.
        self.template = template
        self.events = EventStream()
        self.meter = Meter()
        self.events.subscribe(self.meter.record)
        self.max_core_hours: float | None = None
        #: Says so, once those are used up. Then no job is submitted.
        self.over_budget = ""
        self.pools: dict[str, PoolState] = {}
        self.closed = False
        #: In an allocation: where jobs can run now, the best first, and why not on other hosts.
        self.places = places
        self.unused_hosts: dict[str, str] = {}
        self._max_jobs = max_jobs
        self._resolved_template = ""

    # What is known

    @property
    def sets(self) -> list[JobSet]:
        return [each for pool in self.pools.values() for each in pool.sets]

    @property
    def most_jobs(self) -> int:
        return self._max_jobs if self.places is None else min(self._max_jobs, len(self.places))

    @property
    def room(self) -> int:
        """For more jobs than are wanted."""
        return max(0, self.most_jobs - sum(each.wanted for each in self.sets))

    def jobs(self) -> list[Job]:
        return [job for each in self.sets for job in each.jobs.values()]

    def find(self, name: object) -> tuple[JobSet, Job] | None:
        """The live job with this id, or with a worker of this name."""
        for job_id in (str(name), re.sub(r"-\d+$", "", str(name))):
            for each in self.sets:
                if job_id in each.jobs:
                    return each, each.jobs[job_id]
        return None

    def note_cause(self, job: Job, cause: Cause) -> None:
        """The job may have ended meanwhile, and then its record stays as it is."""
        if found := self.find(job.job_id):
            workers.note_cause(found[0], job, cause)

    def able(self, every_need: Iterable[Needs]) -> dict[Needs, list[JobSet]]:
        """For each, the sets whose jobs can run a task that has it."""
        sets, having = self.sets, defaultdict(list)
        for each in sets:
            for name in each.spec.resources:
                having[name].append(each)
        likely = {needs: having[needs[0][0]] if needs else sets for needs in every_need}
        return {needs: [s for s in likely[needs] if s.spec.slots(needs)] for needs in likely}

    def check_size(self, jobs: float, instead_of: Collection[JobSet] = ()) -> None:
        total = math.ceil(jobs) + sum(each.wanted for each in self.sets if each not in instead_of)
        if self.places is not None and total > len(self.places):
            raise ValueError(f"That would be {total:,} jobs. {self.describe_room()}")
        if total > self._max_jobs:
            raise ValueError(
                f"That would be {total:,} jobs, and max_jobs is {self._max_jobs:,}. "
                "If you mean it, raise max_jobs=."
            )

    def budget_error(self) -> BatchSystemError:
        return BatchSystemError(f"{self.over_budget} {RAISE_BUDGET}")

    def require_budget(self) -> None:
        if self.over_budget:
            raise self.budget_error()

    def may_submit(self) -> bool:
        return not self.over_budget and (self.places is None or bool(self.free_place()))

    def describe_room(self) -> str:
        spec, jobs = next(iter(self.pools.values())).base.spec, len(self.places or ())
        room = (
            f"The allocation has room for {jobs:,} job(s), which is {jobs * spec.workers:,} "
            f"worker(s) with cores={spec.cores} and processes={spec.processes}."
        )
        advice = "For more workers, make the cluster with more processes= or fewer cores=."
        return "\n".join([room, *(self.unused_hosts.values() or [advice])])

    def free_place(self) -> Place | None:
        """A successor may share the place of a job that leaves, to take over its data."""
        jobs = self.jobs()
        taken = {job.array.place for job in jobs if not job.departure}
        shared = {job.array.place for job in jobs}
        free = (place for place in self.places or () if place not in taken)
        return min(free, key=shared.__contains__, default=None)

    # Pools and their sets

    def add_pool(self, name: str, options: JobOptions) -> None:
        if name in self.pools:
            raise ValueError(f"Bad name={name!r}: the cluster already has a pool of that name.")
        base = JobSet(name, options, resolve(options, self.template), self.events)
        self.pools = {**self.pools, name: PoolState(base)}  # another thread may be reading

    def add_set(self, pool: str, options: JobOptions) -> JobSet:
        added = JobSet(pool, options, resolve(options, self.template), self.events)
        self.pools[pool].sets.append(added)
        return added

    def prune(self) -> None:
        """Forget added sets of which nothing is wanted or left."""
        for pool in self.pools.values():
            pool.sets = [pool.base, *(each for each in pool.sets[1:] if each.wanted or each.jobs)]

    def restore(self, job_set: JobSet) -> None:
        """Jobs may turn up for a set that was forgotten."""
        if job_set not in (sets := self.pools[job_set.pool].sets):
            sets.append(job_set)

    def follow_template(self) -> None:
        """Resolve each set's spec again if the template has changed."""
        if (text := repr(self.template)) != self._resolved_template:
            self._resolved_template = text
            for each in self.sets:
                with contextlib.suppress(TypeError, ValueError):  # the next submission raises it
                    each.spec = resolve(each.options, self.template)

    # What is wanted

    def scale(self, name: str, amount: int, unit: str, by_adaptive: bool, load: Load) -> None:
        """A person's choice also ends adaptation, and any pause."""
        pool = self.pools[name]
        if amount:
            self.check_size(amount / pool.base.spec.size(unit), instead_of=pool.sets)
        if amount and not by_adaptive:
            self.require_budget()
        if not by_adaptive:
            pool.set_adaptive(False)
            pool.resume()
            pool.wake()
        for each, jobs in pool.sizes_for(amount, unit, load).items():
            self.resize(each, jobs, by_adaptive)

    def limit_spending(self, core_hours: float | None, now: float) -> None:
        self.max_core_hours, self.over_budget = core_hours, ""
        self.note_spending(self.meter.core_hours(now))

    def note_spending(self, core_hours: float) -> None:
        if (limit := self.max_core_hours) and core_hours >= limit:
            self.over_budget = f"The cluster has used up its max_core_hours={limit:g}."

    def wake(self, pools: Iterable[str]) -> None:
        for name in pools:
            self.pools[name].wake()

    def wake_for(self, *every_need: Needs) -> None:
        """The pools that could run such tasks. Specialised ones only if no other can."""
        for needs, able in self.able(every_need).items():
            asked_for = [each for each in able if self.pools[each.pool].would_submit(each, needs)]
            plain = [each for each in asked_for if not (needs or each.spec.specialised)]
            self.wake(each.pool for each in plain or asked_for)

    def resize(self, job_set: JobSet, jobs: int, by_adaptive: bool) -> None:
        """Growth ends at ``max_jobs``, or when the allocation is full."""
        job_set.resize(min(jobs, job_set.wanted + self.room), by_adaptive)

    def stop(
        self, workers: Collection[str], by_adaptive: bool, at_once: bool, now: float, load: Load
    ) -> list[str]:
        by_address = {address: job.job_id for job in self.jobs() for address in job.addresses}
        names = set(workers)
        found = dict.fromkeys(self.find(by_address.get(name, name)) for name in workers)
        chosen: dict[JobSet, list[Job]] = {}
        for each, job in filter(None, found):
            # Dask's Adaptive thinks in workers. Ending a job for one of several would make it ask
            # for the others again.
            if not by_adaptive or names.issuperset(job.array.worker_names(job.job_id)):
                chosen.setdefault(each, []).append(job)
        for each, jobs in chosen.items():
            if by_adaptive:
                each.review(now, load)  # what a person has given up is not the policy's to keep
            each.stop(jobs, now, by_adaptive, deadline=now if at_once else math.inf)
            each.review(now, load)  # so that the next call finds any surplus already leaving
        return [job.job_id for jobs in chosen.values() for job in jobs]

    def stop_all(self, deadline: float, now: float) -> None:
        """Want nothing, and give connected jobs until ``deadline`` to end by themselves."""
        for each in self.sets:
            each.stop(list(each.jobs.values()), now, deadline=deadline)
            each.resize(0)

    def end_all(self, now: float) -> None:
        """Someone else has cancelled every job."""
        self.stop_all(now, now)
        for each in self.sets:
            each.end(list(each.jobs.values()), now)
