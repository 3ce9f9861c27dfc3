"""All that the cluster, its pools, its Adaptive, the command line and the display may ask.

Only plain data passes here, so the controller may be in another process.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..backends.jobs import Reason, State
from ..backends.requests import Site
from ..state.events import (
    Change,
    Event,
    JobEvent,
    Listener,
    ScalingEvent,
    TimedWarning,
    WarningEvent,
)
from ..state.jobs import JobStatus
from ..state.pool import DEFAULT_POOL, AdaptiveSettings, PoolStatus
from .outcomes import Failure, TaskCounts

__all__ = ["DEFAULT_POOL", "AdaptiveSettings", "Change", "Control", "Event", "Failure", "JobEvent",
           "JobStatus", "Listener", "PoolStatus", "Reason", "Snapshot", "State", "TaskCounts",
           "TimedWarning", "WarningEvent"]  # fmt: skip


class Snapshot(NamedTuple):
    """The cluster's pools and settings at one moment. Its jobs are in the stream of events."""

    pools: Mapping[str, PoolStatus]
    #: These are empty until the cluster has started.
    site: Site = Site(backend="", dialect="")
    address: str = ""  # at which workers and other hosts reach the scheduler
    dashboard_link: str = ""
    max_jobs: int = 0
    max_core_hours: float | None = None
    #: Once the core-hours are used up: the sentence that says so.
    over_budget: str = ""
    tasks: TaskCounts = TaskCounts()
    failed_jobs: int = 0
    #: The warnings that are not over yet, the oldest first.
    warnings: Sequence[TimedWarning] = ()
    #: When all this was last known to be true. Like the warnings' times, it is a monotonic time.
    time: float = 0

    def shifted(self, seconds: float) -> "Snapshot":
        """Return a copy with the times on a clock that is ``seconds`` ahead."""
        warnings = [TimedWarning(time + seconds, event) for time, event in self.warnings]
        return self._replace(warnings=warnings, time=self.time + seconds)


class Control(Protocol):
    """What a controller does, whether it is in this process or behind a detached handle.

    Plain methods may be called from any thread, and never wait for the batch system. Coroutines run
    on the cluster's event loop. A change to a closed cluster raises.
    """

    #: DRMAA template attributes, read at each submission.
    template: dict[str, Any]

    def subscribe(self, listener: Listener) -> None:
        """Call ``listener`` with each event from now on, on an event loop."""

    def require_open(self) -> None:
        """Raise if the cluster is closed, or belongs to another process."""

    def snapshot(self) -> Snapshot:
        """Return the pools and settings as they are now."""

    def workers(self) -> dict[str, dict[str, Any]]:
        """Return what Dask's scheduler knows of each connected worker, by address."""

    def check(self, pool: str, overrides: Mapping[str, Any], workers: int = 0) -> None:
        """Raise now what would otherwise fail in the background, for that many such workers."""

    def usage(self, fresh: bool = True) -> dict[str, Any]:
        """Return the usage as plain data, also after the close.

        If not ``fresh``, it may be a second old, and costs no call to another process.
        """

    def failures(self) -> list[Failure]:
        """Return the failed tasks that are owed, or that an owed task needs, the oldest first."""

    def job_script(self) -> str:
        """Return the text of the next job script, headed by its request."""

    def script_path(self) -> str:
        """Return the path of the next job script, or of the user's own script."""

    def add_pool(self, name: str, overrides: Mapping[str, Any]) -> None:
        """Add a pool whose jobs have the cluster's keywords with these overrides."""

    def resize(self, pool: str, amount: int, unit: str, by_adaptive: bool) -> None:
        """Set the pool's wanted size to ``amount`` of workers, jobs, cores or memory.

        Jobs that an Adaptive gives up stay if their work has nowhere to go. A size that the user
        sets ends adaptation, and any pause in submission.
        """

    def stop(self, workers: Sequence[str], by_adaptive: bool, at_once: bool = False) -> list[str]:
        """End jobs, given by id, worker name or address, and return their ids."""

    def limit_spending(self, core_hours: float | None) -> None:
        """Set ``max_core_hours``. None removes the limit."""

    def set_adaptive(self, pool: str, adaptive: bool, settings: AdaptiveSettings | None) -> None:
        """Say whether an Adaptive sizes the pool. A new one ends any pause in submission."""

    async def adapt(self, pool: str, settings: AdaptiveSettings) -> list[ScalingEvent]:
        """Run one round of our adaptive policy for the pool, and return its decisions."""

    async def submit(self, n: int, overrides: Mapping[str, Any], replace: bool = True) -> list[str]:
        """Submit ``n`` more jobs in the default pool, all or none, and return their ids."""

    async def running_workers(self, awaited: int, waited: float) -> int:
        """Return how many workers are up, to a caller that has ``waited`` that many seconds.

        Raises the cause if the ``awaited`` number cannot come.
        """

    async def close(self) -> None:
        """End all jobs and the scheduler, or for a detached cluster only this handle."""
