"""Let a client keep its futures when a detached cluster's scheduler moves to another job.

Before a scheduler hands over, it asks such clients to **hold** their messages. They go to the
successor instead, so none is lost in between.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from distributed.comm import CommClosedError

from .owed import FIRE, FOLLOWS, HOLD, HOLDING, REJOIN
from .owed_client import ConfirmingClient


class FollowingClient(ConfirmingClient):
    """The overrides with which a client that was made from a handle follows a hand-over."""

    #: The messages for the next scheduler. None while the client sends to the present one.
    drmaa_held: list[dict[str, Any]] | None = None
    #: The number of the last ``FIRE`` message that has gone to a scheduler.
    drmaa_last_sent = 0

    def drmaa_offer_to_follow(self) -> None:
        """Tell the scheduler if this client can follow it. Call this after each connection."""
        if hasattr(self.cluster, "next_scheduler_address"):
            self._stream_handlers[HOLD] = self._hold_messages
            self._send_now({"op": FOLLOWS})

    def _send_to_scheduler_safe(self, msg: dict[str, Any]) -> None:
        if self.drmaa_held is not None:
            self.drmaa_held.append(msg)
            return
        if msg["op"] == FIRE:
            self.drmaa_last_sent = msg["number"]
        self._send_now(msg)

    async def _hold_messages(self) -> None:
        self.drmaa_held = []
        await self.drmaa_confirm_up_to(self.drmaa_last_sent)
        self._send_now({"op": HOLDING})

    def _send_now(self, msg: dict[str, Any]) -> None:
        super()._send_to_scheduler_safe(msg)  # type: ignore[no-untyped-call]

    async def _reconnect(self) -> None:
        """Connect to the next scheduler if there is one. Dask would cancel all futures."""
        if self.drmaa_confirmed < self.drmaa_last_sent:
            self.drmaa_note_loss("The client has lost its connection to the scheduler.")
            self.drmaa_confirmed = self.drmaa_last_sent
        if not await self._follow_successor():
            await super()._reconnect()

    async def _follow_successor(self) -> bool:
        if not (next_address := getattr(self.cluster, "next_scheduler_address", None)):
            return False
        held = self.drmaa_held = self.drmaa_held or []
        keys, old = list(self.futures), self.scheduler
        waiting: Any = _WaitingCalls(self, old)
        self.scheduler = waiting
        try:
            while address := await next_address():
                self.scheduler = self.rpc(address)
                with contextlib.suppress(OSError):  # it has ended or moved in its turn
                    await self._ensure_connected(timeout=self._timeout)
                    break
        finally:
            self.scheduler = old if self.scheduler is waiting else self.scheduler
            self.drmaa_held = None
            waiting.is_over.set()
        if address:
            keys = [key for key in keys if key in self.futures]
            held += [{"op": REJOIN, "keys": keys, "confirmed": self.drmaa_confirmed}]
            held += [{"op": "subscribe-topic", "topic": topic} for topic in self._event_handlers]
            for message in held:
                self._send_to_scheduler_safe(message)
        return bool(address)

    # Calls that are made again if the scheduler moves before it has answered

    async def _repeat_after_hand_over(self, call: Callable[[], Awaitable[Any]]) -> Any:
        while True:
            scheduler = self.scheduler
            try:
                return await call()
            except CommClosedError:
                await asyncio.sleep(0.5)  # until the client's other connection shows the loss too
                if self.scheduler in (scheduler, None):
                    raise

    async def _gather(self, *arguments: Any, **keywords: Any) -> Any:
        return await self._repeat_after_hand_over(partial(super()._gather, *arguments, **keywords))

    async def _scatter(self, *arguments: Any, **keywords: Any) -> Any:
        return await self._repeat_after_hand_over(partial(super()._scatter, *arguments, **keywords))

    async def _publish_dataset(self, /, *arguments: Any, **keywords: Any) -> Any:
        return await self._repeat_after_hand_over(
            partial(super()._publish_dataset, *arguments, **keywords)
        )

    async def _get_dataset(self, *arguments: Any, **keywords: Any) -> Any:
        return await self._repeat_after_hand_over(
            partial(super()._get_dataset, *arguments, **keywords)
        )

    async def drmaa_ask_to_confirm(self, number: int) -> None:
        await self._repeat_after_hand_over(partial(super().drmaa_ask_to_confirm, number))


class _WaitingCalls:
    """Stands in for a client's scheduler during a hand-over. Each call waits for the next one."""

    def __init__(self, client: FollowingClient, old: Any) -> None:
        self._client, self.is_over = client, asyncio.Event()
        self.address = self.addr = old.address
        self.close_rpc = old.close_rpc

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        async def call(**keywords: Any) -> Any:
            await self.is_over.wait()
            return await getattr(self._client.scheduler, name)(**keywords)

        return call
