"""A session through libdrmaa.

DRMAA can ask about only one job at a time, and cannot search the queue. So where the batch
system's commands are at hand they do those two things, and the library does the rest.
"""

import contextlib
import itertools
import os
import shutil
import signal
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ...errors import BatchSystemError, UnreachableError
from ..dialects import DIALECTS, recognise
from ..jobs import VANISHED, Reason, Report, State, spans, split_id
from ..requests import Site, Submission
from . import library
from .base import Session
from .commands import CommandSession
from .gridengine import GridEngineSession
from .slurm import SlurmSession

_COMMANDS: dict[str, type[CommandSession]] = {
    "gridengine": GridEngineSession,
    "slurm": SlurmSession,
}
#: Jobs asked about in one round, where that takes a request each.
_ONE_BY_ONE = 5
_STATES = {"queued_active": State.QUEUED, "running": State.RUNNING}


def connect() -> tuple[Any, Any]:
    """The ``drmaa`` package, and its one session."""
    drmaa = library.load()
    session = drmaa.Session()
    try:
        session.initialize()
    except drmaa.errors.DrmaaException as error:
        raise UnreachableError(
            f"libdrmaa cannot reach the batch system ({str(error).strip()}). Check that this is a "
            "submit host with the site's settings loaded: does qstat, squeue or bjobs work here?"
        ) from None
    return drmaa, session


class DrmaaSession(Session):
    def __init__(self, dialect: str | None) -> None:
        drmaa, self._session = connect()
        self._errors = drmaa.errors
        system, path = self._session.drmsInfo, drmaa.wrappers.libpath
        dialect = dialect or recognise(system)
        self._dialect = DIALECTS[dialect]
        self.site = Site("drmaa", dialect, system, path)
        self._commands: CommandSession | None = None
        if (commands := _COMMANDS.get(dialect)) and shutil.which(commands.list_command):
            os.environ.update(commands.library_environment)
            self._commands = commands()
            self.site = replace(self._commands.site, backend="drmaa", system=system, library=path)
        #: Grid Engine tells how a job ended only once, and only through ``wait``.
        self._endings: dict[str, Report] = {}
        self._missed: set[str] = set()
        self._asked: dict[str, int] = {}
        self._turns = itertools.count(1)

    def submit(self, submission: Submission) -> list[str]:
        attributes = dict(submission.template)
        if self._commands:
            tag = self._commands.tag_option(submission)
            attributes["nativeSpecification"] = f"{tag} {attributes['nativeSpecification']}"
        try:
            with self._session.createJobTemplate() as template:
                for name, value in attributes.items():
                    setattr(template, name, value)
                if not self._dialect.has_arrays:
                    return [self._session.runJob(template)]
                return list(self._session.runBulkJobs(template, 1, submission.count, 1))
        except self._errors.DrmaaException as error:
            raise self._refusal(error) from None

    def _refusal(self, error: Exception) -> BatchSystemError:
        limit = self._commands.array_limit if self._commands else None
        refusal = self._dialect.refusal(str(error).partition(": ")[2], limit)
        refusal.retryable |= isinstance(error, self._errors.TryLaterException)
        vague = self._errors.DrmCommunicationException, self._errors.InternalException
        if isinstance(error, vague) and not refusal.retryable:
            return UnreachableError(f"libdrmaa could not submit: {error}")
        return refusal

    def states(self, job_ids: Sequence[str]) -> dict[str, Report]:
        if self._commands is None:
            return self._states_one_by_one(job_ids)
        listed = self._commands.states(job_ids)
        if self._commands.reports_endings:
            return listed
        self._collect_endings()
        reports = {}
        for job_id in job_ids:
            # News of an end can lag behind the queue, so a missing job gets a second look.
            vanished = VANISHED if job_id in self._missed else None
            if report := listed.get(job_id) or self._endings.pop(job_id, vanished):
                reports[job_id] = report
        self._missed = set(job_ids) - reports.keys()
        return reports

    def _collect_endings(self) -> None:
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
        self._asked = {job_id: self._asked.get(job_id, 0) for job_id in job_ids}
        reports = {}
        for job_id in sorted(job_ids, key=self._asked.__getitem__)[:_ONE_BY_ONE]:
            self._asked[job_id] = next(self._turns)
            try:
                if report := self._reap(job_id) or self._status(job_id):
                    reports[job_id] = report
            except self._errors.DrmaaException as error:
                raise UnreachableError(f"libdrmaa could not read a status: {error}") from None
        return reports

    def _reap(self, job_id: str) -> Report | None:
        """Comes before ``_status``, which on LSF never returns for a purged job."""
        try:
            return _ending(self._session.wait(job_id, 0))
        except (self._errors.ExitTimeoutException, self._errors.InvalidJobException):
            return None
        except Exception as error:
            if _lacks_usage(error):
                return VANISHED
            raise

    def _status(self, job_id: str) -> Report | None:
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
        return None if status == "undetermined" else Report(_STATES.get(status, State.HELD))

    def terminate(self, job_ids: Sequence[str], whole: Collection[str]) -> None:
        self._missed.update(job_ids)  # if they are gone, we know why
        parts = [job_id for job_id in job_ids if split_id(job_id)[0] not in whole]
        if self._commands and len(parts) > _ONE_BY_ONE:
            # Grid Engine's library accepts a range of tasks but ends only the first.
            self._commands.terminate(parts, ())
            parts = []
        for target in (*(array for array in spans(job_ids) if array in whole), *parts):
            try:
                self._session.control(target, "terminate")
            except self._errors.InvalidJobException:
                pass
            except self._errors.DrmaaException as error:
                # Some libraries give one error for an ended job and for a silent batch system.
                ids = [job_id for job_id in job_ids if target in (job_id, split_id(job_id)[0])]
                if self._commands:
                    self._commands.terminate(ids, ())
                elif not all(map(self._has_ended, ids)):
                    raise UnreachableError(f"libdrmaa could not terminate: {error}") from None

    def _has_ended(self, job_id: str) -> bool:
        try:
            return bool(self._reap(job_id)) or self._session.jobStatus(job_id) in ("done", "failed")
        except self._errors.DrmaaException as error:
            return isinstance(error, self._errors.InvalidJobException)

    def find(self, submission: Submission) -> list[str] | None:
        return self._commands.find(submission) if self._commands else None

    def close(self) -> None:
        with contextlib.suppress(self._errors.DrmaaException):  # the process is about to end
            self._session.exit()


def _lacks_usage(error: Exception) -> bool:
    """The drmaa package raises a bare Exception for a job that was cancelled in the queue."""
    return str(error).startswith("code 24")


def _ending(info: Any) -> Report:
    if info.hasSignal:
        number = getattr(signal, info.terminatedSignal, signal.SIGKILL)
        return Report(State.ENDED, exit_status=128 + number)
    if info.hasExited:
        return Report(State.ENDED, exit_status=info.exitStatus)
    if float(info.resourceUsage.get("start_time", 0)):
        return Report(State.ENDED, reason=Reason.KILLED)
    return Report(State.ENDED, detail="the batch system could not start it")
