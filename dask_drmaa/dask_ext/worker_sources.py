"""A worker's side of pinning the user's code. ``control/code_version.py`` has the other side."""

import asyncio
import contextlib
import sys
from collections import deque
from pathlib import Path

import distributed

from ..utils import sources
from ..utils.pinning import PinnedImports

#: The scheduler's message with sources that it has pinned.
PIN = "drmaa-pin"
#: A worker's message that it has imported one of the user's modules.
IMPORTED = "drmaa-imported"


class WorkerSources:
    """Makes this process import the pinned sources, and tells the scheduler what it imports."""

    def __init__(self, worker: distributed.Worker) -> None:
        self._worker = worker
        self._unsent: deque[dict[str, object]] = deque()
        self._imports = PinnedImports({}, self._note_import)
        self._fetching: asyncio.Task[None] | None = None
        worker.stream_handlers[PIN] = self._imports.pin
        # A preload may have imported some before the scheduler could be asked.
        for name, module in sys.modules.copy().items():
            if path := sources.own_file(module):
                with contextlib.suppress(OSError):
                    self._note_import(name, path, Path(path).read_bytes(), is_reload=False)

    async def fetch(self) -> None:
        """Get the sources that were pinned before this worker connected, unless that is done."""

        async def ask() -> None:
            self._imports.pin(await self._worker.scheduler.drmaa_pinned_sources())
            self._send_reports()

        self._fetching = self._fetching or asyncio.ensure_future(ask())
        await self._fetching

    def _note_import(self, name: str, path: str, source: bytes | None, is_reload: bool) -> None:
        """Queue a report. This runs in whichever thread imports."""
        self._unsent.append({"name": name, "path": path, "source": source, "is_reload": is_reload})
        self._worker.loop.add_callback(self._send_reports)

    def _send_reports(self) -> None:
        """Send the queued reports, unless the worker has yet to connect."""
        while self._unsent and self._worker.batched_stream.comm:
            self._worker.batched_send({"op": IMPORTED, **self._unsent.popleft()})
