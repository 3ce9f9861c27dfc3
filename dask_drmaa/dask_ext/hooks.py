"""How our scheduler asks the controller for decisions."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple

from distributed.comm import Comm
from distributed.scheduler import TaskState, WorkerState

#: Returns where and why a worker died, as soon as that is known.
DeathReport = Callable[[], Awaitable[str]]


class Hooks(NamedTuple):
    """Calls into the controller, at points where Dask has no hook for a plug-in."""

    #: Called before Dask looks for workers that have missed their heartbeats.
    before_ttl_check: Callable[[], None]
    #: Called when a worker is about to be removed, for any reason.
    worker_leaves: Callable[[WorkerState], None]
    #: Called when a worker is lost. Returns None to leave its tasks to Dask's own blame.
    worker_lost: Callable[[WorkerState], DeathReport | None]
    #: Returns when a worker can take scattered data. Gets the client's comm and its timeout.
    before_scatter: Callable[[Comm, float], Awaitable[None]]
    #: Called each time that a client which scatters directly to workers asks for them.
    before_direct_scatter: Callable[[], Awaitable[None]]
    #: Returns when stored results that a client asks about are in workers, as far as they fit.
    before_who_has: Callable[[Collection[Any]], Awaitable[None]]
    #: Called with a shuffle's barrier. Returns the addresses of the workers that it should use.
    shuffle_workers: Callable[[TaskState], Collection[str]]
    #: Called with the workers that a client wants and the seconds waited. Raises if none can come.
    check_wait: Callable[[int, float], Awaitable[object]]
    #: Called with a job's id and the signal that it got. Returns its seconds for handing over.
    job_signalled: Callable[[str, str], float]
    #: Called with a task that has raised MemoryError. Returns whether it is tried again instead.
    retry_with_more_memory: Callable[[TaskState, WorkerState], bool]
    #: Returns how many threads the cluster has or may get, and whether a pool has a task_timeout.
    joblib_facts: Callable[[], tuple[int, bool]]
    #: Called with a task that has become ready to run, before a worker is chosen.
    before_placing: Callable[[TaskState], None]
