"""The base class of our cluster: start and close from threads, coroutines or interpreter exit."""

import asyncio
import atexit
import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any, Protocol, TypeVar

from distributed import Adaptive, Client, Security, Status
from distributed.core import rpc
from distributed.deploy import Cluster
from distributed.utils import NoOpAwaitable

from ..errors import ClosedError
from . import client_overrides, internals, owed_client, threads
from .log_filter import LogFilter
from .scheduler import Scheduler

_Self = TypeVar("_Self", bound="BaseCluster")


class Lifecycle(Protocol):
    """What a cluster starts and closes: a controller, or a link to one in another process."""

    name: str
    security: Security
    silence_logs: int

    @property
    def scheduler(self) -> Scheduler: ...
    def workers(self) -> dict[str, dict[str, Any]]: ...
    async def start(self, on_close: Callable[[], None]) -> str: ...
    async def close(self) -> None: ...
    def release(self) -> None: ...
    def shutdown(self) -> None: ...


class BaseCluster(Cluster):
    """Implements the start and the close, which Dask's ``Cluster`` leaves to its subclasses."""

    #: Calls that change the cluster's size are collected here instead of made, unless it is None.
    postponed_calls: list[Callable[[], object]] | None = None

    def __init__(self, lifecycle: Lifecycle, asynchronous: bool, loop: Any) -> None:
        self._lifecycle, self.security = lifecycle, lifecycle.security
        internals.check()
        client_overrides.install()
        self._owns_loop = loop is None and not asynchronous
        self._log_filter = LogFilter(
            lifecycle.silence_logs, lambda: getattr(_calling_adaptive(), "cluster", None) is self
        )
        self._asynchronous, self._pid = asynchronous, os.getpid()
        self._close_requested = asyncio.Event()
        self._starting: asyncio.Task[None] | None = None
        super().__init__(asynchronous=asynchronous, loop=loop, quiet=True, name=lifecycle.name)  # type: ignore[no-untyped-call]
        internals.check(self)
        if not asynchronous:
            self._loop_runner.start()
        self._loop = self._loop_runner.loop
        if not asynchronous:
            try:
                threads.run(self._loop.asyncio_loop, self._ensure_started)
            except BaseException:
                self.close()
                raise

    # Dask compares clusters by name, so get_client() would return the client of another handle.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def scheduler(self) -> Scheduler:
        """The Dask scheduler. A handle on a detached cluster has none."""
        return self._lifecycle.scheduler

    @property
    def loop(self) -> Any:
        """The Tornado event loop on which the cluster runs."""
        threads.require_process(self._pid)
        return self._loop

    def sync(self, func: Any, *args: Any, asynchronous: bool | None = None, **kwargs: Any) -> Any:
        """Run ``func`` on the cluster's event loop, or raise if that loop has stopped."""
        loop = self.loop.asyncio_loop
        start = functools.partial(super().sync, func, *args, asynchronous=True, **kwargs)
        awaited = self.asynchronous if asynchronous is None else asynchronous
        return start() if awaited else threads.run(loop, start)

    # Starting

    def __await__(self: _Self) -> Generator[Any, None, _Self]:
        return self._ensure_started().__await__()

    async def _ensure_started(self: _Self) -> _Self:
        """Start the cluster if nobody has, and return it when it runs."""
        if self._starting is None:
            if self._close_requested.is_set():
                raise ClosedError
            self._log_filter.install()
            if self._owns_loop:
                self._log_filter.apply_to_thread()
            with self._log_filter.applied():
                self._starting = asyncio.ensure_future(self._start())
                # This task waits from now on, so that the end of asyncio.run() cancels it too.
                self._closing = asyncio.ensure_future(self._close_on_request())
            self._closing.add_done_callback(lambda _: self._release())
            atexit.register(self._close_at_exit)
        try:
            if not self._starting.done():
                await asyncio.wait([self._starting])  # cancelling this wait spares the start
            if self._starting.cancelled():
                raise ClosedError
            self._starting.result()
        except BaseException:
            if self.status != Status.running:
                await self._close()
            raise
        return self

    async def _start(self) -> None:
        self.status = Status.starting
        await self._connect(await self._lifecycle.start(self._close_requested.set))

    async def _connect(self, address: str) -> None:
        arguments = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(address, connection_args=arguments)
        await super()._start()  # type: ignore[no-untyped-call]

    async def _follow_scheduler(self, address: str) -> None:
        """Connect to the scheduler that has taken over a detached cluster."""
        if self.status == Status.running:
            self._sync_cluster_info_task.cancel()  # type: ignore[union-attr]
            for callback in self.periodic_callbacks.values():
                callback.stop()
            await self.scheduler_comm.close_rpc()  # type: ignore[union-attr]
            await self._connect(address)

    # Closing

    def close(self, timeout: float | None = None) -> Any:
        """End every job and the scheduler, and delete the credentials. Logs stay.

        A detached cluster runs on, and only this handle is closed.

        Parameters
        ----------
        timeout : float, optional
            Raise ``TimeoutError`` if closing takes more than this many seconds.
        """
        loop = self.loop.asyncio_loop
        if threads.is_current(loop):
            closing = self._shutdown if _called_by_client_shutdown() else self._close
            return self.sync(closing, callback_timeout=timeout)
        running = loop.is_running()
        if running and self.status != Status.closed:
            with contextlib.suppress(ClosedError):  # another thread has closed it
                self.sync(self._close, callback_timeout=timeout)
        self._release()
        if not self._asynchronous:
            self._loop_runner.stop()
        return NoOpAwaitable() if self._asynchronous and not running else None

    def shutdown(self) -> Any:
        """Close the cluster, and end it even if it is detached."""
        if self.asynchronous:
            return self._shutdown()
        self.close()
        return self._lifecycle.shutdown()

    async def _shutdown(self) -> None:
        await self._close()
        await asyncio.to_thread(self._lifecycle.shutdown)

    async def _close(self) -> None:
        """Ask for the close, and wait for it. Any number of callers may do so at once."""
        self._close_requested.set()
        if self._starting is None:
            self._release()
        elif self.status != Status.closed:
            await asyncio.wait([self._closing])
            if not self._closing.cancelled():
                self._closing.result()

    async def _close_on_request(self) -> None:
        """Wait until the close is asked for, and then do it."""
        await self._close_requested.wait()
        if self._starting and self._starting.cancel():
            await asyncio.wait([self._starting])
        await owed_client.confirm_for(self, seconds=5)
        self.status = Status.closing
        self._log_filter.begin_closing()
        try:
            await self._lifecycle.close()
        finally:
            await super()._close()  # type: ignore[no-untyped-call]
            self._release()

    def _release(self) -> None:
        """Do the part of the close that needs no event loop."""
        atexit.unregister(self._close_at_exit)
        self._lifecycle.release()
        self._log_filter.remove()
        self.status = Status.closed

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.close()

    # Dask's copy of what the scheduler knows

    def _update_worker_status(self, op: str, msg: Any) -> None:
        if op != "remove" or msg in self.scheduler_info["workers"]:  # Dask would raise KeyError
            super()._update_worker_status(op, msg)  # type: ignore[no-untyped-call]

    def _refresh_scheduler_info(self) -> None:
        """Update Dask's lagging copy of the workers, for a caller that has waited for them."""
        self.scheduler_info["workers"].update(self._lifecycle.workers())


# Dask calls the same methods of a cluster as users do, and passes nothing that tells the two apart.
# The call stack does, with no patch of Dask's classes.


def called_by_adaptive() -> bool:
    """Return whether a method of an ``Adaptive`` is among the callers.

    Unlike a user's, its ``scale()`` must not end adaptation or a pause, nor lose data.
    """
    return _calling_adaptive() is not None


def _calling_adaptive() -> Adaptive | None:
    methods = (frame for frame in _callers() if frame.f_code.co_varnames[:1] == ("self",))
    owners = (frame.f_locals.get("self") for frame in methods)
    return next((owner for owner in owners if isinstance(owner, Adaptive)), None)


def _called_by_client_shutdown() -> bool:
    """Return whether ``Client.shutdown`` is closing the cluster, which must end a detached one."""
    return any(frame.f_code is Client._shutdown.__code__ for frame in _callers())


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
