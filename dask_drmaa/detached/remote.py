"""A controller that is in another process. ``Control`` describes its methods."""

import asyncio
import contextlib
import copy
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn

from ..control import usage as saved_usage
from ..control.interface import AdaptiveSettings, Event, Listener, Snapshot, WarningEvent
from ..dask_ext import credentials, threads, tls
from ..errors import BatchSystemError, ClosedError
from ..utils import checks
from . import health, startup, stopping
from .link import Link, other_release
from .record import RELEASE, Record

_POLL_SECONDS, _POLLS_FOR_USAGE = 0.25, 4
_UNPICKLABLE = (AttributeError, TypeError, pickle.PicklingError)


@cache
def _loop_of_handles(_pid: int) -> asyncio.AbstractEventLoop:
    """Not a cluster's own loop, since that may have to wait for a plain method."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="dask-drmaa handles", daemon=True).start()
    return loop


class RemoteController:
    def __init__(self, record: Record) -> None:
        self._record, self.name = record, record.name
        self.security = credentials.of_client(record.keys)
        self.silence_logs = record.silence_logs
        self.template: dict[str, Any] = {}
        #: The template as the service last had it.
        self._exchanged: dict[str, Any] = {}
        self._exchanging = asyncio.Lock()
        #: By pool: the policy that this handle has last set.
        self._policies: dict[str, AdaptiveSettings | None] = {}
        self._usage: dict[str, Any] = {}
        self._listeners: list[Listener] = []
        self._link: Link | None = None
        self._tasks: list[asyncio.Task[None]] = []
        #: Once the handle is closed, what its calls raise.
        self._closed = ""
        self._pid = os.getpid()
        self._loop = _loop_of_handles(self._pid)
        self._cleanup = contextlib.ExitStack()

    # For the process that holds the handle

    async def start(self, on_close: Callable[[], None]) -> str:
        record = self._record = await startup.running(self._record)
        if record.release != RELEASE:
            raise other_release(record, record.release)
        tls.install()
        addresses = record.nearest_address, record.address
        self._cleanup.enter_context(credentials.lent_to_clients(self.security, *addresses))
        self._cleanup.callback(self._loop.call_soon_threadsafe, self._hang_up)
        on_loss = partial(asyncio.get_running_loop().call_soon_threadsafe, on_close)
        try:
            await self._in_own_thread(self._attach(on_loss))
        except ConnectionError:
            await startup.running(health.reread(record))  # this raises if it has just died
            raise
        return record.nearest_address

    async def _attach(self, on_loss: Callable[[], object]) -> None:
        self._link = await Link.open(self._record, self.security)
        self._tasks.append(asyncio.ensure_future(self._listen(self._link, on_loss)))
        await self._exchange_template()
        self._usage = await self._link.ask("usage")
        self._tasks.append(asyncio.ensure_future(self._poll()))

    async def _listen(self, link: Link, on_loss: Callable[[], object]) -> None:
        await link.listen(self._emit)
        self._closed = f"The connection to the cluster {self.name!r} has ended."
        with contextlib.suppress(RuntimeError):  # the interpreter exits
            self._closed = await asyncio.to_thread(_why_lost, self._record)
            self._emit(WarningEvent(self._closed))
            on_loss()

    async def _poll(self) -> None:
        """Each reply brings the latest events."""
        for turn in itertools.takewhile(lambda _: not self._closed, itertools.count(1)):
            await asyncio.sleep(_POLL_SECONDS)
            # Silence has had its warning, and the next call raises for a bad template.
            with contextlib.suppress(ConnectionError, RuntimeError, *_UNPICKLABLE):
                await self._exchange_template()
                if not turn % _POLLS_FOR_USAGE:
                    self._usage = await self._linked.ask("usage")

    async def _exchange_template(self) -> None:
        """Users change the template in place, at any time, and so may other handles."""
        async with self._exchanging:
            ours = copy.deepcopy(self.template)
            changed = None if ours == self._exchanged else _anchored(ours)
            theirs = await self._linked.ask("exchange_template", changed)
            if self.template == ours != theirs:
                self.template.update(copy.deepcopy(theirs))
                for name in ours.keys() - theirs.keys():
                    del self.template[name]
            self._exchanged = theirs

    async def close(self) -> None:
        if self._link and not self._closed and self.template != self._exchanged:
            with contextlib.suppress(ClosedError, ConnectionError):
                await self._in_own_thread(self._exchange_template())
        self._refuse_calls()  # such as that of an Adaptive, which Dask is about to stop

    def release(self) -> None:
        self._refuse_calls()
        self._cleanup.close()

    def _refuse_calls(self) -> None:
        self._closed = self._closed or (
            f"This handle is closed. For a new one: DRMAACluster.from_name({self.name!r})"
        )

    def _hang_up(self) -> None:
        for task in self._tasks:
            task.cancel()

    def shutdown(self) -> None:
        stopping.stop(self._record)
        self._closed = f"The cluster {self.name!r} was shut down."

    @property
    def scheduler(self) -> NoReturn:
        raise AttributeError(
            "The scheduler of a detached cluster is in another process. Use "
            "cluster.scheduler_info, or client.run_on_scheduler()."
        )

    # Questions

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def snapshot(self) -> Snapshot:
        snapshot = self._linked.snapshot
        return snapshot._replace(dashboard_link="") if self._closed else snapshot

    def workers(self) -> dict[str, dict[str, Any]]:
        return {} if self._closed else dict(self._call("workers"))

    def usage(self, fresh: bool = True) -> dict[str, Any]:
        """After the close, the cluster's last word may be in its log directory."""
        if fresh and not self._closed:
            self._usage = self._call("usage")
        elif fresh:
            saved = saved_usage.read(self._record.log_folder) or self._usage
            self._usage = max(saved, self._usage, key=_progress)
        return self._usage

    def check(self, pool: str, overrides: Mapping[str, Any], workers: int = 0) -> None:
        self._call("check", pool, _anchored(overrides), workers)

    def job_script(self) -> str:
        return str(self._call("job_script"))

    def script_path(self) -> str:
        return str(self._call("script_path"))

    async def running_workers(self, awaited: int, waited: float) -> int:
        return int(await self._await("running_workers", awaited, waited))

    # Changes

    def add_pool(self, name: str, overrides: Mapping[str, Any]) -> None:
        self._call("add_pool", name, _anchored(overrides))

    def resize(self, pool: str, amount: int, unit: str, by_adaptive: bool) -> None:
        self._call("resize", pool, amount, unit, by_adaptive)

    def stop(self, workers: Sequence[str], by_adaptive: bool, at_once: bool = False) -> list[str]:
        return list(self._call("stop", workers, by_adaptive, at_once))

    def limit_spending(self, core_hours: float | None) -> None:
        self._call("limit_spending", core_hours)

    def set_adaptive(self, pool: str, adaptive: bool, settings: AdaptiveSettings | None) -> None:
        """An Adaptive that stops must not end a policy that another handle has set since."""
        if adaptive or self._is_in_force(pool):
            self._call("set_adaptive", pool, adaptive, settings)
        self._policies.pop(pool, None)
        if adaptive:
            self._policies[pool] = settings

    async def adapt(self, pool: str, settings: AdaptiveSettings) -> list[Any]:
        """The service runs the rounds, so this only tells it of a change."""
        if self._is_in_force(pool) and settings != self._policies[pool]:
            await asyncio.to_thread(self.set_adaptive, pool, True, settings)
        return []

    def _is_in_force(self, pool: str) -> bool:
        status = self.snapshot().pools[pool]
        return (
            not self._closed and status.adapts and self._policies.get(pool, ()) == status.settings
        )

    async def submit(self, n: int, overrides: Mapping[str, Any], replace: bool = True) -> list[str]:
        return list(await self._await("submit", n, _anchored(overrides), replace))

    # Steps

    @property
    def _linked(self) -> Link:
        if self._link is None:
            raise RuntimeError("The handle has not attached. Await the cluster first.")
        return self._link

    def _emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def _call(self, method: str, *arguments: object) -> Any:
        self.require_open()
        return threads.run(self._loop, partial(self._ask, method, *arguments))

    async def _await(self, method: str, *arguments: object) -> Any:
        self.require_open()
        return await self._in_own_thread(self._ask(method, *arguments))

    async def _in_own_thread(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    async def _ask(self, method: str, *arguments: object) -> Any:
        try:
            if self.template != self._exchanged:
                await self._exchange_template()
            return await self._linked.ask(method, *arguments)
        except ClosedError:
            await asyncio.wait(self._tasks[:1])  # for the cause
            raise ClosedError(self._closed) from None

    def require_open(self) -> None:
        threads.require_process(self._pid)
        if self._closed:
            raise ClosedError(self._closed)


def _why_lost(record: Record) -> str:
    try:
        record = health.reread(record)
        record = record if record.ending else health.examined(record)
    except (BatchSystemError, OSError, ValueError) as error:
        return str(error)
    if record.ending:
        return health.tell(record)
    return (
        f"The connection to the cluster {record.name!r} is lost. To attach again: "
        f"DRMAACluster.from_name({record.name!r})"
    )


def _progress(usage: dict[str, Any]) -> tuple[float, ...]:
    return usage["jobs"], sum(usage["endings"].values()), usage["core_hours"]


def _anchored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Relative paths mean this process's working directory, and not the service's."""
    anchored = dict(values)
    for name, value in values.items():
        if name == "template" and isinstance(value, Mapping):
            anchored[name] = _anchored(value)
        elif name in ("script", "workingDirectory") and isinstance(value, str | os.PathLike):
            anchored[name] = value if str(value).startswith("$") else checks.path(value)
    return anchored
