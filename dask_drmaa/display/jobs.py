"""Show jobs: as a table, as lines that report their changes, and as a timeline."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from html import escape
from time import monotonic
from typing import Any

from ..control.history import JobRecord
from ..control.interface import Event, JobEvent, JobStatus, State
from ..utils import units
from ..utils.output import aligned
from . import html

_HEADINGS = ("job", "pool", "state", "host", "queued for", "time left", "note")
_ORDER = [State.DRAINING, State.STARTING, State.HELD, State.QUEUED, State.RUNNING, State.ENDED]
#: The table has at most this many rows for each state, and as many again for failed jobs.
_ROWS = 8
#: The timeline's colours stand out on white and on black, and differ for colour-blind readers too.
_COLOURS = {
    "queued": "#9a9a9a",
    "starting": "#9bd0f0",
    "running": "#2b8cc9",
    "draining": "#e69f00",
    "ended": "#009e73",
    "failed": "#e0401a",
}
#: The timeline has at most this many bars.
_BARS = 60
#: The bars have labels only if there are at most this many.
_LABELLED = 12


class JobTable(dict[str, JobRecord]):
    """A dict of jobs by id that prints as a table. Jobs submitted later are not added to it."""

    def __repr__(self) -> str:
        return aligned([_HEADINGS, *self._rows()]) if self else "no jobs"

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))  # IPython would print a dict

    def _repr_html_(self) -> str:
        return html.table(_HEADINGS, self._rows()) if self else "<p>No jobs.</p>"

    def _rows(self) -> list[tuple[str, ...]]:
        """Return the rows by state, with failed jobs first and the surplus summed up."""
        groups: dict[tuple[int, bool], list[JobRecord]] = {}
        for job in self.values():
            groups.setdefault((_ORDER.index(job.state), not job.status.failed), []).append(job)
        rows = []
        for _, jobs in sorted(groups.items()):
            state = jobs[0].state
            runs = _runs(jobs)
            if state is State.ENDED:
                runs.reverse()  # the latest first
            rows += [_row(run) for run in runs[:_ROWS]]
            if rest := sum(map(len, runs[_ROWS:])):
                rows.append((f"{rest} more", "", str(state), "", "", "", ""))
        return rows


def _runs(jobs: Iterable[JobRecord]) -> list[list[JobRecord]]:
    """Group jobs that can share a row: neighbours in an array that are alike and never started."""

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
    """Return why a job is waiting, is leaving or has ended."""
    status = "" if job.exit_status is None else f"exit status {job.exit_status}"
    return "; ".join(
        filter(None, [str(job.reason or ""), status, " ".join(job.detail_with_cause.split())])
    )


def counts(jobs: Collection[JobRecord]) -> str:
    """Return a summary such as "2 queued, 5 running, 0 failed"."""
    states = Counter(job.state for job in jobs)
    queued = states[State.QUEUED] + states[State.HELD]
    running = len(jobs) - queued - states[State.ENDED]
    failed = sum(job.status.failed for job in jobs if job.state is State.ENDED)
    return f"{queued} queued, {running} running, {failed} failed"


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
            label = f"{first} to {others[-1]} ({1 + len(others)} jobs)" if others else first
            yield f"{label}  {line}"


def _describe(job: JobStatus) -> str:
    where = f" on {job.host}" if job.host else ""
    return ": ".join(filter(None, [f"{job.shown_state}{where}", note(job)]))


def timeline(jobs: Collection[JobRecord]) -> str:
    """Return HTML that shows the phases of each job as a bar, on one axis of time."""
    if not jobs:
        return ""
    sizes = {run[0]: len(run) for run in _runs(jobs)}
    shown, now = _sample(sizes), monotonic()
    first = min(job.status.array.submitted_at for job in shown)
    span = max(1, max(job.status.ended_at or now for job in shown) - first)
    height = 16 if len(shown) <= _LABELLED else max(3, 180 // len(shown))
    bars = "".join(_bar(job, sizes[job], first, span, now, height) for job in shown)
    number = sum(sizes[job] for job in shown)
    sample = f"{number:,} of {len(jobs):,} jobs" if number < len(jobs) else ""
    axis = ", ".join(filter(None, [sample, f"{units.short_time(span)} from left to right"]))
    legend = "".join(
        f'<span style="color: {colour}">&#9632;</span> {html.text(name)} &ensp;'
        for name, colour in _COLOURS.items()
    )
    foot = f'<div style="line-height: 1.8; font-size: 85%">{legend}{html.text(axis)}</div>'
    return f'<div style="max-width: 760px">{bars}{foot}</div>'


def _sample(jobs: Collection[JobRecord]) -> list[JobRecord]:
    """Choose the latest failures and an even sample of the other jobs, in order of submission."""
    failed = [job for job in jobs if job.status.failed][-_BARS // 2 :]
    others = sorted(set(jobs) - set(failed), key=_age)
    room = min(_BARS - len(failed), len(others))
    return sorted(failed + [others[n * len(others) // room] for n in range(room)], key=_age)


def _age(job: JobRecord) -> tuple[float, float, str]:
    return job.status.array.submitted_at, job.status.started_at or float("inf"), job.job_id


def _phases(job: JobRecord, now: float) -> Iterator[tuple[str, float, float]]:
    """Yield the name, beginning and end of each phase of a job, the latest first."""
    status = job.status
    begins = {
        "draining": status.draining_at,
        "running": status.connected_at,
        "starting": status.started_at,
        "queued": status.array.submitted_at,
    }
    end = status.ended_at or now
    for phase, begin in begins.items():
        if begin is not None and begin < end:
            yield phase, begin, end
            end = begin


def _bar(job: JobRecord, count: int, first: float, span: float, now: float, height: int) -> str:
    """Return the bar for ``count`` jobs like ``job``. The axis runs ``span`` s from ``first``."""

    def box(colour: str, begin: float, width: str) -> str:
        where = f"left: {100 * max(0, begin - first) / span:.2f}%; width: {width}"
        style = f"position: absolute; top: 0; bottom: 1px; {where}; background: {_COLOURS[colour]}"
        return f'<div style="{style}"></div>'

    boxes = [box(phase, a, f"{100 * (b - a) / span:.2f}%") for phase, a, b in _phases(job, now)]
    if ended := job.status.ended_at:
        boxes.append(box("failed" if job.status.failed else "ended", ended, "6px"))
    style = f"flex: none; width: 9em; overflow: hidden; font-size: 85%; line-height: {height}px"
    name = f"{job.job_id} +{count - 1:,}" if count > 1 else job.job_id
    label = html.text(name, "div", style) if height == 16 else ""
    title = escape(" ".join(filter(None, [name, str(job.state), note(job.status)])))
    track = f'<div style="position: relative; flex: 1; margin-right: 6px">{"".join(boxes)}</div>'
    return f'<div title="{title}" style="display: flex; height: {height}px">{label}{track}</div>'
