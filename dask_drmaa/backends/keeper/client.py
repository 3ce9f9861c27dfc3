"""The driver's side of a keeper: start it, call it without blocking, replace it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...errors import BatchSystemError, LibraryLoadError, LibraryNotFoundError, UnreachableError
from ..registry import BATCH_BACKENDS
from ..requests import Site, Submission
from .environment import child_environment
from .ledger import Ledger

#: For a new keeper's Python to start, which is no fault of the batch system's.
_START_SECONDS = 10
_EXIT_SECONDS = 10
_STEP_SECONDS = 0.25


class KeeperClient:
    """Calls a keeper's methods. A keeper that dies or hangs is replaced.

    One ``submit`` and one other call may be under way at a time.
    """

    def __init__(self, ledger: Ledger, timeout: float, environ: Mapping[str, str] = {}) -> None:
        self._ledger = ledger
        #: Seconds that a call may take. A change applies to running calls too.
        self.timeout = timeout
        #: Gives the ledger's ``live`` and ``expects_jobs``, of which a new keeper is told.
        self.jobs: Callable[[], tuple[set[str], bool]] = lambda: (set(), False)
        #: Each timeout doubles a method's time, so that a call that is merely slow gets through.
        self._timeouts_in_a_row: Counter[str] = Counter()
        self._process: Process | None = None
        self._starting_until = 0.0
        self._busy = False
        self._closed = False
        # A later keeper must reach the same batch system, whatever os.environ has become.
        self._environ = child_environment({**os.environ, **environ}, ledger.backend == "allocation")

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.alive

    @property
    def ledger(self) -> Ledger:
        live, expects_jobs = self.jobs()
        return replace(self._ledger, live=live, expects_jobs=expects_jobs)

    async def open(self) -> Site:
        """Open the session. For ``backend="auto"``, try each backend in turn."""
        auto, errors = self._ledger.backend == "auto", {}
        # Never "local", which would put workers on a login node unannounced.
        for backend in _installed() if auto else [self._ledger.backend]:
            self._ledger.backend = backend
            try:
                site: Site = await self.call("site")
            except BatchSystemError as error:
                if not auto:
                    raise
                errors[backend] = error
                self.discard()
                continue
            if isinstance(fault := errors.get("drmaa"), LibraryLoadError):
                warning = f"Using the commands of {site.system}, because {fault}"
                return replace(site, warning=warning)
            return site
        raise _no_backend(errors)

    async def add_key_file(self, path: Path, content: bytes) -> None:
        """Have this file removed at the end. Call this before the file is written."""
        self._ledger.key_files[path] = content
        await self.call("add_key_file", path, content)

    async def call(self, method: str, *arguments: object) -> Any:
        if isinstance(submission := next(iter(arguments), None), Submission):
            self._ledger.tag.job_names.add(submission.template["jobName"])
        try:
            process = self._process if self._process and self.alive else self._start()
        except OSError as error:  # login nodes limit processes and open files
            raise UnreachableError(f"Could not start the session's process: {error}") from None
        waited, timeouts = 0.0, self._timeouts_in_a_row[method]
        factor = 2 ** min(timeouts, 4)
        self._busy = True
        channel = process.side if method == "submit" else process.main
        answer = asyncio.wrap_future(channel.ask((method, arguments)))
        try:
            while not answer.done() and waited < factor * self.timeout:
                await asyncio.wait([answer], timeout=_STEP_SECONDS)
                # Counting steps leaves out any time in which this process did not run.
                waited += _STEP_SECONDS * (time.monotonic() > self._starting_until)
        finally:
            timed_out = answer.cancel()
        self._busy = False
        self._timeouts_in_a_row[method] = timeouts + 1 if timed_out else 0
        if timed_out or answer.exception():
            words = self.discard() if process is self._process else ""
            ended = f"The session's process ended with status {process.popen.returncode}."
            late = f"No answer came in {factor * self.timeout:g} s."
            cause = late if timed_out else f"{ended} {words or answer.exception()}"
            process.failure = process.failure or cause
            raise UnreachableError(process.failure)
        self._starting_until = 0
        if isinstance(reply := answer.result(), BatchSystemError):
            raise reply
        return reply

    def _start(self) -> Process:
        self.discard()
        self._process = Process("server", self._environ)
        self._process.main.tell(self.ledger)
        self._starting_until = time.monotonic() + _START_SECONDS
        return self._process

    def discard(self) -> str:
        """Kill the keeper, so that it cleans up nothing. Returns its last words."""
        process, self._process = self._process, None
        if process is None:
            return ""
        words = process.kill()
        process.wait(1)
        return words

    async def close(self, seconds: float) -> bool:
        """Let the keeper go. True if it has ended in time, so that it has found no job left."""
        has_jobs, process = self.ledger.has_jobs, self._hang_up()
        deadline = time.monotonic() + (0 if has_jobs else max(seconds, _EXIT_SECONDS))
        while process and process.alive and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        return not (process and process.alive and self._ledger.tag.job_names)

    def release(self) -> bool:
        """Like ``close``, but needs no event loop. True if the keeper has now cancelled all."""
        process = self._hang_up()
        return process is not None and process.wait(_EXIT_SECONDS) == 0

    def _hang_up(self) -> Process | None:
        has_submitted = self._ledger.tag.job_names and not self._closed
        if has_submitted and not self.alive:
            self._start()
        process, self._process, self._closed = self._process, None, True
        if process and self._busy and not has_submitted:
            process.kill()
        if process:
            process.hang_up()
        self._ledger.remove_files()
        return process


def _installed() -> list[str]:
    """Trying a backend costs a process."""
    commands = BATCH_BACKENDS.items()
    return [backend for backend, command in commands if not command or shutil.which(command)]


def _no_backend(errors: dict[str, BatchSystemError]) -> BatchSystemError:
    """An error of the class that the backend raised which came closest to working."""
    kind = type(errors["drmaa"])
    if kind is LibraryNotFoundError and len(errors) > 1:
        kind = UnreachableError
    tried = "".join(f"\n  {backend}: {error}" for backend, error in errors.items())
    for backend, command in BATCH_BACKENDS.items():
        if backend not in errors:
            tried += f"\n  {backend}: There is no {command} on the PATH."
    return kind(
        f"No batch system can be used from here.{tried}\n"
        'To run the workers on this machine instead, pass backend="local".'
    )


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
