"""The public interface of a pool: a fixed size, or an ``Adaptive`` that chooses the size."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import distributed
from distributed.utils import NoOpAwaitable

from . import adaptive
from .config import reference
from .control.history import History
from .control.interface import DEFAULT_POOL, AdaptiveSettings, Control
from .dask_ext.cluster import BaseCluster, called_by_adaptive
from .display.jobs import JobTable
from .utils import checks, units
from .utils.output import counted

_P = ParamSpec("_P")
_T = TypeVar("_T")
_AMOUNTS: dict[str, checks.Check] = {
    "n": checks.count,
    "jobs": checks.count,
    "cores": checks.count,
    "memory": lambda value: 0 if value == 0 else units.size(value),
}


def postponable(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a method of a cluster or a pool only note its call, while ``postponed_calls`` is a list.

    It is one while a subclass's ``__init__`` makes a handle that must not, or cannot yet, scale.
    """

    @functools.wraps(method)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> Any:
        owner: Any = arguments[0]
        if owner.postponed_calls is None:
            return method(*arguments, **keywords)
        return owner.postponed_calls.append(functools.partial(method, *arguments, **keywords))

    return call


class Pool:
    """Jobs of one kind on a cluster's scheduler, which scale and fail on their own.

    Get a pool from ``cluster.add_pool()`` or ``cluster.pools``, and do not construct one.

    Parameters
    ----------
    name : str
        Name of the pool, which is also its attribute ``name``.
    cluster : DRMAACluster
        The cluster that the pool belongs to.
    controller : Control
        The cluster's controller, which submits and cancels the jobs.
    history : History
        The cluster's record of its jobs.
    """

    def __init__(
        self, name: str, cluster: BaseCluster, controller: Control, history: History
    ) -> None:
        self.name = name
        self.adaptive: distributed.Adaptive | None = None
        self._cluster, self._controller, self._history = cluster, controller, history
        self._adaptive_keywords: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<pool {self.name!r}: {counted(len(self.workers), 'job')}>"

    @property
    def workers(self) -> JobTable:
        """This pool's live jobs, by job id."""
        jobs = self._history.live.copy().values()
        return JobTable({job.job_id: job for job in jobs if job.pool == self.name})

    @postponable
    @reference.with_parameters(reference.SCALE)
    def scale(
        self,
        n: int | None = None,
        *,
        jobs: int | None = None,
        cores: int | None = None,
        memory: str | float | None = None,
    ) -> Any:
        """Hold the pool at a fixed size, rounded up to whole jobs. Give exactly one amount.

        This returns at once, and ends the pool's adaptive scaling.
        """
        given = checks.apply(_AMOUNTS, {"n": n, "jobs": jobs, "cores": cores, "memory": memory})
        amounts = {unit: amount for unit, amount in given.items() if amount is not None}
        if len(amounts) != 1:
            raise TypeError("scale() takes one of n, jobs=, cores= and memory=.")
        [(unit, amount)] = amounts.items()
        by_adaptive = called_by_adaptive()
        if amount and not by_adaptive:  # an Adaptive would only log the error, again and again
            self._controller.check(self.name, {})
        self._controller.resize(self.name, amount, "workers" if unit == "n" else unit, by_adaptive)
        if not by_adaptive:
            self._replace_adaptive(None)
            self._adaptive_keywords = {}
        return NoOpAwaitable() if self._cluster.asynchronous else None

    @postponable
    @reference.with_parameters(reference.ADAPT)
    def adapt(
        self, Adaptive: type[distributed.Adaptive] = adaptive.Adaptive, **keywords: Any
    ) -> Any:
        """Scale the pool to the waiting tasks that it can run, and return the ``Adaptive``.

        A second call keeps the keywords that it does not repeat.
        """
        # Another handle of a detached cluster may have set bounds.
        earlier = dict(self._adaptive_keywords)
        settings = self._controller.snapshot().pools[self.name].settings
        if settings and not self.adaptive:
            earlier.update(minimum=settings.minimum, maximum=settings.maximum)
        if issubclass(Adaptive, adaptive.Adaptive):
            earlier.pop("worker_key", None)  # only Dask's own Adaptive takes this
        keywords = {**earlier, **self.bounds_in_workers(keywords)}
        policy: distributed.Adaptive
        if issubclass(Adaptive, adaptive.Adaptive):
            policy = Adaptive(self._cluster, pool=self, **keywords)
        elif self.name == DEFAULT_POOL:
            self._controller.check(self.name, {})
            policy = Adaptive(self._cluster, **{"worker_key": _job_of, **keywords})
            self.follow(policy, None)
        else:
            raise TypeError("Only a subclass of dask_drmaa.Adaptive can adapt an added pool.")
        self._adaptive_keywords = keywords
        return policy

    # Not part of the API: the cluster and our Adaptive use these.

    @property
    def postponed_calls(self) -> list[Callable[[], object]] | None:
        """The cluster's list of that name."""
        return self._cluster.postponed_calls

    def follow(self, policy: distributed.Adaptive, settings: AdaptiveSettings | None) -> None:
        """Let ``policy`` choose the pool's size from now on, and stop the previous Adaptive."""
        self._replace_adaptive(policy)
        self._controller.set_adaptive(self.name, True, settings)

    def notice_stop(self) -> None:
        """Tell the controller if the pool's Adaptive has been stopped."""
        if self.adaptive and self.adaptive.state == "stopped":
            with contextlib.suppress(RuntimeError):  # the cluster has closed
                self._controller.set_adaptive(self.name, False, None)

    def _replace_adaptive(self, new: distributed.Adaptive | None) -> None:
        old, self.adaptive = self.adaptive, new
        if old:
            old.stop()

    def bounds_in_workers(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Convert bounds such as ``maximum_cores`` to ``minimum`` and ``maximum``, in workers."""
        spec = self._controller.snapshot().pools[self.name].spec
        for bound, unit in itertools.product(("minimum", "maximum"), ("jobs", "cores", "memory")):
            name = f"{bound}_{unit}"
            given = keywords.pop(name, None)
            if given == math.inf:
                keywords[bound] = given
            elif given is not None:
                jobs = checks.apply_one(name, given, _AMOUNTS[unit]) / spec.size(unit)
                if bound == "maximum" and 0 < jobs < 1:
                    raise ValueError(f"Bad {name}={given!r}: one job has more than that.")
                rounded = math.ceil(jobs) if bound == "minimum" else math.floor(jobs)
                keywords[bound] = rounded * spec.workers
        return keywords


def _job_of(worker: Any) -> Any:
    """Return a worker's job id, by which Dask's Adaptive retires a job's workers together."""
    return worker.extra.get("job_id", worker.name)
