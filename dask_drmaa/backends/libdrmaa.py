"""Submit, poll and cancel jobs through a libdrmaa session.

DRMAA can ask about only one job at a time, and cannot search the queue. So where the batch
system's commands are at hand they do those two things, and the library does the rest.
"""

import contextlib
import functools
import itertools
import os
import re
import shutil
import signal
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..errors import BatchSystemError, SubmissionError, UnreachableError
from . import registry
from .commands import check_output
from .jobs import VANISHED, PollResult, Reason, Report, State, unknown_state
from .libdrmaa_loader import load
from .requests import ClusterTag, Site, Submission
from .session import CommandSession, Session
from .system import Library

#: The most jobs to ask about or cancel in one call, where each takes a request of its own.
_ONE_BY_ONE = 5
#: Polls are this far apart when nothing happens. Such a poll asks about only one job.
_QUIET_SECONDS = 10
_STATES = {"queued_active": State.QUEUED, "running": State.RUNNING}


@functools.cache
def connect() -> tuple[Any, Any, str]:
    """Return the ``drmaa`` package, its one session, and what that calls the batch system.

    A process can initialize only once, even if its first ``DrmaaSession`` fails after that.
    """
    drmaa = load()
    session = drmaa.Session()
    try:
        session.initialize()
    except drmaa.errors.DrmaaException as error:
        raise UnreachableError(
            f"libdrmaa cannot reach the batch system ({str(error).strip()}). Check that this is a "
            "submit host with the site's settings loaded: does qstat, squeue or bjobs work here?"
        ) from None
    return drmaa, session, session.drmsInfo


