"""The keeper: a child process that holds a cluster's session, and cleans up after its driver.

The main thread only reads requests and watches the driver, because any work with the session can
block for ever. One more thread submits, and another does the rest.
"""

from __future__ import annotations

import contextlib
import math
import os
import queue
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from ...errors import BatchSystemError, SubmissionError, UnreachableError
from ..htcondor.session import HTCondorSession
from ..jobs import Report, State, split_id
from ..libdrmaa import DrmaaSession
from ..local import AllocationSession, LocalSession
from ..lsf.session import LSFSession
from ..pbs.session import PBSSession
from ..requests import Site, Submission
from ..session import Session
from ..slurm.session import SlurmSession
from .environment import restore_environment
from .ledger import LATE_ARRIVAL_SECONDS, Ledger

#: Once the driver has gone, a session that gives no listing for this long is taken to be paused.
_STUCK_SECONDS = 4
_GIVE_UP_SECONDS = 3600
#: Listings in a row that must show none of the cluster's jobs.
_CLEAN_LISTINGS = 3


class Keeper:
    """A session, and a record of the jobs that it must not leave behind."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.swept = False
        self._session: Session | None = None
        self._listed_at = -math.inf
        self._opening = threading.Lock()
        #: No longer ``live``, but not yet seen gone.
        self._cancelled: set[str] = set()
        #: By the marks of each unanswered submission: until when its jobs may yet appear. Those of
        #: an earlier keeper's are not known.
        self._unanswered: dict[tuple[str, ...], float] = {}
        if ledger.expects_jobs:
            self._unanswered[()] = time.monotonic() + LATE_ARRIVAL_SECONDS

    @property
    def _expects_jobs(self) -> bool:
        return time.monotonic() < max(self._unanswered.copy().values(), default=0)

    @property
    def session(self) -> Session:
        with self._opening:
            self._session = self._session or _open(self.ledger)
            return self._session

    # Requests

    def site(self) -> Site:
        return self.session.site

    def add_key_file(self, path: Path, content: bytes) -> None:
        self.ledger.key_files[path] = content

    def submit(self, submission: Submission) -> list[str]:
        self.ledger.tag.job_names.add(submission.template["jobName"])
        try:
            os.getcwd()
        except FileNotFoundError:  # batch systems then refuse any submission
            os.chdir("/")
        marks = submission.tag, submission.script
        self._unanswered[marks] = math.inf
        try:
            self.ledger.live.update(job_ids := self.session.submit(submission))
        except BaseException as error:
            answered = isinstance(error, SubmissionError) and not error.may_have_arrived
            self._unanswered[marks] = time.monotonic() + LATE_ARRIVAL_SECONDS * (not answered)
            raise
        self._unanswered.pop(marks)
        return job_ids

    def poll(self, job_ids: Sequence[str]) -> tuple[list[Report | None], dict[str, list[str]]]:
        """Reports in the order of ``job_ids``, and the cluster's other live jobs by their mark."""
        reports, marks = self.session.poll(job_ids, self.ledger.tag)
        self._listed_at = time.monotonic()
        ended = {id for id, report in reports.items() if report.state is State.ENDED}
        self.ledger.live -= ended
        self._cancelled.intersection_update(id for id in job_ids if id not in ended)
        asked = [reports.pop(job_id, None) for job_id in job_ids]
        orphans: dict[str, list[str]] = {}
        for job_id in [job_id for job_id, report in reports.items() if report.alive]:
            orphans.setdefault(marks.get(split_id(job_id)[0], ""), []).append(job_id)
            self.ledger.live.add(job_id)
        for sought, until in self._unanswered.copy().items():
            found = orphans.keys() & sought if sought else orphans
            if until < time.monotonic() or (found and until < math.inf):
                self._unanswered.pop(sought, None)
        return asked, orphans

    def terminate(self, job_ids: Sequence[str]) -> None:
        rest = self.ledger.live.difference(job_ids)
        whole = {split_id(id)[0] for id in job_ids} - {split_id(id)[0] for id in rest}
        self.session.terminate(job_ids, whole)
        self.ledger.live.difference_update(job_ids)
        if self.session.site.searchable:
            self._cancelled.update(job_ids)

    def serve(self, requests: queue.SimpleQueue[Any], driver: Connection[Any, Any]) -> None:
        """Answer requests until None comes."""
        for method, arguments in iter(requests.get, None):
            with contextlib.suppress(OSError):  # the driver has gone
                driver.send(self._answer(method, arguments))

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> object:
        try:
            return getattr(self, method)(*arguments)
        except BatchSystemError as error:
            return error
        except Exception as error:  # the driver waits for an answer, whatever has happened
            return UnreachableError(f"The session failed to {method}: {error!r}")

    # Cleaning up

    def sweep(self) -> None:
        """End all that carries the cluster's tag, however long the batch system takes."""
        clean, pause = 0, 0.02
        self.ledger.live |= self._cancelled  # once more, as listings may only have left them out
        while self.ledger.tag.job_names and clean < _CLEAN_LISTINGS:
            if self.ledger.live:
                self._answer("terminate", (list(self.ledger.live),))  # the listing will tell
            sure = not self._expects_jobs
            clean = clean + 1 if self._answer("queue_is_clean", ()) is True and sure else 0
            time.sleep(0.02 if clean else pause)
            pause = min(2 * pause, 11)
        self.swept = True
        if self._session:
            self._session.close()

    def queue_is_clean(self) -> bool:
        if self.session.site.searchable:
            job_ids = list(self._cancelled | self.ledger.live)
            listed = zip(job_ids, self.poll(job_ids)[0], strict=True)
            self.ledger.live.update(job_id for job_id, report in listed if report and report.alive)
        return not self.ledger.live

    def is_nearly_done(self) -> bool:
        """Whether only clean listings are lacking, and they keep coming, however slowly."""
        listing = time.monotonic() < self._listed_at + _STUCK_SECONDS
        return listing and not (self.ledger.live or self._expects_jobs)

    def handed_on(self) -> Ledger:
        """For a keeper that takes over."""
        live = self.ledger.live | self._cancelled
        return replace(self.ledger, live=live, expects_jobs=self._expects_jobs)


