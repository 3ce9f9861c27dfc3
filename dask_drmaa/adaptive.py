"""What ``adapt()`` returns: its settings, and Dask's timer, which runs the controller's policy."""

import math
from collections.abc import Mapping
from typing import Any

import dask.config
import distributed
from distributed.deploy import Cluster

from .config import hints
from .control.interface import AdaptiveSettings, Control
from .utils import checks, units

_INTERVAL = 0.5


class Adaptive(distributed.Adaptive):
    """Dask's adaptive scaling, with a policy for workers that take long to get.

    Made by ``cluster.adapt()``. ``minimum`` and ``maximum`` count workers. ``idle_timeout`` is how
    long an idle job is kept; by default, about as long as jobs have waited in the queue.
    """

    def __init__(self, cluster: Cluster, *legacy: Any, pool: Any = None, **keywords: Any) -> None:
        self.state = "inactive"  # Dask's __del__ reads it, even after an error here
        ours, keywords = hints.adaptive_arguments(cluster, legacy, keywords, by_hand=not pool)
        values = _checked(keywords)
        self._pool, self._default_pool = pool or ours.default_pool, ours.default_pool
        self._controller: Control = ours.controller
        self._controller.check(self._pool.name, {}, workers=values.get("minimum", 0))
        self._idle_timeout = values.pop("idle_timeout", None)
        self._log_filter = ours.log_filter
        with self._log_filter.applied():
            super().__init__(ours, **{"interval": _INTERVAL, **values})
        self._pool.follow(self, self._settings())

    async def adapt(self) -> None:
        self._default_pool.notice_stop()  # Dask's own Adaptive tells nobody when it stops
        if self._pool.adaptive is self:
            self.log.extend(await self._controller.adapt(self._pool.name, self._settings()))

    def _settings(self) -> AdaptiveSettings:
        linger = self.wait_count * (self.interval or 0)
        return AdaptiveSettings(
            self.minimum, self.maximum, self.target_duration, linger, self._idle_timeout
        )

    def stop(self, reason: str = "unknown") -> None:
        if self.state in ("starting", "running"):
            with self._log_filter.applied():
                super().stop(reason)
            self._pool.notice_stop()


def settings_for(bounds: Mapping[str, Any]) -> AdaptiveSettings:
    """What ``adapt`` would set, given ``minimum``, ``maximum`` and ``idle_timeout``."""
    values, usual = _checked(bounds), dask.config.get("distributed.adaptive")
    return AdaptiveSettings(
        values.get("minimum", usual["minimum"]),
        values.get("maximum", usual["maximum"]),
        units.timeout(usual["target-duration"]),
        usual["wait-count"] * _INTERVAL,
        values.get("idle_timeout"),
    )


def _checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    values = {k: v for k, v in checks.apply(_CHECKS, keywords).items() if v is not None}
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
