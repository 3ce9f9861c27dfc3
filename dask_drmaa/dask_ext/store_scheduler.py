"""Let Dask's scheduler count a result in the store as one that is in memory.

When the last worker with a stored result goes, the **holder** takes its place. That is a
``WorkerState`` which is not among the scheduler's workers, so it never gets a task and is never
counted. The result stays in the state "memory": its futures stay finished, and tasks that need it
can start. The holder lets go as soon as a real worker has a copy again.

The holder has the scheduler's own address. Our workers know that address, and read the file instead
of connecting. Any other worker asks the scheduler for the data, as it would ask a worker.
"""

from collections.abc import Collection, Iterable
from typing import Any, Protocol

import distributed
from dask.typing import Key
from distributed import Status
from distributed.comm import Comm
from distributed.scheduler import RecsMsgs, TaskState, WorkerState


class Store(Protocol):
    """What the scheduler asks of the store."""

    def has_record(self, task: TaskState) -> bool: ...

    def before_retry(self, tasks: Collection[TaskState]) -> None: ...

    def scattered(self, who_has: dict[Key, list[str]]) -> None:
        """Note that these workers have got new data under these keys."""

    async def wait_for_scattered(self, keys: Collection[Key]) -> None: ...

    async def read(self, keys: Collection[Key]) -> dict[Key, object]:
        """Return, ready to be sent, those results that must come from the store."""


class StoreScheduler(distributed.Scheduler):
    """The overrides by which stored results outlive their workers."""

    # The user's own scheduler class shares these names, hence the prefix.
    drmaa_store: Store

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.drmaa_holder = WorkerState(
            address="tcp://store:0",  # until set_holder_address
            name="the store",
            server_id="drmaa-store",
            status=Status.closed,
            pid=0,
            memory_limit=0,
            local_directory="",
            nanny=None,
            scheduler=self,
        )
        self.drmaa_holder.metrics["memory"] = 0  # the dashboard's page of a task shows it
        self.handlers["get_data"] = self._send_to_worker

    def remove_replica(self, ts: TaskState, ws: WorkerState) -> None:
        """Pass a stored result to the holder if this is its last copy."""
        if len(ts.who_has or ()) == 1 and self.drmaa_store.has_record(ts):
            super().add_replica(ts, self.drmaa_holder)
        super().remove_replica(ts, ws)

    def add_replica(self, ts: TaskState, ws: WorkerState) -> None:
        """Take a result from the holder, or Dask would drop one of the two copies."""
        was_held = self.drmaa_holder in (ts.who_has or ())
        super().add_replica(ts, ws)
        if was_held:
            super().remove_replica(ts, self.drmaa_holder)

    def get_who_has(self, keys: Iterable[Key] | None = None) -> dict[Key, list[str]]:
        """Name only real workers. A client that finds none gathers through the scheduler."""
        held = [self.drmaa_holder.address]
        return {key: [] if on == held else on for key, on in super().get_who_has(keys).items()}

    def update_data(self, *, who_has: dict[Key, list[str]], **keywords: Any) -> None:
        super().update_data(who_has=who_has, **keywords)
        self.drmaa_store.scattered(who_has)

    def stimulus_retry(self, keys: Collection[Key], client: str | None = None) -> tuple[Key, ...]:
        self.drmaa_store.before_retry([self.tasks[key] for key in keys])
        return super().stimulus_retry(keys, client)

    async def gather(self, keys: Collection[Key], **keywords: Any) -> dict[Key, object]:  # type: ignore[override]
        stored = await self.drmaa_store.read(keys)
        reply: Any = await super().gather([key for key in keys if key not in stored], **keywords)
        if reply["status"] == "OK":
            reply["data"].update(stored)
        return reply  # type: ignore[no-any-return]

    async def _send_to_worker(self, comm: Comm, keys: Collection[Key], **_: Any) -> Status:
        """Answer for the holder, in the protocol of ``Worker.get_data``."""
        held = [key for key in keys if is_only_in_store(self, self.tasks.get(key))]
        await comm.write({"status": "OK", "data": await self.drmaa_store.read(held)})
        if await comm.read() != "OK":  # the worker could not unpickle them, and has moved on
            comm.abort()
        return Status.dont_reply

    def _compute_or_revive(self, key: Key, stimulus_id: str) -> RecsMsgs:
        """Take a released result that is needed again from its record, if it still has one."""
        task = self.tasks[key]
        if not self.drmaa_store.has_record(task):
            return self._transition_released_waiting(key, stimulus_id)
        following: Any = {}
        to_clients: Any = {}
        task.waiters = {other for other in task.dependents if other.state == "waiting"}
        pickled_type: Any = None  # only futures use it, and a released result has none
        self._add_to_memory(
            task, self.drmaa_holder, following, to_clients, pickled_type, str(task.type)
        )
        # Dask would release the inputs again, and so undo another task's request for one of them.
        for source in task.dependencies:
            if source.state == "released":
                following.pop(source.key, None)
        return following, to_clients, {}

    _TRANSITIONS_TABLE = {
        **getattr(distributed.Scheduler, "_TRANSITIONS_TABLE", {}),  # internals.check reports it
        ("released", "waiting"): _compute_or_revive,
    }


def set_holder_address(scheduler: StoreScheduler, address: str) -> None:
    """Give the holder the address at which workers reach the scheduler, once that is known."""
    scheduler.drmaa_holder.address = address  # type: ignore[misc]


def is_only_in_store(scheduler: StoreScheduler, task: TaskState | None) -> bool:
    """Return whether a task has finished, and no worker has its result in memory."""
    return task is not None and scheduler.drmaa_holder in (task.who_has or ())
