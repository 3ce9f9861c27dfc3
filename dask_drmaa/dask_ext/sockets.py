"""The sockets of our comm backend. They keep large transfers fast beside a busy task."""

import contextlib
import ctypes
import os
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

#: Tornado asks for this many bytes whenever it does not know how many are coming.
_SMALL = 2**16
_UNIX_BUFFER = 2**22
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
                with contextlib.suppress(ssl.SSLError):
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
            with contextlib.suppress(OSError):  # the next call meets it again
                while 0 < done < len(view) and (more := self.read(len(view) - done, view[done:])):
                    done += more
        return done

    @_clearing_errors
    def send(self, data: Any, flags: int = 0) -> int:
        if self.getblocking() or len(data) <= _SMALL:
            return super().send(data, flags)
        with _short_switch_interval():
            return super().send(data, flags)


class UnixSocket(socket.socket):
    """A Unix socket that never blocks, and passes for a TCP socket with Dask."""

    def __init__(self, address: tuple[str, int], descriptor: int | None = None) -> None:
        """``address`` is the host and port that it stands for."""
        super().__init__(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self._address = address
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
