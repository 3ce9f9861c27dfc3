"""What every session does."""

import contextlib
import os
import pwd
import re
import shlex
import subprocess
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from ..errors import SubmissionError, UnreachableError
from .dialect import Dialect
from .jobs import PollResult, spans
from .registry import DIALECTS
from .requests import ClusterTag, Site, Submission


class Session:
    """Any call raises ``UnreachableError`` when the batch system gives no readable answer.

    ``submit`` has a thread of its own, and may run at the same time as another call.
    """

    site: Site

    def submit(self, submission: Submission) -> list[str]:
        """The new jobs' ids. A refusal raises ``SubmissionError``."""
        raise NotImplementedError

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        """What is known of these jobs and, where the site is searchable, of all with the tag."""
        raise NotImplementedError

    def terminate(self, job_ids: Sequence[str], whole: Collection[str]) -> None:
        """Ended jobs are fine. No job of the arrays in ``whole`` is meant to live on."""
        raise NotImplementedError

    def close(self) -> None:
        pass


Output = subprocess.CompletedProcess[str]

_ATTRIBUTES = {"remoteCommand", "args", "jobName", "nativeSpecification", "workingDirectory",
               "outputPath", "errorPath", "joinFiles", "jobSubmissionState"}  # fmt: skip


class CommandSession(Session):
    #: If this command is on the PATH, a libdrmaa session borrows this one.
    list_command: ClassVar[str]
    #: Variables that libdrmaa needs in that case.
    library_environment: ClassVar[Mapping[str, str]] = {}
    #: Whether ``poll`` also tells how jobs have ended.
    reports_endings: ClassVar[bool] = True
    #: Whether libdrmaa can cancel the jobs of an earlier keeper's session.
    library_cancels_any: ClassVar[bool] = True
    #: Errors of the submit command that mean that the batch system gave no answer.
    no_answer: ClassVar[str]
    #: Those with which the batch system itself refuses.
    refused: ClassVar[str]
    #: Errors of the cancel command that mean only that a job had already ended.
    already_ended: ClassVar[str]
    #: The most jobs in one array, where the site tells.
    array_limit: int | None = None

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.site.dialect](self.site)

    def submit(self, submission: Submission) -> list[str]:
        if others := submission.template.keys() - _ATTRIBUTES:
            raise SubmissionError(
                f"The template attribute {min(others)!r} works only through libdrmaa. "
                "Give the batch system's own option in job_extra_directives instead."
            )
        output = self.run_submit(submission)
        if job_ids := self.submitted_ids(output.stdout, submission):
            return job_ids
        if output.returncode <= 0 or re.search(self.no_answer, output.stderr):
            raise unanswered(output)
        error = self.refusal(output.stderr or output.stdout)
        known = error.retryable or error.too_large or re.search(self.refused, output.stderr)
        error.may_have_arrived = not known
        raise error

    def terminate(self, job_ids: Sequence[str], whole: Collection[str]) -> None:
        command = self.dialect.cancel_command
        if self.cancel_failed(output := run(command, *self.cancel_targets(job_ids, whole))):
            raise unanswered(output)

    def options(self, submission: Submission) -> list[str]:
        """The whole request, as arguments of the submit command."""
        ours = [word for option in self.dialect.template_options(submission) for word in option]
        return [*ours, *shlex.split(submission.template["nativeSpecification"])]

    def refusal(self, words: str) -> SubmissionError:
        """A final one also says what the site has."""
        error = self.dialect.refusal(words, self.array_limit)
        if not (error.retryable or error.too_large):
            error.args = (self.with_queues(str(error)),)
        return error

    def with_queues(self, text: str) -> str:
        try:
            queues = self.queues()
        except UnreachableError:
            return text
        lines = [f"\n    {name}: {limits}" for name, limits in queues.items()]
        return (
            "".join([f"{text}\nThe queues, each with its largest node:", *lines]) if lines else text
        )

    # What each system gives, beside ``site`` and ``poll``

    def queues(self) -> dict[str, str]:
        """Each queue's name, and its limits in words."""
        return {}

    def submitted(self, job_ids: Sequence[str], submission: Submission) -> None:
        """libdrmaa has submitted these."""

    def why_refused(self, submission: Submission) -> str:
        """The words of a trial submission, where those say more than libdrmaa's."""
        return ""

    def tag_option(self, submission: Submission) -> str:
        """The native option with which libdrmaa marks a submission."""
        return ""

    def run_submit(self, submission: Submission) -> Output:
        raise NotImplementedError

    def submitted_ids(self, stdout: str, submission: Submission) -> list[str]:
        raise NotImplementedError

    def cancel_targets(self, job_ids: Sequence[str], whole: Collection[str]) -> list[str]:
        raise NotImplementedError

    def cancel_failed(self, output: Output) -> bool:
        harmless = re.search(self.already_ended, output.stdout + output.stderr)
        return bool(output.returncode) and not harmless


def user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def run(*command: str, stdin: str = "", until: str = "(?!)", **env: str) -> Output:
    """A command that writes an error that matches ``until`` is ended there, as a failure."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **env},
            encoding="utf-8",
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise UnreachableError(f"There is no {command[0]} on the PATH.") from None
    except OSError as error:
        raise UnreachableError(f"Could not run {command[0]}: {error}") from None
    unsent: str | None = stdin
    ended = False
    while True:
        try:
            stdout, stderr = process.communicate(unsent, timeout=None if stdin else 0.25)
            return Output(command, 1 if ended else process.returncode, stdout, stderr)
        except subprocess.TimeoutExpired as so_far:
            unsent = None
            if ended := ended or bool(re.search(until.encode(), so_far.stderr or b"")):
                _kill_with_children(process.pid)


def _kill_with_children(pid: int) -> None:
    """The command may be a site's wrapper around the real one."""
    import psutil  # only now, to keep the keeper small

    with contextlib.suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            process.kill()


def ask(*command: str, **env: str) -> str:
    """The output of a command that must succeed."""
    output = run(*command, **env)
    if output.returncode:
        raise unanswered(output)
    return output.stdout


def unanswered(output: Output) -> UnreachableError:
    words = " ".join((output.stderr or output.stdout).split())[:500]
    return UnreachableError(f"{output.args[0]} failed: {words or f'status {output.returncode}'}")


def task_ids(array: str, pattern: str, submission: Submission) -> list[str]:
    """``pattern`` makes a job's id of its array and its index."""
    if not submission.is_array:
        return [array]
    return [pattern.format(array, index) for index in range(1, submission.count + 1)]


def listed_ranges(job_ids: Sequence[str], whole: Collection[str], pattern: str) -> list[str]:
    """One word for each array. ``pattern`` makes it of the array and a list such as 1-3,7-7."""
    return [
        pattern.format(array, ",".join(f"{first}-{last}" for first, last in runs))
        if runs and array not in whole
        else array
        for array, runs in spans(job_ids).items()
    ]
