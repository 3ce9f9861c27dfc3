"""A named pool as users see it: how many of its jobs are wanted, and who decides that."""

from __future__ import annotations

import itertools
import math
import traceback
from typing import TYPE_CHECKING, Any

import distributed
from distributed.deploy.adaptive_core import AdaptiveCore

from . import checks, units
from .adaptive import Adaptive
from .display import JobTable
from .kinds import Kind
from .options import JobOptions
from .pool import Pool, cost_of_losing

if TYPE_CHECKING:
    from .cluster import DRMAACluster

MAIN = "default"

_AMOUNTS: dict[str, checks.Check] = {
    "n": checks.count,
    "jobs": checks.count,
    "cores": checks.count,
    "memory": lambda value: 0 if value == 0 else units.size(value),
}


def called_by_adaptive() -> bool:
    """Dask's own Adaptive uses the same methods as people do, and gives no other sign."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code is AdaptiveCore.adapt.__code__ for frame, _ in frames)


class WorkerPool:
    """Jobs of one sort on a cluster's scheduler. Made by ``cluster.add_pool()``."""

    def __init__(self, cluster: DRMAACluster, kind: Kind) -> None:
        self.name = kind.pool
        self.kind = kind
        self.adaptive: distributed.Adaptive | None = None
        self._cluster = cluster
        self._adaptive_keywords: dict[str, Any] = {}
        cluster._fleet.add(kind)

    def __repr__(self) -> str:
        return f"<pool {self.name!r}: {len(self.workers)} job(s)>"

    @property
    def workers(self) -> JobTable:
        """This pool's live jobs, by job id."""
        return JobTable(
            {id: job for id, job in self._cluster.workers.items() if job.pool == self.name}
        )

    def scale(
        self,
        n: int | None = None,
        *,
        jobs: int | None = None,
        cores: int | None = None,
        memory: str | float | None = None,
    ) -> Any:
        """Hold the pool at ``n`` workers, or at one of the other amounts, in whole jobs."""
        given = checks.apply(_AMOUNTS, {"n": n, "jobs": jobs, "cores": cores, "memory": memory})
        amounts = {unit: amount for unit, amount in given.items() if amount is not None}
        if len(amounts) != 1:
            raise TypeError("scale() takes one of n, jobs=, cores= and memory=.")
        [(unit, amount)] = amounts.items()
        if amount:
            self.check_size(amount / self._size(self.kind.options, unit))
            self._cluster._check(self.kind)
        return self._cluster._change(self._scale, unit, amount, called_by_adaptive())

    def adapt(self, Adaptive: type[distributed.Adaptive] = Adaptive, **keywords: Any) -> Any:
        """Follow the waiting tasks. See ``dask_drmaa.Adaptive`` for the keywords.

        Each of ``minimum`` and ``maximum`` can instead be given with ``_jobs``, ``_cores`` or
        ``_memory`` at its end.
        """
        self._cluster._check(self.kind)
        keywords = {**self._adaptive_keywords, **self._in_workers(keywords)}
        if issubclass(Adaptive, _OURS):
            adaptive: distributed.Adaptive = Adaptive(self._cluster, pool=self, **keywords)
        elif self.name == MAIN:
            adaptive = Adaptive(self._cluster, **{"worker_key": _job_of, **keywords})
            self.hand_over_to(adaptive)
        else:
            raise TypeError("Only a subclass of dask_drmaa.Adaptive can adapt an added pool.")
        self._adaptive_keywords = keywords
        return adaptive

    # For the cluster and its Adaptive. Methods that change anything run on the event loop.

    @property
    def pools(self) -> list[Pool]:
        return self._cluster._fleet.group(self.name)

    @property
    def adapts(self) -> bool:
        return self.adaptive is not None and self.adaptive.state != "stopped"

    def takes_plain_tasks(self, pool: Pool) -> bool:
        return pool.kind is self.kind and (self.name == MAIN or not pool.kind.special)

    def hand_over_to(self, adaptive: distributed.Adaptive | None) -> None:
        """Let ``adaptive`` decide from now on, or with None the user. Either ends a pause."""

        def change() -> None:
            if self.adaptive:
                self.adaptive.stop()
            self.adaptive = adaptive
            for pool in self.pools:
                if pool.retries.paused_by and pool.kind is not self.kind:
                    pool.wanted -= pool.missing()  # its overrides cannot be mended
                pool.retries.reset()

        self._cluster._change(change)

    def check_size(self, jobs: float, adding: bool = False) -> None:
        pools = self._cluster._fleet.pools
        others = sum(pool.wanted for pool in pools if adding or pool.kind.pool != self.name)
        if math.ceil(jobs) + others > (ceiling := self._cluster._options.max_jobs):
            raise ValueError(
                f"That would be {math.ceil(jobs) + others:,} jobs, and max_jobs is {ceiling:,}. "
                "If you mean it, raise max_jobs=."
            )

    def resize(self, pool: Pool, jobs: int, may_stay: bool) -> None:
        others = sum(other.wanted for other in self._cluster._fleet.pools if other is not pool)
        pool.wanted = min(jobs, max(pool.wanted, self._cluster._options.max_jobs - others))
        pool.may_stay = may_stay
        self._cluster._wake()

    def _scale(self, unit: str, amount: int, automatic: bool) -> None:
        if not automatic:
            self.hand_over_to(None)
            self._adaptive_keywords = {}
            for job in self.workers.values():
                job.may_stay = False
        pools = self.pools
        size = {pool: self._size(pool.kind.options, unit) if amount else 1 for pool in pools}
        wanted = {pool: pool.wanted for pool in pools}
        total = sum(wanted[pool] * size[pool] for pool in pools)
        if total < amount:
            wanted[pools[0]] += math.ceil((amount - total) / size[pools[0]])
        for pool in self._cheapest_first(pools) if total > amount else ():
            if total - size[pool] >= amount and wanted[pool]:
                wanted[pool] -= 1
                total -= size[pool]
        for pool in pools:
            self.resize(pool, wanted[pool], may_stay=automatic)

    def _cheapest_first(self, pools: list[Pool]) -> list[Pool]:
        """Each pool once for each of its wanted jobs, in the order in which to give those up."""
        if len(pools) == 1:
            return pools * pools[0].wanted
        load = self._cluster._load
        costs = [((-1,), pool) for pool in pools for _ in range(pool.missing())]
        ranked = [*costs, *((cost_of_losing(j, load), p) for p in pools for j in p.counted())]
        return [pool for _, pool in sorted(ranked, key=lambda pair: pair[0])]

    @staticmethod
    def _size(options: JobOptions, unit: str) -> int:
        """How much of ``unit`` one job is."""
        size = {"n": options.processes, "jobs": 1, "cores": options.cores, "memory": options.memory}
        if (amount := size[unit]) is None:
            raise ValueError("To scale by memory, say how much one job has, with memory=.")
        return amount

    def _in_workers(self, keywords: dict[str, Any]) -> dict[str, Any]:
        options = self.kind.options
        for bound, unit in itertools.product(("minimum", "maximum"), ("jobs", "cores", "memory")):
            name = f"{bound}_{unit}"
            given = keywords.pop(name, None)
            if given == math.inf:
                keywords[bound] = given
            elif given is not None:
                [amount] = checks.apply({name: _AMOUNTS[unit]}, {name: given}).values()
                jobs = amount / self._size(options, unit)
                if bound == "maximum" and 0 < jobs < 1:
                    raise ValueError(f"Bad {name}={given!r}: one job has more than that.")
                rounded = math.ceil(jobs) if bound == "minimum" else math.floor(jobs)
                keywords[bound] = rounded * options.processes
        return keywords


_OURS = Adaptive  # in adapt(), a parameter that Dask has named hides it


def _job_of(worker: Any) -> Any:
    return worker.extra.get("job_id", worker.name)
