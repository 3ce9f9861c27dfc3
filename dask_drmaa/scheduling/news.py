"""Send warnings to clients in other processes. Those in this one have the log."""

import os
import socket
import time
import uuid

from distributed import Client, Scheduler

from ..state.events import EventStream, WarningEvent

#: Clients from ``connect()`` listen here. Any other shows Dask's own topic as a Python warning.
TOPIC = "drmaa-warning"
#: It ends the name of such a client, which subscribes only a moment after it has connected.
NAME = "drmaa.connect"


def process_mark() -> str:
    """Dask ends the id of each client in this process with it."""
    return str(uuid.uuid1(clock_seq=os.getpid()))[18:]


class News:
    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        #: By client: the numbers of the warnings that it has had.
        self._told: dict[str, set[int]] = {}
        #: The marks of other processes that get the warnings in another way.
        self.spared: list[str] = []
        #: For a client that is told what only the cluster object can do.
        self.advice = (
            f"Go to process {os.getpid()} on {socket.gethostname()}, which runs it, or start the "
            "cluster again."
        )

    async def deliver(self) -> None:
        """A client that has come late also gets the warnings that still hold."""
        scheduler, warnings = self._scheduler, self._events.take_current()
        others = {id for id in people(scheduler) if not id.endswith(tuple(self.spared))}
        others -= {client.id for client in list(Client._instances)}
        self._told = {client: self._told.get(client, set()) for client in others}
        for client, told in self._told.items():
            topic = TOPIC if client in scheduler._broker._topics[TOPIC].subscribers else "warn"
            if topic != TOPIC and f"-{NAME}-" in client:
                continue
            for number in sorted(warnings.keys() - told):
                event = time.time(), self._from_afar(warnings[number])
                scheduler.client_send(client, {"op": "event", "topic": topic, "event": event})
                told.add(number)

    def _from_afar(self, warning: WarningEvent) -> str:
        text = warning.text.encode(errors="replace").decode()
        if not warning.remedy:
            return text
        return f"{text}\nThis client cannot change the cluster. {self.advice}"


def people(scheduler: Scheduler) -> list[str]:
    """The ids of clients, other than those that tasks have started."""
    return [id for id in scheduler.client_comms if not id.startswith("Client-worker-")]
