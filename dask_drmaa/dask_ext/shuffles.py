"""Dask's peer-to-peer shuffles, which start again whenever one of their workers goes.

A shuffle has *transfer* tasks that send data to its workers, one *barrier* task that waits for all
of those, and output tasks that depend on the barrier.
"""

from collections.abc import Collection

import distributed
from dask._task_spec import Alias
from distributed import Scheduler
from distributed.scheduler import TaskState


def barrier_of(scheduler: Scheduler, shuffle_id: str) -> TaskState | None:
    return scheduler.tasks.get(distributed.shuffle._core.barrier_key(shuffle_id))  # type: ignore[arg-type]


def barriers_on(scheduler: Scheduler, addresses: Collection[str]) -> list[TaskState]:
    """Return the barrier of each shuffle that would start again without these workers."""
    return [
        barrier
        for shuffle in scheduler.extensions["shuffle"].active_shuffles.values()
        if not shuffle.participating_workers.isdisjoint(addresses)
        and (barrier := barrier_of(scheduler, shuffle.id))
    ]


def is_bookkeeping(task: TaskState) -> bool:
    """Return whether a task is a transfer or a barrier.

    Such a result only says that the shuffle's workers have got some data. It is worthless without
    those workers, and must never be kept in place of running the task again.
    """
    if _is_barrier(task):
        return True
    # A transfer that Dask has fused with earlier tasks has a new key. Its old one is an alias.
    while len(task.dependents) == 1:
        [task] = task.dependents
        if not isinstance(task.run_spec, Alias):
            return _is_barrier(task)
    return False


def is_part_of_shuffle(task: TaskState) -> bool:
    return is_bookkeeping(task) or any(map(_is_barrier, task.dependencies))


def _is_barrier(task: TaskState) -> bool:
    return distributed.shuffle._core.id_from_key(task.key) is not None


def restart_without(scheduler: Scheduler, address: str, stimulus_id: str) -> None:
    """Restart the shuffles of a worker that is about to close.

    Dask would do that only when the worker has gone. Until then, the other workers' tasks could
    fail because they cannot reach it.
    """
    scheduler.extensions["shuffle"].remove_worker(scheduler, address, stimulus_id=stimulus_id)
