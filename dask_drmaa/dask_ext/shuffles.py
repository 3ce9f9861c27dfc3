"""Dask's peer-to-peer shuffles, which start again whenever one of their workers goes.

A shuffle has *transfer* tasks that send data to its workers, one *barrier* task that waits for all
of those, and output tasks that depend on the barrier.

Dask may *fuse* a transfer with the tasks before it. The fused task then has a new key, and the
barrier depends on an alias of it.
"""

from collections.abc import Collection
from typing import Any

import distributed
from dask._task_spec import Alias
from distributed import Scheduler
from distributed.scheduler import Recs, TaskState
from distributed.shuffle import ShuffleSchedulerPlugin

from . import internals


class ShufflePlugin(ShuffleSchedulerPlugin):
    """Dask's own plug-in, with restarts that also work for fused transfers."""

    @classmethod
    def extend(cls, plugin: ShuffleSchedulerPlugin) -> None:
        plugin.__class__ = internals.combine(cls, type(plugin))  # type: ignore[arg-type]

    def _restart_recommendations(self, id: Any) -> Recs:
        """Run the fused transfers again, where Dask would run only their aliases.

        A transfer that was running or had just ended would otherwise fail the whole computation.
        """
        recommendations = super()._restart_recommendations(id)
        if recommendations and (barrier := barrier_of(self.scheduler, id)):
            for task in barrier.dependencies:
                while isinstance(task.run_spec, Alias) and task.dependencies:
                    [task] = task.dependencies
                    recommendations[task.key] = "released"
        return recommendations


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
