"""What each client of our clusters does beyond Dask's own, whatever its class."""

import asyncio
import functools
import pickle
import sys
import time
from time import monotonic
from typing import Any

import distributed

from .. import __version__
from ..utils import output
from ..utils.sources import SourceWatcher
from . import dashboard, internals, joblib_backend
from .following_client import FollowingClient

#: A client's message with the user's files that are new to it or have changed.
SOURCES = "drmaa-sources"
#: The key under which a warning's event holds its text.
_WARNING = "drmaa-warning"


def warning_message(text: str) -> dict[str, Any]:
    """Return the message that shows a warning in any client.

    Without our overrides, a client raises the events of Dask's topic "warn" as Python warnings.
    """
    event = time.time(), {"message": pickle.dumps(text), _WARNING: text}
    return {"op": "event", "topic": "warn", "event": event}


class Client(FollowingClient):
    """The overrides. A client gets them when it connects to one of our schedulers."""

    # The user's own client class shares these names, hence the prefix.
    drmaa_sources: SourceWatcher
    drmaa_will_send_sources = False

    def drmaa_set_up(self) -> None:
        """Prepare for a scheduler that this client has not talked to before."""
        self.drmaa_sources = SourceWatcher()
        self._stream_handlers["event"] = self._handle_event
        self.drmaa_offer_to_follow()

    @property
    def dashboard_link(self) -> str:
        """The dashboard's URL. Dask would take its host from the scheduler's address."""
        link: str | None = getattr(self.cluster, "dashboard_link", None)
        return link or dashboard.link(*self._scheduler_identity["drmaa_dashboard"])

    async def _handle_event(self, topic: str, event: Any) -> None:
        """Log the cluster's warnings. Python would show a warning only on its first occasion."""
        if topic == "warn" and isinstance(event[1], dict) and _WARNING in event[1]:
            output.show_warning(event[1][_WARNING])
        else:
            await super()._handle_event(topic, event)  # type: ignore[no-untyped-call]

    async def _ensure_connected(self, *arguments: Any, **keywords: Any) -> None:
        """Connect again, perhaps to a new scheduler, which does not know this client yet."""
        await super()._ensure_connected(*arguments, **keywords)  # type: ignore[no-untyped-call]
        self.drmaa_set_up()

    async def _close(self, fast: bool = False) -> None:
        """Close, and stop BatchedSend's timer. It prints an error if it fires as the loop stops."""
        try:
            await super()._close(fast)
        finally:
            if self.scheduler_comm is not None:
                await self.scheduler_comm.close()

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
    Clients of other schedulers stay as they are. The patched method is the first that a client
    calls after Dask has loaded our comm backend.
    """
    usual: Any = distributed.Client._update_scheduler_info

    async def update(client: Any, *arguments: Any, **keywords: Any) -> Any:
        info = await usual(client, *arguments, **keywords)
        is_ours = client._scheduler_identity.get("dask_drmaa") == __version__
        if is_ours and client.status == "connecting" and not isinstance(client, Client):
            client.__class__ = internals.combine(Client, client.__class__)
            client.drmaa_set_up()
        return info

    distributed.Client._update_scheduler_info = update  # type: ignore[assignment,method-assign]
