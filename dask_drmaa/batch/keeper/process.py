"""A child process that may load libdrmaa, and answers messages one at a time."""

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

# Debian's libdrmaa needs jemalloc, which needs more thread-local storage than Python leaves over.
_TUNABLES = "glibc.rtld.optional_static_tls=16384"
_JOB_MARKS = ("SLURM_JOB_ID", "JOB_ID", "PBS_JOBID", "LSB_JOBID", "_CONDOR_JOB_AD")
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def child_environment(environ: Mapping[str, str]) -> dict[str, str]:
    result = dict(environ)
    if any(mark in environ for mark in _JOB_MARKS):
        # We are in a job ourselves. What describes it is wrong for the jobs that we submit.
        for name in environ:
            of_slurm = name.startswith(("SLURM_", "SLURMD_")) and name not in _SLURM_SETTINGS
            if of_slurm or name in ("TMPDIR", "CUDA_VISIBLE_DEVICES"):
                del result[name]
    result["GLIBC_TUNABLES"] = ":".join(filter(None, [_TUNABLES, environ.get("GLIBC_TUNABLES")]))
    # LSF's library would otherwise retry a refused submission for ever.
    if "LSF_ENVDIR" in environ:
        result.setdefault("LSB_NTRIES", "1")
    return result


def restore_environment() -> str:
    """Take back what the driver set for our loader alone, since Slurm's jobs would inherit it."""
    tunables = os.environ.pop("GLIBC_TUNABLES", "")
    if users := tunables.partition(":")[2]:
        os.environ["GLIBC_TUNABLES"] = users
    return tunables


class Process:
    """Runs ``main()`` of a module in this package, with a socket to us as its standard input."""

    def __init__(self, module: str, environ: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        program = f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; "
        program += f"from {__package__}.{module} import main; main()"
        for end in (self._socket, theirs):
            end.setblocking(True)  # whatever default timeout the user has set
        with theirs:
            self.popen: subprocess.Popen[bytes] = subprocess.Popen(
                [sys.executable, "-c", program, str(os.getpid())],
                env=environ,
                stdin=theirs.fileno(),
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # out of reach of Ctrl-C, and of a kill of our group
            )
        self._requests: queue.SimpleQueue[tuple[Any, Future[Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    @property
    def alive(self) -> bool:
        return self.popen.poll() is None

    def ask(self, *messages: object) -> Future[Any]:
        """Send the messages and get one answer, or ``EOFError`` or ``OSError`` if it has ended."""
        if self._socket.fileno() < 0:
            raise EOFError
        if self._thread is None:
            # A thread pool would take no more work once the interpreter begins to exit.
            arguments = [self._connect()]
            self._thread = threading.Thread(target=self._exchange, args=arguments, daemon=True)
            self._thread.start()
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()
        self._requests.put((messages, answer))
        return answer

    def tell(self, message: object) -> None:
        """Send the only message that it will get. This needs no thread, and may block."""
        with self._connect() as connection:
            connection.send(message)

    def _connect(self) -> Connection[Any, Any]:
        return Connection(os.dup(self._socket.fileno()))

    def _exchange(self, connection: Connection[Any, Any]) -> None:
        with connection:
            for messages, answer in iter(self._requests.get, None):
                try:
                    for message in messages:
                        connection.send(message)
                    answer.set_result(connection.recv())
                except Exception as error:  # the caller waits, whatever has happened
                    answer.set_exception(error)

    def hang_up(self) -> None:
        """This tells it to clean up and exit."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._output.close()
        self._requests.put(None)

    def kill(self) -> str:
        """End it, with any command that it runs. Returns its last words."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.popen.returncode is None:
                os.killpg(self.popen.pid, signal.SIGKILL)
        self._output.seek(0)
        words = self._output.read()[-500:].decode(errors="replace").strip()
        self.hang_up()
        return words

    def wait(self, seconds: float) -> bool:
        """Whether it has ended within that time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        return not self.alive
