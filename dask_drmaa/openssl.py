"""Keep one closed TLS connection from breaking the others of its thread.

With OpenSSL 3.4 and newer, Python leaves a failed call's error on OpenSSL's queue. The next read
from any healthy connection then fails with that error, so a scheduler drops its client as soon as
a nanny hangs up. See https://github.com/python/cpython/issues/148594.
"""

import contextlib
import ssl
from collections.abc import Callable
from typing import Any


def isolate_errors() -> None:
    """For this process's TLS sockets from now on, unless someone else has put in a class."""
    if ssl.OPENSSL_VERSION_INFO >= (3, 4) and ssl.SSLContext.sslsocket_class is ssl.SSLSocket:
        ssl.SSLContext.sslsocket_class = _Socket


def _tidy(method: Callable[..., Any]) -> Any:
    def call(self: ssl.SSLSocket, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, *arguments, **keywords)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):  # after those, Python does empty the queue
                with contextlib.suppress(ssl.SSLError):
                    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none such")
            raise

    return call


class _Socket(ssl.SSLSocket):
    do_handshake = _tidy(ssl.SSLSocket.do_handshake)
    read = _tidy(ssl.SSLSocket.read)
    send = _tidy(ssl.SSLSocket.send)
    write = _tidy(ssl.SSLSocket.write)
