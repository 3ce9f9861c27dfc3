"""A worker's stream of messages from the scheduler.

Dask unpickles tasks as it reads that stream. At the first that fails, the worker closes as if the
scheduler had gone. Here the worker stays, and tells the scheduler which task it cannot read.
"""

import asyncio
import contextlib
import functools
import socket
import traceback
from contextvars import ContextVar
from typing import Any, NamedTuple

import distributed.protocol.core
from distributed import Worker
from distributed.protocol import pickle

from . import reports

_in_stream = ContextVar("in_stream", default=False)


class _Unreadable(NamedTuple):
    error: BaseException


class _Pickle:
    """Stands in for the module with which Dask's protocol unpickles."""

    dumps = staticmethod(pickle.dumps)

    @staticmethod
    def loads(*arguments: Any, **keywords: Any) -> Any:
        try:
            return pickle.loads(*arguments, **keywords)
        except (Exception, SystemExit) as error:  # a module may parse arguments as it is imported
            if not _in_stream.get():
                raise
            return _Unreadable(error)


def guard(worker: Worker) -> None:
    vars(distributed.protocol.core)["pickle"] = _Pickle
    compute, handle = worker.stream_handlers["compute-task"], worker.handle_stream

    def compute_if_readable(**task: Any) -> Any:
        if isinstance(task["run_spec"], _Unreadable):
            return _refuse(worker, task["key"], task["run_spec"].error)
        try:
            return compute(**task)
        except TypeError as error:  # another version of Dask has other fields
            return _refuse(worker, task["key"], error)

    async def handle_stream(comm: Any, extra: Any = None) -> None:
        watching = asyncio.ensure_future(_outlast_stalls(comm))
        comm.read = functools.partial(_read, comm.read)
        try:
            await handle(comm, extra)
        except Exception as error:
            await reports.die(worker, f"It could not follow the scheduler: {reports.words(error)}")
        finally:
            watching.cancel()

    worker.stream_handlers["compute-task"] = compute_if_readable
    worker.handle_stream = handle_stream  # type: ignore[method-assign]


async def _read(read: Any) -> Any:
    token = _in_stream.set(True)
    try:
        return await read()
    finally:
        _in_stream.reset(token)


def _refuse(worker: Worker, key: Any, error: BaseException) -> None:
    traceback.print_exception(error)
    message = {"key": key, "error": reports.words(error)}
    worker.log_event(reports.UNREADABLE, message)


async def _outlast_stalls(comm: Any) -> None:
    """A stopped driver reads nothing, and Dask's timeout would hang up once the buffers are full.

    So that timeout applies only while the driver's host, too, leaves our packets unanswered.
    """
    with contextlib.suppress(AttributeError, OSError):  # it has closed, or is not TCP on Linux
        connection, option = comm.stream.socket, (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
        usual = connection.getsockopt(*option)
        while True:
            *_, retransmits, probes = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
            connection.setsockopt(*option, usual if retransmits or probes > 1 else 0)
            await asyncio.sleep(2)
