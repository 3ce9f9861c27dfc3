"""Quieten Dask's own log."""

import logging
import re

#: A worker's last heartbeat often crosses its retirement, and a job may end while it connects. Of
#: a real loss we warn ourselves.
_ROUTINE = (
    "heartbeat from unregistered worker|TLS handshake failed.*(EOF|reset by peer|Broken pipe)"
)


class LevelFilter(logging.Filter):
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
        level = logging.INFO if re.search(_ROUTINE, record.getMessage()) else record.levelno
        return level >= self.level or record.name == "dask_drmaa"  # the handler may be shared

    def remove(self) -> None:
        for handler in self._handlers:
            handler.removeFilter(self)
