"""Let a client keep its futures when a detached cluster's scheduler moves to another job."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from distributed.comm import CommClosedError

from .owed import REJOIN
from .owed_client import ConfirmingClient


class FollowingClient(ConfirmingClient):
    """The overrides with which a client that was made from a handle follows a hand-over."""

    async def _reconnect(self) -> None:
        """Connect to the next scheduler if there is one. Dask would cancel all futures."""
        self.drmaa_note_loss("The client has lost its connection to the scheduler.")
        self.drmaa_fired = self.drmaa_confirmed = 0
        if not await self._follow_successor():
            await super()._reconnect()

    async def _follow_successor(self) -> bool:
        if not (next_address := getattr(self.cluster, "next_scheduler_address", None)):
            return False
        keys, old = list(self.futures), self.scheduler
        waiting: Any = _WaitingCalls(self, old)
        self.scheduler = waiting
        try:
            address = await next_address()
            self.scheduler = self.rpc(address) if address else old
        finally:
            if self.scheduler is waiting:  # the client is closing
                self.scheduler = old
            waiting.is_over.set()
        if not address:
            return False
        self.scheduler_comm = None
        await self._ensure_connected(timeout=self._timeout)
        self._send_to_scheduler({"op": REJOIN, "keys": [it for it in keys if it in self.futures]})
        for topic in self._event_handlers:
            self._send_to_scheduler({"op": "subscribe-topic", "topic": topic, "client": self.id})
        return True

    async def _gather(self, *arguments: Any, **keywords: Any) -> Any:
        """Ask again for results that were on their way when the scheduler moved."""
        while True:
            scheduler = self.scheduler
            try:
                return await super()._gather(*arguments, **keywords)  # type: ignore[no-untyped-call]
            except CommClosedError:
                await asyncio.sleep(0.5)  # until the client's other connection shows the loss too
                if self.scheduler is scheduler or self.status not in ("running", "connecting"):
                    raise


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
