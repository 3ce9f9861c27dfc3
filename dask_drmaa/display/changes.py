"""Jobs' changes as lines of a log."""

import itertools
from collections.abc import Iterable, Iterator

from ..control.interface import Event, JobEvent, JobStatus
from .table import note


class Changes:
    def __init__(self) -> None:
        #: The last line of each live job.
        self._shown: dict[str, str] = {}

    def lines(self, events: Iterable[Event]) -> Iterator[str]:
        """Neighbours that change alike share a line."""
        of_jobs = (event for event in events if isinstance(event, JobEvent))
        latest = {job_id: event.status for event in of_jobs for job_id in event.job_ids}
        lines = {job_id: _describe(status) for job_id, status in latest.items()}
        changed = [job_id for job_id in lines if lines[job_id] != self._shown.get(job_id)]
        self._shown.update(lines)
        for job_id in [job_id for job_id, status in latest.items() if status.ended_at]:
            del self._shown[job_id]
        alike = itertools.groupby(changed, lambda job_id: (lines[job_id], latest[job_id].array))
        for (line, _), (first, *others) in alike:
            label = f"{first} to {others[-1]} ({1 + len(others)} jobs)" if others else first
            yield f"{label}  {line}"


def _describe(job: JobStatus) -> str:
    where = f" on {job.host}" if job.host else ""
    return ": ".join(filter(None, [f"{job.shown_state}{where}", note(job)]))
