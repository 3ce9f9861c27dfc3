"""The sockets of our comm backend. They keep large transfers fast beside a busy task."""

import contextlib
import ctypes
import os
import select
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

#: Tornado asks for this many bytes whenever it does not know how many are coming.
_SMALL = 2**16
#: Only larger messages are worth a wait. Workers that trade smaller ones would hold each other up.
_VERY_LARGE = 2**22
#: The buffer that a Unix socket asks for. Linux grants at most twice ``net.core.wmem_max``.
_UNIX_BUFFER = 2**22
#: For how long one Unix socket may keep the event loop.
_TURN_SECONDS = 0.05
_PR_SET_TIMERSLACK = 29
#: Linux alone has it. Unlike CDLL, PyDLL keeps the GIL during a call.
_prctl = getattr(ctypes.PyDLL(None), "prctl", lambda *_: None)
#: The switch interval is the whole process's, and there may be several event loops.
_interval_lock = threading.RLock()
# A child that a task forks must inherit neither a held lock nor the short interval.
os.register_at_fork(
    before=_interval_lock.acquire,
    after_in_parent=_interval_lock.release,
    after_in_child=_interval_lock.release,
)


@contextlib.contextmanager
def _short_switch_interval() -> Iterator[None]:
    """Make this thread ask for the GIL at once, instead of after 5 ms.

    Python releases the GIL for each 16 kB record, so a task in pure Python would slow a transfer to
    4 MB/s. Linux lets each wait run over by 50 µs, which alone would halve the rate.
    """
    with _interval_lock:
        # Python rounds down to microseconds, so the same number may not give the same interval.
        interval = sys.getswitchinterval() + 1e-7
        try:
            sys.setswitchinterval(1e-6)
            _prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))
            yield
        finally:
            _prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(0))  # the thread's default
            if sys.getswitchinterval() < 2e-6:  # or a task has set its own meanwhile
                sys.setswitchinterval(interval)


def _clearing_errors(method: Callable[..., Any]) -> Any:
    """Keep one closed connection from breaking the others of its thread.

    With OpenSSL 3.4 and newer, Python leaves a failed call's error on OpenSSL's queue. The next
    read from any healthy connection then fails with that error, so a scheduler drops its client as
    soon as a nanny hangs up. See https://github.com/python/cpython/issues/148594.
    """

    def call(self: ssl.SSLSocket, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, *arguments, **keywords)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):  # after those, Python does empty the queue
                with contextlib.suppress(ssl.SSLError):  # so provoke one
                    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none such")
            raise

    return call if ssl.OPENSSL_VERSION_INFO >= (3, 4) else method


class TLSSocket(ssl.SSLSocket):
    """Python's ``ssl`` does all encryption and checking. Only speed and errors differ."""

    do_handshake = _clearing_errors(ssl.SSLSocket.do_handshake)
    read = _clearing_errors(ssl.SSLSocket.read)
    write = _clearing_errors(ssl.SSLSocket.write)

    def recv_into(self, buffer: Any, nbytes: int | None = None, flags: int = 0) -> int:
        """Read all records that have come, where Python would read one."""
        if flags or self.getblocking() or (nbytes or 0) <= _SMALL:
            return super().recv_into(buffer, nbytes, flags)
        view = memoryview(buffer).cast("B")[:nbytes]
        with _short_switch_interval():
            done: int = self.read(len(view), view)
            with contextlib.suppress(OSError):  # the next call raises it again
                while 0 < done < len(view) and (more := self.read(len(view) - done, view[done:])):
                    done += more
        return done

    @_clearing_errors
    def send(self, data: Any, flags: int = 0) -> int:
        if self.getblocking() or len(data) <= _SMALL:
            return super().send(data, flags)
        with _short_switch_interval():
            self._cork(True)
            try:
                return super().send(data, flags)
            finally:
                self._cork(False)

    def _cork(self, is_on: bool) -> None:
        """Have Linux join records into large packets. Dask's TCP_NODELAY sends each by itself."""
        with contextlib.suppress(AttributeError, OSError):  # it is not TCP on Linux
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, is_on)


class UnixSocket(socket.socket):
    """A Unix socket that never blocks, and passes for a TCP socket with Dask."""

    def __init__(self, address: tuple[str, int], descriptor: int | None = None) -> None:
        """``address`` is the host and port that it stands for."""
        super().__init__(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self._address, self._must_yield = address, False
        self.setblocking(False)
        self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER)

    def getsockname(self) -> tuple[str, int]:
        return self._address

    def setsockopt(self, level: int, *arguments: Any) -> None:
        if level != socket.IPPROTO_TCP:  # a Unix socket notices a dead peer without timeouts
            super().setsockopt(level, *arguments)

    def accept(self) -> tuple["UnixSocket", tuple[str, int]]:
        connection, _ = super().accept()
        return UnixSocket(self._address, connection.detach()), (self._address[0], 0)

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        """Read, and keep on for as long as a large message keeps coming."""
        view = memoryview(buffer).cast("B")[: nbytes or None]
        return self._repeat(super().recv_into, view, select.POLLIN)

    def send(self, data: Any, flags: int = 0) -> int:
        """Write, and keep on for as long as the peer keeps taking a large message."""
        return self._repeat(super().send, memoryview(data).cast("B"), select.POLLOUT)

    def _repeat(self, move: Callable[[memoryview], int], view: memoryview, event: int) -> int:
        """Move as much as the peer allows. For a very large message, wait a moment for the peer.

        Most sites limit a Unix socket's buffer to 400 kB. Beside a task in pure Python, a return to
        the event loop for each of those would take many times as long as the copy.
        """
        if len(view) <= _SMALL:
            return move(view)
        if self._must_yield:  # Tornado would go on until the socket blocks
            self._must_yield = False
            raise BlockingIOError
        ready, wait_ms = select.poll(), 1 if len(view) > _VERY_LARGE else 0
        ready.register(self, event)
        deadline = monotonic() + _TURN_SECONDS
        with _short_switch_interval():
            done = move(view)
            with contextlib.suppress(OSError):  # the next call raises it again
                while 0 < done < len(view) and monotonic() < deadline and ready.poll(wait_ms):
                    if not (more := move(view[done:])):
                        break
                    done += more
        self._must_yield = monotonic() > deadline
        return done
