"""Reach a cluster's event loop from other threads, and never wait for one that is gone."""

import asyncio
import concurrent.futures
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..errors import ClosedError

_T = TypeVar("_T")


def require_process(pid: int) -> None:
    """Raise in a forked child, which has a copy of the loop but no thread that runs it."""
    if os.getpid() != pid:
        raise RuntimeError(
            f"This cluster belongs to process {pid}, and cannot be used in a process forked from "
            "it. Use it there, or join it with connection_file= and dask_drmaa.connect()."
        )


def is_current(loop: asyncio.AbstractEventLoop) -> bool:
    """Return whether the caller runs on ``loop``."""
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


def run(loop: asyncio.AbstractEventLoop, start: Callable[[], Awaitable[_T]]) -> _T:
    """Await ``start()`` on ``loop``. Dask's ``sync`` would wait for ever if the loop stopped."""

    async def started() -> _T:
        return await start()

    coroutine = started()
    try:
        future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    except RuntimeError:  # the loop has closed
        coroutine.close()
        raise ClosedError from None
    try:
        while loop.is_running() and not future.done():
            concurrent.futures.wait([future], 0.1)
    except KeyboardInterrupt:
        future.cancel()
        raise
    if not future.done():
        coroutine.close()
    if not future.done() or future.cancelled():
        raise ClosedError
    return future.result()


def call(loop: asyncio.AbstractEventLoop | None, function: Callable[[], _T]) -> _T:
    """Call ``function`` at a moment when nothing else runs on ``loop``."""
    if loop is None or not loop.is_running() or is_current(loop):
        return function()

    async def on_loop() -> _T:
        return function()

    return run(loop, on_loop)
