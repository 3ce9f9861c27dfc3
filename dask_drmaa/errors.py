"""What can go wrong. Each message names the cause and the next step."""

import difflib
from collections.abc import Iterable

RAISE_BUDGET = "To go on, raise cluster.max_core_hours, or --max-core-hours in a shell."
UNUSED_NODES = (
    "The native options ask for several nodes, but a job's workers use only the first. To use them "
    "all, give their number in nodes=."
)


class BatchSystemError(Exception):
    """Base of every error that comes from the batch system or its jobs."""


class LibraryNotFoundError(BatchSystemError):
    """There is no libdrmaa in any of the usual places."""


class LibraryLoadError(BatchSystemError):
    """There is a libdrmaa, but it cannot be used."""


class UnreachableError(BatchSystemError):
    """The batch system gave no answer, so a request may or may not have taken effect."""


class SubmissionError(BatchSystemError):
    """The batch system refused a submission."""

    #: The refusal alone, without the list of queues or other advice.
    summary = ""
    #: Whether the batch system says that the cause will pass.
    retryable = False
    #: Whether that cause is a limit on the number of jobs, and whether fewer may be accepted now.
    at_limit = False
    fewer_may_fit = True
    #: Whether the array was larger than the site allows, and the most, where that is known.
    too_large = False
    array_limit: int | None = None
    #: Whether its words speak of arrays or name no cause, so that a plain job may be accepted.
    blames_arrays = False
    #: Whether the words are a wrapper's own, which may have submitted the jobs before it failed.
    may_have_arrived = False


class WorkerStartError(BatchSystemError):
    """Jobs keep ending before they do any work, so no more are submitted."""


class ClosedError(RuntimeError):
    """A cluster was used after it closed, or closed during the call."""

    def __init__(self, message: str = "The cluster is closed. Make a new one.") -> None:
        super().__init__(message)


def suggestion(word: object, valid: Iterable[str]) -> str:
    """The sentence that follows a complaint about an unknown ``word``."""
    by_lower = {name.lower(): name for name in valid}
    if nearest := difflib.get_close_matches(str(word).lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower.values()))}."


def connection_advice(address: str) -> str:
    return (
        f"No worker reached the scheduler at {address}. If the nodes know its host by another "
        'name, set scheduler_options={"contact_address": ...}; if a firewall is in the way, set '
        'scheduler_options={"port": ...}; to use another network, set interface=.'
    )
