"""The one stream of events, as plain data. Everything that people see of a cluster follows it."""

from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from typing import Any, NamedTuple

from .jobs import JobStatus

_TOPICS_KEPT = 1000


class Change(str, Enum):
    SUBMITTED = "submitted"
    STARTED = "started"
    CONNECTED = "connected"
    LEAVING = "leaving"
    ENDED = "ended"
    #: Any other, such as a hold, a new reason for waiting, or the loss of a worker.
    UPDATED = "updated"


class JobEvent(NamedTuple):
    change: Change
    job_ids: Sequence[str]
    #: Of each of those jobs, after the change.
    status: JobStatus


class WarningEvent(NamedTuple):
    text: str
    #: If it says that a pool submits no more: why, without the advice on how to resume.
    pause_cause: str = ""


class ScalingEvent(NamedTuple):
    """Adaptive scaling has changed a pool's size."""

    time: float
    decision: dict[str, Any]


Event = JobEvent | WarningEvent | ScalingEvent
Listener = Callable[[Event], None]


class EventStream:
    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._topics: dict[Hashable, None] = {}

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def warn(self, text: str, topic: Hashable = None, pause_cause: str = "") -> None:
        """Emit a warning, unless its topic has come up since it was last cleared."""
        topic = topic or text
        if topic not in self._topics:
            self._topics[topic] = None
            if len(self._topics) > _TOPICS_KEPT:
                del self._topics[next(iter(self._topics))]
            self.emit(WarningEvent(text, pause_cause))

    def clear(self, topic: Hashable) -> None:
        self._topics.pop(topic, None)
