"""Show jobs as a table, and as lines that report their changes."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from ..control.history import JobRecord
from ..control.interface import Event, JobEvent, JobStatus, State
from ..utils import units
from ..utils.output import aligned
from . import html

_HEADINGS = ("job", "pool", "state", "host", "queued for", "time left", "note")
_HTML_HEADINGS = ("job", "pool", "state", "host", "since", "ends by", "note")
_ORDER = [State.DRAINING, State.STARTING, State.HELD, State.QUEUED, State.RUNNING, State.ENDED]
#: The table has at most this many rows for each state, and as many again for failed jobs.
_ROWS = 8


class JobTable(dict[str, JobRecord]):
    """A dict of jobs by id that prints as a table. Jobs submitted later are not added to it."""

    def __repr__(self) -> str:
        return aligned([_HEADINGS, *self._rows(_durations)]) if self else "no jobs"

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))  # IPython would print a dict

    def _repr_html_(self) -> str:
        return html.table(_HTML_HEADINGS, self._rows(_times_of_day)) if self else "<p>No jobs.</p>"

    def _rows(self, times: Callable[[JobStatus], tuple[str, str]]) -> list[tuple[str, ...]]:
        """Return a few rows for each state, with failed jobs first, and a count of the rest."""
        groups: dict[tuple[int, bool], list[JobRecord]] = {}
        for job in self.values():
            groups.setdefault((_ORDER.index(job.state), not job.status.failed), []).append(job)
        rows = []
        for _, jobs in sorted(groups.items()):
            state = jobs[0].state
            runs = group_alike(jobs)
            if state is State.ENDED:
                runs.reverse()  # the latest first
            rows += [_row(run, times(run[0].status)) for run in runs[:_ROWS]]
            if rest := sum(map(len, runs[_ROWS:])):
                rows.append((f"{rest:,} more", "", str(state), "", "", "", ""))
        return rows


def group_alike(jobs: Iterable[JobRecord]) -> list[list[JobRecord]]:
    """Group jobs that can share a row: neighbours in an array that are alike and never started."""

    def likeness(job: JobRecord) -> object:
        if job.status.started_at is None and job.status.array.parse_id(job.job_id).task is not None:
            return job.status.array.number, job.state, job.reason, job.detail, job.exit_status
        return job

    return [list(run) for _, run in itertools.groupby(jobs, likeness)]


def _row(jobs: list[JobRecord], times: tuple[str, str]) -> tuple[str, ...]:
    job = jobs[0]
    label = _label([each.job_id for each in jobs], job.status)
    state = "failed" if job.state is State.ENDED and job.status.failed else str(job.state)
    return label, job.pool, state, job.host or "", *times, note(job.status)


def _label(job_ids: Sequence[str], status: JobStatus) -> str:
    """Name some jobs of one array, as a range only if it holds no other job."""
    if len(job_ids) == 1:
        return job_ids[0]
    first, *_, last = sorted(job_ids, key=status.array.parse_id)
    spans = status.array.id_format.spans(job_ids).values()
    if [len(runs) for runs in spans] == [1]:
        return f"{first} to {last} ({len(job_ids):,} jobs)"
    return f"{first} and {len(job_ids) - 1:,} more"


def _durations(job: JobStatus) -> tuple[str, str]:
    """Return how long a job has been in the queue, and how much time it has left."""
    now = monotonic()
    waited = units.short_time((job.started_at or job.ended_at or now) - job.array.submitted_at)
    return waited, units.short_time(job.limit_at - now) if job.limit_at and not job.ended_at else ""


def _times_of_day(job: JobStatus) -> tuple[str, str]:
    """Return when a job was submitted, started or ended, and when it reaches its time limit."""
    since = html.clock(job.ended_at or job.started_at or job.array.submitted_at, "%H:%M")
    return since, html.clock(job.limit_at, "%H:%M") if job.limit_at and not job.ended_at else ""


def note(job: JobStatus) -> str:
    """Return why a job is waiting, is leaving or has ended."""
    status = "" if job.exit_status is None else f"exit status {job.exit_status}"
    return "; ".join(
        filter(None, [str(job.reason or ""), status, " ".join(job.detail_with_cause.split())])
    )


def counts(jobs: Collection[JobRecord], failed: int) -> str:
    """Return a summary such as "2 queued, 5 running, 0 failed".

    ``jobs`` need not hold all that have ended, so the caller counts the failed ones.
    """
    states = Counter(job.state for job in jobs)
    queued = states[State.QUEUED] + states[State.HELD]
    running = len(jobs) - queued - states[State.ENDED]
    return f"{queued:,} queued, {running:,} running, {failed:,} failed"


class Changes:
    """Turns a stream of events into lines for a terminal or a log."""

    def __init__(self) -> None:
        #: The line that was last shown for each live job.
        self._shown: dict[str, str] = {}

    def lines(self, events: Iterable[Event]) -> Iterator[str]:
        """Yield a line for each changed job. Neighbours that change in the same way share one."""
        job_events = (event for event in events if isinstance(event, JobEvent))
        latest = {job_id: event.status for event in job_events for job_id in event.job_ids}
        lines = {job_id: _describe(status) for job_id, status in latest.items()}
        changed = [job_id for job_id in lines if lines[job_id] != self._shown.get(job_id)]
        self._shown.update(lines)
        for job_id in [job_id for job_id, status in latest.items() if status.ended_at]:
            del self._shown[job_id]
        runs = itertools.groupby(changed, lambda job_id: (lines[job_id], latest[job_id].array))
        for (line, _), (first, *others) in runs:
            yield f"{_label([first, *others], latest[first])}  {line}"


def _describe(job: JobStatus) -> str:
    where = f" on {job.host}" if job.host else ""
    return ": ".join(filter(None, [f"{job.shown_state}{where}", note(job)]))
