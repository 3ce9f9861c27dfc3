"""The scheduler's sockets: listen, work out its addresses, and keep some open files spare."""

import asyncio
import contextlib
import errno
import functools
import inspect
import logging
import math
import re
import resource
import socket
import traceback
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from types import TracebackType
from typing import Any

import distributed
import psutil
from distributed import Security, Status
from distributed.comm.addressing import get_address_host_port, parse_host_port, unparse_host_port
from distributed.utils import get_ip_interface, parse_ports

from ..errors import suggestion
from ..utils.peers import EVERYWHERE, is_this_host
from . import connection_files, credentials, internals, log_filter
from .scheduler import Scheduler

_ADDRESS = r"(\w+://)?([\w.-]*|\[[\w:.%]+\])(:\d{1,5})?"


def check(options: Mapping[str, Any], security: Security) -> None:
    """Raise for ``scheduler_options`` that are wrong, before anything is started."""
    known = set(inspect.signature(distributed.Scheduler).parameters) - {
        "kwargs",
        "security",
        "loop",
    }
    for name in options.keys() - known:
        raise TypeError(f"Unknown scheduler_options key {name!r}. {suggestion(name, known)}")
    if str(options.get("protocol")).startswith("tcp") and security.require_encryption:
        raise ValueError("Bad scheduler_options protocol: to do without TLS, give security=False.")
    patterns = {"contact_address": _ADDRESS, "dashboard_address": f"{_ADDRESS}(,{_ADDRESS})*"}
    for name, pattern in patterns.items():
        address = options.get(name)
        text = ",".join(map(str, address)) if isinstance(address, list) else str(address)
        if address and not re.fullmatch(pattern, text):
            raise ValueError(f'Bad scheduler_options {name} {address!r}: give "host:port".')
    interfaces = psutil.net_if_addrs()
    if (interface := options.get("interface")) and interface not in interfaces:
        raise ValueError(
            f"Bad scheduler_options interface {interface!r}: this host has none of that name. "
            + suggestion(interface, interfaces)
        )


def make_scheduler(users_class: Any, options: Mapping[str, Any], security: Security) -> Scheduler:
    """Make a scheduler from ``scheduler_options``. It does not yet listen for workers.

    ``users_class`` is a subclass of Dask's scheduler, or a ``functools.partial`` of one.
    """
    keywords = {"dashboard": True, **options, "protocol": _protocol(options, security)}
    keywords.pop("contact_address", None)
    if keywords.get("dashboard_address") is None:
        keywords["dashboard_address"] = f"127.0.0.1:{8787 if _is_free(8787) else 0}"
    if keywords.get("port"):
        keywords["port"] = _first_free(keywords["port"])
    arguments: tuple[Any, ...] = ()
    if isinstance(users_class, functools.partial):
        arguments, keywords = users_class.args, {**users_class.keywords, **keywords}
        users_class = users_class.func
    kind: type[Scheduler] = internals.combine(Scheduler, users_class)
    with _explaining_errors(options):
        return kind(*arguments, security=security, **keywords)


async def listen(
    scheduler: Scheduler, options: Mapping[str, Any], workers_interface: str | None
) -> tuple[str, str]:
    """Start the scheduler. Return its address for clients, and its address for workers.

    The two differ if this host cannot use the workers' address itself, as behind NAT.
    """
    try:
        with _explaining_errors(options):
            await scheduler
    except asyncio.CancelledError:  # Dask cleans up only after an error
        await scheduler.close()
        raise
    host, port = get_address_host_port(scheduler.listen_address)
    if contact := options.get("contact_address"):
        public = parse_host_port(contact.rpartition("://")[2], port)
    elif host not in EVERYWHERE:
        public = host, port
    elif workers_interface in psutil.net_if_addrs():
        public = get_ip_interface(workers_interface), port
    else:
        # The batch system already needs the nodes to resolve this name. The address of the default
        # route, which Dask would take, is often a login node's public one.
        public = socket.gethostname(), port
    if host in EVERYWHERE:
        host = await _first_name_of_this_host([public[0], socket.gethostname()])
    scheme = f"{_protocol(options, scheduler.security)}://"
    return scheme + unparse_host_port(host, port), scheme + unparse_host_port(*public)


async def _first_name_of_this_host(names: list[str]) -> str:
    """Return the first of these names that resolves to this host, or else the loopback address."""
    for name in names:
        with contextlib.suppress(OSError, UnicodeError):
            if is_this_host(await asyncio.to_thread(socket.gethostbyname, name)):
                return name
    return "127.0.0.1"


def _protocol(options: Mapping[str, Any], security: Security) -> str:
    """Return the scheme of the cluster's addresses. Our own comm backend stands in for TLS."""
    usual = "tls" if credentials.uses_tls(security) else "tcp"
    protocol = str(options.get("protocol") or usual).removesuffix("://")
    return connection_files.SCHEME if protocol == "tls" else protocol


@contextlib.contextmanager
def _explaining_errors(options: Mapping[str, Any]) -> Iterator[None]:
    """Turn a failure to listen into an error that shows ``scheduler_options``."""
    try:
        yield
    except (OSError, OverflowError, RuntimeError) as error:
        raise OSError(
            f"The scheduler cannot listen as scheduler_options says ({dict(options)}): "
            f"{error.__cause__ or error}"
        ) from error


def stop_listening(scheduler: Scheduler) -> None:
    """Free the ports of a scheduler whose event loop has ended before it could close."""
    if scheduler.status != Status.closed:
        scheduler.stop()
        for callback in scheduler.periodic_callbacks.values():  # the loop may take one more turn
            callback.stop()
        for server in scheduler.services.values():
            server.stop()


def _first_free(ports: Any) -> int:
    """Return the first free port of a number or a range."""
    try:
        candidates = parse_ports(ports)
    except (TypeError, ValueError):
        raise ValueError(
            f'Bad scheduler_options port {ports!r}: give a number, or a range as "9000:9100".'
        ) from None
    for port in candidates:
        if port is not None and _is_free(port):
            return int(port)
    raise OSError(
        f"The scheduler's port {ports} is not available. Give another, or a range of them."
    )


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except (OSError, OverflowError):
            return False
    return True


#: Files that workers never get, so that this process can still cancel jobs and save results.
_SPARE_FILES = 32
#: For how long a shortage of files counts as going on, after it was last seen.
SHORTAGE_SECONDS = 30
_LOGGERS = [logging.getLogger(name) for name in ("asyncio", "tornado.application")]


def raise_open_files_limit() -> None:
    """Raise the soft limit on open files, as ``dask scheduler`` does."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # an unlimited one may not be halved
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
            raise OSError(errno.EMFILE, _shortage_message())

    def _guarded(self, handle: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Wrap a listener's handler, so that it closes a connection that takes a spare file."""

        def handle_if_room(stream: Any, address: Any) -> Any:
            # A new file gets the lowest number that is free.
            if stream.socket.fileno() < _max_open_files() - _SPARE_FILES:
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
        self._on_shortage(_shortage_message())


def _max_open_files() -> float:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if soft == resource.RLIM_INFINITY else soft


def _shortage_message() -> str:
    return (
        f"The scheduler's process has run out of open files, at its limit of {_max_open_files()}, "
        "and turns new connections away. A worker needs three or four. Use fewer workers with "
        "more cores each, or start again after raising `ulimit -n`."
    )
