"""sbatch, squeue and scancel."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence

from ...errors import UnreachableError
from ..jobs import VANISHED, Reason, Report, State, indices, spans
from ..requests import Site, Submission
from .commands import CommandSession, Output, ask, run, user

#: The signal that Slurm reports for a job whose log it could not open.
_NOT_LAUNCHED = 53
_ENDINGS = {
    "COMPLETED": None,
    "FAILED": None,
    "OUT_OF_MEMORY": None,
    "NODE_FAIL": None,
    "BOOT_FAIL": None,
    "CANCELLED": Reason.KILLED,
    "PREEMPTED": Reason.KILLED,
    "DEADLINE": Reason.WALLTIME,
    "TIMEOUT": Reason.WALLTIME,
}


class SlurmSession(CommandSession):
    list_command = "squeue"
    no_answer = "Unable to contact|timed out|Zero Bytes|Communication|Connection re|Protocol auth"
    already_ended = "Invalid job id|already complet"

    def __init__(self) -> None:
        # Settings that narrow these commands down could hide our jobs from us.
        for name in [name for name in os.environ if name.startswith(("SQUEUE_", "SCANCEL_"))]:
            del os.environ[name]
        try:
            config = dict(re.findall(r"(?m)^(\w+)\s*= (.*)", ask("scontrol", "show", "config")))
        except UnreachableError as error:
            raise UnreachableError(f"{error} Check that squeue works on this host.") from None
        if config.get("MaxArraySize", "").isdigit():
            self.array_limit = int(config["MaxArraySize"]) - 1  # our indices start at 1
        self.site = Site("slurm", "slurm", f"Slurm {config.get('SLURM_VERSION', '')}")

    def tag_option(self, submission: Submission) -> str:
        return f"--comment={submission.tag}"

    def run_submit(self, submission: Submission) -> Output:
        template = submission.template
        return run(
            "sbatch",
            "--parsable",
            f"--array=1-{submission.count}",
            f"--job-name={template['jobName']}",
            f"--chdir={template['workingDirectory']}",
            f"--output={submission.log_path('outputPath', '%a')}",
            f"--error={submission.log_path('errorPath', '%a')}",
            self.tag_option(submission),
            *["--hold"] * submission.held,
            *shlex.split(template["nativeSpecification"]),
            *template["args"],
        )

    def submitted_ids(self, stdout: str, count: int) -> list[str]:
        answer = re.search(r"(?m)^(\d+)(;\S+)?$", stdout)
        return [f"{answer[1]}_{index}" for index in range(1, count + 1)] if answer else []

    def find(self, submission: Submission) -> list[str] | None:
        if "--comment" in submission.template["nativeSpecification"]:  # the user's replaced ours
            return None
        return [
            job_id for ids, (tag,) in _queue("Comment") if tag == submission.tag for job_id in ids
        ]

    def states(self, job_ids: Sequence[str]) -> dict[str, Report]:
        reports = {}
        for ids, fields in _queue("State", "exit_code", "NodeList", "Reason"):
            reports.update(dict.fromkeys(ids, _report(*fields)))
        return {job_id: reports.get(job_id, VANISHED) for job_id in job_ids}

    def cancel_targets(self, job_ids: Sequence[str], whole: Collection[str]) -> list[str]:
        return [
            array if array in whole else f"{array}_[{','.join(f'{a}-{b}' for a, b in runs)}]"
            for array, runs in spans(job_ids).items()
        ]

    def cancel_failed(self, output: Output) -> bool:
        # scancel can exit with 0 after a timeout, and with an error for a job that has ended.
        errors = [line for line in output.stderr.splitlines() if "error" in line]
        return any(not re.search(self.already_ended, line) for line in errors)


def _queue(*fields: str) -> Iterator[tuple[list[str], list[str]]]:
    """The user's array jobs, recently ended ones too: each line's ids, and its ``fields``."""
    columns = ",".join(f"{field}:|" for field in ("JobArrayID", *fields))
    # Without SLURM_BITSTR_LEN, a long list of waiting tasks is cut short.
    listing = ask("squeue", "-ah", "-tall", f"-u{user()}", f"-O{columns}", SLURM_BITSTR_LEN="0")
    for line in listing.splitlines():
        label, *values = (value.strip() for value in line.split("|"))
        if match := re.fullmatch(r"(\d+)_\[?([\d,:-]+)(%\d+)?\]?", label):
            yield [f"{match[1]}_{index}" for index in indices(match[2])], values[: len(fields)]


def _exit(text: str) -> tuple[int, int]:
    """Status and signal. Slurm 22.05 shows a wait status, and 24.11 ``status:signal``."""
    first, *second = map(int, re.findall(r"\d+", text) or [0])
    return (first, second[0]) if second else (first >> 8, first & 127)


def _report(state: str, exit_code: str, host: str, reason: str) -> Report:
    detail = "" if reason in ("None", "NonZeroExitCode") else reason
    if state in _ENDINGS:
        status, signal = _exit(exit_code)
        if signal and state == "FAILED":  # releases differ in the reason that they give
            detail = "JobLaunchFailure" if signal == _NOT_LAUNCHED else ""
        elif state not in ("COMPLETED", "FAILED", "CANCELLED"):
            detail = state
        launched = bool(host) and signal != _NOT_LAUNCHED
        status = 128 + signal if signal else status
        return Report(
            State.ENDED, host or None, status if launched else None, _ENDINGS[state], detail
        )
    if re.search("(?i)launch.failed", reason):
        return Report(State.HELD, reason=Reason.NEVER_CONNECTED, detail=reason)
    if "Held" in reason or "HOLD" in state or state in ("SUSPENDED", "STOPPED", "SPECIAL_EXIT"):
        return Report(State.HELD, detail=detail or state)
    if state in ("PENDING", "CONFIGURING", "REQUEUED"):
        return Report(State.QUEUED, detail=detail)
    return Report(State.RUNNING, host or None)
