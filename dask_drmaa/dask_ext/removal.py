"""How our scheduler removes workers: cheaply, and with an explanation if data is lost."""

import asyncio
import contextlib
import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import distributed
from distributed.scheduler import TaskState, WorkerState

from . import shuffles
from .hooks import DeathReport, Hooks
from .store_scheduler import StoreScheduler

#: Work on many workers is done in batches of this size, with this pause for the event loop.
WORKERS_PER_BATCH, BATCH_SECONDS = 20, 0.04

#: How long a retired worker gets to end its running tasks and close.
_CLOSE_SECONDS = 5
_EVENT_LOGS_KEPT = 500


class RemovingScheduler(StoreScheduler):
    """The overrides for workers that leave or die."""

    # The user's own scheduler class shares these names, hence the prefix.
    drmaa_hooks: Hooks

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        #: By address: retired workers that have been told to close, and whether they have.
        self._closing_workers: dict[str, asyncio.Event] = {}
        #: By address: the messages about removed workers that the others have yet to get.
        self._removal_notices: dict[str, dict[str, Any]] = {}
        self._removed_workers: deque[str] = deque()
        self._stimulus_numbers = itertools.count()
        #: Maps each asyncio task that is giving up lost data to {client: cancelled keys}.
        self._held_cancellations: dict[object, dict[str, list[Any]]] = {}
        super().__init__(*arguments, **keywords)

    async def remove_worker(self, address: str, *, expected: bool = False, **keywords: Any) -> Any:
        """Close a retired worker before its tasks start again, and explain a lost one."""
        if address in self._closing_workers:  # its connection has ended, as it was asked to
            self._closing_workers[address].set()
            return "OK"
        # Dask would restart each shuffle that any removal with this stimulus has interrupted.
        stimulus_id = f"{keywords['stimulus_id']}-{next(self._stimulus_numbers)}"
        keywords["stimulus_id"] = stimulus_id
        if worker := self.workers.get(address):
            self.drmaa_hooks.worker_leaves(worker)
        if worker and expected and worker.processing:
            self._closing_workers[address] = asyncio.Event()
            shuffles.restart_without(self, address, f"{stimulus_id}-closing")
            self.close_worker(address)
            # If the caller were cancelled, nobody else would remove the worker.
            return await asyncio.shield(self._remove_when_closed(address, **keywords))
        if worker and not expected and (report := self.drmaa_hooks.worker_lost(worker)):
            return await self._remove_lost(worker, report, **keywords)
        return await self._remove_now(address, expected=expected, **keywords)

    async def _remove_when_closed(self, address: str, **keywords: Any) -> Any:
        """Wait first, or its tasks would start again while their old copies still run."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._closing_workers[address].wait(), _CLOSE_SECONDS)
        del self._closing_workers[address]
        return await self._remove_now(address, expected=True, **keywords)

    async def _remove_lost(self, worker: WorkerState, report: DeathReport, **keywords: Any) -> Any:
        """Hold back the cancellation of futures that need lost data, until it can name the cause.

        Dask would at once cancel them as "already forgotten".
        """

        async def cause() -> str:
            return f"The only worker that had the data has died. It {await report()}"

        with self._explaining_cancellations(cause):
            return await self._remove_now(worker.address, **keywords)

    @contextlib.contextmanager
    def _explaining_cancellations(self, explain: Callable[[], Awaitable[str]]) -> Iterator[None]:
        """Hold back the cancellations that this asyncio task causes, and send them with a cause."""
        cancelled = self._held_cancellations[asyncio.current_task()] = {}
        try:
            yield
        finally:
            del self._held_cancellations[asyncio.current_task()]
            if cancelled:
                self._ongoing_background_tasks.call_soon(
                    self._cancel_with_cause, cancelled, explain
                )

    async def _cancel_with_cause(
        self, cancelled: dict[str, list[Any]], explain: Callable[[], Awaitable[str]]
    ) -> None:
        message = await explain()
        for client, keys in cancelled.items():
            self._cancel_unknown(client, keys, "lost scattered data", message)

    def _cancel_unknown(self, client: str, keys: Iterable[Any], reason: str, message: str) -> None:
        """Cancel a client's futures for those of these keys that the scheduler does not have."""
        cause = {"reason": reason, "msg": message} if clients_accept_cause() else {}
        lost = [key for key in keys if key not in self.tasks]
        self.client_send(client, {"op": "cancelled-keys", "keys": lost, **cause})

    def send_all(self, client_msgs: dict[str, Any], worker_msgs: dict[str, Any]) -> None:
        """Hold back cancellations for ``_explaining_cancellations``."""
        held = self._held_cancellations
        if held and (cancelled := held.get(asyncio.current_task())) is not None:
            for client, messages in client_msgs.items():
                cancellations = [msg for msg in messages if msg["op"] == "cancelled-keys"]
                if keys := [key for msg in cancellations for key in msg["keys"]]:
                    cancelled.setdefault(client, []).extend(keys)
                    client_msgs[client] = [msg for msg in messages if msg["op"] != "cancelled-keys"]
        super().send_all(client_msgs, worker_msgs)

    async def _remove_now(self, address: str, **keywords: Any) -> Any:
        """Remove a worker, and keep the event logs of only the latest removed workers."""
        if address in self.workers:
            self._removed_workers.append(address)
        if len(self._removed_workers) > _EVENT_LOGS_KEPT:
            oldest = self._removed_workers.popleft()
            if oldest not in self.workers:  # a new worker may have taken its port
                self._broker._topics.pop(oldest, None)
        return await super().remove_worker(address, **keywords)

    def worker_send(self, worker: str, msg: dict[str, Any]) -> None:
        """Collect the notices of removals, which Dask sends singly to every worker."""
        if msg["op"] == "remove-worker" and msg["worker"] not in self.workers:
            self._removal_notices[msg["worker"]] = msg
        else:
            super().worker_send(worker, msg)

    def handle_request_refresh_who_has(self, keys: Any, worker: str, stimulus_id: str) -> None:
        """Ignore the request of a worker that has just been removed, where Dask would raise."""
        if worker in self.workers:
            super().handle_request_refresh_who_has(keys, worker, stimulus_id)

    async def check_worker_ttl(self) -> None:
        self.drmaa_hooks.before_ttl_check()
        await super().check_worker_ttl()


