"""What each client of our clusters does beyond Dask's own, whatever its class."""

import asyncio
import functools
import sys
from time import monotonic
from typing import Any

import distributed

from .. import __version__
from ..utils.sources import SourceWatcher
from . import internals, joblib_backend
from .following_client import FollowingClient

#: A client's message with the user's files that are new to it or have changed.
SOURCES = "drmaa-sources"


class Client(FollowingClient):
    """The overrides. A client gets them when it connects to one of our schedulers."""

    # The user's own client class shares these names, hence the prefix.
    drmaa_sources: SourceWatcher
    drmaa_will_send_sources = False

    async def _wait_for_workers(self, n_workers: int, timeout: float | None = None) -> None:
        """Run Dask's wait, which only counts workers, and ask the scheduler if they can come."""
        scheduler: Any = self.scheduler
        began = monotonic()
        waiting = asyncio.ensure_future(super()._wait_for_workers(n_workers, timeout))
        try:
            while not (await asyncio.wait([waiting], timeout=0.5))[0]:
                await scheduler.drmaa_check_wait(awaited=n_workers, waited=monotonic() - began)
            return await waiting
        finally:
            waiting.cancel()

    def _send_to_scheduler(self, msg: dict[str, Any]) -> None:
        """Send the user's code ahead of a graph. It is read now, before the user can edit it.

        In a burst of submissions, the files are checked only now and then, and at the end.
        """
        if msg["op"] == "update-graph":
            is_new_work = len(self.futures) <= len(msg["keys"])
            if is_new_work or not (pause := self.drmaa_sources.pause_left()):
                self._send_sources()
            elif not self.drmaa_will_send_sources:
                self.drmaa_will_send_sources = True
                loop: Any = self.loop
                loop.add_callback(loop.call_later, pause, self._send_sources)
        super()._send_to_scheduler(msg)

    def _send_sources(self) -> None:
        self.drmaa_will_send_sources = False
        if self.status == "running" and (changes := self.drmaa_sources.changes()):
            names = {path: self.drmaa_sources.name_of(path) for path in changes}
            message = {"op": SOURCES, "sources": changes, "names": names}
            super()._send_to_scheduler(message)

    def ncores(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the workers' threads. joblib asks for them each time that it begins."""
        caller, threads = sys._getframe(1), self.nthreads(*arguments, **keywords)
        if caller.f_globals.get("__name__") != "joblib._dask" or self.asynchronous:
            return threads
        return {"expected": joblib_backend.prepare(caller.f_locals["self"], bool(threads))}


@functools.cache
def install() -> None:
    """Give these overrides to each client in this process that connects to one of our schedulers.

    This is a patch of the whole process, because users make their clients from Dask's own class.
    Clients of other schedulers stay as they are.
    """
    usual: Any = distributed.Client._ensure_connected

    async def connect(client: Any, *arguments: Any, **keywords: Any) -> None:
        await usual(client, *arguments, **keywords)
        if client._scheduler_identity.get("dask_drmaa") == __version__:
            client.drmaa_sources = SourceWatcher()
            if not isinstance(client, Client):
                client.__class__ = internals.combine(Client, client.__class__)
            client.drmaa_offer_to_follow()

    distributed.Client._ensure_connected = connect  # type: ignore[assignment,method-assign]
