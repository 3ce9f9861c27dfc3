"""What every session does."""

from collections.abc import Collection, Sequence

from ..jobs import Report
from ..requests import Site, Submission


class Session:
    """Any call raises ``UnreachableError`` when the batch system gives no readable answer."""

    site: Site

    def submit(self, submission: Submission) -> list[str]:
        """The new jobs' ids. A refusal raises ``SubmissionError``."""
        raise NotImplementedError

    def states(self, job_ids: Sequence[str]) -> dict[str, Report]:
        """A job is left out if nothing certain is known of it."""
        raise NotImplementedError

    def terminate(self, job_ids: Sequence[str], whole: Collection[str]) -> None:
        """Ended jobs are fine. No job of the arrays in ``whole`` is meant to live on."""
        raise NotImplementedError

    def find(self, submission: Submission) -> list[str] | None:
        """The ids of a submission whose answer was lost. None if there is no way to tell."""
        return None

    def close(self) -> None:
        pass
