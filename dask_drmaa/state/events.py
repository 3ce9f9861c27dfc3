"""The cluster's one stream of events, as plain data. Logs and displays all follow this stream."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from .jobs import JobStatus

#: A warning without a condition is repeated only after this long without an occurrence.
QUIET_SECONDS = 600
#: With more active warnings than this, the oldest is forgotten.
_TOPICS_KEPT = 1000
#: A display gets this many of the latest warnings, and all those of paused pools.
_DISPLAYED = 20


class Change(str, Enum):
    """What has happened to a job."""

    SUBMITTED = "submitted"
    STARTED = "started"
    CONNECTED = "connected"
    #: One of its nodes has failed to start, and others have not.
    NODE_FAILED = "node failed"
    LEAVING = "leaving"
    ENDED = "ended"
    #: Any other change, such as a hold, a new reason for waiting, or the loss of a worker.
    UPDATED = "updated"


class JobEvent(NamedTuple):
    """One or more jobs have changed in the same way."""

    change: Change
    job_ids: Sequence[str]
    #: The status of each of those jobs after the change.
    status: JobStatus


class WarningEvent(NamedTuple):
    """A warning for the user."""

    text: str
    #: Advice that only the owner of the cluster object can follow. It continues the text.
    remedy: str = ""
    #: Whether the warning says that a pool has stopped submitting jobs.
    is_pause: bool = False
    #: Whether the user has seen the warning already, so that it only goes into the history.
    shown: bool = False

    def __str__(self) -> str:
        return self.text + self.remedy


class TimedWarning(NamedTuple):
    """A warning that is not over yet, and when it was first raised."""

    time: float
    event: WarningEvent


class ScalingEvent(NamedTuple):
    """Adaptive scaling has changed a pool's size."""

    time: float
    decision: dict[str, Any]


Event = JobEvent | WarningEvent | ScalingEvent
Listener = Callable[[Event], None]
#: Returns a true value for as long as the trouble that a warning describes goes on.
Condition = Callable[[], object]


@dataclass
class _ActiveWarning:
    """A warning that has been emitted, and is not emitted again until it has cleared."""

    #: Identifies this occasion. The same topic gets a new number after it has cleared.
    number: int
    event: WarningEvent
    condition: Condition | None
    quiet_seconds: float
    #: The first review of this occasion at which the warning had its present text.
    raised_at: float
    #: The last review at which the condition held, or the first one after ``warn``.
    active_at: float = math.inf
    #: Whether ``warn`` was called for this topic since the last review.
    occurred: bool = True

    def holds(self) -> bool:
        return bool(self.condition and self.condition())


class EventStream:
    """Passes events to listeners, and emits each warning once for each occasion."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._warnings: dict[Hashable, _ActiveWarning] = {}
        self._numbers = itertools.count()
        #: The warnings to display, as of the last review. Any thread may read this.
        self.displayed: Sequence[TimedWarning] = ()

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
        condition: Condition | None = None,
        quiet_seconds: float | None = None,
        is_pause: bool = False,
    ) -> None:
        """Emit a warning, unless one on the same topic is still active.

        A warning stays active while its ``condition`` holds, and for ``quiet_seconds`` afterwards.
        Then it clears, and the next call emits it again. The topic defaults to the text.

        Leave out the condition for a single occurrence, such as a worker's death. Such a warning
        clears after ``QUIET_SECONDS`` without a repeat, and one with a condition clears at once.
        """
        topic, event = topic or text, WarningEvent(text, remedy, is_pause)
        if quiet_seconds is None:
            quiet_seconds = 0 if condition else QUIET_SECONDS
        earlier = self._warnings.get(topic)
        number = earlier.number if earlier else next(self._numbers)
        raised_at = earlier.raised_at if earlier and earlier.event == event else math.inf
        self._warnings[topic] = _ActiveWarning(number, event, condition, quiet_seconds, raised_at)
        if len(self._warnings) > _TOPICS_KEPT:
            del self._warnings[next(iter(self._warnings))]
        if not earlier:
            self.emit(event)

    def review(self, now: float) -> dict[int, WarningEvent]:
        """Clear the warnings that are over, and return the current ones by their numbers.

        A warning is current if its condition holds, or if it was raised since the last review.
        One without a condition is also displayed for up to ``QUIET_SECONDS`` after that.
        """
        current, displayed = {}, []
        for topic, warning in list(self._warnings.items()):
            if warning.occurred or warning.holds():
                current[warning.number] = warning.event
                warning.active_at, warning.occurred = now, False
                warning.raised_at = min(warning.raised_at, now)
            elif now >= warning.active_at + warning.quiet_seconds:
                del self._warnings[topic]
                continue
            elif warning.condition or now >= warning.active_at + QUIET_SECONDS:
                continue
            displayed.append(TimedWarning(warning.raised_at, warning.event))
        pauses = [warning for warning in displayed[:-_DISPLAYED] if warning.event.is_pause]
        self.displayed = [*pauses, *displayed[-_DISPLAYED:]]
        return current

    def ongoing_warnings(self) -> list[WarningEvent]:
        """Return the warnings whose condition still holds."""
        return [warning.event for warning in self._warnings.values() if warning.holds()]
