"""condor_submit, condor_q and condor_rm."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ...errors import UnreachableError
from ..jobs import VANISHED, Reason, Report, State, split_id
from ..requests import Site, Submission
from .commands import CommandSession, Output, ask, run

_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,RemoteHost,HoldReason,HoldReasonCode,LastRejMatchReason,"
    "ExitCode,ExitSignal,DaskTag"
)
_IDLE, _COMPLETED, _HELD = 1, 4, 5
_HELD_ON_REQUEST = (1, 15)  # by condor_hold, and at submission
_HELD_FOR_TIME = (46, 47)


class HTCondorSession(CommandSession):
    no_answer = "Failed to connect|Can't find address|SECMAN|CEDAR|timed out"
    already_ended = "not found|Couldn't find|already"

    def __init__(self, private_folder: Path) -> None:
        # An ended job's exit status is in this log at once, and reading it costs no request.
        self._events = private_folder / "events"
        try:
            ask("condor_q", "-totals")
        except UnreachableError as error:
            raise UnreachableError(f"{error} Check that condor_q works on this host.") from None
        self.site = Site("htcondor", "htcondor", f"HTCondor {ask('condor_version').split()[1]}")

    def tag_option(self, submission: Submission) -> str:
        return f'MY.DaskTag = "{submission.tag}"'

    def run_submit(self, submission: Submission) -> Output:
        self._events.touch(0o600)
        template = submission.template
        native = template["nativeSpecification"].splitlines()
        theirs = [line for line in native if line.lower().startswith("transfer_input_files ")]
        inputs = [*submission.inputs, *(line.partition("=")[2] for line in theirs)]
        description = [
            f"executable = {template['args'][0]}",
            "arguments = $(ClusterId).$(ProcId)",
            f"batch_name = {template['jobName']}",
            self.tag_option(submission),
            f"initialdir = {template['workingDirectory']}",
            f"output = {submission.log_path('outputPath', '$(ProcId)')}",
            f"error = {submission.log_path('errorPath', '$(ProcId)')}",
            f"log = {self._events}",
            f"hold = {submission.held}",
            "stream_output = true",
            "stream_error = true",
            "should_transfer_files = yes",
            'transfer_output_files = ""',
            *native,
            f"transfer_input_files = {','.join(inputs)}",
            f"queue {submission.count}\n",
        ]
        return run("condor_submit", "-terse", "-", stdin="\n".join(description))

    def submitted_ids(self, stdout: str, count: int) -> list[str]:
        answer = re.search(r"(?m)^(\d+)\.0 - ", stdout)
        return [f"{answer[1]}.{index}" for index in range(count)] if answer else []

    def find(self, submission: Submission) -> list[str]:
        return [
            job_id for job_id, ad in _ads("condor_q").items() if ad.get("DaskTag") == submission.tag
        ]

    def states(self, job_ids: Sequence[str]) -> dict[str, Report]:
        queued = _ads("condor_q", *{split_id(job_id)[0] for job_id in job_ids})
        gone = [job_id for job_id in job_ids if job_id not in queued]
        ended = _ads("condor_history", "-userlog", str(self._events)) if gone else {}
        return {
            job_id: _report(queued[job_id]) if job_id in queued else _ending(ended.get(job_id, {}))
            for job_id in job_ids
        }

    def cancel_targets(self, job_ids: Sequence[str], whole: Collection[str]) -> list[str]:
        return list({array if (array := split_id(id)[0]) in whole else id for id in job_ids})


def _ads(*command: str) -> dict[str, dict[str, Any]]:
    try:
        ads = json.loads(ask(*command, "-json", "-attributes", _ATTRIBUTES).strip() or "[]")
    except ValueError as error:
        raise UnreachableError(f"{command[0]}'s answer cannot be read: {error}") from None
    return {f"{ad['ClusterId']}.{ad['ProcId']}": ad for ad in ads}


def _report(ad: dict[str, Any]) -> Report:
    if ad["JobStatus"] == _IDLE:
        return Report(State.QUEUED, detail=ad.get("LastRejMatchReason", "").strip())
    if ad["JobStatus"] != _HELD:
        return Report(State.RUNNING, ad.get("RemoteHost", "").rpartition("@")[2] or None)
    code = ad.get("HoldReasonCode")
    fault = Reason.WALLTIME if code in _HELD_FOR_TIME else Reason.NEVER_CONNECTED
    reason = None if code in _HELD_ON_REQUEST else fault
    return Report(State.HELD, reason=reason, detail=ad.get("HoldReason", ""))


def _ending(ad: dict[str, Any]) -> Report:
    if ad.get("JobStatus") != _COMPLETED:
        return VANISHED
    status = 128 + ad["ExitSignal"] if "ExitSignal" in ad else ad.get("ExitCode")
    return Report(State.ENDED, exit_status=status)
