"""The one stream of events, as plain data. Everything that people see of a cluster follows it."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from typing import Any, NamedTuple

from .jobs import JobStatus

_TOPICS_KEPT = 1000


class Change(str, Enum):
    SUBMITTED = "submitted"
    STARTED = "started"
    CONNECTED = "connected"
    #: One of its nodes has failed to start, and others have not.
    NODE_FAILED = "node failed"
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
    #: Advice that only the holder of the cluster object can follow. It goes on from the text.
    remedy: str = ""
    #: Whether it says that a pool submits no more.
    is_pause: bool = False
    #: Whether it is only for the record, because a person has been shown it.
    shown: bool = False

    def __str__(self) -> str:
        return self.text + self.remedy


class ScalingEvent(NamedTuple):
    """Adaptive scaling has changed a pool's size."""

    time: float
    decision: dict[str, Any]


Event = JobEvent | WarningEvent | ScalingEvent
Listener = Callable[[Event], None]


def never() -> bool:
    """Whether the warning of a single moment still holds."""
    return False


class EventStream:
    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        #: The number of each topic's warning.
        self._topics: dict[Hashable, int] = {}
        self._numbers = itertools.count()
        #: By number: warnings that have come up lately, and whether each still holds.
        self._current: dict[int, tuple[WarningEvent, Callable[[], object]]] = {}

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def warn(
        self,
        text: str,
        topic: Hashable = None,
        remedy: str = "",
        holds: Callable[[], object] = never,
        is_pause: bool = False,
    ) -> None:
        """Emit a warning, unless its topic has come up since it was last cleared."""
        topic, event = topic or text, WarningEvent(text, remedy, is_pause)
        is_new = topic not in self._topics
        self._current[self._topics.setdefault(topic, next(self._numbers))] = event, holds
        if len(self._topics) > _TOPICS_KEPT:
            self._current.pop(self._topics.pop(next(iter(self._topics))), None)
        if is_new:
            self.emit(event)

    def take_current(self) -> dict[int, WarningEvent]:
        """By number: warnings that still hold, or have come up again since the last call."""
        current = self._current
        self._current = {number: it for number, it in current.items() if it[1]()}
        return {number: event for number, (event, _) in current.items()}

    def standing(self) -> list[WarningEvent]:
        return [event for event, holds in self._current.values() if holds()]

    def clear(self, topic: Hashable) -> None:
        self._topics.pop(topic, None)
