"""The driver's side of a keeper: start it, call it without blocking, replace it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import BatchSystemError, UnreachableError
from . import wire

# Debian's libdrmaa needs jemalloc, which needs more thread-local storage than Python leaves over.
_TUNABLES = "glibc.rtld.optional_static_tls=16384"
#: For a new keeper's Python to start, which is no fault of the batch system's.
_START_SECONDS = 10
_JOB_MARKS = ("SLURM_JOB_ID", "JOB_ID", "PBS_JOBID", "LSB_JOBID", "_CONDOR_JOB_AD")
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def keeper_environment(environ: Mapping[str, str]) -> dict[str, str]:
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


class Process:
    """One keeper process, and the socket to it."""

    def __init__(self, environ: Mapping[str, str], module: str = "keeper") -> None:
        self.socket, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        program = f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; "
        program += f"from dask_drmaa.sessions.{module} import main; main()"
        with theirs:
            self.popen: subprocess.Popen[bytes] = subprocess.Popen(
                [sys.executable, "-c", program, str(os.getpid())],
                env=environ,
                stdin=theirs.fileno(),
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # out of reach of Ctrl-C, and of a kill of our group
            )

    def kill(self) -> str:
        """End it, with any command that it runs. Returns its last words."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.popen.returncode is None:
                os.killpg(self.popen.pid, signal.SIGKILL)
        self._output.seek(0)
        words = self._output.read()[-500:].decode(errors="replace").strip()
        self.release()
        return words

    def release(self) -> None:
        """Hang up, which tells it to clean up and exit."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        self._output.close()

    async def ended(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.popen.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        return self.popen.returncode is not None


class Link:
    """Calls a keeper's methods, one at a time. A keeper that dies or hangs is replaced."""

    def __init__(self, orders: Callable[[], wire.Orders], patience: float) -> None:
        self.orders = orders
        #: Seconds that a call may take. A change applies to the running call too.
        self.patience = patience
        #: Each timeout doubles a method's time, so that a call that is merely slow gets through.
        self._timeouts: Counter[str] = Counter()
        self.process: Process | None = None
        # A later keeper must reach the same batch system, whatever os.environ has become.
        self._environ = keeper_environment(os.environ)

    @property
    def alive(self) -> bool:
        return self.process is not None and self.process.popen.poll() is None

    async def call(self, method: str, *arguments: object) -> Any:
        message = wire.encode((method, arguments))
        extra = 0 if self.alive else _START_SECONDS
        if self.process is None or not self.alive:
            await self.discard()
            self.process = Process(self._environ)
            self.process.socket.setblocking(False)
            message = wire.encode(self.orders()) + message

        process, stretch = self.process, 2 ** self._timeouts[method]
        began = time.monotonic() + extra
        exchange = asyncio.ensure_future(_exchange(process.socket, message))
        try:
            while not exchange.done() and time.monotonic() < began + stretch * self.patience:
                await asyncio.wait([exchange], timeout=0.25)
        finally:
            timed_out = exchange.cancel()
            await asyncio.wait([exchange])
            if timed_out or exchange.exception():  # we are out of step with it
                words = await self.discard()
        self._timeouts[method] = min(self._timeouts[method] + 1, 4) if timed_out else 0
        if timed_out:
            raise UnreachableError(f"No answer came in {stretch * self.patience:g} s.")
        if exchange.exception():
            status = process.popen.returncode
            raise UnreachableError(f"The session's process ended with status {status}. {words}")
        if isinstance(reply := exchange.result(), BatchSystemError):
            raise reply
        return reply

    async def discard(self) -> str:
        """Kill the keeper, so that it cleans up nothing. Returns its last words."""
        process, self.process = self.process, None
        if process is None:
            return ""
        words = process.kill()
        await process.ended(1)
        return words

    def release(self) -> Process | None:
        """Leave whatever is still to be cleaned up to a keeper, and return that."""
        process, self.process = self.process, None
        orders = self.orders()
        if (orders.live or orders.in_doubt) and (not process or process.popen.poll() is not None):
            process = Process(self._environ)
            process.socket.sendall(wire.encode(orders))
        if process:
            process.release()
        return process


async def _exchange(connection: socket.socket, message: bytes) -> Any:
    loop = asyncio.get_running_loop()

    async def read(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := await loop.sock_recv(connection, size - len(data))):
                raise EOFError
            data += part
        return data

    await loop.sock_sendall(connection, message)
    (size,) = wire.HEADER.unpack(await read(wire.HEADER.size))
    return pickle.loads(await read(size))
