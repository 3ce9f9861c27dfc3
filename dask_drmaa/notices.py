"""Warnings for the user: each is logged once, and kept for ``get_logs()``."""

import logging
from collections import deque
from collections.abc import Hashable
from datetime import datetime

logger = logging.getLogger("dask_drmaa")

_KEPT = 1000


class Notices:
    def __init__(self) -> None:
        self.history: deque[tuple[datetime, str]] = deque(maxlen=_KEPT)
        #: For a command that tells of the same trouble in its own way.
        self.muted = False
        self._said: dict[Hashable, None] = {}

    def warn(self, text: str, topic: Hashable = None) -> None:
        """Say ``text``, unless its topic has come up since it was last cleared."""
        topic = topic or text
        if topic not in self._said:
            self._said[topic] = None
            if len(self._said) > _KEPT:
                del self._said[next(iter(self._said))]
            self.history.append((datetime.now(), text))
            if not self.muted:
                logger.warning(text)

    def clear(self, topic: Hashable) -> None:
        self._said.pop(topic, None)


class Hush(logging.Filter):
    """Holds back Dask's log lines below a level.

    Dask's own way changes its handlers' levels, which goes wrong when several clusters close in
    another order than they opened.
    """

    def __init__(self, level: int) -> None:
        self.level = level
        self._handlers = list(logging.getLogger("distributed").handlers)
        for handler in self._handlers:
            handler.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        # A worker's last heartbeat often crosses its retirement. Of a real loss we warn ourselves.
        routine = "heartbeat from unregistered worker" in str(record.msg)
        return (logging.INFO if routine else record.levelno) >= self.level

    def end(self) -> None:
        for handler in self._handlers:
            handler.removeFilter(self)
