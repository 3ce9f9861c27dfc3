"""Make sure that what a client gives to ``fire_and_forget`` arrives, or that its program fails.

Dask sends such tasks in the background, and nothing waits for them. So the scheduler is asked to
**confirm** them: a moment later, when the client closes, and when Python exits.
"""

import asyncio
import atexit
import contextlib
import functools
import os
import sys
import threading
from typing import Any

import distributed

from ..errors import BatchSystemError
from ..utils import output
from . import threads
from .owed import FIRE, FIRE_AND_FORGET

#: The delay of the confirmation in the background, and the wait after which a warning explains it.
_DELAY_SECONDS, _WARN_SECONDS = 1, 10
#: The errors of confirmations that no caller has been given. They fail the process at its exit.
_fatal_errors: list[Exception] = []
_numbering, _is_exiting = threading.Lock(), threading.Event()


class ConfirmingClient(distributed.Client):
    """The overrides that have the work of ``fire_and_forget`` confirmed."""

    # The user's own client class shares these names, hence the prefix.
    #: The number of the last ``FIRE`` message, and of the last that the scheduler has answered.
    drmaa_fired = drmaa_confirmed = 0
    drmaa_error: Exception | None = None

    def _send_to_scheduler(self, msg: dict[str, Any]) -> None:
        if msg.get("client") != FIRE_AND_FORGET:
            super()._send_to_scheduler(msg)  # type: ignore[no-untyped-call]
            return
        with _numbering:
            number = self.drmaa_fired + 1
            super()._send_to_scheduler({"op": FIRE, "keys": msg["keys"], "number": number})  # type: ignore[no-untyped-call]
            self.drmaa_fired = number
        if number == self.drmaa_confirmed + 1:
            _guard_exit(os.getpid())
            loop: Any = self.loop
            loop.add_callback(loop.call_later, _DELAY_SECONDS, self.drmaa_confirm)

    async def drmaa_confirm(self) -> None:
        """Wait until the scheduler has answered for all messages."""
        while self.drmaa_confirmed < self.drmaa_fired:
            await self.drmaa_confirm_up_to(self.drmaa_fired)

    async def drmaa_confirm_up_to(self, number: int) -> None:
        """Wait for the scheduler's answer. Warn of an error, and keep it for the close."""
        text = "Waiting for the scheduler to confirm the tasks of fire_and_forget."
        warning = asyncio.get_running_loop().call_later(_WARN_SECONDS, output.show_warning, text)
        try:
            if self.drmaa_confirmed < number:
                await self.drmaa_ask_to_confirm(number)
        except (BatchSystemError, OSError, RuntimeError) as error:
            self.drmaa_note_loss(error)
        finally:
            warning.cancel()
        self.drmaa_confirmed = max(self.drmaa_confirmed, number)

    async def drmaa_ask_to_confirm(self, number: int) -> None:
        scheduler: Any = self.scheduler
        await scheduler.drmaa_confirm(client=self.id, number=number)

    def drmaa_note_loss(self, cause: object) -> None:
        """Note that the unconfirmed messages may be lost, if there are any."""
        if self.drmaa_confirmed < self.drmaa_fired and not self.drmaa_error:
            text = f"Tasks that were given to fire_and_forget may never run. {cause}"
            self.drmaa_error = BatchSystemError(text)
            _fatal_errors.append(self.drmaa_error)
            output.show_warning(text)

    async def _close(self, fast: bool = False) -> None:
        """Close after the confirmation, and raise its error if the user has asked for the close."""
        is_connected = bool(self.scheduler_comm and not self.scheduler_comm.closed())
        is_by_user = is_connected or self.status == "closing"
        try:
            if is_by_user and self.drmaa_confirmed < self.drmaa_fired:
                self.status = "running"  # or it would not follow a hand-over meanwhile
                await self.drmaa_confirm()
        finally:
            self.drmaa_note_loss("The client has closed before the scheduler confirmed them.")
            self.drmaa_confirmed = self.drmaa_fired
            await super()._close(fast)
        error = self.drmaa_error
        if is_by_user and error and error in _fatal_errors and not _is_exiting.is_set():
            _fatal_errors.remove(error)
            raise error

    async def _shutdown(self) -> None:
        await self.drmaa_confirm()  # so that the cluster counts them among what it drops
        await super()._shutdown()  # type: ignore[no-untyped-call]


def _unconfirmed() -> list[ConfirmingClient]:
    clients = [it for it in list(distributed.Client._instances) if isinstance(it, ConfirmingClient)]
    return [client for client in clients if client.drmaa_confirmed < client.drmaa_fired]


async def confirm_for(cluster: object, seconds: float) -> None:
    """Give the clients of a cluster that is about to close some time to deliver their tasks."""
    for client in _unconfirmed():
        if client.cluster is cluster and client.status == "running":
            loop: Any = client.loop
            confirming = asyncio.run_coroutine_threadsafe(client.drmaa_confirm(), loop.asyncio_loop)
            await asyncio.wait([asyncio.wrap_future(confirming)], timeout=seconds)


@functools.cache
def _guard_exit(pid: int) -> None:
    """Have this process confirm its tasks when it exits, and exit with status 1 if that fails."""

    def confirm_all() -> None:
        _is_exiting.set()
        for client in _unconfirmed() if os.getpid() == pid else ():
            loop: Any = client.loop
            with contextlib.suppress(RuntimeError):  # its loop has stopped
                threads.run(loop.asyncio_loop, client.drmaa_confirm)
            client.drmaa_note_loss("The client's event loop has ended before it closed.")

    # Python stops its thread pools before atexit's handlers run, and Dask needs one to send a large
    # message.
    with contextlib.suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(confirm_all)  # type: ignore[attr-defined]


@atexit.register  # at import, so that it runs after the handlers that close clusters
def _fail_if_work_was_lost() -> None:
    if _fatal_errors:
        print(f"dask_drmaa: {_fatal_errors[0]}", file=sys.stderr)
        atexit.unregister(_fail_if_work_was_lost)
        atexit._run_exitfuncs()  # the exit status can only be set by leaving from here
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
