"""The controller of a handle, which passes each call to the real one in a service.

``control.interface.Control`` describes the methods. The connection runs on an event loop in a
background thread, so that a plain method can wait for it from any other thread.

The plain methods of an asynchronous handle block the user's event loop, so they wait only briefly.
If the service is slower than that, the call goes on in the background. A method that can do without
the answer then returns, and any other raises ``ConnectionError``.
"""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn

from ..control import usage as saved_usage
from ..control.interface import AdaptiveSettings, Event, Listener, Snapshot, WarningEvent
from ..dask_ext import credentials, threads, tls
from ..errors import BatchSystemError, ClosedError
from . import health, launch, records, stopping
from .connection import Connection, require_release, with_absolute_paths
from .records import Record


@cache
def _background_loop(_pid: int) -> asyncio.AbstractEventLoop:
    """Return the loop that all handles of a process share. A forked child gets a new one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="dask-drmaa handles", daemon=True).start()
    return loop


class RemoteController:
    """Implements ``Control`` for a cluster whose controller is in another process."""

    def __init__(self, record: Record) -> None:
        self._record, self.name = record, record.name
        self.security = credentials.of_client(record.keys)
        self.silence_logs = record.silence_logs
        self._connection = Connection(self.security, self._emit)
        #: By pool: the policy that this handle has last set.
        self._policies: dict[str, AdaptiveSettings | None] = {}
        self._listeners: list[Listener] = []
        #: Why the handle is closed, if it is. Its methods raise with this message.
        self._closed = ""
        self._pid = os.getpid()
        self._loop = _background_loop(self._pid)
        self._cluster_loop: asyncio.AbstractEventLoop | None = None
        self._cleanup = contextlib.ExitStack()

    # Attaching and closing

    async def start(self, on_close: Callable[[], None]) -> str:
        """Wait for the service, attach, and return the scheduler's address.

        ``on_close`` is called on the current event loop if the connection ends.
        """
        record = self._record = await launch.wait_until_running(self._record)
        require_release(record, record.release)
        tls.install()
        addresses = record.nearest_address, record.address
        self._cleanup.enter_context(credentials.lent_to_clients(self.security, *addresses))
        self._cleanup.callback(self._disconnect)
        self._cluster_loop = asyncio.get_running_loop()
        on_loss = partial(self._cluster_loop.call_soon_threadsafe, on_close)
        try:
            await self._in_background(self._attach(on_loss))
        except ConnectionError:
            await launch.wait_until_running(records.reread(record))  # raises if it has just died
            raise
        return record.nearest_address

    async def _attach(self, on_loss: Callable[[], object]) -> None:
        await self._connection.open(self._record)
        self._follower = self._connection.start_task(self._follow(on_loss))

    async def _follow(self, on_loss: Callable[[], object]) -> None:
        """Take updates until the connection ends. Then say why, and close the handle."""
        await self._connection.follow()
        self._closed = f"The connection to the cluster {self.name!r} has ended."
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            if failure := self._connection.failure:
                self._closed += f" {failure}"
            else:
                self._closed = await asyncio.to_thread(_explain_loss, self._record)
            self._emit(WarningEvent(self._closed))
            on_loss()

    async def close(self) -> None:
        """Wait until the service has this handle's last changes, and refuse further calls."""
        connection = self._connection
        if connection.snapshot and (connection.unconfirmed or connection.template_has_changed):
            with contextlib.suppress(ClosedError):
                self.require_open()
                await self._in_background(self._request("ping", (), may_defer=True))
        elif connection.snapshot and not self._closed:
            # A short script may end before the next update brings a warning about its results.
            await self._in_background(connection.fetch_last_events())
        # Dask stops our Adaptive next, and that must not stop the service's scaling.
        self._refuse_calls()

    def release(self) -> None:
        """Drop the connection. This follows ``close``, or replaces it if the loop has stopped."""
        self._refuse_calls()
        self._cleanup.close()

    def _disconnect(self) -> None:
        if self._connection.unconfirmed:
            text = (
                f"This handle has closed before the cluster {self.name!r} answered, so its last "
                f"changes may be lost. See: dask-drmaa status {self.name}"
            )
            self._emit(WarningEvent(text))
        self._loop.call_soon_threadsafe(self._connection.close)

    def _refuse_calls(self) -> None:
        self._closed = self._closed or (
            f"This handle is closed. For a new one: DRMAACluster.from_name({self.name!r})"
        )

    def shutdown(self) -> None:
        """End the cluster itself, and free its name."""
        stopping.stop(self._record)
        self._closed = f"The cluster {self.name!r} was shut down."

    # Queries

    @property
    def scheduler(self) -> NoReturn:
        raise AttributeError(
            "The scheduler of a detached cluster is in another process. Use "
            "cluster.scheduler_info, or client.run_on_scheduler()."
        )

    @property
    def template(self) -> dict[str, Any]:
        return self._connection.template

    @template.setter
    def template(self, template: dict[str, Any]) -> None:
        self._connection.template = template

    def require_open(self) -> None:
        threads.require_process(self._pid)
        if self._closed:
            raise ClosedError(self._closed)

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def snapshot(self) -> Snapshot:
        if (snapshot := self._connection.snapshot) is None:
            raise RuntimeError("The handle has not attached. Await the cluster first.")
        return snapshot._replace(dashboard_link="") if self._closed else snapshot

    def workers(self) -> dict[str, dict[str, Any]]:
        """Return the connected workers, each as the scheduler described it when we first saw it."""
        if self._closed:
            return {}
        self._call("ping")
        return dict(self._connection.workers)

    def usage(self, fresh: bool = True) -> dict[str, Any]:
        """Return the usage. After the close, the log directory may have later figures."""
        connection = self._connection
        if fresh and not self._closed:
            self._call("usage")
        elif fresh:
            saved = saved_usage.read(self._record.log_directory) or connection.usage
            connection.usage = max(saved, connection.usage, key=_recency)
        return connection.usage

    def check(self, pool: str, overrides: Mapping[str, Any], workers: int = 0) -> None:
        self._call("check", pool, with_absolute_paths(overrides), workers)

    def job_script(self) -> str:
        return str(self._call("job_script", may_defer=False))

    def script_path(self) -> str:
        return str(self._call("script_path", may_defer=False))

    async def running_workers(self, awaited: int, waited: float) -> int:
        return int(await self._call_async("running_workers", awaited, waited))

    # Changes

    def add_pool(self, name: str, overrides: Mapping[str, Any]) -> None:
        self._call("add_pool", name, with_absolute_paths(overrides), may_defer=False)

    def resize(self, pool: str, amount: int, unit: str, by_adaptive: bool) -> None:
        self._call("resize", pool, amount, unit, by_adaptive)

    def stop(self, workers: Sequence[str], by_adaptive: bool, at_once: bool = False) -> list[str]:
        # An Adaptive does not use the ids, and an error would stop it.
        job_ids = self._call("stop", workers, by_adaptive, at_once, may_defer=by_adaptive)
        return list(job_ids or ())

    def limit_spending(self, core_hours: float | None) -> None:
        self._call("limit_spending", core_hours)

    def set_adaptive(self, pool: str, adaptive: bool, settings: AdaptiveSettings | None) -> None:
        """Set a policy, or end this handle's. One that another handle has set since stays."""
        if adaptive:
            self._call("set_adaptive", pool, adaptive, settings)
            self._policies[pool] = settings
        elif pool in self._policies and not self._closed:
            self._call("replace_policy", pool, self._policies.pop(pool), None)

    async def adapt(self, pool: str, settings: AdaptiveSettings) -> list[Any]:
        """Pass on a change of the settings. The service runs the rounds itself."""
        if (old := self._policies.get(pool, settings)) != settings and not self._closed:
            self._policies[pool] = settings
            await self._call_async("replace_policy", pool, old, settings)
        return []

    async def submit(self, n: int, overrides: Mapping[str, Any], replace: bool = True) -> list[str]:
        return list(await self._call_async("submit", n, with_absolute_paths(overrides), replace))

    # Making a call

    def _call(self, method: str, *arguments: object, may_defer: bool = True) -> Any:
        """Call a method in the service, and block until it answers.

        On the cluster's event loop the wait is brief. With ``may_defer``, a call that outlasts it
        returns None.
        """
        self._require_attached()
        briefly = self._cluster_loop is not None and threads.is_current(self._cluster_loop)
        request = partial(self._request, method, arguments, briefly, briefly and may_defer)
        return threads.run(self._loop, request)

    async def _call_async(self, method: str, *arguments: object) -> Any:
        self._require_attached()
        return await self._in_background(self._request(method, arguments))

    def _require_attached(self) -> None:
        self.require_open()
        self.snapshot()  # raises until the handle has attached

    async def _in_background(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    async def _request(
        self,
        method: str,
        arguments: Sequence[object],
        briefly: bool = False,
        may_defer: bool = False,
    ) -> Any:
        """Make a call on the background loop. If the connection ends, raise why it has."""
        try:
            return await self._connection.request(method, arguments, briefly, may_defer)
        except ClosedError:
            await asyncio.wait([self._follower], timeout=0.5 if briefly else None)
            raise ClosedError(self._closed or f"The cluster {self.name!r} is closing.") from None

    def _emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)


def _explain_loss(record: Record) -> str:
    """Return why the connection to a cluster has ended."""
    try:
        record = records.reread(record)
        record = record if record.ending else health.check(record)
    except (BatchSystemError, OSError, ValueError) as error:
        return str(error)
    if record.ending:
        return health.report_ending(record)
    return (
        f"The connection to the cluster {record.name!r} is lost. To attach again: "
        f"DRMAACluster.from_name({record.name!r})"
    )


def _recency(usage: dict[str, Any]) -> tuple[float, ...]:
    """Return a key that is larger for a later report of the same cluster's usage."""
    return usage["jobs"], sum(usage["endings"].values()), usage["core_hours"]
