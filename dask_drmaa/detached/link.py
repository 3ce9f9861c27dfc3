"""A handle's connection to its service. It lives on an event loop of its own."""

import asyncio
import contextlib
import itertools
import pickle
from time import monotonic
from typing import Any

import distributed.comm
from distributed import Security

from ..control.interface import Event, JobEvent, Listener, Snapshot
from ..dask_ext import client
from ..dask_ext.scheduler import NO_ANSWER
from ..errors import ClosedError
from ..utils import output
from . import wire
from .health import SILENT_SECONDS
from .record import RELEASE, Record

#: Seconds without any reply before a warning, and before a call gives up.
_SLOW_SECONDS, _GIVE_UP_SECONDS = 10, 60
_CONNECT_SECONDS = 15


class Link:
    def __init__(self, record: Record, comm: distributed.comm.Comm, ahead: float) -> None:
        """``ahead`` is how far this host's monotonic clock is ahead of the service's."""
        self._record, self._comm, self._ahead = record, comm, ahead
        self.snapshot = Snapshot({})
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[wire.Reply]] = {}
        self._replies = 0
        self._warned_at = -1

    @classmethod
    async def open(cls, record: Record, security: Security) -> "Link":
        greeting = {"op": wire.HANDLER, "release": RELEASE, "process": client.local_id_suffix()}
        comm = await connect(record, security)
        try:
            await comm.write({**greeting, "reply": False})
            answer = await asyncio.wait_for(comm.read(), _GIVE_UP_SECONDS)
        except NO_ANSWER as error:
            comm.abort()
            raise _unreachable(record, error) from None
        if answer["release"] != RELEASE:
            await comm.close()
            raise other_release(record, answer["release"])
        return cls(record, comm, monotonic() - answer["clock"])

    async def listen(self, listener: Listener) -> None:
        """Take replies until the connection ends."""
        try:
            with contextlib.suppress(OSError):
                while True:
                    reply: wire.Reply = pickle.loads(await self._comm.read())
                    self._replies, self.snapshot = self._replies + 1, reply.snapshot
                    for event in reply.events:
                        listener(self._in_our_time(event))
                    if waiting := self._waiting.pop(reply.number, None):
                        waiting.set_result(reply)
        finally:
            self._comm.abort()

    def _in_our_time(self, event: Event) -> Event:
        if isinstance(event, JobEvent):
            return event._replace(status=event.status.shifted(self._ahead))
        return event

    async def ask(self, method: str, *arguments: object) -> Any:
        request = wire.Request(next(self._numbers), method, pickle.dumps(arguments))
        reply = self._waiting[request.number] = asyncio.Future()
        try:
            with contextlib.suppress(OSError):  # the wait notices
                await self._comm.write(pickle.dumps(request))
            await self._wait(reply)
        finally:
            self._waiting.pop(request.number, None)
        if error := reply.result().error:
            raise error
        return reply.result().result

    async def _wait(self, reply: asyncio.Future[wire.Reply]) -> None:
        """A call may take as long as it needs, if others are answered meanwhile."""
        replies, silence = self._replies, 0.0
        while not (await asyncio.wait([reply], timeout=0.25))[0]:
            if self._comm.closed():
                raise ClosedError
            # Counting steps leaves out any time in which this process did not run.
            silence, replies = (silence + 0.25) * (replies == self._replies), self._replies
            if silence >= _GIVE_UP_SECONDS:
                raise ConnectionError(f"{self._silent(silence)} The call may yet take effect.")
            if silence >= _SLOW_SECONDS and self._warned_at != replies:
                self._warned_at = replies
                output.show_warning(self._silent(silence))

    def _silent(self, seconds: float) -> str:
        return (
            f"The cluster {self._record.name!r} has not answered for {seconds:.0f} s. Its "
            f"{self._record.place} may be busy with a large graph, suspended, or cut off."
        )


async def connect(record: Record, security: Security) -> distributed.comm.Comm:
    arguments = security.get_connection_args("client")
    try:
        connecting = distributed.comm.connect(record.nearest_address, _CONNECT_SECONDS, **arguments)
        comm: distributed.comm.Comm = await asyncio.wait_for(connecting, _CONNECT_SECONDS + 1)
    except NO_ANSWER as error:
        raise _unreachable(record, error) from None
    return comm


def _unreachable(record: Record, error: Exception) -> ConnectionError:
    advice = (
        "It may be busy with a large graph, or suspended."
        if record.is_here
        else f"If a firewall is in the way, go to {record.host}, or start the cluster with "
        'scheduler_options={"port": ...}. If it has died, it is cleaned up once it has been silent '
        f"for {SILENT_SECONDS} s."
    )
    return ConnectionError(
        f"The cluster {record.name!r} in {record.place} does not answer at "
        f"{record.nearest_address} ({str(error) or 'timed out'}). {advice}"
    )


def other_release(record: Record, release: str) -> ValueError:
    return ValueError(
        f"The cluster {record.name!r} runs dask_drmaa {release}, and this is {RELEASE}. Attach "
        f"with the Python that has started it, or end it: dask-drmaa stop {record.name}"
    )
