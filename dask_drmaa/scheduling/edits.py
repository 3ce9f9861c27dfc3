"""Warn when a file that workers have imported changes, so that new workers would run other code."""

import asyncio
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from ..node import modules, reports
from ..state.events import EventStream


class Edits(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        #: By path: a digest of each version that workers have run since the last fresh start.
        self._imported: dict[str, set[str]] = {}

    def log_event(self, topic: str, msg: Any) -> None:
        for path, digest in msg["files"] if topic == reports.IMPORTED else ():
            if digest:
                self._imported.setdefault(path, set()).add(digest)

    def restart(self, scheduler: Scheduler) -> None:
        for path in self._imported:
            self._events.clear(("edited", path))
        self._imported = {}

    async def run(self) -> None:
        if not (self._scheduler.workers or self._scheduler.tasks):
            self.restart(self._scheduler)
        paths = list(self._imported)
        digests = await asyncio.to_thread(list, map(modules.digest, paths)) if paths else []
        for path, digest in zip(paths, digests, strict=True):
            if len(self._imported.get(path, set()) | {digest} - {None}) > 1:
                self._events.warn(
                    f"{path} has changed since workers imported it. They keep the old code, and "
                    "workers that start later get the new, so one computation can give two "
                    "answers. Call client.restart(), which drops all results.",
                    topic=("edited", path),
                )
