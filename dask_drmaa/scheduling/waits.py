"""Have ``wait_for_workers`` raise the cause in a client that has only the scheduler's address.

Such a client knows no cluster to wait for it, and Dask's own wait only counts workers.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from distributed import Client, Scheduler
from distributed.core import error_message

from ..errors import BatchSystemError

#: The scheduler's handler, and the key in its metadata that tells of it.
_NAME = "drmaa_check_wait"


def answer(scheduler: Scheduler, check: Callable[[int, float], Awaitable[object]]) -> None:
    """``check(awaited, waited)`` gets a number of workers and seconds, and raises the cause."""
    scheduler.handlers[_NAME] = unlogged(check)
    scheduler.set_metadata([_NAME], True)
    extend_clients()


def unlogged(handler: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
    """Why no worker comes is the caller's error. The scheduler would log it as its own fault."""

    @functools.wraps(handler)
    async def handle(*arguments: Any, **request: Any) -> object:
        try:
            return await handler(*arguments, **request)
        except (BatchSystemError, TimeoutError) as error:
            return error_message(error, status="uncaught-error")

    return handle


@functools.cache
def extend_clients() -> None:
    """Those of this process. With any other scheduler than ours they wait as before."""
    usual = Client._wait_for_workers

    async def wait(client: Any, n_workers: int, timeout: float | None = None) -> None:
        began, scheduler = monotonic(), client.scheduler
        is_ours = await scheduler.get_metadata(keys=[_NAME], default=False)
        waiting = asyncio.ensure_future(usual(client, n_workers, timeout))
        try:
            while is_ours and not (await asyncio.wait([waiting], timeout=0.5))[0]:
                await getattr(scheduler, _NAME)(awaited=n_workers, waited=monotonic() - began)
            await waiting
        finally:
            waiting.cancel()

    Client._wait_for_workers = wait  # type: ignore[assignment,method-assign]
