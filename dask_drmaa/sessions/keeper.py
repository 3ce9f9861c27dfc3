"""The keeper: a child process that holds a cluster's session, and cleans up after its driver.

The main thread only reads requests and watches the driver. A second thread does all work with
the session, because that can block for ever.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import select
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

from ..dialects import Site
from ..errors import BatchSystemError, SubmissionError, UnreachableError
from ..jobs import Report, State, split_id
from . import wire
from .base import Session, Submission
from .htcondor import HTCondorSession
from .libdrmaa import DrmaaSession
from .local import LocalSession
from .slurm import SlurmSession

#: After this long without a driver, a session that is still busy is taken to be stuck.
_STUCK_SECONDS = 4
_GIVE_UP_SECONDS = 3600


class Keeper:
    """A session, and a record of the jobs that it must not leave behind."""

    def __init__(self, orders: wire.Orders) -> None:
        self.orders = orders

    @cached_property
    def session(self) -> Session:
        if self.orders.backend == "drmaa":
            return DrmaaSession(self.orders.dialect)
        if self.orders.backend == "htcondor":
            return HTCondorSession(self.orders.secrets[0])
        return SlurmSession() if self.orders.backend == "slurm" else LocalSession()

    def site(self) -> Site:
        return self.session.site

    def submit(self, submission: Submission) -> list[str]:
        self.orders.in_doubt.append(submission)
        try:
            job_ids = self.session.submit(submission)
        except SubmissionError:
            self.orders.in_doubt.remove(submission)
            raise
        self.orders.live.update(job_ids)
        self.orders.in_doubt.remove(submission)
        return job_ids

    def find(self, submission: Submission) -> list[str] | None:
        job_ids = self.session.find(submission)
        if job_ids == []:
            # A controller that has just thawed may answer us before it reads the submission.
            time.sleep(2)
            job_ids = self.session.find(submission)
        self.orders.live.update(job_ids or ())
        self.orders.in_doubt = [other for other in self.orders.in_doubt if other != submission]
        return job_ids

    def states(self, job_ids: Sequence[str]) -> dict[str, Report]:
        reports = self.session.states(job_ids)
        self.orders.live -= {id for id, report in reports.items() if report.state is State.ENDED}
        return reports

    def terminate(self, job_ids: Sequence[str]) -> None:
        rest = self.orders.live.difference(job_ids)
        whole = {split_id(id)[0] for id in job_ids} - {split_id(id)[0] for id in rest}
        self.session.terminate(job_ids, whole)
        self.orders.live = rest

    def answer(self, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            reply = getattr(self, method)(*arguments)
        except BatchSystemError as error:
            reply = error
        except Exception as error:  # the driver waits for an answer, whatever has happened
            reply = UnreachableError(f"The session failed to {method}: {error!r}")
        with contextlib.suppress(OSError), open(0, "wb", closefd=False) as driver:
            driver.write(wire.encode(reply))

    def sweep(self) -> None:
        """End every job, however long the batch system takes to answer."""
        pause = 0.5
        while self.orders.live or self.orders.in_doubt:
            try:
                if self.orders.live:
                    self.terminate(list(self.orders.live))
                for submission in list(self.orders.in_doubt):
                    self.find(submission)
            except BatchSystemError:
                time.sleep(pause)
                pause = min(2 * pause, 30)
        if "session" in vars(self):
            self.session.close()


def main() -> NoReturn:
    """Standard input is the socket to the driver, whose process id is the first argument."""
    driver = int(sys.argv[1])
    # A signal to all of a job or a login must leave us time to clean up. Unlike SIG_IGN, a
    # handler is not passed on to local jobs.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    keeper = Keeper(wire.receive(0))
    tunables = restore_environment()
    thread = concurrent.futures.ThreadPoolExecutor(1)

    # A process that the driver forked may hold the socket open, so the end of it is not enough.
    with contextlib.suppress(EOFError):
        while os.getppid() == driver:
            if select.select([0], [], [], 0.25)[0]:
                thread.submit(keeper.answer, *wire.receive(0))

    swept = thread.submit(keeper.sweep)
    wire.remove(keeper.orders.secrets)
    concurrent.futures.wait([swept], _STUCK_SECONDS if driver else _GIVE_UP_SECONDS)
    if driver and (keeper.orders.live or keeper.orders.in_doubt):
        _start_afresh(keeper.orders, tunables)
    os._exit(0)


def restore_environment() -> str:
    """Take back what the driver set for our loader alone, since Slurm's jobs would inherit it."""
    tunables = os.environ.pop("GLIBC_TUNABLES", "")
    if users := tunables.partition(":")[2]:
        os.environ["GLIBC_TUNABLES"] = users
    return tunables


def _start_afresh(orders: wire.Orders, tunables: str) -> NoReturn:
    """Become a keeper with a new session and no driver."""
    with tempfile.TemporaryFile() as file:
        file.write(wire.encode(orders))
        file.seek(0)
        os.dup2(file.fileno(), 0)
    command = [sys.executable, *sys.orig_argv[1:-1], "0"]
    os.execve(sys.executable, command, {**os.environ, "GLIBC_TUNABLES": tunables})
