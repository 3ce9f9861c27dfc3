"""A child process that lends its bare DRMAA session to ``get_session()``."""

import contextlib
import os
from types import SimpleNamespace
from typing import Any

from ..errors import BatchSystemError
from . import wire
from .keeper import restore_environment
from .libdrmaa import connect


def main() -> None:
    restore_environment()
    session = None
    with contextlib.suppress(EOFError, OSError), open(0, "wb", buffering=0) as driver:
        while True:
            name, arguments = wire.receive(0)
            try:
                session = session or connect()[1]
                reply = _perform(session, name, arguments)
            except BatchSystemError as error:
                reply = error
            except Exception as error:  # the driver cannot import the drmaa package's classes
                reply = BatchSystemError(f"{type(error).__name__}: {error}")
            driver.write(wire.encode(reply))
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
