"""``get_session()``: a bare DRMAA session, for programs that run jobs of their own."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import subprocess
import threading
from types import SimpleNamespace
from typing import Any

from .errors import BatchSystemError, UnreachableError
from .sessions import wire
from .sessions.link import Process, keeper_environment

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
        self._process = Process(keeper_environment(os.environ), module="raw")
        self._lock = threading.Lock()
        self._unanswered = 0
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
        get_session.cache_clear()
        self._process.release()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.popen.wait(10)

    def _call(self, name: str, arguments: tuple[Any, ...] | None) -> Any:
        if arguments and isinstance(arguments[0], JobTemplate):
            arguments = (vars(arguments[0]), *arguments[1:])
        with self._lock:
            try:
                self._process.socket.sendall(wire.encode((name, arguments)))
                self._unanswered += 1
                while self._unanswered:  # Ctrl-C may have left an earlier answer unread
                    reply = wire.receive(self._process.socket.fileno())
                    self._unanswered -= 1
            except (EOFError, OSError):
                get_session.cache_clear()
                raise UnreachableError("The session has ended. Call get_session() again.") from None
        if isinstance(reply, BatchSystemError):
            raise reply
        return reply


@functools.cache
def get_session() -> Session:
    """This process's bare DRMAA session. It is apart from those of clusters."""
    return Session()
