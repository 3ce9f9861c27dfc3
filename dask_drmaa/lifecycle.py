"""Opening and closing a cluster, from threads, coroutines and interpreter exit alike."""

from __future__ import annotations

import asyncio
import atexit
import os
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from distributed import SchedulerPlugin, Status
from distributed.core import rpc
from distributed.deploy import Cluster
from distributed.utils import NoOpAwaitable, sync

from .runtime import Runtime

_Self = TypeVar("_Self", bound="Lifecycle")


class Lifecycle(Cluster):
    """What Dask's ``Cluster`` leaves to its subclasses. Ours must first set ``_runtime``."""

    _runtime: Runtime
    loop: Any

    def __init__(self, name: str, asynchronous: bool, loop: Any) -> None:
        self.security = self._runtime.security
        self._starting: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        self._asynchronous, self._pid = asynchronous, os.getpid()
        super().__init__(asynchronous=asynchronous, loop=loop, quiet=True, name=name)  # type: ignore[no-untyped-call]
        if not asynchronous:
            self._loop_runner.start()
            try:
                sync(self.loop, self._started)
            except BaseException:
                self.close()
                raise

    async def _start_runtime(self) -> None:
        raise NotImplementedError

    def __await__(self: _Self) -> Generator[Any, None, _Self]:
        return self._started().__await__()

    async def _started(self: _Self) -> _Self:
        self._starting = self._starting or asyncio.ensure_future(self._start())
        try:
            await asyncio.shield(self._starting)
        except BaseException:
            if self.status != Status.running:
                await self._close()
            raise
        return self

    async def _start(self) -> None:
        self._require_open()
        self.status = Status.starting
        atexit.register(self._close_at_exit)
        runtime = self._runtime
        await self._start_runtime()
        runtime.scheduler.add_plugin(_CloseWithScheduler(self), name="drmaa-close")
        arguments = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(runtime.addresses.local, connection_args=arguments)
        await super()._start()  # type: ignore[no-untyped-call]

    async def _close(self) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._shut_down())
        await asyncio.shield(self._closing)

    async def _shut_down(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.wait([self._starting])
        self.status = Status.closing
        try:
            await self._runtime.stop()
        finally:
            await super()._close()  # type: ignore[no-untyped-call]
            atexit.unregister(self._close_at_exit)

    def close(self, timeout: float | None = None) -> Any:
        """End every job and the scheduler, and delete the credentials. Logs stay."""
        if self._on_loop():
            return self.sync(self._close, asynchronous=True, callback_timeout=timeout)
        if self.status != Status.closed:
            sync(self.loop, self._close, callback_timeout=timeout)
        if not self._asynchronous:
            self._loop_runner.stop()
        return None

    def _close_at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if self.loop.asyncio_loop.is_running():
            self.close()
        else:
            self._runtime.stop_without_loop()
            self.status = Status.closed

    def _update_worker_status(self, op: str, msg: Any) -> None:
        if op != "remove" or msg in self.scheduler_info["workers"]:  # Dask would raise KeyError
            super()._update_worker_status(op, msg)  # type: ignore[no-untyped-call]

    def _change(self, action: Callable[..., object], *arguments: object) -> Any:
        """Change what is wanted, on the event loop, which owns the pools."""
        self._require_open()

        def change() -> None:
            action(*arguments)
            self._wake()

        async def change_on_loop() -> None:
            change()

        if self._on_loop():
            change()
            return NoOpAwaitable()
        return sync(self.loop, change_on_loop)

    def _wake(self) -> None:
        if self._runtime.reconciler:
            self._runtime.reconciler.wake()

    def _require_open(self) -> None:
        if self.status in (Status.closing, Status.closed):
            raise RuntimeError("The cluster is closed. Make a new one.")

    def _on_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self.loop.asyncio_loop
        except RuntimeError:
            return False


class _CloseWithScheduler(SchedulerPlugin):
    """A scheduler also closes on ``idle_timeout``, or at a remote client's ``shutdown()``."""

    def __init__(self, cluster: Lifecycle) -> None:
        self._cluster = cluster

    async def before_close(self) -> None:
        cluster = self._cluster
        cluster._closing = cluster._closing or asyncio.ensure_future(cluster._shut_down())