def _open(ledger: Ledger) -> Session:
    if ledger.backend == "drmaa":
        return DrmaaSession(ledger.dialect)
    if ledger.backend == "htcondor":
        return HTCondorSession(ledger.tag.private_directory)
    others = {
        "slurm": SlurmSession,
        "pbs": PBSSession,
        "lsf": LSFSession,
        "allocation": AllocationSession,
        "local": LocalSession,
    }
    return others[ledger.backend]()


def main() -> NoReturn:
    """As ``Process`` starts it. With 0 for the driver's process id, it only cleans up."""
    side, driver_pid = map(int, sys.argv[1:])
    # A copy, or a late answer would be written into the file that _start_afresh puts there.
    driver: Connection[Any, Any] = Connection(os.dup(0))
    # A signal to all of a job or a login must leave us time to clean up. Unlike SIG_IGN, a
    # handler is not passed on to local jobs.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    keeper = Keeper(driver.recv())
    tunables = restore_environment()
    if driver_pid:
        _serve(keeper, driver_pid, driver, Connection(side))
    if keeper.ledger.only_looks:
        os._exit(0)
    keeper.ledger.remove_files()
    sweeper = threading.Thread(target=keeper.sweep)
    sweeper.start()
    sweeper.join(_STUCK_SECONDS if driver_pid else _GIVE_UP_SECONDS)
    while driver_pid and sweeper.is_alive() and keeper.is_nearly_done():
        sweeper.join(0.1)
    os.killpg(0, signal.SIGTERM)  # a command that still runs could yet submit
    if driver_pid and not keeper.swept:
        _start_afresh(keeper.handed_on(), tunables)
    os._exit(0)


def _serve(keeper: Keeper, driver_pid: int, *channels: Connection[Any, Any]) -> None:
    """Give each channel a thread, until the driver has gone."""
    requests: dict[Any, queue.SimpleQueue[Any]] = {each: queue.SimpleQueue() for each in channels}
    threads = [threading.Thread(target=keeper.serve, args=[requests[it], it]) for it in channels]
    for thread in threads:
        thread.start()
    # A process that the driver forked may hold the socket open, so the end of it is not enough.
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == driver_pid:
            ready = wait(channels, 0.25)
            for channel in [each for each in channels if each in ready]:
                requests[channel].put(channel.recv())
    for each in requests.values():
        each.put(None)
    threads[0].join(1)  # a submission need not be waited for


def _start_afresh(ledger: Ledger, tunables: str) -> NoReturn:
    """Become a keeper with a new session and no driver."""
    with tempfile.TemporaryFile() as file:
        Connection(os.dup(file.fileno())).send(ledger)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    command = [sys.executable, *sys.orig_argv[1:-1], "0"]
    os.execve(sys.executable, command, {**os.environ, "GLIBC_TUNABLES": tunables})
