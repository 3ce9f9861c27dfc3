"""The driver's side of a keeper: start it, call it without blocking, replace it."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import os
import queue
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...errors import BatchSystemError, LibraryLoadError, LibraryNotFoundError, UnreachableError
from ...utils.backoff import Backoff
from .. import registry
from ..commands import CommandTimeoutError
from ..libdrmaa_loader import LOADING
from ..requests import Site, Submission
from ..system import JOB_SIZE
from .ledger import Ledger

#: The time allowed for a new keeper's Python to start, which does not count towards a timeout.
_START_SECONDS = 10
_EXIT_SECONDS = 10
_STEP_SECONDS = 0.25
#: After a timeout, how long the keeper gets to kill the command that hangs, before it is replaced.
_KILL_SECONDS = 1
#: Each timeout doubles the time that a method may take, so that a merely slow call gets through.
_TIMEOUT_FACTOR = Backoff(1, 16, factor=2)
# Debian's libdrmaa needs jemalloc, which needs more thread-local storage than Python leaves over.
_TUNABLES = "glibc.rtld.optional_static_tls=16384"


class KeeperClient:
    """Calls a keeper's methods. A keeper that dies or hangs is replaced.

    One ``submit``, one ``terminate`` and one other call may be under way at a time.
    """

    def __init__(self, ledger: Ledger, timeout: float, environ: Mapping[str, str] = {}) -> None:
        self._ledger = ledger
        #: Seconds that a call may take. A change applies to running calls too.
        self.timeout = timeout
        #: Returns the current ``live`` and ``expects_jobs``, for the ledger of a new keeper.
        self.jobs: Callable[[], tuple[set[str], bool]] = lambda: (set(), False)
        self._timeouts_in_a_row: Counter[str] = Counter()
        self._process: Process | None = None
        self._starting_until = 0.0
        self._busy = False
        self._closed = False
        # A later keeper must reach the same batch system, whatever os.environ has become.
        self._environ = {**os.environ, **environ}

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.alive

    @property
    def ledger(self) -> Ledger:
        """The ledger, with the jobs as the driver knows them at this moment."""
        live, expects_jobs = self.jobs()
        return replace(self._ledger, live=live, expects_jobs=expects_jobs)

    async def open(self) -> Site:
        """Open the session. For ``backend="auto"``, try each backend in turn."""
        auto, errors = self._ledger.backend == "auto", {}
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
            self._ledger.is_searchable = site.searchable
            return self._with_warning(site, errors.get("drmaa"))
        raise _no_backend(errors)

    def _with_warning(self, site: Site, library_error: BatchSystemError | None) -> Site:
        """Add a warning if a libdrmaa is broken, or if the user has asked for one in vain."""
        dialect = self._ledger.dialect
        is_wanted = dialect or self._environ.get("DRMAA_LIBRARY_PATH")
        if library_error and (is_wanted or isinstance(library_error, LibraryLoadError)):
            warning = f"Using the commands of {site.system}, because {library_error}"
        elif dialect not in (None, site.dialect) and registry.find(site.dialect).command:
            warning = f"dialect={dialect!r} has no effect, because backend={site.backend!r}."
        else:
            return site
        return replace(site, warning=warning)

    async def use_cancel_command(self, command: tuple[str, ...]) -> None:
        """Have this keeper and later ones cancel jobs with the user's own command, if any."""
        if command != self._ledger.cancel_command:
            self._ledger.cancel_command = command
            await self.call("use_cancel_command", command)

    async def add_key_file(self, path: Path, content: bytes) -> None:
        """Have the keeper delete this file at the end. Call this before the file is written."""
        self._ledger.key_files[path] = content
        await self.call("add_key_file", path, content)

    async def call(self, method: str, *arguments: object) -> Any:
        """Call a method of ``server.Keeper``, starting a keeper if none is alive.

        If the keeper dies or gives no answer in time, this raises ``UnreachableError``.
        """
        if isinstance(submission := next(iter(arguments), None), Submission):
            self._ledger.tag.job_names.add(submission.template["jobName"])
        try:
            process = self._process if self._process and self.alive else self._start()
        except OSError as error:  # login nodes limit processes and open files
            raise UnreachableError(f"Could not start the session's process: {error}") from None
        waited, timeouts = 0.0, self._timeouts_in_a_row[method]
        factor = _TIMEOUT_FACTOR.pause_number(timeouts + 1)
        self._busy = True
        request = method, arguments, factor * self.timeout
        answer = asyncio.wrap_future(process.channel_for(method).ask(request))
        try:
            while not answer.done() and waited < factor * self.timeout + _KILL_SECONDS:
                await asyncio.wait([answer], timeout=_STEP_SECONDS)
                # Counting steps leaves out any time in which this process did not run.
                if time.monotonic() > self._starting_until:
                    waited += _STEP_SECONDS
        finally:
            timed_out = answer.cancel()
        self._busy = False
        late = f"No answer came in {factor * self.timeout:g} s."
        if timed_out or answer.exception():
            self._timeouts_in_a_row[method] = timeouts + 1 if timed_out else 0
            words = self.discard() if process is self._process else ""
            cause = _timeout(late) if timed_out else _crash(process, method, words)
            process.failure = process.failure or cause
            raise copy.copy(process.failure)
        self._starting_until = 0
        if isinstance(answer.result(), CommandTimeoutError):
            self._timeouts_in_a_row[method] = timeouts + 1
            raise _timeout(f"{late} {answer.result()}")
        self._timeouts_in_a_row[method] = 0
        if isinstance(reply := answer.result(), BatchSystemError):
            raise reply
        return reply

    def _start(self) -> Process:
        self.discard()
        self._process = Process(_keeper_environment(self._environ, self._ledger))
        self._process.main.tell(self.ledger)
        self._starting_until = time.monotonic() + _START_SECONDS
        return self._process

    def discard(self) -> str:
        """Kill the keeper, so that it cleans up nothing. Return the end of its output."""
        process, self._process = self._process, None
        if process is None:
            return ""
        words = process.kill()
        process.wait(1)
        return words

    async def close(self, seconds: float) -> bool:
        """Tell the keeper to clean up. Return whether it found no job left, in time."""
        has_jobs, process = self.ledger.has_jobs, self._hang_up()
        deadline = time.monotonic() + (0 if has_jobs else max(seconds, _EXIT_SECONDS))
        while process and process.alive and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        return not (process and process.alive and self._ledger.tag.job_names)

    def release(self) -> bool:
        """Like ``close``, but without an event loop. Return whether all jobs were cancelled."""
        process = self._hang_up()
        return process is not None and process.wait(_EXIT_SECONDS) == 0

    def _hang_up(self) -> Process | None:
        """Close the channels to the keeper, first starting one if there may be jobs to cancel."""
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


