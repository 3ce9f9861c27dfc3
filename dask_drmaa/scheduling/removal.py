"""Smooth Dask's removal of a worker, which is an everyday event here."""

import asyncio
import contextlib
from collections import deque
from typing import Any

from distributed import Scheduler, SchedulerPlugin

#: For a worker that is told to close to do so.
_CLOSE_SECONDS = 5
#: So many workers are told of removals in one turn, which takes so long.
_WORKERS_A_TURN, _TURN_SECONDS = 20, 0.04
_EVENT_LOGS_KEPT = 500


class Announcements:
    """Dask tells every worker of each removal at once, which takes long when hundreds leave."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._send = scheduler, scheduler.worker_send
        #: By the address of the worker that has gone.
        self._held: dict[str, dict[str, Any]] = {}
        scheduler.worker_send = self._send_or_hold  # type: ignore[method-assign]

    def _send_or_hold(self, worker: str, msg: dict[str, Any]) -> None:
        if msg["op"] == "remove-worker" and msg["worker"] not in self._scheduler.workers:
            self._held[msg["worker"]] = msg
        else:
            self._send(worker, msg)

    async def deliver(self) -> None:
        """Tell each worker, in one write, of all that have gone since the last call."""
        held, self._held, workers = self._held, {}, self._scheduler.workers
        waiting = list(workers) if held else []
        while waiting:
            turn, waiting = waiting[:_WORKERS_A_TURN], waiting[_WORKERS_A_TURN:]
            # A new worker may have taken the port of an old one.
            messages = [held[address] for address in held if address not in workers]
            self._scheduler.send_all({}, dict.fromkeys(turn, messages))
            await asyncio.sleep(_TURN_SECONDS)


class EventLogs(SchedulerPlugin):
    """Keep the events of only the latest workers that have gone.

    For each, Dask would keep a task that empties its log after an hour, and the log for ever.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._gone: deque[str] = deque()
        background = scheduler._ongoing_background_tasks
        self._call_later = background.call_later
        background.call_later = self._call_later_if_needed  # type: ignore[method-assign,assignment]

    def _call_later_if_needed(
        self, delay: float, function: Any, *others: Any, **keywords: Any
    ) -> None:
        if getattr(function, "__name__", None) != "remove_worker_from_events":
            self._call_later(delay, function, *others, **keywords)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._gone.append(worker)
        if len(self._gone) > _EVENT_LOGS_KEPT:
            oldest = self._gone.popleft()
            if oldest not in scheduler.workers:  # a new worker may have taken its port
                scheduler._broker._topics.pop(oldest, None)


def close_before_removing(scheduler: Scheduler) -> None:
    """Dask starts a retired worker's tasks again while they, and their subprocesses, still run."""
    remove = scheduler.remove_worker
    closing: dict[str, asyncio.Event] = {}

    async def remove_worker(address: str, *, expected: bool = False, **others: Any) -> Any:
        if address in closing:  # its connection has ended
            closing[address].set()
            return "OK"
        worker = scheduler.workers.get(address)
        if expected and worker and worker.processing:
            closing[address] = asyncio.Event()
            scheduler.close_worker(address)
            # If the caller is cancelled, nobody else would remove it.
            return await asyncio.shield(remove_when_closed(address, **others))
        return await remove(address, expected=expected, **others)

    async def remove_when_closed(address: str, **others: Any) -> Any:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(closing[address].wait(), _CLOSE_SECONDS)
        del closing[address]
        return await remove(address, expected=True, **others)

    scheduler.remove_worker = remove_worker  # type: ignore[method-assign]
    scheduler.handlers["unregister"] = remove_worker


def overlook_removed_workers(scheduler: Scheduler) -> None:
    """These two raise if a worker goes at the wrong moment."""
    refresh = scheduler.stream_handlers["request-refresh-who-has"]

    def refresh_who_has(worker: str, **request: Any) -> None:
        if worker in scheduler.workers:
            refresh(worker=worker, **request)

    async def worker_logs(n: Any = None, workers: Any = None, nanny: bool = False) -> Any:
        message = {"op": "get_logs", "n": n}
        return await scheduler.broadcast(
            msg=message, workers=workers, nanny=nanny, on_error="ignore"
        )

    scheduler.stream_handlers["request-refresh-who-has"] = refresh_who_has
    scheduler.handlers["worker_logs"] = worker_logs
