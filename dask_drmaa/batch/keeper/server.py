"""The keeper: a child process that holds a cluster's session, and cleans up after its driver.

The main thread only reads requests and watches the driver. A second thread does all work with
the session, because that can block for ever.
"""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from ...errors import BatchSystemError, SubmissionError, UnreachableError
from ..jobs import Report, State, split_id
from ..requests import Site, Submission
from ..sessions.base import Session
from ..sessions.htcondor import HTCondorSession
from ..sessions.libdrmaa import DrmaaSession
from ..sessions.local import LocalSession
from ..sessions.slurm import SlurmSession
from .environment import restore_environment
from .ledger import Ledger

#: After this long without a driver, a session that is still busy is taken to be stuck.
_STUCK_SECONDS = 4
_GIVE_UP_SECONDS = 3600


class Keeper:
    """A session, and a record of the jobs that it must not leave behind."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    @cached_property
    def session(self) -> Session:
        if self.ledger.backend == "drmaa":
            return DrmaaSession(self.ledger.dialect)
        if self.ledger.backend == "htcondor":
            return HTCondorSession(self.ledger.private_folder)
        return SlurmSession() if self.ledger.backend == "slurm" else LocalSession()

    def site(self) -> Site:
        return self.session.site

    def add_key_file(self, path: Path, content: bytes) -> None:
        self.ledger.key_files[path] = content

    def submit(self, submission: Submission) -> list[str]:
        self.ledger.unconfirmed = submission
        try:
            job_ids = self.session.submit(submission)
        except SubmissionError:
            self.ledger.unconfirmed = None
            raise
        self.ledger.live.update(job_ids)
        self.ledger.unconfirmed = None
        return job_ids

    def find(self, submission: Submission) -> list[str] | None:
        job_ids = self.session.find(submission)
        if job_ids == []:
            # After a stall, the batch system may answer this before it handles the submission.
            time.sleep(2)
            job_ids = self.session.find(submission)
        self.ledger.live.update(job_ids or ())
        self.ledger.unconfirmed = None
        return job_ids

    def states(self, job_ids: Sequence[str]) -> list[Report | None]:
        """In the order of ``job_ids``, so that the driver need not read those again."""
        reports = self.session.states(job_ids)
        self.ledger.live -= {id for id, report in reports.items() if report.state is State.ENDED}
        return [reports.get(job_id) for job_id in job_ids]

    def terminate(self, job_ids: Sequence[str]) -> None:
        rest = self.ledger.live.difference(job_ids)
        whole = {split_id(id)[0] for id in job_ids} - {split_id(id)[0] for id in rest}
        self.session.terminate(job_ids, whole)
        self.ledger.live = rest

    def serve(self, requests: queue.SimpleQueue[Any], driver: Connection[Any, Any]) -> None:
        """Answer requests until None comes, and then clean up."""
        for method, arguments in iter(requests.get, None):
            with contextlib.suppress(OSError):  # the driver has gone
                driver.send(self._answer(method, arguments))
        self.sweep()

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> object:
        try:
            return getattr(self, method)(*arguments)
        except BatchSystemError as error:
            return error
        except Exception as error:  # the driver waits for an answer, whatever has happened
            return UnreachableError(f"The session failed to {method}: {error!r}")

    def sweep(self) -> None:
        """End every job, however long the batch system takes to answer."""
        pause = 0.5
        while self.ledger.has_jobs:
            try:
                if self.ledger.live:
                    self.terminate(list(self.ledger.live))
                if self.ledger.unconfirmed:
                    self.find(self.ledger.unconfirmed)
            except BatchSystemError:
                time.sleep(pause)
                pause = min(2 * pause, 30)
        if "session" in vars(self):
            self.session.close()


def main() -> NoReturn:
    """Standard input is the socket to the driver, whose process id is the first argument."""
    driver_pid = int(sys.argv[1])
    driver: Connection[Any, Any] = Connection(0)
    # A signal to all of a job or a login must leave us time to clean up. Unlike SIG_IGN, a
    # handler is not passed on to local jobs.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    keeper = Keeper(driver.recv())
    tunables = restore_environment()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    thread = threading.Thread(target=keeper.serve, args=[requests, driver])
    thread.start()

    # A process that the driver forked may hold the socket open, so the end of it is not enough.
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == driver_pid:
            if driver.poll(0.25):
                requests.put(driver.recv())

    requests.put(None)
    keeper.ledger.remove_files()
    thread.join(_STUCK_SECONDS if driver_pid else _GIVE_UP_SECONDS)
    if driver_pid and keeper.ledger.has_jobs:
        _start_afresh(keeper.ledger, tunables)
    os._exit(0)


def _start_afresh(ledger: Ledger, tunables: str) -> NoReturn:
    """Become a keeper with a new session and no driver."""
    with tempfile.TemporaryFile() as file:
        Connection(os.dup(file.fileno())).send(ledger)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    command = [sys.executable, *sys.orig_argv[1:-1], "0"]
    os.execve(sys.executable, command, {**os.environ, "GLIBC_TUNABLES": tunables})
