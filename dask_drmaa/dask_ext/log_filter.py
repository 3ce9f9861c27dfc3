"""Apply ``silence_logs=`` to what Dask logs for one cluster, and to nothing else."""

import contextlib
import contextvars
import logging
import re
import threading
from collections.abc import Callable, Iterator

#: A worker's last heartbeat often crosses its retirement, and a job may end while it connects. We
#: have our own warning for a real loss.
_ROUTINE = (
    "heartbeat from unregistered worker|TLS handshake failed.*(EOF|reset by peer|Broken pipe)"
)
#: The filter of the cluster that the running code works for. Tasks and callbacks inherit it.
_current: contextvars.ContextVar["LogFilter | None"] = contextvars.ContextVar(
    "log_filter", default=None
)


def current() -> "LogFilter | None":
    """Return the filter of the cluster that the running code works for."""
    return _current.get()


class LogFilter(logging.Filter):
    """Drops one cluster's Dask log lines below a level.

    Dask's own way changes the levels of its handlers, which silences every cluster in the process.
    """

    def __init__(self, level: int, in_own_adaptive: Callable[[], bool] = lambda: False) -> None:
        """``in_own_adaptive`` returns whether an Adaptive of this cluster is the caller."""
        self._level, self._in_own_adaptive = level, in_own_adaptive
        self._thread: int | None = None
        self._handlers = list(logging.getLogger("distributed").handlers)

    def install(self) -> None:
        for handler in self._handlers:
            handler.addFilter(self)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Filter this block, and all tasks and callbacks that it starts."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def apply_to_thread(self) -> None:
        """Filter the current thread, whose event loop must serve this cluster alone."""
        self._thread = threading.get_ident()
        _current.set(self)

    def begin_closing(self) -> None:
        """Drop errors too, since a closing scheduler logs each result as lost."""
        if self._level:
            self._level = logging.CRITICAL

    def covers(self, record: logging.LogRecord) -> bool:
        """Return whether the record that is being logged comes from this filter's cluster."""
        if record.name.startswith("distributed.deploy.adaptive"):  # from any thread or task
            return self._in_own_adaptive()
        return current() is self if current() else record.thread == self._thread

    def filter(self, record: logging.LogRecord) -> bool:
        # The user may have given our own logger the same handler.
        if not self.covers(record) or record.name == "dask_drmaa":
            return True
        level = logging.INFO if re.search(_ROUTINE, record.getMessage()) else record.levelno
        return level >= self._level

    def remove(self) -> None:
        for handler in self._handlers:
            handler.removeFilter(self)
