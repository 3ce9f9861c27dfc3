"""Hold back the news that futures are cancelled, until the cause can go with it.

When scattered data dies with a worker, Dask cancels all that needs it, as "already forgotten".
"""

import asyncio
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from distributed import Client, Scheduler

#: The clients of older Dask releases refuse the whole message if it has one.
TAKES_CAUSE = "msg" in inspect.signature(Client._handle_cancelled_keys).parameters

#: Keys, by client.
Held = dict[str, list[Any]]


class Cancellations:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._send_all = scheduler, scheduler.send_all
        self._held: dict[object, Held] = {}
        scheduler.send_all = self._send_or_hold  # type: ignore[method-assign]

    @contextlib.contextmanager
    def holding(self) -> Iterator[Held]:
        """Those that the current asyncio task causes."""
        task = asyncio.current_task()
        try:
            yield self._held.setdefault(task, {})
        finally:
            del self._held[task]

    def send(self, held: Held, cause: str) -> None:
        for client, keys in held.items():
            lost = [key for key in keys if key not in self._scheduler.tasks]  # and not sent again
            words = {"reason": "lost scattered data", "msg": cause} if TAKES_CAUSE else {}
            self._scheduler.client_send(client, {"op": "cancelled-keys", "keys": lost, **words})

    def _send_or_hold(self, client_msgs: dict[str, Any], worker_msgs: dict[str, Any]) -> None:
        if self._held and (held := self._held.get(asyncio.current_task())) is not None:
            for client, messages in client_msgs.items():
                cancelled = [each for each in messages if each["op"] == "cancelled-keys"]
                if keys := [key for each in cancelled for key in each["keys"]]:
                    held.setdefault(client, []).extend(keys)
                    client_msgs[client] = [it for it in messages if it["op"] != "cancelled-keys"]
        self._send_all(client_msgs, worker_msgs)
