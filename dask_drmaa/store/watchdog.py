"""Use a file system that may hang, without holding up an event loop or the exit of Python."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .records import Progress

_T = TypeVar("_T")

#: Work that gets no further for this long has stalled.
STALL_SECONDS = 15


async def run(work: Callable[[Progress], _T], on_stall: Callable[[int], object]) -> _T:
    """Run ``work(progress)`` in a thread, and return its result.

    While it is stalled, ``on_stall`` is called once a second with the seconds since its last
    progress, and may raise to abandon it. Time in which this process does not run is not counted.
    """
    future: Future[_T] = Future()
    has_progressed = threading.Event()

    def call() -> None:
        try:
            future.set_result(work(has_progressed.set))
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    # Python waits at exit for the threads of a pool, but not for a daemon thread.
    threading.Thread(target=call, name="drmaa-store", daemon=True).start()
    waiting, seconds = asyncio.wrap_future(future), 0
    try:
        while not (await asyncio.wait([waiting], timeout=1))[0]:
            seconds = 0 if has_progressed.is_set() else seconds + 1
            has_progressed.clear()
            if seconds >= STALL_SECONDS:
                on_stall(seconds)
        return waiting.result()
    finally:
        waiting.cancel()


def give_up(seconds: int) -> None:
    """Abandon stalled work, as the ``on_stall`` of ``run``."""
    raise TimeoutError(f"no answer in {seconds} s")
