"""Sessions, which submit, poll and cancel jobs."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from ..errors import SubmissionError, UnreachableError
from .commands import Output, command_error, run
from .dialect import Dialect
from .jobs import IdFormat, PollResult
from .requests import ClusterTag, Site, Submission


class Session:
    """A connection to a batch system. It lives in the keeper process, and its calls may block.

    The constructor sets ``site``. It and any method raise ``UnreachableError`` when the batch
    system gives no readable answer. ``submit``, ``poll`` and ``terminate`` each have a thread, and
    may run at the same time.
    """

    dialect_class: type[Dialect]
    site: Site

    @property
    def dialect(self) -> Dialect:
        return self.dialect_class(self.site)

    @property
    def id_format(self) -> IdFormat:
        return self.dialect_class.id_format

    @property
    def commands(self) -> "CommandSession | None":
        """The session that runs this batch system's commands, if they are at hand."""
        return None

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
    #: Kills jobs at once, where the cancel command would first let a stopped process continue.
    kill_command: ClassVar[str] = ""

    @property
    def commands(self) -> "CommandSession":
        return self

    def submit(self, submission: Submission) -> list[str]:
        if others := submission.attributes.keys() - _ATTRIBUTES:
            raise SubmissionError(
                f"The template attribute {min(others)!r} works only through libdrmaa. "
                "Give the batch system's own option in job_extra_directives instead."
            )
        output = (self.run_own_command if submission.command else self.run_submit)(submission)
        if job_ids := self.submitted_ids(output.stdout, submission):
            return job_ids
        if output.returncode <= 0 or re.search(self.no_answer, output.stderr):
            raise command_error(output)
        error = self.refusal(output.stderr or output.stdout)
        known = error.retryable or error.too_large or re.search(self.refused, output.stderr)
        error.may_have_arrived = not known
        raise error

    def run_own_command(self, submission: Submission) -> Output:
        """Give the user's submit command a script that holds the whole request."""
        return run(*submission.command, str(self.write_script(submission)))

    def write_script(self, submission: Submission) -> Path:
        """Write a script that is headed by the request, and named after the submission's tag."""
        tag = f"{self.dialect.directive} {self.tag_option(submission)}"
        lines = "#!/bin/bash", tag if submission.shows_tag else "", *self.dialect.header(submission)
        return submission.write_file("\n".join([*lines, f"exec /bin/bash {submission.script}\n"]))

    def terminate(
        self, job_ids: Sequence[str], whole_arrays: Collection[str], command: Sequence[str] = ()
    ) -> None:
        """Cancel jobs with ``command``, or else with the batch system's cancel command."""
        command = command or self.dialect.cancel_command.split()
        outputs = [run(*command, *targets) for targets in self.cancel_calls(job_ids, whole_arrays)]
        for output in filter(self.cancel_failed, outputs):
            raise command_error(output)

    def kill(self, job_ids: Sequence[str]) -> None:
        """End running jobs with ``kill_command``."""
        self.terminate(job_ids, (), self.kill_command.split())

    def cancel_calls(
        self, job_ids: Sequence[str], whole_arrays: Collection[str]
    ) -> list[list[str]]:
        """Return the arguments for each call of the cancel command. Most systems need only one."""
        return [self.cancel_targets(job_ids, whole_arrays)]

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

    def tag_option(self, submission: Submission) -> str:
        """Return the native option that tags a submission."""
        return ""

    # What a libdrmaa session uses, when it submits and this session polls

    def submitted(self, job_ids: Sequence[str], submission: Submission) -> None:
        """Take note of a job array that libdrmaa has submitted."""

    def why_refused(self, submission: Submission) -> str:
        """Return the error of a trial submission, where that says more than libdrmaa does."""
        return ""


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
