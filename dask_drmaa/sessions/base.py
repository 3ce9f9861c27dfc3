"""The protocol that every session follows, and a way to run a batch system's commands."""

from __future__ import annotations

import os
import pwd
import subprocess
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..dialects import Site
from ..errors import SubmissionError, UnreachableError
from ..jobs import Report


@dataclass(frozen=True)
class Submission:
    """One job array."""

    #: DRMAA template attributes. The command is always a shell, and its argument our script.
    template: Mapping[str, Any]
    count: int
    #: Marks these jobs in the queue, in case the answer to the submission is lost.
    tag: str
    #: What the script reads, for batch systems that carry files to the node.
    inputs: tuple[str, ...] = ()


class Session(Protocol):
    """Any call raises ``UnreachableError`` when the batch system gives no readable answer."""

    site: Site

    def submit(self, submission: Submission) -> list[str]:
        """The new jobs' ids. A refusal raises ``SubmissionError``."""

    def states(self, job_ids: Sequence[str]) -> dict[str, Report]:
        """A job is left out if nothing certain is known of it."""

    def terminate(self, job_ids: Sequence[str], whole: Collection[str]) -> None:
        """Ended jobs are fine. No job of the arrays in ``whole`` is meant to live on."""

    def find(self, submission: Submission) -> list[str] | None:
        """The ids of a submission whose answer was lost. None if there is no way to tell."""

    def close(self) -> None: ...


def user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def run(*command: str, stdin: str = "", **env: str) -> subprocess.CompletedProcess[str]:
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
    done = run(*command, **env)
    if done.returncode:
        raise unanswered(done)
    return done.stdout


def unanswered(done: subprocess.CompletedProcess[str]) -> UnreachableError:
    words = " ".join((done.stderr or done.stdout).split())[:500]
    return UnreachableError(f"{done.args[0]} failed: {words or f'status {done.returncode}'}")


def refuse_others(submission: Submission, *supported: str) -> None:
    """For sessions that imitate DRMAA: an attribute is honoured or refused, never dropped."""
    usual = {"remoteCommand", "args", "jobName", "nativeSpecification", "workingDirectory"}
    others = submission.template.keys() - usual - {"outputPath", "errorPath", *supported}
    if others:
        raise SubmissionError(
            f"The template attribute {min(others)!r} works only through libdrmaa. "
            "Give the batch system's own option in job_extra_directives instead."
        )


def log_path(submission: Submission, attribute: str, index: str) -> str:
    """A DRMAA log path as a plain one, with ``index`` in the place of the task's number."""
    template = submission.template
    path: str = template["outputPath" if template.get("joinFiles") else attribute]
    return path.partition(":")[2].replace("$drmaa_incr_ph$", index)


def is_held(submission: Submission) -> bool:
    return submission.template.get("jobSubmissionState") == "drmaa_hold"
