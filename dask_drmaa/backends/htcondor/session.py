"""A session through condor_submit, condor_q and condor_rm."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ... import causes
from ...errors import UnreachableError
from ..commands import Output, check_output, run
from ..jobs import VANISHED, PollResult, Reason, Report, State, unknown_state
from ..requests import ClusterTag, Site, Submission
from ..session import CommandSession
from .dialect import HTCondor, time_limit

_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,RemoteHost,HoldReason,HoldReasonCode,HoldReasonSubCode,"
    "LastRejMatchReason,ExitCode,ExitSignal,NumJobStarts,AllowedExecuteDuration,CpusProvisioned,"
    "GPUsProvisioned,MaxRuntime,JobFlavour,DaskTag"
)
#: Values of JobStatus.
_IDLE, _REMOVED, _COMPLETED, _HELD, _SUSPENDED = 1, 3, 4, 5, 7
_RUNNING = (2, 6)
_WAITING = {9: "blocked", 10: "preparing"}
#: The default of MachineMaxVacateTime.
_GRACE_SECONDS = 600
#: Values of HoldReasonCode.
_HELD_ON_REQUEST = (1, 15)  # by condor_hold, and at submission
_HELD_FOR_TIME = (46, 47)
#: HoldReasonCode and HoldReasonSubCode after too much memory. Code 34 is the starter's, at the
#: cgroup's limit, and with subcode 104 means disk. Code 21 is the machine's WANT_HOLD policy.
_HELD_FOR_MEMORY = ((34, 0), (34, 102), (21, 102))
#: A site's own policy has no fixed code, so its words must show that it is about memory.
_MEMORY_POLICY = r"(?i)memory (usage|limit) exceed|(over|exceed\w*) (\w+ ){0,2}(request_?)?memory"
#: The event log's name in the cluster's private directory.
_EVENT_LOG = "events"
#: How many endings are kept of jobs that a poll did not ask about. A later poll may.
_SPARE_ENDINGS = 10_000


class HTCondorSession(CommandSession):
    """Lists queued jobs by a tag in their ClassAd, and reads ended ones from the event log."""

    dialect_class = HTCondor
    no_answer = "Failed to connect|Can't find address|SECMAN|CEDAR|timed out"
    refused = "ERROR"
    already_ended = "not found|Couldn't find|already"
    kill_command = "condor_vacate_job -fast"

    def __init__(self) -> None:
        self._event_log = EventLog()
        try:
            check_output("condor_q", "-totals")
        except UnreachableError as error:
            raise UnreachableError(f"{error} Check that condor_q works on this host.") from None
        system = f"HTCondor {check_output('condor_version').split()[1]}"
        self.site = Site("htcondor", "htcondor", system, searchable=True, grace=_GRACE_SECONDS)

    def run_submit(self, submission: Submission) -> Output:
        return run("condor_submit", "-terse", "-", stdin=self.write_script(submission))

    def write_script(self, submission: Submission) -> Path:
        """Write the submit description."""
        event_log = Path(submission.script).with_name(_EVENT_LOG)
        event_log.touch(0o600)
        native = submission.native_arguments
        transfers = [line for line in native if line.lower().startswith("transfer_input_files ")]
        inputs = [*submission.inputs, *(line.partition("=")[2] for line in transfers)]
        description = [
            f"executable = {submission.script}",
            "arguments = $(ClusterId).$(ProcId)",
            f'MY.DaskTag = "{submission.tag}"',
            *map(self.dialect.show, self.dialect.template_options(submission)),
            f"log = {event_log}",
            "should_transfer_files = yes",
            'transfer_output_files = ""',
            *native,
            f"transfer_input_files = {','.join(inputs)}",
            f"queue {submission.count}\n",
        ]
        return submission.write_file("\n".join(description))

    def submitted_ids(self, stdout: str, submission: Submission) -> list[str]:
        answer = re.search(r"(?m)^(\d+)\.0 - ", stdout)
        answer = answer or re.search(r"(?:submitted to cluster|\*\* Proc) (\d+)", stdout)
        return [f"{answer[1]}.{index}" for index in range(submission.count)] if answer else []

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        queued = _ads("condor_q", "-constraint", f'regexp("^{tag.prefix}", DaskTag)')
        reports = {job_id: _report(ad) for job_id, ad in queued.items()}
        if gone := set(job_ids) - queued.keys():
            reports |= self._event_log.endings(tag.private_directory / _EVENT_LOG, gone)
        return PollResult(reports, {str(ad["ClusterId"]): ad["DaskTag"] for ad in queued.values()})

    def cancel_targets(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> list[str]:
        arrays = {job_id: self.id_format.parse(job_id).array for job_id in job_ids}
        return list(
            {array if array in whole_arrays else job_id for job_id, array in arrays.items()}
        )


class EventLog:
    """Reads how jobs ended from the cluster's event log, each part of it only once.

    An exit status is in this log as soon as the job ends, and reading it costs no request.
    """

    def __init__(self) -> None:
        self._offset = 0
        #: The start of the file, by which a log that was deleted and made again is recognised.
        self._head = b""
        self._endings: dict[str, Report] = {}

    def endings(self, path: Path, job_ids: Collection[str]) -> dict[str, Report]:
        """Return a report on each of these jobs whose end is in the log."""
        try:
            self._endings |= self._read_on(path)
        except FileNotFoundError:
            return {}
        spare = [job_id for job_id in self._endings if job_id not in job_ids]
        for job_id in spare[:-_SPARE_ENDINGS]:
            del self._endings[job_id]
        return {job_id: self._endings[job_id] for job_id in job_ids if job_id in self._endings}

    def _read_on(self, path: Path) -> dict[str, Report]:
        """Return the endings among the events that were completed since the last call."""
        with path.open("rb") as log:
            head = log.read(64)
            if head and not head[:1].isdigit():
                # The user or the site has chosen XML or JSON, which only HTCondor's tool reads.
                ads = _ads("condor_history", "-userlog", str(path))
                return {job_id: ending for job_id in ads if (ending := _ending(ads[job_id]))}
            if not head.startswith(self._head):
                self._offset = 0
            log.seek(self._offset)
            text, separator, _unfinished = log.read().rpartition(b"\n...\n")
        self._head, self._offset = head, self._offset + len(text + separator)
        # Event 005 is a job's own exit, whose next line says how. Event 009 is its removal.
        ending_event = (
            rb"(?m)^(005|009) \((\d+)\.(\d+)\.\d+\) .*"
            rb"(?:\n\t.*termination \((return value|signal) (\d+)\))?"
        )
        endings = {}
        for event, array, index, how, number in re.findall(ending_event, text):
            status = int(number) + (128 if how == b"signal" else 0) if number else None
            report = Report(State.ENDED, exit_status=status) if event == b"005" else VANISHED
            endings[f"{int(array)}.{int(index)}"] = report
        return endings


def _ads(*command: str) -> dict[str, dict[str, Any]]:
    """Run condor_q or condor_history, and return the ClassAds by job id."""
    try:
        ads = json.loads(
            check_output(*command, "-json", "-attributes", _ATTRIBUTES).strip() or "[]"
        )
    except ValueError as error:
        raise UnreachableError(f"{command[0]}'s answer cannot be read: {error}") from None
    return {f"{ad['ClusterId']}.{ad['ProcId']}": ad for ad in ads}


def _report(ad: dict[str, Any]) -> Report:
    """Translate the ClassAd of a job in the queue into a report."""
    status, host = ad["JobStatus"], ad.get("RemoteHost", "").rpartition("@")[2] or None
    if status == _IDLE and ad.get("NumJobStarts"):  # it would run again, beside its successor
        return Report(State.HELD, reason=Reason.KILLED, detail="evicted")
    if status == _IDLE:
        return Report(State.QUEUED, detail=ad.get("LastRejMatchReason", "").strip())
    if status in (_REMOVED, _COMPLETED):
        detail = "cancelled" if status == _REMOVED else ""
        return Report(State.RUNNING, host, detail=detail, ending=True)
    if status == _SUSPENDED:
        return Report(State.HELD, host, detail="suspended", suspended=True)
    if status in _WAITING:
        return Report(State.QUEUED, detail=_WAITING[status])
    if status in _RUNNING:
        limit = time_limit(*map(ad.get, ("AllowedExecuteDuration", "MaxRuntime", "JobFlavour")))
        cores, gpus = ad.get("CpusProvisioned"), ad.get("GPUsProvisioned")
        return Report(State.RUNNING, host, walltime=limit, cores=cores, gpus=gpus)
    if status != _HELD:
        return unknown_state(f"JobStatus {status}")
    code, words = ad.get("HoldReasonCode"), ad.get("HoldReason", "")
    if code in _HELD_ON_REQUEST:
        return Report(State.HELD, detail=words)
    reason = Reason.WALLTIME if code in _HELD_FOR_TIME else Reason.NEVER_CONNECTED
    codes = code, ad.get("HoldReasonSubCode", 0)
    over_memory = codes in _HELD_FOR_MEMORY or re.search(_MEMORY_POLICY, words)
    cause = causes.OVER_MEMORY_LIMIT if over_memory else None
    return Report(State.HELD, reason=reason, detail=words, cause=cause)


def _ending(ad: dict[str, Any]) -> Report | None:
    """Return how the job of a ClassAd from condor_history ended, or None if it has not."""
    if ad.get("JobStatus") != _COMPLETED:
        return VANISHED if ad.get("JobStatus") == _REMOVED else None
    status = 128 + ad["ExitSignal"] if "ExitSignal" in ad else ad.get("ExitCode")
    return Report(State.ENDED, exit_status=status)
