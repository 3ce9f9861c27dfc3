"""A table of jobs, as text and as HTML."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from time import monotonic
from typing import Any

from ..control.history import JobRecord
from ..control.interface import Event, JobEvent, JobStatus, State
from ..utils import units
from ..utils.output import aligned
from . import html

_HEADINGS = ("job", "pool", "state", "host", "queued for", "time left", "note")
_ORDER = [State.DRAINING, State.STARTING, State.HELD, State.QUEUED, State.RUNNING, State.ENDED]
#: Rows for each state, and as many again for failures.
_ROWS = 8


class JobTable(dict[str, JobRecord]):
    """Jobs by id, as they were when this was made. Prints as a table."""

    def __repr__(self) -> str:
        return aligned([_HEADINGS, *self._rows()]) if self else "no jobs"

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))  # IPython would print a dict

    def _repr_html_(self) -> str:
        return html.table(_HEADINGS, self._rows()) if self else "<p>No jobs.</p>"

    def _rows(self) -> list[tuple[str, ...]]:
        groups: dict[tuple[int, bool], list[JobRecord]] = {}
        for job in self.values():
            groups.setdefault((_ORDER.index(job.state), not job.status.failed), []).append(job)
        rows = []
        for _, jobs in sorted(groups.items()):
            state = jobs[0].state
            runs = alike(jobs)
            if state is State.ENDED:
                runs.reverse()  # the latest first
            rows += [_row(run) for run in runs[:_ROWS]]
            if rest := sum(map(len, runs[_ROWS:])):
                rows.append((f"{rest} more", "", str(state), "", "", "", ""))
        return rows


def alike(jobs: Iterable[JobRecord]) -> list[list[JobRecord]]:
    """Neighbours in an array that never started share a row."""

    def likeness(job: JobRecord) -> object:
        if job.status.started_at is None and job.status.array.parse_id(job.job_id).task is not None:
            return job.status.array.number, job.state, job.reason, job.detail, job.exit_status
        return job

    return [list(run) for _, run in itertools.groupby(jobs, likeness)]


def _row(jobs: list[JobRecord]) -> tuple[str, ...]:
    job, status, now = jobs[0], jobs[0].status, monotonic()
    waited = (status.started_at or status.ended_at or now) - status.array.submitted_at
    left = status.limit_at - now if status.limit_at and job.state is not State.ENDED else None
    label = job.job_id if len(jobs) == 1 else f"{job.job_id} to {jobs[-1].job_id} ({len(jobs)})"
    times = units.short_time(waited), "" if left is None else units.short_time(left)
    return label, job.pool, str(job.state), job.host or "", *times, note(status)


def note(job: JobStatus) -> str:
    """Why a job waits, leaves or has ended."""
    status = "" if job.exit_status is None else f"exit status {job.exit_status}"
    return "; ".join(filter(None, [str(job.reason or ""), status, " ".join(job.details.split())]))


def counts(jobs: Collection[JobRecord]) -> str:
    states = Counter(job.state for job in jobs)
    queued = states[State.QUEUED] + states[State.HELD]
    running = len(jobs) - queued - states[State.ENDED]
    failed = sum(job.status.failed for job in jobs if job.state is State.ENDED)
    return f"{queued} queued, {running} running, {failed} failed"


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
