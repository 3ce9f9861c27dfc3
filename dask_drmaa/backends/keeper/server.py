"""The keeper: a child process that holds a cluster's session, and cleans up after its driver.

The main thread only reads requests and watches the driver, because any work with the session can
block for ever. One more thread submits, one cancels, and one does the rest.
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
from collections.abc import Collection, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from ...errors import BatchSystemError, SubmissionError, UnreachableError
from ...utils.backoff import Backoff
from .. import commands, registry
from ..jobs import Report, State
from ..libdrmaa import DrmaaSession
from ..requests import Site, Submission
from ..session import Session
from .ledger import LATE_ARRIVAL_SECONDS, Ledger

#: Once the driver has gone, a session that answers no poll for this long is taken to be stuck.
_STUCK_SECONDS = 4
#: How long the user's cancel command may take, before the usual one is run instead.
_OWN_COMMAND_SECONDS = 20
_GIVE_UP_SECONDS = 3600
#: The polls in a row that must show none of the cluster's jobs before the keeper exits.
_CLEAN_POLLS = 3


class Keeper:
    """A session, and a record of the jobs that it must not leave behind."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.swept = False
        self._session: Session | None = None
        self._polled_at = -math.inf
        self._opening = threading.Lock()
        #: Jobs that were cancelled and taken out of ``live``, but have not been seen gone.
        self._cancelled: set[str] = set()
        #: The jobs that the latest poll has shown in the queue, including those that are ending.
        self._listed: list[str] = []
        #: By the tag and script of each unanswered submission: until when its jobs may appear.
        #: The key () stands for the submissions of an earlier keeper, whose tags are not known.
        self._unanswered: dict[tuple[str, ...], float] = {}
        if ledger.expects_jobs:
            self._unanswered[()] = time.monotonic() + LATE_ARRIVAL_SECONDS

    @property
    def _expects_jobs(self) -> bool:
        return time.monotonic() < max(self._unanswered.copy().values(), default=0)

    @property
    def session(self) -> Session:
        """The session, which is opened at first use."""
        with self._opening:
            self._session = self._session or _open(self.ledger)
            return self._session

    # What the driver calls

    def site(self) -> Site:
        return self.session.site

    def add_key_file(self, path: Path, content: bytes) -> None:
        self.ledger.key_files[path] = content

    def use_cancel_command(self, command: tuple[str, ...]) -> None:
        self.ledger.cancel_command = command

    def submit(self, submission: Submission) -> list[str]:
        """Submit jobs and return their ids. Without an answer, note that jobs may still appear."""
        self.ledger.tag.job_names.add(submission.template["jobName"])
        try:
            os.getcwd()
        except FileNotFoundError:  # batch systems then refuse any submission
            os.chdir("/")
        session, key = self.session, (submission.tag, submission.script)
        self._unanswered[key] = math.inf
        try:
            self.ledger.live.update(job_ids := session.submit(submission))
        except BaseException as error:
            answered = isinstance(error, SubmissionError) and not error.may_have_arrived
            self._unanswered[key] = time.monotonic() + (0 if answered else LATE_ARRIVAL_SECONDS)
            raise
        self._unanswered.pop(key)
        return job_ids

    def poll(self, job_ids: Sequence[str]) -> tuple[list[Report | None], dict[str, list[str]]]:
        """Return reports in the order of ``job_ids``, and the cluster's orphaned jobs by tag."""
        cancelled = self._cancelled.copy()  # more may follow while the poll is under way
        reports, tags = self.session.poll(job_ids, self.ledger.tag)
        self._polled_at = time.monotonic()
        ended = {id for id, report in reports.items() if report.state is State.ENDED}
        self.ledger.live -= ended
        self._cancelled -= ended | cancelled.difference(job_ids)
        self._listed = [job_id for job_id in reports if job_id not in ended]
        asked = [reports.pop(job_id, None) for job_id in job_ids]
        orphans: dict[str, list[str]] = {}
        for job_id in [job_id for job_id, report in reports.items() if report.alive]:
            array = self.session.id_format.parse(job_id).array
            orphans.setdefault(tags.get(array, ""), []).append(job_id)
            self.ledger.live.add(job_id)
        for sought, until in self._unanswered.copy().items():
            found = orphans.keys() & sought if sought else orphans
            if until < time.monotonic() or (found and until < math.inf):
                self._unanswered.pop(sought, None)
        return asked, orphans

    def still_listed(self, ask_anyway: bool = False) -> list[str]:
        """Return the cluster's jobs that are in the queue, even if they are being ended.

        Without ``ask_anyway``, this costs no request if the latest poll has shown none.
        """
        if not self.session.site.searchable:
            return []
        if self._listed or ask_anyway:
            self.poll(list(self._cancelled.union(self._listed)))
        return self._listed

    def terminate(self, job_ids: Sequence[str], frozen: Collection[str] = ()) -> str:
        """Cancel jobs, and return a warning if the user's own cancel command has failed.

        The ``frozen`` ones are killed, since a cancellation would let their tasks run again. Jobs
        that outlive a kill or the user's command get the usual cancellation at the next call.
        """
        session, warning = self.session.commands, ""
        usual = list(job_ids)
        if session and session.kill_command and (first := set(frozen) - self._cancelled):
            with contextlib.suppress(UnreachableError):
                session.kill(list(first))
                usual = [job_id for job_id in usual if job_id not in first]
        arrays = self.session.id_format.arrays
        whole_arrays = arrays(usual) - arrays(self.ledger.live.difference(usual))
        if usual and session and (command := self.ledger.cancel_command):
            try:
                with commands.within(_OWN_COMMAND_SECONDS):
                    session.terminate(usual, whole_arrays, command)
                usual = [job_id for job_id in usual if job_id in self._cancelled]
            except UnreachableError as error:
                warning = f"{error} The jobs were cancelled without your cancel command."
        if usual:
            self.session.terminate(usual, whole_arrays)
        self.ledger.live.difference_update(job_ids)
        if self.session.site.searchable:
            self._cancelled.update(job_ids)
        return warning

    def serve(self, requests: queue.SimpleQueue[Any], driver: Connection[Any, Any]) -> None:
        """Answer requests until None comes."""
        for method, arguments, seconds in iter(requests.get, None):
            commands.deadline.set(time.monotonic() + seconds)
            with contextlib.suppress(OSError):  # the driver has gone
                driver.send(self._answer(method, arguments))

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> object:
        try:
            return getattr(self, method)(*arguments)
        except (BatchSystemError, commands.CommandTimeoutError) as error:
            return error
        except Exception as error:  # the driver waits for an answer, whatever has happened
            return UnreachableError(f"The session failed to {method}: {error!r}")

    # Cleaning up

    def sweep(self) -> None:
        """Cancel every job with the cluster's tag, however long the batch system takes."""
        clean, backoff = 0, Backoff(0.02, factor=2)
        self.ledger.live |= self._cancelled  # cancel them again: polls may merely have missed them
        while self.ledger.tag.job_names and clean < _CLEAN_POLLS:
            if self.ledger.live:
                self._answer("terminate", (list(self.ledger.live),))  # the poll shows any failure
            sure = not self._expects_jobs
            clean = clean + 1 if self._answer("queue_is_clean", ()) is True and sure else 0
            pause = backoff.next_pause()
            time.sleep(backoff.shortest if clean else pause)
        self.swept = True
        if self._session:
            self._session.close()

    def queue_is_clean(self) -> bool:
        """Poll, and return whether none of the cluster's jobs is alive."""
        if self.session.site.searchable:
            job_ids = list(self._cancelled | self.ledger.live)
            listed = zip(job_ids, self.poll(job_ids)[0], strict=True)
            self.ledger.live.update(job_id for job_id, report in listed if report and report.alive)
        return not self.ledger.live

    def is_nearly_done(self) -> bool:
        """Return whether the sweep lacks only its last clean polls, which keep coming."""
        answering = time.monotonic() < self._polled_at + _STUCK_SECONDS
        return answering and not (self.ledger.live or self._expects_jobs)

    def ledger_for_successor(self) -> Ledger:
        """Return the ledger for a keeper that takes over from this one."""
        live = self.ledger.live | self._cancelled
        return replace(self.ledger, live=live, expects_jobs=self._expects_jobs)


