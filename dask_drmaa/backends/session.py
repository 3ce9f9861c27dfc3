"""Sessions, which submit, poll and cancel jobs, and helpers for running a system's commands."""

import contextlib
import os
import pwd
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from ..errors import SubmissionError, UnreachableError
from .dialect import Dialect
from .jobs import IdFormat, PollResult
from .requests import ClusterTag, Site, Submission


class Session:
    """A connection to a batch system. It lives in the keeper process, and its calls may block.

    The constructor sets ``site``. It and any method raise ``UnreachableError`` when the batch
    system gives no readable answer. ``submit`` has a thread of its own, and may run at the same
    time as another call.
    """

    dialect_class: type[Dialect]
    site: Site

    @property
    def dialect(self) -> Dialect:
        return self.dialect_class(self.site)

    @property
    def id_format(self) -> IdFormat:
        return self.dialect_class.id_format

    def submit(self, submission: Submission) -> list[str]:
        """Submit jobs and return their ids. A refusal raises ``SubmissionError``."""
        raise NotImplementedError

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        """Report on these jobs and, where the site is searchable, on all others with the tag."""
        raise NotImplementedError

    def terminate(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> None:
        """Cancel jobs, some of which may have ended. ``whole_arrays`` may go entirely."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what the session holds. Its jobs are left alone."""


Output = subprocess.CompletedProcess[str]

#: The DRMAA attributes that can be expressed as options of a submit command.
_ATTRIBUTES = {"remoteCommand", "args", "jobName", "nativeSpecification", "workingDirectory",
               "outputPath", "errorPath", "joinFiles", "jobSubmissionState"}  # fmt: skip


class CommandSession(Session):
    """A session that runs the batch system's commands.

    A subclass sets the three patterns below, and provides ``poll``, ``run_submit``,
    ``submitted_ids`` and ``cancel_targets``.
    """

    #: Matches errors of the submit command that mean that the batch system gave no answer.
    no_answer: ClassVar[str]
    #: Matches errors with which the batch system itself refuses, as opposed to a site's wrapper.
    refused: ClassVar[str]
    #: Matches errors of the cancel command that mean only that a job had already ended.
    already_ended: ClassVar[str]
    #: Whether ``poll`` also reports how jobs have ended. If not, libdrmaa is asked.
    reports_endings: ClassVar[bool] = True
    #: The most jobs in one array, where the site says.
    array_limit: int | None = None

    def submit(self, submission: Submission) -> list[str]:
        if others := submission.attributes.keys() - _ATTRIBUTES:
            raise SubmissionError(
                f"The template attribute {min(others)!r} works only through libdrmaa. "
                "Give the batch system's own option in job_extra_directives instead."
            )
        output = self.run_submit(submission)
        if job_ids := self.submitted_ids(output.stdout, submission):
            return job_ids
        if output.returncode <= 0 or re.search(self.no_answer, output.stderr):
            raise command_error(output)
        error = self.refusal(output.stderr or output.stdout)
        known = error.retryable or error.too_large or re.search(self.refused, output.stderr)
        error.may_have_arrived = not known
        raise error

    def terminate(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> None:
        command = self.dialect.cancel_command.split()
        if self.cancel_failed(output := run(*command, *self.cancel_targets(job_ids, whole_arrays))):
            raise command_error(output)

    def options(self, submission: Submission) -> list[str]:
        """Return the whole request, as arguments of the submit command."""
        ours = [word for option in self.dialect.template_options(submission) for word in option]
        return [*ours, *submission.native_arguments]

    def refusal(self, words: str) -> SubmissionError:
        """Return the error for a refused submission. A final refusal also lists the queues."""
        error = self.dialect.refusal(words, self.array_limit)
        if not (error.retryable or error.too_large):
            error.args = (self.with_queues(str(error)),)
        return error

    def with_queues(self, text: str) -> str:
        """Append the site's queues and their limits to ``text``, if they can be read."""
        try:
            queues = self.queues()
        except UnreachableError:
            return text
        lines = "".join(f"\n    {name}: {limits}" for name, limits in queues.items())
        return f"{text}\nThe queues, each with its largest node:{lines}" if lines else text

    # What each system provides, beside ``site`` and ``poll``

    def run_submit(self, submission: Submission) -> Output:
        """Run the submit command, with ``submission.tag`` where ``poll`` will find it."""
        raise NotImplementedError

    def submitted_ids(self, stdout: str, submission: Submission) -> list[str]:
        """Return the job ids in the submit command's output, or [] if it shows none."""
        raise NotImplementedError

    def cancel_targets(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> list[str]:
        """Return the arguments with which the cancel command ends these jobs."""
        raise NotImplementedError

    def cancel_failed(self, output: Output) -> bool:
        """Return whether the cancel command may have left one of its jobs alive."""
        harmless = re.search(self.already_ended, output.stdout + output.stderr)
        return bool(output.returncode) and not harmless

    def queues(self) -> dict[str, str]:
        """Return each queue's limits in words, by the queue's name."""
        return {}

    # What a libdrmaa session uses, when it submits and this session polls

    def tag_option(self, submission: Submission) -> str:
        """Return the native option that tags a submission."""
        return ""

    def submitted(self, job_ids: Sequence[str], submission: Submission) -> None:
        """Take note of a job array that libdrmaa has submitted."""

    def why_refused(self, submission: Submission) -> str:
        """Return the error of a trial submission, where that says more than libdrmaa does."""
        return ""


def user() -> str:
    """Return the name of the user whose jobs these are."""
    return pwd.getpwuid(os.getuid()).pw_name


def run(*command: str, stdin: str = "", until: str = "(?!)", **env: str) -> Output:
    """Run a command, with the further variables ``env``.

    If its stderr comes to match ``until``, the command is killed and counts as failed. That is for
    commands that would otherwise keep retrying.
    """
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
    """Kill a command and its children, since it may be a site's wrapper around the real one."""
    import psutil  # imported late, to keep the keeper small

    with contextlib.suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            process.kill()


def check_output(*command: str, **env: str) -> str:
    """Return a command's output, or raise ``UnreachableError`` if the command fails."""
    output = run(*command, **env)
    if output.returncode:
        raise command_error(output)
    return output.stdout


def ask_with_path(directory: str, script: str) -> str:
    """Like ``ask``, for a line of bash, with a directory that a job's PATH may lack."""
    return check_output("/bin/bash", "-c", f"PATH={directory}:$PATH; {script}")


def visible_gpus() -> int:
    """Count this process's GPUs, for batch systems that do not say what each node was granted."""
    return len(re.findall(r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")))


def command_error(output: Output) -> UnreachableError:
    """Return the error for a command that failed."""
    words = " ".join((output.stderr or output.stdout).split())[:500]
    return UnreachableError(f"{output.args[0]} failed: {words or f'status {output.returncode}'}")


def task_ids(array: str, pattern: str, submission: Submission) -> list[str]:
    """Return the ids of a submission's jobs. ``pattern`` is formatted with the array and index."""
    if not submission.is_array:
        return [array]
    return [pattern.format(array, index) for index in range(1, submission.count + 1)]


def listed_ranges(
    spans: Mapping[str, list[tuple[int, int]]], whole_arrays: Collection[str], pattern: str
) -> list[str]:
    """Return one word for each array. ``pattern`` is formatted with it and a list like 1-3,7-7."""
    return [
        pattern.format(array, ",".join(f"{first}-{last}" for first, last in runs))
        if runs and array not in whole_arrays
        else array
        for array, runs in spans.items()
    ]
