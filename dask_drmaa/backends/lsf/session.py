"""A session through bsub, bjobs and bkill."""

import contextlib
import json
import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ... import causes
from ...errors import UnreachableError
from ..commands import Output, command_error, run, user
from ..jobs import PollResult, Reason, Report, State, unknown_state
from ..options import read_clock
from ..requests import ClusterTag, Site, Submission
from ..session import CommandSession, listed_ranges, task_ids
from .dialect import LSF

_FIELDS = (
    "jobid jobindex stat exec_host exit_code exit_reason pend_reason runtimelimit "
    "job_description command"
)
#: After these words, bsub would go on trying until other jobs have started.
_AT_LIMIT = "Pending job threshold.*Retrying"
#: Exit reasons that mean that the job was cancelled or preempted.
_CANCELLED = r"TERM_(FORCE_)?(OWNER|ADMIN)|TERM_(PREEMPT|WINDOW|LOAD|EXTERNAL_SIGNAL|BUCKET_KILL)"


class LSFSession(CommandSession):
    """Tags jobs in their description, and lists all of the user's jobs with one bjobs."""

    dialect_class = LSF
    no_answer = "LSF is down|not responding|Cannot connect|LIM is down|timed out|Failed in an LSF"
    refused = "Job not submitted|Request aborted by esub|[Ii]llegal option|Bad argument"
    already_ended = "already finished|No matching job|is being terminated"
    kill_command = "bkill -s KILL"

    def __init__(self) -> None:
        os.environ.pop("BSUB_QUIET", None)  # it would hide the job's id
        try:
            _bjobs()
        except UnreachableError as error:
            advice = "Check that bjobs works on this host, and is of LSF 10.1 or later."
            raise UnreachableError(f"{error} {advice}") from None
        self.site = Site("lsf", "lsf", "LSF", searchable=True, config=memory_unit())

    # Submitting and cancelling

    def run_submit(self, submission: Submission) -> Output:
        options = (
            *(["-Jd", submission.tag] if submission.shows_tag else []),
            *self.options(submission),
        )
        return run("bsub", *options, "/bin/bash", submission.script, until=_AT_LIMIT)

    def run_own_command(self, submission: Submission) -> Output:
        # bsub reads directives only from its standard input.
        script = self.write_script(replace(submission, shows_tag=False))
        return run(*submission.command, stdin=script, until=_AT_LIMIT)

    def submitted_ids(self, stdout: str, submission: Submission) -> list[str]:
        answer = re.search(r"Job <(\d+)> is submitted", stdout)
        return task_ids(answer[1], "{}[{}]", submission) if answer else []

    def cancel_targets(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> list[str]:
        return listed_ranges(self.id_format.spans(job_ids), whole_arrays, "{}[{}]")

    def cancel_failed(self, output: Output) -> bool:
        return bool(re.search(self.no_answer, output.stderr)) or super().cancel_failed(output)

    # Polling

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        known, result = self.id_format.arrays(job_ids), PollResult({}, {})
        for record in _bjobs():
            array, index = record["JOBID"].partition("[")[0], record.get("JOBINDEX") or "0"
            # lsf-drmaa cannot give a description, and the user's or the site's may replace ours.
            directory = re.escape(str(tag.private_directory))
            script = re.search(rf"{directory}/[\w.-]+", record.get("COMMAND", ""))
            if found := tag.find(record.get("JOB_DESCRIPTION", "")) or (script and script[0]):
                result.tags[array] = found
            elif array not in known:
                continue
            result.reports[array if index == "0" else f"{array}[{index}]"] = _report(record)
        return result


def memory_unit() -> int | None:
    """Return the bytes in the site's ``LSF_UNIT_FOR_LIMITS``, or None if that is not set."""
    with contextlib.suppress(OSError, IndexError):
        text = Path(os.environ.get("LSF_ENVDIR", "/etc"), "lsf.conf").read_text(errors="replace")
        letters = re.findall(r"""(?mi)^\s*LSF_UNIT_FOR_LIMITS\s*=\s*["']?([KMGTPE])""", text)
        return int(1024 ** ("KMGTPE".index(letters[-1].upper()) + 1))
    return None


def _bjobs() -> list[dict[str, str]]:
    """List the user's jobs, including recently ended ones."""
    output = run("bjobs", "-a", "-u", user(), "-json", "-hms", "-o", _FIELDS)
    _, brace, rest = output.stdout.partition("{")
    if not brace and re.search(r"No (\w+ )?job found", output.stdout + output.stderr):
        return []
    if not brace or (output.returncode and re.search(LSFSession.no_answer, output.stderr)):
        raise command_error(output)
    try:
        # A reason or a command may hold a line break as it is.
        records = json.loads(brace + rest, strict=False)["RECORDS"]
    except (KeyError, ValueError) as error:
        raise UnreachableError(f"bjobs' answer cannot be read: {error}") from None
    return [record for record in records if "STAT" in record]  # others hold only an ERROR


def _report(record: dict[str, str]) -> Report:
    """Translate a record of bjobs into a report."""
    state = record["STAT"]
    # As in 4*node1:2*node2
    host = record.get("EXEC_HOST", "").partition(":")[0].rpartition("*")[2] or None
    if state in ("DONE", "EXIT"):
        return _ending(record, host)
    if state in ("PEND", "FWD_PEND", "PROV", "WAIT"):
        return Report(State.QUEUED, detail=" ".join(record.get("PEND_REASON", "").split()))
    if state == "PSUSP":
        return Report(State.HELD, detail="on hold")
    if state in ("USUSP", "SSUSP"):
        return Report(State.HELD, host, detail="suspended", suspended=True)
    if state == "ZOMBI":  # it was killed while its host could not be reached
        return Report(State.RUNNING, host, detail="cancelled", ending=True)
    if state not in ("RUN", "UNKWN"):
        return unknown_state(state)
    limit = read_clock(record.get("RUNTIMELIMIT", "").partition("/")[0])
    detail = "its host cannot be reached" if state == "UNKWN" else ""
    return Report(State.RUNNING, host, detail=detail, walltime=limit or math.inf)


def _ending(record: dict[str, str], host: str | None) -> Report:
    """Return the report on a job that has ended."""
    code, words = record.get("EXIT_CODE", ""), record.get("EXIT_REASON", "")
    status = 0 if record["STAT"] == "DONE" else int(code) if code.isdigit() else None
    reason = Reason.KILLED if re.match(_CANCELLED, words) else None
    if words.startswith(("TERM_RUNLIMIT", "TERM_DEADLINE")):
        reason = Reason.WALLTIME
    cause = causes.OVER_MEMORY_LIMIT if words.startswith("TERM_MEMLIMIT") else None
    return Report(State.ENDED, host, status, reason, words, cause=cause)