class BackgroundTasks(distributed.core.AsyncTaskGroup):
    def call_later(self, delay: float, function: Any, /, *arguments: Any, **keywords: Any) -> None:
        """Drop the task that Dask keeps for an hour for each removed worker, to empty its log."""
        if getattr(function, "__name__", None) != "remove_worker_from_events":
            super().call_later(delay, function, *arguments, **keywords)


def give_up_results(scheduler: RemovingScheduler, lost: Iterable[TaskState], cause: str) -> None:
    """Recompute lost results. Cancel, with ``cause``, the futures that need scattered data."""

    async def explain() -> str:
        return cause

    # Scattered data must be forgotten, or Dask would try to run it for the tasks that wait for it.
    states: Any = {task.key: "released" if task.run_spec else "forgotten" for task in lost}
    stimulus_id = f"drmaa-lost-{next(scheduler._stimulus_numbers)}"
    with scheduler._explaining_cancellations(explain):
        scheduler.transitions(states, stimulus_id)
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)


def clients_accept_cause() -> bool:
    """Return whether clients take a reason for cancelled futures. Older ones refuse the message."""
    return "msg" in inspect.signature(distributed.Client._handle_cancelled_keys).parameters


async def announce_removals(scheduler: RemovingScheduler) -> None:
    """Tell each worker, in one write, of all that have been removed since the last call."""
    notices, scheduler._removal_notices = scheduler._removal_notices, {}
    waiting = list(scheduler.workers) if notices else []
    while waiting:
        batch, waiting = waiting[:WORKERS_PER_BATCH], waiting[WORKERS_PER_BATCH:]
        # A new worker may have taken the port of an old one.
        messages = [notices[address] for address in notices if address not in scheduler.workers]
        scheduler.send_all({}, dict.fromkeys(batch, messages))
        await asyncio.sleep(BATCH_SECONDS)
