"""Wait for workers: raise if they cannot come, and show a person how it is going."""

import asyncio
import contextlib
import shutil
import sys
from collections import Counter
from time import monotonic

import distributed.exceptions

from ..control.history import History
from ..control.interface import Control, State
from .table import short_time

_QUIET_SECONDS = 3


class Wait:
    def __init__(self, n: int, timeout: float | None, control: Control, history: History) -> None:
        self._n, self._timeout, self._control, self._history = n, timeout, control, history
        self._began = monotonic()
        self._show_at = self._began + _QUIET_SECONDS
        self._running = 0
        self._line = ""

    async def is_over(self) -> bool:
        """One short turn of waiting."""
        waited = monotonic() - self._began
        self._running = await self._control.running_workers(self._n, waited)
        if self._running >= self._n:
            return True
        if self._timeout and waited > self._timeout:
            raise _timed_out(self._running, self._n, self._timeout)
        await asyncio.sleep(min(0.25, 0.01 + waited / 100))
        return False

    def show(self) -> None:
        if monotonic() < self._show_at or not _someone_watches():
            return
        self._show_at = monotonic() + 1
        jobs = [job.status for job in self._history.live.copy().values()]
        states = Counter(job.state for job in jobs if job.state is not State.RUNNING)
        waited = short_time(monotonic() - self._began)
        line = f"Waiting for workers: {self._running} of {self._n} after {waited}"
        line += "".join(f", {count} {state}" for state, count in states.items())
        if why := next((job.detail for job in jobs if job.waits and job.detail), None):
            line += f" ({' '.join(why.split())})"
        self._write(line[: shutil.get_terminal_size((120, 0)).columns - 1])

    def __enter__(self) -> "Wait":
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            self._write("")
            _print("\r")

    def _write(self, line: str) -> None:
        _print(f"\r{line:{len(self._line)}}")
        self._line = line


def _print(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal has gone, and the wait goes on
        print(text, end="", file=sys.stderr, flush=True)


def _timed_out(have: int, n: int, seconds: float) -> Exception:
    """What Dask's own clusters raise, which older releases had no class for."""
    if hasattr(distributed.exceptions, "WorkerStartTimeoutError"):
        return distributed.exceptions.WorkerStartTimeoutError(have, n, seconds)
    return asyncio.TimeoutError(f"Only {have}/{n} workers arrived after {seconds}")


def _someone_watches() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
