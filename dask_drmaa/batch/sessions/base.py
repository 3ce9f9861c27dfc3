"""What every session does."""

from collections.abc import Collection, Sequence

from ..jobs import Listing
from ..requests import ClusterTag, Site, Submission


class Session:
    """Any call raises ``UnreachableError`` when the batch system gives no readable answer.

    ``submit`` has a thread of its own, and may run at the same time as another call.
    """

    site: Site

    def submit(self, submission: Submission) -> list[str]:
        """The new jobs' ids. A refusal raises ``SubmissionError``."""
        raise NotImplementedError

    def survey(self, job_ids: Sequence[str], tag: ClusterTag) -> Listing:
        """What is known of these jobs and, where the site is searchable, of all with the tag."""
        raise NotImplementedError

    def terminate(self, job_ids: Sequence[str], whole: Collection[str]) -> None:
        """Ended jobs are fine. No job of the arrays in ``whole`` is meant to live on."""
        raise NotImplementedError

    def close(self) -> None:
        pass
