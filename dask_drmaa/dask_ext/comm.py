"""Dask's comm backend for addresses such as ``drmaa://login1:8786``.

Dask loads it through an entry point, so a plain client needs no import of ours. The port speaks
the same protocol as Dask's ``tls://``. The backend adds two things:

- A process that has no key finds its owner's, in ``connection_files``.
- Two processes of one user on one host talk over a Unix socket, without encryption. Each end asks
  the kernel which user the other is.
"""

import asyncio
import contextlib
import math
import socket
import ssl
from collections.abc import Callable
from time import monotonic
from typing import Any

import dask.config
import distributed
from distributed.comm import tcp
from distributed.comm.addressing import get_address_host, parse_address, parse_host_port
from distributed.comm.core import FatalCommClosedError
from distributed.utils import get_ip
from tornado import netutil
from tornado.iostream import IOStream, SSLIOStream

from ..utils import peers
from . import connection_files, credentials, dashboard, internals, sockets

_PREFIX = f"{connection_files.SCHEME}://"
#: How long to wait for a key. A scheduler listens before its key file is written and visible.
_KEY_SECONDS = 2
#: The entry of a client's ``extra_conn_args`` in which we note its scheduler's address.
_SCHEDULER_ADDRESS = "drmaa-scheduler-address"
#: Stands for the host in the socket's name, if the listener takes connections on all addresses.
_ANY_HOST = "*"


class Comm(tcp.TLS):
    """A connection over TLS, or over a Unix socket."""

    def _read_extra(self) -> None:
        if isinstance(self.stream, SSLIOStream):
            super()._read_extra()  # type: ignore[no-untyped-call]


def _socket_name(key_id: str, host: str, port: int) -> str:
    """Return the name of the Unix socket that stands beside a TCP port.

    The name is in Linux's abstract namespace. So it is seen by just the processes that share the
    port's network, and leaves no file behind. The key's id keeps out another cluster's workers.
    """
    return f"\0dask-drmaa/{key_id}/{host}:{port}"


class Connector(tcp.TLSConnector):
    prefix, comm_class = _PREFIX, Comm

    def __init__(self) -> None:
        """Dask makes one for each connection, and retries on any error but a fatal one."""
        #: The keys that do not fit the listener's certificate, each with OpenSSL's reason.
        self._rejected: dict[ssl.SSLContext, str] = {}
        self._gives_up_at = math.inf

    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Any:
        """Connect with the given key, or else with one of this user's."""
        given = arguments.pop("ssl_context", None)
        # Dask passes this same dict to all connections of one client or worker. So the key that was
        # found for the scheduler's address can serve for the scheduler's workers too.
        per_client = arguments.get("extra_conn_args", {})
        for context in _contexts_to_try(address, given, per_client.get(_SCHEDULER_ADDRESS)):
            if context not in self._rejected:
                try:
                    comm = await self._connect_with(context, address, deserialize, arguments)
                except FatalCommClosedError as error:
                    if not isinstance(error.__cause__, ssl.SSLCertVerificationError):
                        raise
                    self._rejected[context] = error.__cause__.verify_message
                else:
                    per_client.setdefault(_SCHEDULER_ADDRESS, address)
                    return comm
        # If nothing listens there, this raises the error that says so.
        (await tcp.TCPConnector().connect(address)).abort()
        self._gives_up_at = min(self._gives_up_at, monotonic() + _KEY_SECONDS)
        should_retry = monotonic() < self._gives_up_at
        kind = PermissionError if should_retry else FatalCommClosedError
        reason = f" The key that was given does not fit: {self._rejected[given]}." if given else ""
        raise kind(connection_files.refusal(address) + reason)

    async def _connect_with(
        self, context: ssl.SSLContext, address: str, deserialize: bool, arguments: dict[str, Any]
    ) -> Any:
        if local := await self._connect_locally(context, address):
            stream = IOStream(local, max_buffer_size=int(tcp.MAX_BUFFER_SIZE))
            own_address = self.prefix + tcp.get_stream_address(stream)
            return Comm(stream, own_address, self.prefix + address, deserialize)
        context.sslsocket_class = sockets.TLSSocket
        return await super().connect(address, deserialize, ssl_context=context, **arguments)  # type: ignore[no-untyped-call]

    async def _connect_locally(
        self, context: ssl.SSLContext, address: str
    ) -> sockets.UnixSocket | None:
        """Return a connection to the listener's Unix socket, if it has one on this host."""
        if not (key_id := _local_key_id(context)):
            return None
        host, port = parse_host_port(address)
        found = await self.client.resolver.resolve(host, port)
        if not (hosts := [ip for _, (ip, *_) in found if peers.is_this_host(ip)]):
            return None
        for name in (*hosts, _ANY_HOST):
            local = sockets.UnixSocket((hosts[0], 0))
            if local.connect_ex(_socket_name(key_id, name, port)) == 0 and peers.is_own(local):
                return local
            local.close()
        return None


