"""A background loop that survives errors in its step.

If such a loop died, whoever waits for its work would wait for ever.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger("dask_drmaa")


class PeriodicTask:
    """Runs ``step`` whenever ``wake()`` is called, and at the latest ``seconds`` after each run."""

    def __init__(self, step: Callable[[], Awaitable[None]], seconds: float) -> None:
        self._woken = asyncio.Event()
        self.wake = self._woken.set
        self.task = asyncio.ensure_future(self._run(step, seconds))

    async def _run(self, step: Callable[[], Awaitable[None]], seconds: float) -> None:
        while True:
            timer = asyncio.get_running_loop().call_later(seconds, self.wake)
            await self._woken.wait()
            timer.cancel()
            self._woken.clear()
            try:
                await step()
            except Exception as error:
                # Python stops its thread pools at exit, a moment before the cluster is closed.
                if "cannot schedule new futures" not in str(error):
                    logger.exception("A background step failed, and will be tried again")
