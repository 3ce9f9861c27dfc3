"""Smooth Dask's removal of a worker, which is an everyday event here."""

import asyncio
import contextlib
from typing import Any

from distributed import Scheduler

#: For a worker that is told to close to do so.
_CLOSE_SECONDS = 5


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