def _timeout(text: str) -> UnreachableError:
    error = UnreachableError(text)
    error.timed_out = True
    return error


def _crash(process: Process, method: str, output: str) -> BatchSystemError:
    """Return the error for a keeper that has died during a call, with the end of its output."""
    status = process.popen.returncode
    libraries = re.findall(f"(?m)^{LOADING}(.*)", output)
    words = re.sub(f"(?m)^{LOADING}.*", "", output).strip()[-500:]
    if method == "site" and libraries and status not in (None, -signal.SIGKILL):
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else "ended the process"
        return LibraryLoadError(
            f"{libraries[-1]} {how} as it started. Rebuild it for this release of the batch "
            f"system, or point DRMAA_LIBRARY_PATH at another. {words}".rstrip()
        )
    return UnreachableError(f"The session's process ended with status {status}. {words}".rstrip())


def _keeper_environment(environ: Mapping[str, str], ledger: Ledger) -> dict[str, str]:
    """Return the environment of a keeper, which the jobs that it submits may inherit."""
    name = ledger.dialect if ledger.backend in ("auto", "drmaa") else ledger.backend
    in_allocation = name and registry.find(name).runs_in_allocation
    result, systems = dict(environ), registry.loaded_systems()
    if registry.in_a_job(environ):
        # What describes our own job is wrong for the jobs that we submit. In an allocation, it
        # would shape the workers' steps like our own, but the scratch and the GPUs are shared.
        patterns = [system.variables.not_for_jobs for system in systems]
        kept = [name for system in systems for name in system.variables.for_allocation]
        if not in_allocation:
            patterns, kept = [*patterns, "TMPDIR", "CUDA_VISIBLE_DEVICES"], []
        else:
            is_size = re.compile("|".join(it.variables.job_size for it in systems)).fullmatch
            exports = (
                f"export {it}={shlex.quote(environ[it])};" for it in filter(is_size, environ)
            )
            result[JOB_SIZE] = " ".join(exports)
        for variable in filter(re.compile("|".join(patterns)).fullmatch, environ.keys() - kept):
            del result[variable]
    result["GLIBC_TUNABLES"] = ":".join(filter(None, [_TUNABLES, environ.get("GLIBC_TUNABLES")]))
    for system in systems:
        result = {**system.variables.defaults(environ), **result}
    return result