def _local_key_id(context: ssl.SSLContext) -> str | None:
    """Return the id of a key whose holders may use Unix sockets. Users' own keys always use TLS."""
    return credentials.key_id(context) if peers.can_tell_users_apart() else None


def _contexts_to_try(
    address: str, given: ssl.SSLContext | None, scheduler: str | None
) -> list[ssl.SSLContext]:
    """Return the TLS contexts that may fit ``address``, the most likely first.

    ``scheduler`` is the address to which the caller has first connected, if it has.
    """
    if given and credentials.key_id(given):
        return [given]  # a dead cluster's worker must not join a new one that has the same port
    addresses = dict.fromkeys(filter(None, [scheduler, address]))
    found = [keys for each in addresses for keys in connection_files.find_keys(each)]
    contexts = [credentials.context_for(keys, "client") for keys in found]
    if given:
        # The given key may be a site-wide default from Dask's configuration. It cannot fit a
        # cluster whose key we have generated, so such keys are tried first.
        return [*filter(credentials.key_id, contexts), given]
    return [*contexts, *credentials.contexts_of_this_job()]


class Listener(tcp.TLSListener):
    prefix, comm_class = _PREFIX, Comm
    tcp_server: Any

    async def start(self) -> None:
        """Listen on the TCP port, and on a Unix socket beside it."""
        self._cleanup = contextlib.ExitStack()
        context = self.server_args["ssl_options"]
        context.sslsocket_class = sockets.TLSSocket
        await super().start()  # type: ignore[no-untyped-call]
        if key_id := _local_key_id(context):
            host, port = self.get_host_port()
            is_everywhere = host in peers.EVERYWHERE
            local = sockets.UnixSocket(("127.0.0.1" if is_everywhere else host, port))
            self._cleanup.enter_context(local)
            with contextlib.suppress(OSError):  # if another user has taken the name, TLS serves
                local.bind(_socket_name(key_id, _ANY_HOST if is_everywhere else host, port))
                local.listen(int(dask.config.get("distributed.comm.socket-backlog")))
                self._cleanup.callback(netutil.add_accept_handler(local, self._accept_locally))

    def _accept_locally(self, connection: socket.socket, address: Any) -> None:
        if not peers.is_own(connection):
            connection.close()
            return
        stream = IOStream(connection, max_buffer_size=self.tcp_server.max_buffer_size)
        if handling := self.tcp_server.handle_stream(stream, address):
            stream.io_loop.add_future(asyncio.ensure_future(handling), lambda done: done.result())

    async def _prepare_stream(self, stream: IOStream, address: str) -> Any:
        if isinstance(stream, SSLIOStream):
            return await super()._prepare_stream(stream, address)  # type: ignore[no-untyped-call]
        return stream

    def stop(self) -> None:
        if self.tcp_server is not None:
            self._cleanup.close()
        super().stop()  # type: ignore[no-untyped-call]


class Backend(tcp.TLSBackend):
    _connector_class, _listener_class = Connector, Listener

    def __init__(self) -> None:
        """Give plain clients our overrides. Dask calls this when it first meets our scheme."""
        if credentials.is_in_our_job():  # the clients of tasks stay as Dask makes them
            return
        # With a Dask that we do not support, `dask-drmaa stop` must still connect.
        with contextlib.suppress(ImportError), internals.checking_imports():
            from . import client_overrides

            client_overrides.install()

    def get_listener(
        self, loc: str, handle_comm: Callable[..., Any], deserialize: bool, **arguments: Any
    ) -> Any:
        """Return a listener, and prepare the worker or nanny that it is for, if any."""
        server = getattr(handle_comm, "__self__", None)
        if isinstance(server, distributed.Worker | distributed.Nanny):
            scheduler = server.scheduler.address
            # Advertise the address that reaches the scheduler. Dask does so only for tcp and tls.
            arguments.setdefault("default_host", get_ip(get_address_host(scheduler)))
            if not arguments.get("ssl_context"):  # the user has started it by hand
                keys = connection_files.require_keys(parse_address(scheduler)[1])
                arguments["ssl_context"] = credentials.context_for(keys, "listener")
        if isinstance(server, distributed.Worker) and not credentials.is_in_our_job():
            dashboard.guard_starting_worker(server)
        return super().get_listener(loc, handle_comm, deserialize, **arguments)  # type: ignore[no-untyped-call]
