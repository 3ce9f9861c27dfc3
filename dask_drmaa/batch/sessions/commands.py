"""The one session for batch commands. Each system gives its commands, and reads their answers."""

import os
import pwd
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from ...errors import SubmissionError, UnreachableError
from ..dialects import DIALECTS
from ..requests import Submission
from .base import Session

Output = subprocess.CompletedProcess[str]

_ATTRIBUTES = {"remoteCommand", "args", "jobName", "nativeSpecification", "workingDirectory",
               "outputPath", "errorPath", "joinFiles", "jobSubmissionState"}  # fmt: skip


class CommandSession(Session):
    #: If this command is on the PATH, a libdrmaa session borrows this one.
    list_command: ClassVar[str]
    #: Variables that libdrmaa needs in that case.
    library_environment: ClassVar[Mapping[str, str]] = {}
    #: Whether ``states`` also tells how jobs have ended.
    reports_endings: ClassVar[bool] = True
    #: Errors of the submit command that mean that the batch system gave no answer.
    no_answer: ClassVar[str]
    #: Errors of the cancel command that mean only that a job had already ended.
    already_ended: ClassVar[str]
    #: The most jobs in one array, where the site tells.
    array_limit: int | None = None

    def submit(self, submission: Submission) -> list[str]:
        if others := submission.template.keys() - _ATTRIBUTES:
            raise SubmissionError(
                f"The template attribute {min(others)!r} works only through libdrmaa. "
                "Give the batch system's own option in job_extra_directives instead."
            )
        output = self.run_submit(submission)
        if job_ids := self.submitted_ids(output.stdout, submission.count):
            return job_ids
        if output.returncode <= 0 or re.search(self.no_answer, output.stderr):
            raise unanswered(output)
        raise DIALECTS[self.site.dialect].refusal(output.stderr, self.array_limit)

    def terminate(self, job_ids: Sequence[str], whole: Collection[str]) -> None:
        command = DIALECTS[self.site.dialect].cancel_command
        if self.cancel_failed(output := run(command, *self.cancel_targets(job_ids, whole))):
            raise unanswered(output)

    # What each system gives, beside ``site``, ``states`` and ``find``

    def tag_option(self, submission: Submission) -> str:
        raise NotImplementedError

    def run_submit(self, submission: Submission) -> Output:
        raise NotImplementedError

    def submitted_ids(self, stdout: str, count: int) -> list[str]:
        raise NotImplementedError

    def cancel_targets(self, job_ids: Sequence[str], whole: Collection[str]) -> list[str]:
        raise NotImplementedError

    def cancel_failed(self, output: Output) -> bool:
        harmless = re.search(self.already_ended, output.stdout + output.stderr)
        return bool(output.returncode) and not harmless


def user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def run(*command: str, stdin: str = "", **env: str) -> Output:
    try:
        return subprocess.run(
            command,
            input=stdin,
            env={**os.environ, **env},
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise UnreachableError(f"There is no {command[0]} on the PATH.") from None
    except OSError as error:
        raise UnreachableError(f"Could not run {command[0]}: {error}") from None


def ask(*command: str, **env: str) -> str:
    """The output of a command that must succeed."""
    output = run(*command, **env)
    if output.returncode:
        raise unanswered(output)
    return output.stdout


def unanswered(output: Output) -> UnreachableError:
    words = " ".join((output.stderr or output.stdout).split())[:500]
    return UnreachableError(f"{output.args[0]} failed: {words or f'status {output.returncode}'}")
