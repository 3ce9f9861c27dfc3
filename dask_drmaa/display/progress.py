"""A progress line for long waits, and the wait for workers that shows one."""

import asyncio
import contextlib
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from time import monotonic

import distributed.exceptions

from ..control.history import History
from ..control.interface import Control, State
from ..errors import printable
from ..utils import units

#: A wait that is shorter than this shows no line.
_QUIET_SECONDS = 3


class ProgressLine:
    """One line on standard error that is rewritten in place, and erased on leaving ``with``."""

    def __init__(self) -> None:
        self._began = monotonic()
        self._show_at = self._began + _QUIET_SECONDS
        self._line = ""

    @property
    def waited(self) -> float:
        """The seconds since the wait began."""
        return monotonic() - self._began

    def show(self, describe: Callable[[], str]) -> None:
        """Show the text from ``describe``, at most once a second and only if a user can see it."""
        if monotonic() > self._show_at and someone_watches():
            self._show_at = monotonic() + 1
            self._write(" ".join(describe().split())[: _width() - 1])

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            self._write("")
            _print("\r")

    def _write(self, line: str) -> None:
        line = printable(line)
        _print(f"\r{line:{len(self._line)}}")
        self._line = line


def someone_watches() -> bool:
    """Return whether standard error goes to a terminal or a notebook."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


def _width() -> int:
    return shutil.get_terminal_size((120, 0)).columns


def _print(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal has gone, and the wait goes on
        print(text, end="", file=sys.stderr, flush=True)


class Wait:
    """One call of ``wait_for_workers``, with its timeout and its progress line."""

    def __init__(self, n: int, timeout: float | None, control: Control, history: History) -> None:
        self._n, self._timeout, self._control, self._history = n, timeout, control, history
        self.line = ProgressLine()
        self._running = 0

    async def is_over(self) -> bool:
        """Return whether the workers are up, after a short sleep if they are not.

        Raises the cause if they cannot come, and a timeout error when the time is up.
        """
        waited = self.line.waited
        asking = asyncio.ensure_future(self._control.running_workers(self._n, waited))
        try:
            # A detached cluster may not answer at all.
            await asyncio.wait([asking], timeout=self._timeout and max(1, self._timeout - waited))
            if not asking.done() and self._timeout:
                raise _timed_out(self._running, self._n, self._timeout)
        finally:
            asking.cancel()
        self._running = asking.result()
        if self._running >= self._n:
            return True
        if self._timeout and waited > self._timeout:
            raise _timed_out(self._running, self._n, self._timeout)
        await asyncio.sleep(min(0.25, 0.01 + waited / 100))
        return False

    def describe(self) -> str:
        """Return the progress line: how many workers are up, and why the other jobs wait."""
        jobs = self._history.live.copy().values()
        states = Counter(job.state for job in jobs if job.state is not State.RUNNING)
        waited = units.short_time(self.line.waited)
        line = f"Waiting for workers: {self._running} of {self._n} after {waited}"
        line += "".join(f", {count} {state}" for state, count in states.items())
        why = next(filter(None, (job.status.detail for job in jobs if job.status.waits)), None)
        return f"{line} ({why})" if why else line


def _timed_out(have: int, n: int, seconds: float) -> Exception:
    """Return the error that Dask's own clusters raise. Older releases have no class for it."""
    if hasattr(distributed.exceptions, "WorkerStartTimeoutError"):
        return distributed.exceptions.WorkerStartTimeoutError(have, n, seconds)
    return asyncio.TimeoutError(f"Only {have}/{n} workers arrived after {seconds}")
