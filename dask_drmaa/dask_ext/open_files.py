"""Keep the scheduler from using up its process's open files. Each worker needs several."""

import errno
import logging
import math
import resource
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from types import TracebackType
from typing import Any

from distributed import Scheduler

from . import log_filter

#: Files that workers never get, so that this process can still cancel jobs and save results.
_SPARE = 32
SHORTAGE_SECONDS = 30
_LOGGERS = [logging.getLogger(name) for name in ("asyncio", "tornado.application")]


def raise_limit() -> None:
    """Raise the soft limit on open files, as ``dask scheduler`` does."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # an unlimited one may not be halved
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard // 2), hard))


class OpenFiles(logging.Filter):
    """Refuses connections when few files are left, and calls ``on_shortage`` with the reason."""

    def __init__(self, scheduler: Scheduler, on_shortage: Callable[[str], None]) -> None:
        self._on_shortage, self._log_filter = on_shortage, log_filter.current()
        self._short_at = -math.inf
        self._ports = {scheduler.port, *(server.port for server in scheduler.services.values())}
        for listener in scheduler.listeners:
            if server := getattr(listener, "tcp_server", None):
                server.handle_stream = self._guarded(server.handle_stream)
        for logger in _LOGGERS:
            logger.addFilter(self)

    def remove(self) -> None:
        for logger in _LOGGERS:
            logger.removeFilter(self)

    def check(self) -> None:
        """Raise ``OSError`` if files have run short recently."""
        if monotonic() < self._short_at + SHORTAGE_SECONDS:
            raise OSError(errno.EMFILE, _shortage())

    def _guarded(self, handle: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Wrap a listener's handler, so that it closes a connection that takes a spare file."""

        def handle_if_room(stream: Any, address: Any) -> Any:
            # A new file gets the lowest number that is free.
            if stream.socket.fileno() < _limit() - _SPARE:
                return handle(stream, address)
            stream.close()
            return self._ran_short()

        return handle_if_room

    def filter(self, record: logging.LogRecord) -> bool:
        """Drop the tracebacks that our scheduler logs over and over when no file is left."""
        _, error, trace = record.exc_info or (None, None, None)
        if getattr(error, "errno", None) != errno.EMFILE:
            return True
        if not (self._log_filter and self._log_filter.covers(record)) and not self._accepts(trace):
            return True
        self._ran_short()
        return False

    def _accepts(self, trace: TracebackType | None) -> bool:
        """Return whether the error came from ``accept()`` on one of this scheduler's sockets.

        asyncio logs that error outside the context by which the log filter knows its cluster.
        """
        frames = [frame for frame, _ in traceback.walk_tb(trace)]
        listener = frames[-1].f_locals.get("self") if frames else None
        return isinstance(listener, socket.socket) and listener.getsockname()[1] in self._ports

    def _ran_short(self) -> None:
        self._short_at = monotonic()
        self._on_shortage(_shortage())


def _limit() -> float:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if soft == resource.RLIM_INFINITY else soft


def _shortage() -> str:
    return (
        f"The scheduler's process has run out of open files, at its limit of {_limit()}, and turns "
        "new connections away. A worker needs three or four. Use fewer workers with more cores "
        "each, or start again after raising `ulimit -n`."
    )
