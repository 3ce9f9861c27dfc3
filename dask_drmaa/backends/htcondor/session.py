"""condor_submit, condor_q and condor_rm."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ...errors import UnreachableError
from ..jobs import VANISHED, PollResult, Reason, Report, State, split_id
from ..requests import ClusterTag, Site, Submission
from ..session import CommandSession, Output, ask, run

_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,RemoteHost,HoldReason,HoldReasonCode,LastRejMatchReason,"
    "ExitCode,ExitSignal,NumJobStarts,AllowedExecuteDuration,CpusProvisioned,GPUsProvisioned,DaskTag"
)
_IDLE, _REMOVED, _COMPLETED, _HELD, _SUSPENDED = 1, 3, 4, 5, 7
#: The default of MachineMaxVacateTime.
_GRACE_SECONDS = 600
_HELD_ON_REQUEST = (1, 15)  # by condor_hold, and at submission
_HELD_FOR_TIME = (46, 47)


class HTCondorSession(CommandSession):
    no_answer = "Failed to connect|Can't find address|SECMAN|CEDAR|timed out"
    refused = "ERROR"
    already_ended = "not found|Couldn't find|already"

    def __init__(self, private_directory: Path) -> None:
        # An ended job's exit status is in this log at once, and reading it costs no request.
        self._events = private_directory / "events"
        try:
            ask("condor_q", "-totals")
        except UnreachableError as error:
            raise UnreachableError(f"{error} Check that condor_q works on this host.") from None
        system = f"HTCondor {ask('condor_version').split()[1]}"
        self.site = Site("htcondor", "htcondor", system, searchable=True, grace=_GRACE_SECONDS)

    def run_submit(self, submission: Submission) -> Output:
        self._events.touch(0o600)
        native = submission.template["nativeSpecification"].splitlines()
        theirs = [line for line in native if line.lower().startswith("transfer_input_files ")]
        inputs = [*submission.inputs, *(line.partition("=")[2] for line in theirs)]
        description = [
            f"executable = {submission.script}",
            "arguments = $(ClusterId).$(ProcId)",
            f'MY.DaskTag = "{submission.tag}"',
            *map(self.dialect.show, self.dialect.template_options(submission)),
            f"log = {self._events}",
            "stream_output = true",
            "stream_error = true",
            "should_transfer_files = yes",
            'transfer_output_files = ""',
            *native,
            f"transfer_input_files = {','.join(inputs)}",
            f"queue {submission.count}\n",
        ]
        return run("condor_submit", "-terse", "-", stdin="\n".join(description))

    def submitted_ids(self, stdout: str, submission: Submission) -> list[str]:
        answer = re.search(r"(?m)^(\d+)\.0 - ", stdout)
        return [f"{answer[1]}.{index}" for index in range(submission.count)] if answer else []

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        queued = _ads("condor_q", "-constraint", f'regexp("^{tag.prefix}", DaskTag)')
        reports = {job_id: _report(ad) for job_id, ad in queued.items()}
        if (gone := set(job_ids) - queued.keys()) and self._events.exists():
            for job_id, ad in _ads("condor_history", "-userlog", str(self._events)).items():
                if job_id in gone and ad.get("JobStatus") in (_REMOVED, _COMPLETED):
                    reports[job_id] = _ending(ad)
        return PollResult(reports, {str(ad["ClusterId"]): ad["DaskTag"] for ad in queued.values()})

    def cancel_targets(self, job_ids: Sequence[str], whole: Collection[str]) -> list[str]:
        return list({array if (array := split_id(id)[0]) in whole else id for id in job_ids})


def _ads(*command: str) -> dict[str, dict[str, Any]]:
    try:
        ads = json.loads(ask(*command, "-json", "-attributes", _ATTRIBUTES).strip() or "[]")
    except ValueError as error:
        raise UnreachableError(f"{command[0]}'s answer cannot be read: {error}") from None
    return {f"{ad['ClusterId']}.{ad['ProcId']}": ad for ad in ads}


def _report(ad: dict[str, Any]) -> Report:
    status, host = ad["JobStatus"], ad.get("RemoteHost", "").rpartition("@")[2] or None
    if status == _IDLE and ad.get("NumJobStarts"):  # it would run again, beside its successor
        return Report(State.HELD, reason=Reason.KILLED, detail="evicted")
    if status == _IDLE:
        return Report(State.QUEUED, detail=ad.get("LastRejMatchReason", "").strip())
    if status in (_REMOVED, _COMPLETED):
        return Report(State.RUNNING, host, detail="cancelled" * (status == _REMOVED), ending=True)
    if status == _SUSPENDED:
        return Report(State.HELD, host, detail="suspended", suspended=True)
    if status != _HELD:
        limit = ad.get("AllowedExecuteDuration")  # which may also be an expression
        limit = limit if isinstance(limit, int) else None
        cores, gpus = ad.get("CpusProvisioned"), ad.get("GPUsProvisioned")
        return Report(State.RUNNING, host, walltime=limit, cores=cores, gpus=gpus)
    code = ad.get("HoldReasonCode")
    fault = Reason.WALLTIME if code in _HELD_FOR_TIME else Reason.NEVER_CONNECTED
    reason = None if code in _HELD_ON_REQUEST else fault
    return Report(State.HELD, reason=reason, detail=ad.get("HoldReason", ""))


def _ending(ad: dict[str, Any]) -> Report:
    if ad.get("JobStatus") != _COMPLETED:
        return VANISHED
    status = 128 + ad["ExitSignal"] if "ExitSignal" in ad else ad.get("ExitCode")
    return Report(State.ENDED, exit_status=status)
