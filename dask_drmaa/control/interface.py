"""All that the cluster, its pools, its Adaptive, the command line and the display may ask.

Only plain data passes here, so the controller may be in another process.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..backends.jobs import Reason, State
from ..backends.requests import Site
from ..state.events import Event, JobEvent, Listener, ScalingEvent, WarningEvent
from ..state.jobs import JobStatus
from ..state.pool import DEFAULT_POOL, AdaptiveSettings, PoolStatus

__all__ = ["DEFAULT_POOL", "AdaptiveSettings", "Control", "Event", "JobEvent", "JobStatus",
           "Listener", "PoolStatus", "Reason", "Snapshot", "State", "WarningEvent"]  # fmt: skip


class Snapshot(NamedTuple):
    """The cluster at one moment. Its jobs are in the stream of events."""

    pools: Mapping[str, PoolStatus]
    #: These are blank until the cluster has started.
    site: Site = Site(backend="", dialect="")
    address: str = ""  # at which workers and other hosts reach the scheduler
    dashboard_link: str = ""
    max_jobs: int = 0
    max_core_hours: float | None = None
    #: Says so, once those are used up.
    over_budget: str = ""


class Control(Protocol):
    """Plain methods may be called from any thread, and never wait for the batch system.

    Coroutines run on the cluster's event loop. A change to a closed cluster raises.
    """

    #: DRMAA template attributes, read at each submission.
    template: dict[str, Any]

    def subscribe(self, listener: Listener) -> None:
        """Call ``listener`` with each event from now on, on an event loop."""

    def require_open(self) -> None:
        """Raise why the cluster cannot be used, if it cannot."""

    def snapshot(self) -> Snapshot: ...

    def workers(self) -> dict[str, dict[str, Any]]:
        """By address: what Dask's scheduler tells of each connected worker."""

    def check(self, pool: str, overrides: Mapping[str, Any], workers: int = 0) -> None:
        """Raise now what would fail in the background, for that many workers of such jobs."""

    def usage(self, fresh: bool = True) -> dict[str, Any]:
        """Also after the close. If not ``fresh``, it may be a second old, and costs no call."""

    def job_script(self) -> str: ...

    def script_path(self) -> str: ...

    def add_pool(self, name: str, overrides: Mapping[str, Any]) -> None: ...

    def resize(self, pool: str, amount: int, unit: str, by_adaptive: bool) -> None:
        """Want ``amount`` of workers, jobs, cores or memory.

        Jobs that a policy gives up stay if their work has nowhere to go. A person's choice ends
        adaptation, and any pause in submission.
        """

    def stop(self, workers: Sequence[str], by_adaptive: bool, at_once: bool = False) -> list[str]:
        """End jobs, given by id, worker name or address, and return their ids."""

    def limit_spending(self, core_hours: float | None) -> None: ...

    def set_adaptive(self, pool: str, adaptive: bool, settings: AdaptiveSettings | None) -> None:
        """Say whether a policy sizes the pool. A new policy ends any pause in submission."""

    async def adapt(self, pool: str, settings: AdaptiveSettings) -> list[ScalingEvent]:
        """One round of our own policy."""

    async def submit(self, n: int, overrides: Mapping[str, Any], replace: bool = True) -> list[str]:
        """The ids of ``n`` more jobs in the default pool. All or nothing."""

    async def running_workers(self, awaited: int, waited: float) -> int:
        """For someone who has waited that many seconds. Raises if ``awaited`` cannot come."""

    async def close(self) -> None: ...
