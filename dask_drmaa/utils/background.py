"""Start asyncio tasks that nobody awaits. The event loop alone would not keep them alive."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

_T = TypeVar("_T")


def start(work: Awaitable[_T], running: set[asyncio.Task[_T]]) -> asyncio.Task[_T]:
    """Run ``work`` as a task, which stays in ``running`` until it ends."""
    task = asyncio.ensure_future(work)
    running.add(task)
    task.add_done_callback(running.discard)
    return task
