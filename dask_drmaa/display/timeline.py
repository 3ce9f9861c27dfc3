"""Jobs' lives as bars on one axis of time."""

from collections.abc import Collection, Iterator
from html import escape
from time import monotonic

from ..control.history import JobRecord
from ..utils import units
from . import html
from .jobs import alike, note

#: They stand out on white and on black, and differ for colour-blind readers too.
_COLOURS = {
    "queued": "#9a9a9a",
    "starting": "#9bd0f0",
    "running": "#2b8cc9",
    "draining": "#e69f00",
    "ended": "#009e73",
    "failed": "#e0401a",
}
#: Up to so many jobs have a label each, and so many have a bar.
_LABELLED, _BARS = 12, 60


def timeline(jobs: Collection[JobRecord]) -> str:
    if not jobs:
        return ""
    counts = {run[0]: len(run) for run in alike(jobs)}
    shown, now = _sample(counts), monotonic()
    first = min(job.status.array.submitted_at for job in shown)
    span = max(1, max(job.status.ended_at or now for job in shown) - first)
    height = 16 if len(shown) <= _LABELLED else max(3, 180 // len(shown))
    bars = "".join(_bar(job, counts[job], first, span, now, height) for job in shown)
    number = sum(counts[job] for job in shown)
    sample = f"{number:,} of {len(jobs):,} jobs" if number < len(jobs) else ""
    axis = ", ".join(filter(None, [sample, f"{units.short_time(span)} from left to right"]))
    legend = "".join(
        f'<span style="color: {colour}">&#9632;</span> {html.text(name)} &ensp;'
        for name, colour in _COLOURS.items()
    )
    foot = f'<div style="line-height: 1.8; font-size: 85%">{legend}{html.text(axis)}</div>'
    return f'<div style="max-width: 760px">{bars}{foot}</div>'


def _sample(jobs: Collection[JobRecord]) -> list[JobRecord]:
    """The latest failures, and the others evenly, in the order of their submission."""
    failed = [job for job in jobs if job.status.failed][-_BARS // 2 :]
    others = sorted(set(jobs) - set(failed), key=_order)
    room = min(_BARS - len(failed), len(others))
    return sorted(failed + [others[n * len(others) // room] for n in range(room)], key=_order)


def _order(job: JobRecord) -> tuple[float, float, str]:
    return job.status.array.submitted_at, job.status.started_at or float("inf"), job.job_id


def _phases(job: JobRecord, now: float) -> Iterator[tuple[str, float, float]]:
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
    def box(colour: str, begin: float, width: str) -> str:
        where = f"left: {100 * max(0, begin - first) / span:.2f}%; width: {width}"
        style = f"position: absolute; top: 0; bottom: 1px; {where}; background: {_COLOURS[colour]}"
        return f'<div style="{style}"></div>'

    boxes = [box(phase, a, f"{100 * (b - a) / span:.2f}%") for phase, a, b in _phases(job, now)]
    if ended := job.status.ended_at:
        boxes.append(box("failed" if job.status.failed else "ended", ended, "6px"))
    style = f"flex: none; width: 9em; overflow: hidden; font-size: 85%; line-height: {height}px"
    name = job.job_id + f" +{count - 1:,}" * (count > 1)
    label = html.text(name, "div", style) if height == 16 else ""
    title = escape(" ".join(filter(None, [name, str(job.state), note(job.status)])))
    track = f'<div style="position: relative; flex: 1; margin-right: 6px">{"".join(boxes)}</div>'
    return f'<div title="{title}" style="display: flex; height: {height}px">{label}{track}</div>'
