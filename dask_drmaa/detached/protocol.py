"""The messages between a handle and its service, and the service's side of them.

The service adds two handlers to Dask's scheduler:

``drmaa_attach``
    Each side first sends a plain dict with its release, which any release can read. The connection
    then stays open for as long as the handle is attached, and the service answers each message on
    it with an ``Update``. One connection keeps the events in order.
``drmaa_call``
    Calls one method of the controller. A handle reaches it through Dask's ``rpc``.

Raise the protocol number in ``records.RELEASE`` when the content of a message changes.
"""

import contextlib
import inspect
import math
import pickle
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distributed.comm import Comm
from distributed.scheduler import WorkerState

from ..control.controller import Controller
from ..control.history import History
from ..control.interface import DEFAULT_POOL, AdaptiveSettings, Event, Snapshot, WarningEvent
from ..dask_ext import owed
from ..utils.output import counted
from ..utils.periodic import PeriodicTask
from .records import RELEASE

#: Of the warnings that came while no handle was attached, the next handle shows this many.
_MISSED_WARNINGS_SHOWN = 5


class Update(NamedTuple):
    """The cluster's state, and what has happened since the handle's last update."""

    snapshot: Snapshot
    template: dict[str, Any]
    events: list[Event]
    #: Both are by address. The values are what Dask's scheduler tells of a worker.
    added_workers: dict[str, dict[str, Any]]
    removed_workers: set[str]


def pack(value: object) -> dict[str, Any]:
    """Return the reply that carries a result or an exception.

    The reply also describes the value in plain text, in case it does not survive pickling.
    """
    description = repr(value if isinstance(value, Exception) else type(value))
    try:
        pickled = pickle.dumps(value)
    except Exception as error:
        pickled = pickle.dumps(_pickling_error(description, error))
    return {"description": description, "pickled": pickled}


def unpack(reply: Mapping[str, Any]) -> Any:
    """Return the result in a reply, or raise the exception in it."""
    try:
        value = pickle.loads(reply["pickled"])
    except Exception as error:
        raise _pickling_error(reply["description"], error) from None
    if isinstance(value, Exception):
        raise value
    return value


def _pickling_error(description: str, error: Exception) -> RuntimeError:
    return RuntimeError(
        f"The cluster has answered with {description}, which cannot be passed to this process: "
        f"{error!r}"
    )


@dataclass(eq=False)
class _Handle:
    """What the service knows of one attached handle."""

    #: The suffix that the ids of Dask clients have in the handle's process.
    process: str
    unsent_events: list[Event]
    known_workers: dict[str, WorkerState] = field(default_factory=dict)


