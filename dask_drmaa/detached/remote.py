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
from dataclasses import replace
from functools import cache, partial
from time import monotonic
from typing import Any, NoReturn

from ..config.template import Template
from ..control import usage as saved_usage
from ..control.history import History
from ..control.interface import (
    AdaptiveSettings,
    Change,
    Event,
    Failure,
    JobEvent,
    Listener,
    Snapshot,
    State,
    TimedWarning,
    WarningEvent,
)
from ..dask_ext import connection_files, credentials, threads
from ..errors import BatchSystemError, ClosedError
from ..utils import output
from ..utils.backoff import Backoff
from . import health, launch, records, saved, stopping
from .connection import Connection, require_release, with_absolute_paths
from .records import Phase, Record

#: How long a call waits for a scheduler's successor, and how long before a warning says so.
_GIVE_UP_SECONDS, _WARN_SECONDS = 60, 10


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
        self._history = History()
        self._listeners: list[Listener] = [self._history.record]
        #: Awaited on the cluster's event loop with the address of a scheduler that has taken over.
        self.on_move: Callable[[str], Coroutine[Any, Any, None]] | None = None
        #: Set while there is a connection, and when there will be none again.
        self._is_settled = asyncio.Event()
        self._why_unsettled = ""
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
        self._lend_key()
        self._cleanup.callback(self._disconnect)
        self._cluster_loop = asyncio.get_running_loop()
        on_loss = partial(self._cluster_loop.call_soon_threadsafe, on_close)
        try:
            await self._in_background(self._attach(on_loss))
        except ConnectionError:
            await launch.wait_until_running(records.reread(record))  # raises if it has just died
            raise
        return record.nearest_address

    def _lend_key(self) -> None:
        address = self._record.nearest_address
        self._cleanup.enter_context(connection_files.published_in_process(address, self.security))

    async def _attach(self, on_loss: Callable[[], object]) -> None:
        await self._connection.open(self._record)
        self._is_settled.set()
        self._follower = asyncio.ensure_future(self._follow(on_loss))

    async def _follow(self, on_loss: Callable[[], object]) -> None:
        """Take updates for as long as the cluster has a scheduler. Then say why not, and close."""
        ending = f"The connection to the cluster {self.name!r} has ended."
        try:
            await self._connection.follow()
            while not self._connection.failure and await self._attach_to_successor():
                await self._connection.follow()
            if failure := self._connection.failure:
                ending += f" {failure}"
            else:
                ending = await asyncio.to_thread(_explain_loss, self._record)
        except RuntimeError:  # the interpreter is exiting
            return
        finally:
            self._closed = self._closed or ending
            self._is_settled.set()
        self._emit(WarningEvent(ending))
        with contextlib.suppress(RuntimeError):
            on_loss()

    async def _attach_to_successor(self) -> bool:
        """Wait for the scheduler's successor and attach to it. Return False if there is none."""
        self._is_settled.clear()
        self._why_unsettled = f"The connection to the cluster {self.name!r} has ended."
        with contextlib.suppress(BatchSystemError, OSError, ValueError):
            while record := await self._wait_for_successor():
                self._connection.close()
                # The successor tells of the jobs that have stayed, as it does for a new handle.
                for job_id, job in self._history.live.copy().items():
                    ended = replace(
                        job.status, state=State.ENDED, ended_at=monotonic(), addresses=()
                    )
                    self._emit(JobEvent(Change.ENDED, [job_id], ended))
                self._record = record
                with contextlib.suppress(ConnectionError):  # it may have handed over in its turn
                    await self._connection.open(record)
                    self._lend_key()
                    self._is_settled.set()
                    if self.on_move and self._cluster_loop:
                        moving = self.on_move(record.nearest_address)
                        asyncio.run_coroutine_threadsafe(moving, self._cluster_loop)
                    return True
        return False

    async def _wait_for_successor(self) -> Record | None:
        old, began, checks = self._record, monotonic(), Backoff(_WARN_SECONDS, 60)
        record, check_at = old, began + checks.next_pause()
        while True:
            record = await asyncio.to_thread(records.reread, record)
            if record.ending or record.token != old.token or record.job_id == old.job_id:
                return None
            if record.phase is Phase.RUNNING:
                return record
            self._why_unsettled = (
                f"The scheduler of the cluster {self.name!r} is moving to {record.location}, which "
                "has yet to start. The work goes on when it does."
            )
            if monotonic() > check_at:
                if check_at < began + 2 * _WARN_SECONDS:
                    self._emit(WarningEvent(self._why_unsettled))
                record = await asyncio.to_thread(health.check, record)
                check_at = monotonic() + max(checks.next_pause(), _WARN_SECONDS)
            await asyncio.sleep(min(0.1 + (monotonic() - began) / 100, 2))

    async def next_scheduler_address(self) -> str:
        """Return the scheduler's address once it answers, or nothing if the handle closes first."""
        while not self._closed:
            with contextlib.suppress(ClosedError, ConnectionError):
                await self._call_async("ping")
                return self._record.nearest_address
            await asyncio.sleep(0.1)
        return ""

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
        self._loop.call_soon_threadsafe(self._stop_following)

    def _stop_following(self) -> None:
        if follower := getattr(self, "_follower", None):
            follower.cancel()
        self._connection.close()

    def _refuse_calls(self) -> None:
        self._closed = self._closed or (
            f"This handle is closed. For a new one: DRMAACluster.from_name({self.name!r}). "
            f"Closing a handle ends no job. To end the cluster: dask-drmaa stop {self.name}"
        )

    def shutdown(self) -> None:
        """End the cluster itself, delete its results, and free its name."""
        if dropped := stopping.stop(self._record):
            output.show_warning(f"Shutting down the cluster {self.name!r} has dropped {dropped}.")
        self._closed = f"The cluster {self.name!r} was shut down."
        if left := stopping.describe_jobs_left(self._record):
            output.show_warning(f"{self._closed} {left}")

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
        self._connection.template = Template(template)

    def require_open(self) -> None:
        threads.require_process(self._pid)
        if self._closed:
            raise ClosedError(self._closed)

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def snapshot(self) -> Snapshot:
        if (snapshot := self._connection.snapshot) is None:
            raise RuntimeError("The handle has not attached. Await the cluster first.")
        if not self._closed:
            return snapshot
        why_closed = TimedWarning(snapshot.time, WarningEvent(self._closed))
        return snapshot._replace(dashboard_link="", warnings=[why_closed])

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
            latest = saved_usage.latest(self._record.log_directory, connection.usage)
            connection.usage = latest or connection.usage
        return connection.usage

    def check(self, pool: str, overrides: Mapping[str, Any], workers: int = 0) -> None:
        self._call("check", pool, with_absolute_paths(overrides), workers)

    def failures(self) -> list[Failure]:
        """Return the failures. After the close, they are read from what the cluster has saved."""
        if self._closed:
            return list((saved.report(self._record) or {}).get("failures", ()))
        return list(self._call("failures", may_defer=False))

    def retry(self, with_new_code: bool) -> int:
        """Run the failed tasks again, and return their number."""
        return int(self._call("retry", with_new_code, may_defer=False))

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
        """Make a call on the background loop. If the connection ends, raise why it has.

        A call that meets a hand-over is made again, to the successor.
        """
        while True:
            try:
                await asyncio.wait_for(self._is_settled.wait(), 1 if briefly else _GIVE_UP_SECONDS)
            except asyncio.TimeoutError:
                if may_defer and method in ("ping", "usage"):
                    return None
                raise ConnectionError(self._why_unsettled) from None
            if self._closed:
                raise ClosedError(self._closed)
            try:
                return await self._connection.request(method, arguments, briefly, may_defer)
            except ClosedError:
                if method == "submit":  # its jobs may have been submitted
                    raise ClosedError(f"The cluster {self.name!r} has ended or moved.") from None
                await asyncio.sleep(0.1)  # until the follower has noticed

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