def _open(ledger: Ledger) -> Session:
    if ledger.backend == "drmaa":
        return DrmaaSession(ledger.dialect, needs_commands=ledger.is_searchable)
    if not (session := registry.find(ledger.backend).session):
        raise BatchSystemError(
            f'{ledger.backend} is reached through libdrmaa: use backend="drmaa".'
        )
    return session()


def main() -> NoReturn:
    """Serve the driver until it goes, then clean up. See ``client.Process`` for the arguments.

    With 0 for the driver's process id, only clean up.
    """
    *descriptors, driver_pid = map(int, sys.argv[1:])
    # A copy, or a late answer would be written into the file that _start_afresh puts there.
    driver: Connection[Any, Any] = Connection(os.dup(0))
    # A signal to all of a job or a login must leave us time to clean up. Unlike SIG_IGN, a
    # handler is not passed on to local jobs.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    keeper = Keeper(driver.recv())
    # The client's entry in this variable is for our own start. Jobs must not inherit it.
    tunables = os.environ.pop("GLIBC_TUNABLES", "")
    if user_tunables := tunables.partition(":")[2]:
        os.environ["GLIBC_TUNABLES"] = user_tunables
    if driver_pid:
        _serve(keeper, driver_pid, driver, *map(Connection, descriptors))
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
        _start_afresh(keeper.ledger_for_successor(), tunables)
    os._exit(0)


def _serve(keeper: Keeper, driver_pid: int, *channels: Connection[Any, Any]) -> None:
    """Answer the requests of each channel in a thread of its own, until the driver has gone."""
    requests: dict[Any, queue.SimpleQueue[Any]] = {end: queue.SimpleQueue() for end in channels}
    threads = [threading.Thread(target=keeper.serve, args=[requests[end], end]) for end in channels]
    for thread in threads:
        thread.start()
    # A process that the driver forked may hold the socket open, so EOF may never come.
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == driver_pid:
            ready = wait(channels, 0.25)
            for channel in filter(ready.__contains__, channels):
                requests[channel].put(channel.recv())
    for pending in requests.values():
        pending.put(None)
    deadline = time.monotonic() + 1
    for thread in threads[:-1]:  # the last one submits, and need not be waited for
        thread.join(max(0, deadline - time.monotonic()))


def _start_afresh(ledger: Ledger, tunables: str) -> NoReturn:
    """Replace this process with a keeper that has a new session and no driver."""
    with tempfile.TemporaryFile() as file:
        Connection(os.dup(file.fileno())).send(ledger)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    command = [sys.executable, *sys.orig_argv[1:-1], "0"]
    os.execve(sys.executable, command, {**os.environ, "GLIBC_TUNABLES": tunables})