def _installed() -> Iterator[str]:
    """Yield the backends for "auto" to try. Each try costs a process, so a command must show it.

    The local backend has no command, since it would put workers on a login node unannounced.
    """
    yield "drmaa"
    for system in registry.all_systems():
        if system.backend and system.command and shutil.which(system.command):
            yield system.backend


def _no_backend(errors: dict[str, BatchSystemError]) -> BatchSystemError:
    """Return an error that says why each backend failed, of the class that fits best."""
    kind = type(errors["drmaa"])
    if kind is LibraryNotFoundError and len(errors) > 1:
        kind = UnreachableError
    tried = "".join(f"\n  {backend}: {error}" for backend, error in errors.items())
    for backend in registry.backend_names():
        try:
            if backend not in errors and (command := registry.find(backend).command):
                tried += f"\n  {backend}: There is no {command} on the PATH."
        except BatchSystemError as broken_plugin:
            tried += f"\n  {backend}: {broken_plugin}"
    return kind(
        f"No batch system can be used from here.{tried}\n"
        'To run the workers on this machine instead, pass backend="local".'
    )


class Channel:
    """A socket to the keeper, over which one message at a time is answered."""

    def __init__(self) -> None:
        self._socket, self.far_end = socket.socketpair()
        for end in (self._socket, self.far_end):
            end.setblocking(True)  # whatever default timeout the user has set
        self._requests: queue.SimpleQueue[tuple[Any, Future[Any]] | None] = queue.SimpleQueue()
        # A thread pool would take no more work once the interpreter begins to exit.
        self._thread = threading.Thread(target=self._exchange, daemon=True)

    def ask(self, message: object) -> Future[Any]:
        """Send a message. The future gets the answer, or else an ``EOFError`` or ``OSError``."""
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
    """A keeper process, which runs ``server.main()``.

    Its standard input is the ``main`` channel. Its arguments are the descriptors of the channels
    for cancelling and for submitting, and our process id.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.main, self._cancelling, self._submitting = Channel(), Channel(), Channel()
        #: Why the process was given up. Every call that it has left unanswered reports this.
        self.failure: BatchSystemError | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        program = f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; "
        program += f"from {__package__}.server import main; main()"
        descriptors = self._cancelling.far_end.fileno(), self._submitting.far_end.fileno()
        with self.main.far_end as main, self._cancelling.far_end, self._submitting.far_end:
            self.popen: subprocess.Popen[bytes] = subprocess.Popen(
                [sys.executable, "-c", program, *map(str, descriptors), str(os.getpid())],
                env=environ,
                stdin=main.fileno(),
                stdout=self._output,
                stderr=self._output,
                pass_fds=descriptors,
                start_new_session=True,  # out of reach of Ctrl-C, and of a kill of our group
            )

    @property
    def alive(self) -> bool:
        return self.popen.poll() is None

    def channel_for(self, method: str) -> Channel:
        """Return the channel for a call. No submission or poll must hold up a cancellation."""
        if method in ("terminate", "use_cancel_command"):
            return self._cancelling
        return self._submitting if method == "submit" else self.main

    def hang_up(self) -> None:
        """Close the channels, which tells the keeper to clean up and exit."""
        for stream in (self.main, self._cancelling, self._submitting, self._output):
            stream.close()

    def kill(self) -> str:
        """Kill the keeper and any command that it runs. Return the end of its output."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.popen.returncode is None:
                os.killpg(self.popen.pid, signal.SIGKILL)
        self._output.seek(0)
        words = self._output.read()[-10_000:].decode(errors="replace").strip()
        self.hang_up()
        return words

    def wait(self, seconds: float) -> int | None:
        """Return the keeper's exit status, or None if it does not exit within ``seconds``."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        return self.popen.returncode
