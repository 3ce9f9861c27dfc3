"""The errors, and parts of their messages. A message names the cause and the fix."""

import difflib
import re
from collections.abc import Iterable

RAISE_BUDGET = "To go on, raise cluster.max_core_hours, or --max-core-hours in a shell."
UNUSED_NODES = (
    "The native options ask for several nodes, but a job's workers use only the first. To use them "
    "all, give their number in nodes=."
)


class BatchSystemError(Exception):
    """Base of every error that comes from the batch system or its jobs.

    It is also raised itself, for example when ``max_core_hours`` is used up, or when walltimes
    keep interrupting a task.

    Parameters
    ----------
    *args : str
        The message, which names the cause and the next step.
    """

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a log or the batch system


class LibraryNotFoundError(BatchSystemError):
    """There is no libdrmaa in any of the usual places.

    Set ``DRMAA_LIBRARY_PATH``, or choose a ``backend`` that uses the batch system's commands.

    Parameters
    ----------
    *args : str
        The message, which says how to provide the library.
    """


class LibraryLoadError(BatchSystemError):
    """A libdrmaa was found, but it cannot be loaded or its batch system is not recognised.

    Parameters
    ----------
    *args : str
        The message, which says what is wrong with the library.
    """


class UnreachableError(BatchSystemError):
    """The batch system gave no answer, so a request may or may not have taken effect.

    Parameters
    ----------
    *args : str
        The message, which says what failed or timed out.
    """

    #: Whether it was we who ended the request, because it took longer than ``batch_timeout``.
    timed_out = False


class SubmissionError(BatchSystemError):
    """The batch system refused a submission, or says that a job can never run.

    Parameters
    ----------
    *args : str
        The message, which quotes the batch system.
    """

    #: The batch system's refusal, without the list of queues or other advice.
    summary = ""
    #: Whether the batch system says that the cause is temporary.
    retryable = False
    #: Whether the cause is a limit on the number of jobs.
    at_limit = False
    #: Whether a submission of fewer jobs may still be accepted under that limit.
    fewer_may_fit = True
    #: Whether the array was larger than the site allows.
    too_large = False
    #: The largest array that the site allows, if the refusal says.
    array_limit: int | None = None
    #: Whether the refusal mentions arrays or names no cause, so that a plain job may be accepted.
    blames_arrays = False
    #: Whether the refusal came from a wrapper, which may have submitted the jobs before it failed.
    may_have_arrived = False


class WorkerStartError(BatchSystemError):
    """Jobs keep ending before they do any work, so no more are submitted.

    Fix the cause, and then call ``scale`` or ``adapt`` to submit again.

    Parameters
    ----------
    *args : str
        The message, with the cause and the end of a failed job's log.
    """


class TaskTimeoutError(BatchSystemError):
    """A task ran for longer than its ``task_timeout``, and was ended.

    Parameters
    ----------
    *args : str
        The message, which names the task and shows where it was stuck.
    """


class ClosedError(RuntimeError):
    """A cluster was used after it closed, or closed during the call."""

    def __init__(self, message: str = "The cluster is closed. Make a new one.") -> None:
        super().__init__(message)


def printable(text: str) -> str:
    """Return text with its control codes spelt out, so that a terminal does not act on them."""
    codes = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(codes, lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def suggestion(word: object, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name nearest to ``word``, or lists them all."""
    by_lower = {name.lower(): name for name in valid}
    if nearest := difflib.get_close_matches(str(word).lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower.values()))}."


def newer_format(path: object, version: object) -> ValueError:
    """Return the error for a file that a later release has written."""
    return ValueError(f"{path} has format {version!r}, which needs a newer dask_drmaa.")


def connection_advice(address: str) -> str:
    """Return what to try when workers cannot connect to the scheduler at ``address``."""
    return (
        f"No worker reached the scheduler at {address}. If the nodes know its host by another "
        'name, set scheduler_options={"contact_address": ...}; if a firewall is in the way, set '
        'scheduler_options={"port": ...}; to use another network, set interface=.'
    )
