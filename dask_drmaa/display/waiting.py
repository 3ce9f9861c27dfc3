"""Wait for workers: raise if they cannot come, and say how it is going."""

import asyncio
from collections import Counter

import distributed.exceptions

from .. import units
from ..control.history import History
from ..control.interface import Control, State
from .progress import ProgressLine


class Wait:
    def __init__(self, n: int, timeout: float | None, control: Control, history: History) -> None:
        self._n, self._timeout, self._control, self._history = n, timeout, control, history
        self.line = ProgressLine()
        self._running = 0

    async def is_over(self) -> bool:
        """One short turn of waiting."""
        waited = self.line.waited
        self._running = await self._control.running_workers(self._n, waited)
        if self._running >= self._n:
            return True
        if self._timeout and waited > self._timeout:
            raise _timed_out(self._running, self._n, self._timeout)
        await asyncio.sleep(min(0.25, 0.01 + waited / 100))
        return False

    def describe(self) -> str:
        jobs = self._history.live.copy().values()
        states = Counter(job.state for job in jobs if job.state is not State.RUNNING)
        waited = units.short_time(self.line.waited)
        line = f"Waiting for workers: {self._running} of {self._n} after {waited}"
        line += "".join(f", {count} {state}" for state, count in states.items())
        why = next(filter(None, (job.status.detail for job in jobs if job.status.waits)), None)
        return f"{line} ({why})" if why else line


def _timed_out(have: int, n: int, seconds: float) -> Exception:
    """What Dask's own clusters raise, which older releases had no class for."""
    if hasattr(distributed.exceptions, "WorkerStartTimeoutError"):
        return distributed.exceptions.WorkerStartTimeoutError(have, n, seconds)
    return asyncio.TimeoutError(f"Only {have}/{n} workers arrived after {seconds}")
