"""The object that ``adapt()`` returns. It holds the settings; the controller has the policy."""

import math
from collections.abc import Mapping
from typing import Any

import dask.config
import distributed

from .config import hints, reference
from .control.interface import AdaptiveSettings, Control
from .utils import checks, units

_INTERVAL = 0.5


@reference.with_parameters(
    """
    cluster : DRMAACluster
        The cluster to scale. It is the only positional argument.
    pool : Pool, optional
        The pool to scale, if not the cluster's default pool.
    """,
    reference.ADAPTIVE,
)
class Adaptive(distributed.Adaptive):
    """Scale a cluster to its waiting tasks, allowing for jobs that wait long in the queue.

    ``cluster.adapt()`` makes one. It runs until ``stop()``, or until the next ``scale()`` or
    ``adapt()`` of the same pool.
    """

    state = "inactive"  # Dask's __del__ reads this, even after __init__ has raised

    def __init__(self, cluster: Any, *misplaced: Any, pool: Any = None, **keywords: Any) -> None:
        if misplaced or not hasattr(cluster, "default_pool"):
            raise TypeError(
                "Adaptive takes a DRMAACluster and then only keywords, as in "
                "Adaptive(cluster, maximum=10). It takes no scheduler."
            )
        values = checked(keywords)
        self._pool, self._default_pool = pool or cluster.default_pool, cluster.default_pool
        self._controller: Control = cluster.controller
        self._controller.check(self._pool.name, {}, workers=values.get("minimum", 0))
        self._idle_timeout = values.pop("idle_timeout", None)
        super().__init__(cluster, **{"interval": _INTERVAL, **values})
        self._pool.follow(self, self._settings())

    async def adapt(self) -> None:
        """Run one round of the policy. Dask's timer calls this every ``interval``."""
        self._default_pool.notice_stop()  # Dask's own Adaptive tells nobody when it stops
        if self._pool.adaptive is self:
            self.log.extend(await self._controller.adapt(self._pool.name, self._settings()))

    def _settings(self) -> AdaptiveSettings:
        linger = self.wait_count * (self.interval or 0)
        return AdaptiveSettings(
            self.minimum, self.maximum, self.target_duration, linger, self._idle_timeout
        )

    def stop(self, reason: str = "unknown") -> None:
        """Stop adapting. The pool keeps its present size.

        Parameters
        ----------
        reason : str, default "unknown"
            Why it is stopped, for Dask's log.
        """
        if self.state in ("starting", "running"):
            super().stop(reason)
            self._pool.notice_stop()


def settings_for(bounds: Mapping[str, Any]) -> AdaptiveSettings:
    """Return the settings that ``adapt(**bounds)`` would make, without needing a cluster."""
    values, usual = checked(bounds), dask.config.get("distributed.adaptive")
    return AdaptiveSettings(
        values.get("minimum", usual["minimum"]),
        values.get("maximum", usual["maximum"]),
        units.timeout(usual["target-duration"]),
        usual["wait-count"] * _INTERVAL,
        values.get("idle_timeout"),
    )


def checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Check the keywords of ``Adaptive``, and return those that are set."""
    given = checks.apply(_CHECKS, keywords, advice=hints.ADAPTIVE_ADVICE)
    values = {name: value for name, value in given.items() if value is not None}
    if values.get("minimum", 0) > values.get("maximum", math.inf):
        raise ValueError(f"Bad minimum={values['minimum']}: it is above the maximum.")
    return values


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
