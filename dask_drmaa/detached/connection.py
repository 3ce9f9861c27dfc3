"""A handle's connection to its service. ``protocol`` describes the messages."""

import asyncio
import contextlib
import copy
import itertools
import os
import pickle
from collections.abc import Coroutine, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

import distributed.comm
from distributed import Security
from distributed.core import rpc

from ..config.template import Template
from ..control.interface import JobEvent, Listener, Snapshot, WarningEvent
from ..dask_ext import client
from ..dask_ext.scheduler import NO_ANSWER
from ..errors import ClosedError
from ..utils import background, checks, output
from .health import SILENT_SECONDS
from .protocol import Update, unpack
from .records import RELEASE, Record

#: The pause between updates, and the number of those after which the usage is fetched too.
_POLL_SECONDS, _POLLS_PER_USAGE = 0.25, 4
#: How long a service may be silent before a warning, and before a caller gives up.
_WARN_SECONDS, _GIVE_UP_SECONDS = 10, 60
#: How long a caller waits if it blocks the cluster's event loop.
_BRIEF_SECONDS = 1
_CONNECT_SECONDS = 15
#: Waits are counted in steps, which leaves out any time for which this process was suspended.
_STEP_SECONDS = 0.125
#: These calls may take long, so later ones may overtake them.
_SLOW_METHODS = ("submit", "running_workers")
#: These calls change nothing, so the user need not hear of one that was abandoned.
_QUERIES = ("ping", "usage", "running_workers", "failures")


