"""The service's side of its handles: answer their calls, and adapt when they have gone."""

import asyncio
import contextlib
import inspect
import math
import pickle
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from distributed.comm import Comm

from ..control.controller import Controller
from ..control.history import History
from ..control.interface import DEFAULT_POOL, Event, WarningEvent
from ..control.task_warnings import UnattendedFailures
from ..utils.periodic import PeriodicTask
from . import wire
from .record import RELEASE

#: Of the warnings that came while nobody was attached, the next handle shows this many.
_MISSED_SHOWN = 5


class _Handle(NamedTuple):
    comm: Comm
    process: str
    #: Those that it has not had yet.
    events: list[Event]


class Host:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self.history = History()
        self.handles: list[_Handle] = []
        #: When a handle last went.
        self.left_at = -math.inf
        #: Each with its date, and how many of the latest no handle has had.
        self._warnings: deque[tuple[str, WarningEvent]] = deque(maxlen=1000)
        self._missed = 0
        self._answers: set[asyncio.Task[None]] = set()
        controller.subscribe(self._pass_on)

    def start(self) -> None:
        controller = self._controller
        controller.scheduler.handlers[wire.HANDLER] = self._serve
        failures = UnattendedFailures(controller.scheduler, controller.events)
        controller.scheduler.add_plugin(failures, name="drmaa-unattended")
        controller.notifier.advice = f"Use DRMAACluster.from_name({controller.name!r})."
        self.adapting = PeriodicTask(self._adapt, 0.5)

    async def _adapt(self) -> None:
        for name, pool in self._controller.snapshot().pools.items():
            # A handle may change a pool while another has its round.
            if settings := self._controller.adaptive_settings(name):
                await self._controller.adapt(name, settings)
            elif pool.adapts and not self.handles:  # by an Adaptive that has gone with its handle
                self._controller.set_adaptive(name, False, None)

    # Events

    def _pass_on(self, event: Event) -> None:
        self.history.record(event)
        if isinstance(event, WarningEvent):
            self._warnings.append((time.strftime("%F %X"), event))
            self._missed += not self.handles
        processes = set()  # one that has rerun a notebook cell has several handles
        for handle in self.handles:
            again = isinstance(event, WarningEvent) and handle.process in processes
            handle.events.append(event._replace(shown=True) if again else event)  # type: ignore[call-arg]
            processes.add(handle.process)

    def last_missed(self) -> str:
        """The last warning, if no handle has had it."""
        return " ".join([self._warnings[-1][0], self._warnings[-1][1].text]) if self._missed else ""

    def _catch_up(self) -> list[Event]:
        """For a new handle, which shows the warnings that nobody has seen or that still hold."""
        events, ongoing_warnings = self.history.replay(), self._controller.events.ongoing_warnings()
        first_missed = len(self._warnings) - min(self._missed, _MISSED_SHOWN)
        for place, (date, warning) in enumerate(self._warnings):
            shown = place < first_missed and warning not in ongoing_warnings
            events.append(warning._replace(text=f"{date} {warning.text}", shown=shown))
        self._missed = 0
        return events

    # Calls

    async def _serve(self, comm: Comm, release: str, process: str, **_: object) -> None:
        with contextlib.suppress(OSError):  # the handle has gone
            await comm.write({"release": RELEASE, "clock": time.monotonic()})
            if release == RELEASE:
                await self._listen(_Handle(comm, process, self._catch_up()))
        await comm.close()

    async def _listen(self, handle: _Handle) -> None:
        self.handles.append(handle)
        self._controller.notifier.skipped_suffixes.append(handle.process)
        try:
            while True:
                request = pickle.loads(await handle.comm.read())
                self._answers.add(answer := asyncio.ensure_future(self._answer(handle, request)))
                answer.add_done_callback(self._answers.discard)
        finally:
            self.handles.remove(handle)
            self._controller.notifier.skipped_suffixes.remove(handle.process)
            self.left_at = time.monotonic()

    async def _answer(self, handle: _Handle, request: wire.Request) -> None:
        result, error = None, None
        try:
            own = {"add_pool": self._add_pool, "exchange_template": self._exchange_template}
            method: Any = own.get(request.method) or getattr(self._controller, request.method)
            result = method(*pickle.loads(request.arguments))
            result = await result if inspect.isawaitable(result) else result
        except Exception as raised:  # the caller waits, whatever has happened
            result, error = None, raised
        if request.method == "set_adaptive":
            self.adapting.wake()
        reply = wire.Reply(
            request.number, result, error, handle.events, self._controller.snapshot()
        )
        message = pickle.dumps(reply)
        handle.events.clear()
        with contextlib.suppress(OSError):
            await handle.comm.write(message)

    def _add_pool(self, name: str, overrides: Mapping[str, Any]) -> None:
        """A notebook cell that adds a pool can be run again."""
        if name == DEFAULT_POOL or not self._controller.has_pool(name, overrides):
            self._controller.add_pool(name, overrides)

    def _exchange_template(self, changed: dict[str, Any] | None) -> dict[str, Any]:
        if changed is not None:
            self._controller.template = changed
        return self._controller.template
