"""``get_session()``: a bare DRMAA session, for programs that run jobs of their own."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from ...errors import BatchSystemError, UnreachableError
from ..sessions.libdrmaa import connect
from .environment import child_environment, restore_environment
from .process import Process

_METHODS = ("control", "jobStatus", "runBulkJobs", "runJob", "synchronize", "wait")
_VALUES = ("contact", "drmaaImplementation", "drmsInfo", "version")


class JobTemplate(SimpleNamespace):
    """Plain attributes, from which a DRMAA template is made at each submission."""

    HOME_DIRECTORY = "$drmaa_hd_ph$"
    WORKING_DIRECTORY = "$drmaa_wd_ph$"
    PARAMETRIC_INDEX = "$drmaa_incr_ph$"

    def __enter__(self) -> JobTemplate:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class Session:
    """Stands in for ``drmaa.Session``, whose library some Pythons cannot load themselves."""

    TIMEOUT_WAIT_FOREVER = -1
    TIMEOUT_NO_WAIT = 0
    JOB_IDS_SESSION_ANY = b"DRMAA_JOB_IDS_SESSION_ANY"
    JOB_IDS_SESSION_ALL = b"DRMAA_JOB_IDS_SESSION_ALL"

    def __init__(self) -> None:
        self._process = Process("raw", child_environment(os.environ))
        self._pid = os.getpid()
        atexit.register(self.exit)
        try:
            self._call("drmsInfo", None)
        except BatchSystemError:
            self.exit()
            raise

    def __getattr__(self, name: str) -> Any:
        if name in _VALUES:
            return self._call(name, None)
        if name in _METHODS:
            return lambda *arguments: self._call(name, arguments)
        raise AttributeError(f"The session has no attribute {name!r}.")

    def createJobTemplate(self) -> JobTemplate:
        return JobTemplate()

    def deleteJobTemplate(self, template: JobTemplate) -> None:
        """There is nothing to free."""

    def exit(self) -> None:
        """End the session, and every job that it has submitted."""
        atexit.unregister(self.exit)
        if os.getpid() == self._pid:
            _session_of.cache_clear()
            self._process.hang_up()
            self._process.wait(10)

    def _call(self, name: str, arguments: tuple[Any, ...] | None) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError("This session is the parent process's. Call get_session() again.")
        if arguments and isinstance(arguments[0], JobTemplate):
            arguments = (vars(arguments[0]), *arguments[1:])
        try:
            reply = self._process.main.ask((name, arguments)).result()
        except (EOFError, OSError):
            _session_of.cache_clear()
            raise UnreachableError("The session has ended. Call get_session() again.") from None
        if isinstance(reply, BatchSystemError):
            raise reply
        return reply


@functools.cache
def _session_of(_pid: int) -> Session:
    return Session()


def get_session() -> Session:
    """This process's bare DRMAA session. It is apart from those of clusters."""
    return _session_of(os.getpid())


def main() -> None:
    """The child process, which holds the real session."""
    restore_environment()
    session = None
    with contextlib.suppress(EOFError, OSError), Connection(os.dup(0)) as driver:
        while True:
            name, arguments = driver.recv()
            try:
                session = session or connect()[1]
                reply = _perform(session, name, arguments)
            except BatchSystemError as error:
                reply = error
            except Exception as error:  # the driver cannot import the drmaa package's classes
                reply = BatchSystemError(f"{type(error).__name__}: {error}")
            driver.send(reply)
    if session:
        with contextlib.suppress(Exception):  # some libraries raise for jobs that have ended
            session.control(session.JOB_IDS_SESSION_ALL, "terminate")
        session.exit()
    os._exit(0)


def _perform(session: Any, name: str, arguments: tuple[Any, ...] | None) -> Any:
    if arguments is None:
        result = getattr(session, name)
    elif name in ("runJob", "runBulkJobs"):
        with session.createJobTemplate() as template:
            for attribute, value in arguments[0].items():
                setattr(template, attribute, value)
            result = getattr(session, name)(template, *arguments[1:])
    else:
        result = getattr(session, name)(*arguments)
    return SimpleNamespace(**result._asdict()) if hasattr(result, "_asdict") else result
