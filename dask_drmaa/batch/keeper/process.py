"""A child process that may load libdrmaa, and answers our messages."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any


class Channel:
    """A socket to the child, over which one message at a time is answered."""

    def __init__(self) -> None:
        self._socket, self.far_end = socket.socketpair()
        for end in (self._socket, self.far_end):
            end.setblocking(True)  # whatever default timeout the user has set
        self._requests: queue.SimpleQueue[tuple[Any, Future[Any]] | None] = queue.SimpleQueue()
        # A thread pool would take no more work once the interpreter begins to exit.
        self._thread = threading.Thread(target=self._exchange, daemon=True)

    def ask(self, message: object) -> Future[Any]:
        """The answer. It is an ``EOFError`` or ``OSError`` if the process cannot be reached."""
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()
        try:
            if self._socket.fileno() < 0:
                raise EOFError
            if self._thread.ident is None:
                self._thread.start()
            self._requests.put((message, answer))
        except (EOFError, RuntimeError) as error:  # login nodes limit threads, as does an exit
            answer.set_exception(OSError(error))
        return answer

    def tell(self, message: object) -> None:
        """Send a first message, which has no answer. Only a very long one blocks."""
        with contextlib.suppress(OSError), self._connect() as connection:  # ask() will notice
            connection.send(message)

    def _connect(self) -> Connection[Any, Any]:
        return Connection(self._socket.dup().detach())

    def _exchange(self) -> None:
        for message, answer in iter(self._requests.get, None):
            try:
                with self._connect() as connection:
                    connection.send(message)
                    answer.set_result(connection.recv())
            except Exception as error:  # the caller waits, whatever has happened
                answer.set_exception(error)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._requests.put(None)


class Process:
    """Runs ``main()`` of a module in this package.

    Its standard input is the ``main`` channel. Its arguments are the descriptor of the ``side``
    channel, and our process id.
    """

    def __init__(self, module: str, environ: Mapping[str, str]) -> None:
        self.main, self.side = Channel(), Channel()
        #: Why it was given up, for each call that it has left unanswered.
        self.failure = ""
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        program = f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; "
        program += f"from {__package__}.{module} import main; main()"
        with self.main.far_end as main, self.side.far_end as side:
            self.popen: subprocess.Popen[bytes] = subprocess.Popen(
                [sys.executable, "-c", program, str(side.fileno()), str(os.getpid())],
                env=environ,
                stdin=main.fileno(),
                stdout=self._output,
                stderr=self._output,
                pass_fds=[side.fileno()],
                start_new_session=True,  # out of reach of Ctrl-C, and of a kill of our group
            )

    @property
    def alive(self) -> bool:
        return self.popen.poll() is None

    def hang_up(self) -> None:
        """This tells it to clean up and exit."""
        for each in (self.main, self.side, self._output):
            each.close()

    def kill(self) -> str:
        """End it, with any command that it runs. Returns its last words."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.popen.returncode is None:
                os.killpg(self.popen.pid, signal.SIGKILL)
        self._output.seek(0)
        words = self._output.read()[-500:].decode(errors="replace").strip()
        self.hang_up()
        return words

    def wait(self, seconds: float) -> int | None:
        """Its exit status, if it ends within that time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        return self.popen.returncode
