"""All of a cluster's pools and jobs, and the way from a worker's name to its job. No I/O."""

from __future__ import annotations

import re
from collections import deque

from .jobs import Job
from .kinds import Kind
from .pool import Pool

_HISTORY = 200


class Fleet:
    def __init__(self) -> None:
        self.pools: list[Pool] = []
        # Kept apart, so that cancelling a thousand jobs does not push out the one that failed.
        self._failed: deque[Job] = deque(maxlen=_HISTORY)
        self._finished: deque[Job] = deque(maxlen=_HISTORY)
        #: Jobs that have failed since the watch last looked.
        self.news: deque[Job] = deque(maxlen=_HISTORY)

    def add(self, kind: Kind) -> Pool:
        self.pools.append(Pool(kind, self._remember))
        return self.pools[-1]

    def _remember(self, job: Job) -> None:
        (self._failed if job.failed else self._finished).append(job)
        if job.failed:
            self.news.append(job)

    def group(self, name: str) -> list[Pool]:
        """A named pool's own kind, then those that overrides have added to it."""
        return [pool for pool in self.pools if pool.kind.pool == name]

    def prune(self, busy: set[Pool]) -> None:
        """Forget added kinds of which nothing is wanted or left."""
        first = {pool.kind.pool: pool for pool in reversed(self.pools)}
        keep = busy.union(first.values())
        self.pools = [pool for pool in self.pools if pool.wanted or pool.jobs or pool in keep]

    def live(self) -> dict[str, Job]:
        """A copy, made in steps that another thread cannot disturb."""
        jobs: dict[str, Job] = {}
        for pool in tuple(self.pools):
            jobs.update(pool.jobs)
        return jobs

    def ended(self) -> dict[str, Job]:
        jobs = [*self._failed.copy(), *self._finished.copy()]
        return {job.job_id: job for job in sorted(jobs, key=lambda job: job.ended_at or 0)}

    def find(self, name: object) -> tuple[Pool, Job] | None:
        """The live job with this id, or with a worker of this name."""
        for job_id in (str(name), re.sub(r"-\d+$", "", str(name))):
            for pool in self.pools:
                if job_id in pool.jobs:
                    return pool, pool.jobs[job_id]
        return None

    def expects_workers(self) -> bool:
        return any(pool.expects_workers() for pool in self.pools)