class Connection:
    """Calls a service's methods in order, and keeps a copy of its state.

    The methods must all run on one event loop. Any thread may read the public attributes.
    """

    def __init__(self, security: Security, listener: Listener) -> None:
        self._security, self._listener = security, listener
        #: This is None until the first update.
        self.snapshot: Snapshot | None = None
        self.workers: dict[str, dict[str, Any]] = {}
        self.usage: dict[str, Any] = {}
        #: The user changes this dict in place, at any time.
        self.template: dict[str, Any] = Template({})
        #: The template as it last was on both sides, to notice the user's changes. It is None
        #: while a change is being sent, so that no update overwrites ours meanwhile.
        self._synced_template: dict[str, Any] | None = {}
        #: Changes that were deferred, and that the service has not answered yet.
        self.unconfirmed: set[asyncio.Task[Any]] = set()
        #: The error that has ended the connection, if the service was not simply gone.
        self.failure: Exception | None = None
        #: For how many seconds the service has owed an update.
        self._silence = 0.0
        self._call_order, self._updating = asyncio.Lock(), asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._cleanup = contextlib.ExitStack()

    async def open(self, record: Record) -> None:
        """Connect, exchange releases with the service, and fetch its state."""
        self._record, self.workers, self._silence = record, {}, 0
        self._comm = await connect(record, self._security)
        self._cleanup.callback(self._comm.abort)
        greeting = {"op": "drmaa_attach", "release": RELEASE, "process": client.local_id_suffix()}
        try:
            await self._comm.write({**greeting, "reply": False})
            answer = await asyncio.wait_for(self._comm.read(), _GIVE_UP_SECONDS)
        except NO_ANSWER as error:
            raise _unreachable(record, error) from None
        require_release(record, answer["release"])
        #: How far this host's monotonic clock is ahead of the service's.
        self._clock_offset = monotonic() - answer["clock"]
        self.usage = unpack(answer["usage"])
        if not await self._update():
            raise self.failure or _unreachable(record, OSError("it has closed the connection"))
        arguments = self._security.get_connection_args("client")
        self._rpc = rpc(record.nearest_address, timeout=_GIVE_UP_SECONDS, connection_args=arguments)
        self._cleanup.callback(lambda: self.start_task(self._rpc.close_rpc()))
        self.start_task(self._poll_template_and_usage())

    def close(self) -> None:
        """Cancel all tasks, and disconnect."""
        for task in self._tasks:
            task.cancel()
        self._cleanup.close()

    def start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that ``close`` cancels."""
        return background.start(coroutine, self._tasks)

    # Keeping up to date

    async def follow(self) -> None:
        """Fetch updates until the connection ends, and warn each time the service falls silent."""
        while not self._comm.closed():
            await asyncio.sleep(_POLL_SECONDS)
            update = self.start_task(self._update())
            while not (await asyncio.wait([update], timeout=_STEP_SECONDS))[0]:
                self._silence += _STEP_SECONDS
                if self._silence == _WARN_SECONDS:
                    output.show_warning(self._describe_silence(self._silence))

    async def fetch_last_events(self) -> None:
        """Get what has happened since the last update, unless the service is slow to answer."""
        if not self._silence and not self._comm.closed():
            await asyncio.wait([self.start_task(self._update())], timeout=1)

    async def _update(self) -> bool:
        """Fetch the service's state and new events. Return False if the connection has ended."""
        async with self._updating:
            try:
                await self._comm.write("update")
                self._apply(unpack(await self._comm.read()))
            except Exception as error:
                if not isinstance(error, OSError):
                    self.failure = error
                self._comm.abort()  # events are lost, so later updates would be of no use
                return False
        return True

    def _apply(self, update: Update) -> None:
        self._silence, self.snapshot = 0, update.snapshot.shifted(self._clock_offset)
        if not self.template_has_changed:
            self._adopt_template(update.template)
        workers = {**self.workers, **update.added_workers}  # other threads may read the old dict
        self.workers = {key: workers[key] for key in workers if key not in update.removed_workers}
        for event in update.events:
            if isinstance(event, JobEvent):
                event = event._replace(status=event.status.shifted(self._clock_offset))
            self._listener(event)

    async def _poll_template_and_usage(self) -> None:
        for turn in itertools.count(1):
            await asyncio.sleep(_POLL_SECONDS)
            # The user's next call meets the same error, such as a template that cannot be pickled.
            with contextlib.suppress(Exception):
                async with self._call_order:
                    await self._send_template()
                if turn % _POLLS_PER_USAGE == 0:
                    await self._call_in_order("usage", pickle.dumps(()))

    @property
    def template_has_changed(self) -> bool:
        """Return whether the user has made a change to the template that the service lacks."""
        return self.template != self._synced_template

    def _adopt_template(self, template: dict[str, Any]) -> None:
        """Take over the changes that other handles have made to the template."""
        old, self._synced_template = self._synced_template or {}, template
        for name in old.keys() - template.keys():
            self.template.pop(name, None)
        for name, value in template.items():
            if name not in old or old[name] != value:
                self.template[name] = copy.deepcopy(value)

    async def _send_template(self) -> None:
        """Send the template if the user has changed it."""
        if self.template_has_changed:
            ours, self._synced_template = copy.deepcopy(self.template), None
            await self._call("set_template", pickle.dumps([with_absolute_paths(ours)]))
            self._synced_template = ours

    # Calls

    async def request(
        self, method: str, arguments: Sequence[object], briefly: bool, may_defer: bool
    ) -> Any:
        """Call a method in the service. When this returns, the call's effect shows in our copy.

        If the wait times out, this raises ``ConnectionError``, or with ``may_defer`` returns None.
        Either way the call goes on, and its error, if any, becomes a warning.
        """
        call = self.start_task(self._call_in_order(method, pickle.dumps(arguments)))
        try:
            await self._wait(call, briefly)
        except BaseException as error:
            call.add_done_callback(partial(self._report_late_error, method))
            if not (may_defer and isinstance(error, ConnectionError)):
                raise
            if method not in _QUERIES or self.template_has_changed:
                self.unconfirmed.add(call)
            return None
        if call.cancelled():
            raise ClosedError
        return call.result()

    async def _wait(self, call: asyncio.Task[Any], briefly: bool) -> None:
        """Wait until a call is done, which may take any time while the service answers updates.

        With ``briefly`` the call gets a second, or one step if the service is known to be silent.
        """
        waited = 0.0
        while not (await asyncio.wait([call], timeout=_STEP_SECONDS))[0]:
            waited += _STEP_SECONDS
            if self._comm.closed():
                raise ClosedError
            shorter, longer = sorted([waited, self._silence])
            if shorter >= _GIVE_UP_SECONDS or (briefly and longer >= _BRIEF_SECONDS):
                silence = self._describe_silence(longer)
                raise ConnectionError(f"{silence} The call may yet take effect.")

    async def _call_in_order(self, method: str, arguments: bytes) -> Any:
        """Make a call after all earlier ones, and after any change to the template."""
        async with self._call_order:
            await self._send_template()
            if method not in _SLOW_METHODS:
                return await self._call(method, arguments)
        return await self._call(method, arguments)

    async def _call(self, method: str, arguments: bytes) -> Any:
        try:
            reply = await self._rpc.drmaa_call(method=method, arguments=arguments)
        except OSError as error:
            if await self._update():  # only this call's connection has failed
                raise _unreachable(self._record, error) from None
            raise ClosedError from None
        if not await self._update():
            raise ClosedError
        result = unpack(reply)
        if method == "usage":
            self.usage = result
        return result

    def _report_late_error(self, method: str, call: asyncio.Task[Any]) -> None:
        """Warn if a call has failed after its caller stopped waiting."""
        if call.cancelled() or isinstance(error := call.exception(), ClosedError):
            return  # the call stays unconfirmed, which the handle reports as it closes
        self.unconfirmed.discard(call)
        if error and method not in _QUERIES:
            text = f"An earlier call to the cluster {self._record.name!r} has failed: {error}"
            self._listener(WarningEvent(text))

    def _describe_silence(self, seconds: float) -> str:
        return (
            f"The cluster {self._record.name!r} has not answered for {seconds:.0f} s. Its "
            f"{self._record.location} may be busy with a large graph, suspended, or cut off."
        )


async def connect(record: Record, security: Security) -> distributed.comm.Comm:
    """Connect to a cluster's scheduler, or raise a ``ConnectionError`` that says what to try."""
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
        if record.is_on_this_host
        else f"If a firewall is in the way, go to {record.host}, or start the cluster with "
        'scheduler_options={"port": ...}. If it has died, it is cleaned up once it has been silent '
        f"for {SILENT_SECONDS} s."
    )
    return ConnectionError(
        f"The cluster {record.name!r} in {record.location} does not answer at "
        f"{record.nearest_address} ({str(error) or 'timed out'}). {advice}"
    )


def require_release(record: Record, release: str) -> None:
    """Raise if the cluster's ``release`` is not ours."""
    if release != RELEASE:
        raise ValueError(
            f"The cluster {record.name!r} runs dask_drmaa {release}, and this is {RELEASE}. Attach "
            f"with the Python that has started it, or end it: dask-drmaa stop {record.name}"
        )


def with_absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve relative paths against this process's working directory, and not the service's."""
    resolved = dict(values)
    for name, value in values.items():
        if name == "template" and isinstance(value, Mapping):
            resolved[name] = with_absolute_paths(value)
        elif name in ("script", "workingDirectory") and isinstance(value, str | os.PathLike):
            resolved[name] = value if str(value).startswith("$") else checks.path(value)
    return resolved
