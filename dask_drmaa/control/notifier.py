"""Send the cluster's warnings to clients in other processes. Those in this one have the log."""

import os
import socket
import time

from ..dask_ext import client
from ..dask_ext.scheduler import Scheduler
from ..state.events import EventStream, WarningEvent


class Notifier:
    """Gives each such client every current warning once, however late it has connected."""

    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        #: By client: the numbers of the warnings that it has had.
        self._sent: dict[str, set[int]] = {}
        #: The id suffixes of clients whose process gets the warnings through a handle.
        self.skipped_suffixes: list[str] = []
        #: Replaces a remedy that needs the cluster object, which such a client lacks.
        self.advice = (
            f"Go to process {os.getpid()} on {socket.gethostname()}, which runs it, or start the "
            "cluster again."
        )

    async def run(self) -> None:
        """Clear the warnings that are over, and send the current ones."""
        scheduler, warnings = self._scheduler, self._events.review(time.monotonic())
        skipped, subscribers = (
            tuple(self.skipped_suffixes),
            scheduler.subscribers(client.WARNING_TOPIC),
        )
        remote = {id for id in scheduler.user_clients() if not id.endswith(skipped)}
        self._sent = {id: self._sent.get(id, set()) for id in remote - client.local_ids()}
        for client_id, sent in self._sent.items():
            if client_id not in subscribers and f"-{client.NAME_SUFFIX}-" in client_id:
                continue  # it is about to subscribe
            # A plain client shows the events of Dask's topic "warn" as Python warnings.
            topic = client.WARNING_TOPIC if client_id in subscribers else "warn"
            for number in sorted(warnings.keys() - sent):
                event = time.time(), self._text(warnings[number])
                scheduler.client_send(client_id, {"op": "event", "topic": topic, "event": event})
                sent.add(number)

    def _text(self, warning: WarningEvent) -> str:
        text = warning.text.encode(errors="replace").decode()
        if not warning.remedy:
            return text
        return f"{text}\nThis client cannot change the cluster. {self.advice}"