class HandleServer:
    """Answers a service's handles, and runs the adaptive scaling that they have asked for."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self.history = History()
        self.handles: list[_Handle] = []
        #: The monotonic time at which a handle last left.
        self.last_detach = -math.inf
        #: The monotonic time at which a handle last set a size.
        self.last_scaling = -math.inf
        #: The warnings so far with their dates, and how many of the latest no handle has had.
        self._warnings: deque[tuple[str, WarningEvent]] = deque(maxlen=1000)
        self._missed_warnings = 0
        controller.subscribe(self._queue_event)

    def start(self) -> None:
        """Begin to accept handles. The controller must have started."""
        self._controller.scheduler.handlers.update(drmaa_attach=self._attach, drmaa_call=self._call)
        self.adapting = PeriodicTask(self._adapt, 0.5)

    async def _adapt(self) -> None:
        """Run one round of adaptive scaling for each pool."""
        for name, pool in self._controller.snapshot().pools.items():
            # The settings are read afresh, as a handle may change them during another pool's round.
            if settings := self._controller.adaptive_settings(name):
                await self._controller.adapt(name, settings)
            elif pool.adapts and not self.handles:  # the user's Adaptive has gone with its handle
                self._controller.set_adaptive(name, False, None)

    # Events

    def _queue_event(self, event: Event) -> None:
        """Keep an event for each handle's next update, and for handles that attach later."""
        self.history.record(event)
        if isinstance(event, WarningEvent):
            self._warnings.append((time.strftime("%F %X"), event))
            if not self.handles:
                self._missed_warnings += 1
        processes = set()
        for handle in self.handles:
            # Rerunning a notebook cell gives a process several handles. Only one shows a warning.
            if isinstance(event, WarningEvent) and handle.process in processes:
                handle.unsent_events.append(event._replace(shown=True))
            else:
                handle.unsent_events.append(event)
            processes.add(handle.process)

    def last_missed_warning(self) -> str:
        """Return the last warning with its date, or an empty string if a handle has had it."""
        if not self._missed_warnings:
            return ""
        date, warning = self._warnings[-1]
        return f"{date} {warning.text}"

    def saved_warnings(self) -> tuple[list[tuple[str, str]], int]:
        """Return the latest warnings with their dates, and how many of them no handle has had."""
        latest = list(self._warnings)[-_MISSED_WARNINGS_SHOWN:]
        return [(date, str(it)) for date, it in latest], min(self._missed_warnings, len(latest))

    def restore_warnings(self, warnings: Sequence[tuple[str, str]], missed: int) -> None:
        """Put an earlier scheduler's ``saved_warnings`` before this one's."""
        self._warnings.extendleft((date, WarningEvent(text)) for date, text in reversed(warnings))
        self._missed_warnings += missed

    def _past_events(self) -> list[Event]:
        """Return a new handle's first events. It shows missed and ongoing warnings."""
        events, ongoing = self.history.replay(), self._controller.events.ongoing_warnings()
        first_missed = len(self._warnings) - min(self._missed_warnings, _MISSED_WARNINGS_SHOWN)
        latest = {warning: index for index, (_, warning) in enumerate(self._warnings)}
        for index, (date, warning) in enumerate(self._warnings):
            shown = index < first_missed and not (warning in ongoing and index == latest[warning])
            events.append(warning._replace(text=f"{date} {warning.text}", shown=shown))
        self._missed_warnings = 0
        return events

    # The scheduler's handlers

    async def _attach(self, comm: Comm, release: str, process: str, **_: object) -> None:
        """Greet a handle, and send it updates if it has our release."""
        try:
            with contextlib.suppress(OSError):  # the handle has gone
                # With the usage in here, attaching needs no second connection.
                usage = pack(self._controller.usage())
                await comm.write({"release": RELEASE, "clock": time.monotonic(), "usage": usage})
                if release == RELEASE:
                    await self._send_updates(comm, _Handle(process, self._past_events()))
        finally:
            await comm.close()

    async def _send_updates(self, comm: Comm, handle: _Handle) -> None:
        """Answer each of a handle's messages with an update, until its connection closes."""
        self.handles.append(handle)
        self._controller.notifier.skipped_suffixes.append(handle.process)
        try:
            while True:
                await comm.read()
                await comm.write(pack(self._next_update(handle)))
        finally:
            self.handles.remove(handle)
            self._controller.notifier.skipped_suffixes.remove(handle.process)
            self.last_detach = time.monotonic()

    def _next_update(self, handle: _Handle) -> Update:
        controller, known = self._controller, handle.known_workers
        workers = handle.known_workers = dict(controller.scheduler.workers.items())
        events, handle.unsent_events = handle.unsent_events, []
        added = {
            address: worker.identity()
            for address, worker in workers.items()
            if known.get(address) is not worker
        }
        removed = known.keys() - workers.keys()
        return Update(controller.snapshot(), controller.template, events, added, removed)

    async def _call(self, method: str, arguments: bytes) -> dict[str, Any]:
        """Call one of the methods below, or else the controller's, and return the reply."""
        if method in ("resize", "set_adaptive", "submit"):
            self.last_scaling = time.monotonic()
        try:
            function = getattr(self, method, None) or getattr(self._controller, method)
            result = function(*pickle.loads(arguments))
            return pack(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            return pack(error)

    # Calls that add to those of the controller

    def ping(self) -> None:
        """Do nothing. The handle fetches an update after every call."""

    def add_pool(self, name: str, overrides: Mapping[str, Any]) -> None:
        """Add a pool unless the same pool exists, so that a notebook cell can be run again."""
        if name == DEFAULT_POOL or not self._controller.has_pool(name, overrides):
            self._controller.add_pool(name, overrides)

    async def retry(self, with_new_code: bool) -> int:
        """Run the tasks in ``failures()`` again, and return their number."""
        scheduler, runtime = self._controller.scheduler, self._controller.runtime
        if with_new_code:
            if unfinished := runtime.outcomes.counts().unfinished:
                raise ValueError(
                    f"The cluster has {counted(unfinished, 'unfinished task')}, and new code "
                    "would restart its workers. Try again when no task is left."
                )
            await runtime.store.save_soon(owed.published_tasks(scheduler))
            runtime.code.take_up_edits()
            await scheduler.restart_workers(on_error="return", stimulus_id="drmaa-new-code")
        runtime.code.warn_before_retry()
        owed.retry(scheduler, failed := list(runtime.outcomes.failures))
        return len(failed)

    def set_template(self, template: dict[str, Any]) -> None:
        self._controller.template = template

    def set_adaptive(self, pool: str, adaptive: bool, settings: AdaptiveSettings | None) -> None:
        """Set or end a pool's policy, and run its first round at once."""
        self._controller.set_adaptive(pool, adaptive, settings)
        self.adapting.wake()

    def replace_policy(
        self, pool: str, old: AdaptiveSettings | None, new: AdaptiveSettings | None
    ) -> None:
        """Change the policy ``old``, or end it if ``new`` is None.

        Nothing happens if another handle has scaled the pool or set another policy meanwhile.
        """
        status = self._controller.snapshot().pools[pool]
        if status.adapts and status.settings == old:
            self.set_adaptive(pool, new is not None, new)
