"""Wait for workers: raise if they cannot come, and show a person how it is going."""

from __future__ import annotations

import asyncio
import sys
from time import monotonic
from typing import Any

import distributed.exceptions

from . import display
from .fleet import Fleet
from .runtime import Runtime

_QUIET_SECONDS = 3


class Wait:
    def __init__(
        self, n: int, timeout: float | None, runtime: Runtime, fleet: Fleet, info: dict[str, Any]
    ) -> None:
        self._n, self._timeout, self._info = n, timeout, info
        self._scheduler, self._fleet, self._watch = runtime.scheduler, fleet, runtime.watch
        self._began = monotonic()
        self._shown_at = self._began + _QUIET_SECONDS - 1
        self._line = ""

    async def is_over(self) -> bool:
        """One short turn of waiting."""
        waited, have = monotonic() - self._began, len(self._scheduler.running)
        if have >= self._n:
            # The cluster's own copy lags a moment behind, and the caller may look at once.
            workers = self._scheduler.workers.items()
            self._info["workers"].update({address: each.identity() for address, each in workers})
            return True
        if self._watch.task.done():
            raise RuntimeError("The cluster was closed during the wait for workers.")
        await self._check_pools(waited)
        if self._timeout and waited > self._timeout:
            raise _timed_out(have, self._n, self._timeout)
        await asyncio.sleep(min(0.25, 0.01 + waited / 100))
        return False

    async def _check_pools(self, waited: float) -> None:
        stuck = [pool for pool in self._fleet.pools if pool.stuck()]
        wanted = sum(pool.wanted * pool.kind.options.processes for pool in self._fleet.pools)
        lacking = sum(pool.missing() * pool.kind.options.processes for pool in stuck)
        if stuck and wanted - lacking < self._n:
            raise await self._watch.error(stuck[0])
        if wanted < self._n and waited > _QUIET_SECONDS:
            self._watch.notices.warn(
                f"Waiting for {self._n} worker(s), but only {wanted} have been asked for. Call "
                f"scale({self._n}) or adapt(minimum={self._n}) first."
            )

    def show(self) -> None:
        if monotonic() < self._shown_at + 1 or not _someone_watches():
            return
        self._shown_at = monotonic()
        have, seconds = len(self._scheduler.running), self._shown_at - self._began
        self._write(display.progress(have, self._n, self._fleet.live().values(), seconds))

    def __enter__(self) -> Wait:
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            self._write("")
            print(end="\r", file=sys.stderr, flush=True)

    def _write(self, line: str) -> None:
        print(f"\r{line:{len(self._line)}}", end="", file=sys.stderr, flush=True)
        self._line = line


def _timed_out(have: int, n: int, seconds: float) -> Exception:
    """What Dask's own clusters raise, which older releases had no class for."""
    if hasattr(distributed.exceptions, "WorkerStartTimeoutError"):
        return distributed.exceptions.WorkerStartTimeoutError(have, n, seconds)
    return asyncio.TimeoutError(f"Only {have}/{n} workers arrived after {seconds}")


def _someone_watches() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