class DrmaaSession(Session):
    """Submits through libdrmaa, and polls through the system's commands where it can."""

    def __init__(self, dialect: str | None, needs_commands: bool = False) -> None:
        """With ``needs_commands``, raise rather than go on without the commands."""
        named = registry.find(dialect) if dialect else None  # a plug-in may know where to look
        drmaa, self._session, drms_info = connect()
        self._errors = drmaa.errors
        path = drmaa.wrappers.libpath
        system = named or registry.recognise(drms_info)
        self.dialect_class, self._quirks = system.dialect, system.library or Library()
        self._quirks.check()
        self.site = Site("drmaa", system.name, drms_info, path)
        self._commands: CommandSession | None = None
        if self._quirks.commands and shutil.which(self._quirks.command):
            os.environ.update(self._quirks.environment)
            self._borrow(self._quirks.commands, needs_commands)
        #: The same commands, if they can also list and cancel jobs.
        self._lister = self._commands if self.site.searchable else None
        #: Held during calls to the library, where a blocked submission would hold up all others.
        self._library = threading.Lock()
        #: How jobs ended, which a library reports only once.
        self._endings: dict[str, Report] = {}
        #: Jobs that we expect to be gone, because we cancelled them or have missed them once.
        self._missed: set[str] = set()
        #: By job id: the turn in which the job was last asked about.
        self._asked: dict[str, int] = {}
        self._asked_at = time.monotonic()
        self._turns = itertools.count(1)

    @property
    def commands(self) -> CommandSession | None:
        return self._commands

    def _borrow(self, commands: type[CommandSession], is_needed: bool) -> None:
        """Open a session of the system's commands, and adopt what it finds out about the site."""
        system, path = self.site.system, self.site.library
        try:
            self._commands = commands()
        except UnreachableError as error:  # the commands may be too old, or another system's
            if is_needed:
                raise
            self.site = replace(self.site, warning=f"libdrmaa works without the commands. {error}")
        else:
            self.site = replace(self._commands.site, backend="drmaa", system=system, library=path)

    @contextlib.contextmanager
    def _library_if_free(self) -> Iterator[bool]:
        """Lock the library unless a submission holds it, and yield whether that succeeded.

        Without commands to list the queue, it is worth waiting a moment for the submission.
        """
        free = self._library.acquire(timeout=0 if self._lister else 1)
        try:
            yield free
        finally:
            if free:
                self._library.release()

    # Submitting

    def submit(self, submission: Submission) -> list[str]:
        if submission.command:
            if not self._lister:
                raise SubmissionError(
                    "A submit command of your own works only where the batch system's commands "
                    f"can list the jobs. {self.site.warning}"
                )
            return self._lister.submit(submission)
        attributes = submission.attributes
        if self._lister:
            tag = self._lister.tag_option(submission)
            attributes["nativeSpecification"] = f"{tag} {attributes['nativeSpecification']}"
        try:
            with self._library, self._session.createJobTemplate() as template:
                for name, value in attributes.items():
                    setattr(template, name, value)
                if not submission.is_array:
                    return [self._session.runJob(template)]
                job_ids = list(self._session.runBulkJobs(template, 1, submission.count, 1))
        except self._errors.DrmaaException as error:
            raise self._refusal(error, submission) from None
        if self._lister:
            self._lister.submitted(job_ids, submission)
        return job_ids

    def _refusal(self, error: Exception, submission: Submission) -> BatchSystemError:
        """Translate the library's exception into a refusal, or into the lack of an answer."""
        commands, errors = self._commands, self._errors
        silent = isinstance(error, errors.DrmCommunicationException)
        said = commands.why_refused(submission) if commands and not silent else ""
        words = "\n".join([str(error).partition(": ")[2], said])
        vague = not said and (silent or isinstance(error, errors.InternalException))
        if vague and not self.dialect.refusal(words).retryable:
            return UnreachableError(f"libdrmaa could not submit: {error}")
        refusal = (commands or self.dialect).refusal(words)
        refusal.retryable |= isinstance(error, errors.TryLaterException)
        return refusal

    # Polling

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        self._missed.intersection_update(job_ids)
        self._endings = {id: self._endings[id] for id in self._endings.keys() & job_ids}
        if self._lister is None:
            with self._library_if_free() as free:
                reports = self._states_one_by_one(job_ids) if free else {}
            return PollResult(reports, {})
        result = self._lister.poll(job_ids, tag)
        if not self._lister.reports_endings:
            self._add_endings(result.reports, job_ids)
        return result

    def _add_endings(self, reports: dict[str, Report], job_ids: Sequence[str]) -> None:
        """Add to ``reports`` how the library says that jobs ended which have left the queue."""
        absent = [job_id for job_id in job_ids if job_id not in reports]
        endings = self._endings
        with self._library_if_free() as free:
            if free:
                # Waiting for any job would not tell the id of one that was cancelled in the queue.
                for job_id in set(absent).difference(self._missed, endings):
                    with contextlib.suppress(self._errors.DrmaaException):
                        if ending := self._reap(job_id):
                            endings[job_id] = ending
                self._collect_endings()
        reports.update((job_id, endings[job_id]) for job_id in absent if job_id in endings)

    def _collect_endings(self) -> None:
        """Store the endings of all jobs that the library has not reported yet."""
        while True:
            try:
                info = self._session.wait(self._session.JOB_IDS_SESSION_ANY, 0)
                self._endings[info.jobId] = _ending(info)
            except self._errors.DrmaaException:
                return
            except Exception as error:
                if not _lacks_usage(error):
                    raise

    def _states_one_by_one(self, job_ids: Sequence[str]) -> dict[str, Report]:
        """Ask the library about the few jobs whose last turn was longest ago."""
        self._asked = {job_id: self._asked.get(job_id, 0) for job_id in job_ids}
        reports, before, self._asked_at = {}, self._asked_at, time.monotonic()
        count = 1 if self._asked_at > before + _QUIET_SECONDS else _ONE_BY_ONE
        for job_id in sorted(job_ids, key=self._asked.__getitem__)[:count]:
            self._asked[job_id] = next(self._turns)
            try:
                if (
                    report := self._reap(job_id)
                    or self._endings.get(job_id)
                    or self._status(job_id)
                ):
                    reports[job_id] = report
            except self._errors.DrmaaException as error:
                raise UnreachableError(f"libdrmaa could not read a status: {error}") from None
        return reports

    def _reap(self, job_id: str) -> Report | None:
        """Return how the job ended, if the library knows.

        Call this before ``_status``, which on LSF never returns for a purged job.
        """
        try:
            return _ending(self._session.wait(job_id, 0))
        except (self._errors.ExitTimeoutException, self._errors.InvalidJobException):
            return None
        except Exception as error:
            if _lacks_usage(error):
                return VANISHED
            raise

    def _status(self, job_id: str) -> Report | None:
        """Return the job's state as the library has it, or None if that is not certain yet."""
        try:
            status = self._session.jobStatus(job_id)
        except self._errors.InvalidJobException:
            status = "gone"
        if status in ("gone", "done", "failed"):
            if job_id not in self._missed:  # next time, wait may know the exit status
                self._missed.add(job_id)
                return None
            self._missed.remove(job_id)
            # A failed job that cannot be reaped is still queued, in an error state.
            faulty = Report(State.HELD, reason=Reason.NEVER_CONNECTED, detail="error state")
            return faulty if status == "failed" else Report(State.ENDED)
        if status == "undetermined":
            return unknown_state(status)
        return Report(_STATES.get(status, State.HELD))

    # Cancelling

    def terminate(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> None:
        self._missed.update(job_ids)
        if self._lister and (len(whole_arrays) > _ONE_BY_ONE or not self._quirks.cancels_any_job):
            self._lister.terminate(job_ids, whole_arrays)
            return
        with self._library_if_free() as free:
            if free:
                self._control(job_ids, whole_arrays)
            elif self._lister:
                self._lister.terminate(job_ids, whole_arrays)
            else:
                check_output(self.dialect.cancel_command, *job_ids)

    def _control(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> None:
        """Cancel jobs through the library, and through the commands where that fails or is slow."""
        arrays = {job_id: self.id_format.parse(job_id).array for job_id in job_ids}
        parts = [job_id for job_id in job_ids if arrays[job_id] not in whole_arrays]
        if self._lister and len(parts) > _ONE_BY_ONE:
            # Grid Engine's library accepts a range of tasks but ends only the first.
            self._lister.terminate(parts, ())
            parts = []
        failure = None
        for target in (*sorted(set(arrays.values()).intersection(whole_arrays)), *parts):
            try:
                self._session.control(target, "terminate")
            except self._errors.DrmaaException as error:
                # Some libraries give one error for an ended job and for a silent batch system.
                ids = [job_id for job_id in job_ids if target in (job_id, arrays[job_id])]
                unknown = isinstance(error, self._errors.InvalidJobException)
                if self._lister:
                    if not unknown:
                        self._lister.terminate(ids, ())
                elif unknown or self._error_means_ended(target, ids[0], str(error)):
                    # slurm-drmaa gives a cancelled job the status of the rest of its array.
                    self._endings.update(dict.fromkeys(ids, VANISHED))
                elif not all(map(self._has_ended, ids)):
                    failure = error  # the other jobs must not wait for this one
        if failure:
            raise UnreachableError(f"libdrmaa could not terminate: {failure}")

    def _error_means_ended(self, target: str, job_id: str, words: str) -> bool:
        """Return whether a cancellation failed only because the job had already ended.

        After an ambiguous error, we check that the batch system answers. One that does would
        refuse to cancel only an ended job.
        """
        if not re.search(self._quirks.ambiguous_error, words):
            return bool(re.search(self._quirks.already_ended, words))
        try:
            self._session.jobStatus(job_id)
        except self._errors.DrmaaException:
            return False
        with contextlib.suppress(self._errors.DrmaaException):
            self._session.control(target, "terminate")  # an outage may have ended just now
        return True

    def _has_ended(self, job_id: str) -> bool:
        try:
            return bool(self._reap(job_id)) or self._session.jobStatus(job_id) in ("done", "failed")
        except self._errors.DrmaaException as error:
            return isinstance(error, self._errors.InvalidJobException)

    def close(self) -> None:
        with contextlib.suppress(self._errors.DrmaaException):  # the process is about to end
            self._session.exit()


def _lacks_usage(error: Exception) -> bool:
    """Recognise the bare Exception that drmaa raises for a job that was cancelled in the queue."""
    return str(error).startswith("code 24")


def _ending(info: Any) -> Report:
    """Turn DRMAA's ``JobInfo`` of an ended job into a report."""
    # Grid Engine's accounting has the same figure, in whole seconds.
    ran = float(info.resourceUsage.get("ru_wallclock", 0)) or None
    if info.hasSignal:
        number = getattr(signal, info.terminatedSignal, signal.SIGKILL)
        return Report(State.ENDED, exit_status=128 + number, ran=ran)
    if info.hasExited:
        return Report(State.ENDED, exit_status=info.exitStatus, ran=ran)
    if float(info.resourceUsage.get("start_time", 0)):
        return Report(State.ENDED, reason=Reason.KILLED, ran=ran)
    return Report(State.ENDED, detail="the batch system could not start it")
