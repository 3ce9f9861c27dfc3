"""Show the phases of each job as a bar, on one axis of time."""

from collections.abc import Collection, Iterator
from html import escape
from time import monotonic

from ..control.history import JobRecord
from . import html
from .jobs import group_alike, note

#: These colours stand out on white and on black, and differ for colour-blind readers too.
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
_LABELLED_HEIGHT, _LABEL_WIDTH = 16, "90px"
#: The axis is labelled at both ends, and divided into this many parts.
_AXIS_PARTS = 4


def timeline(jobs: Collection[JobRecord], submitted: int) -> str:
    """Return the timeline as HTML. ``jobs`` are the latest of all that were ``submitted``."""
    sizes = {run[0]: len(run) for run in group_alike(jobs)}
    shown, now = _sample(sizes), monotonic()
    first = min(job.status.array.submitted_at for job in shown)
    span = max(_AXIS_PARTS, max(job.status.ended_at or now for job in shown) - first)
    has_labels = len(shown) <= _LABELLED
    height = _LABELLED_HEIGHT if has_labels else max(3, 180 // len(shown))
    bars = "".join(_bar(job, sizes[job], first, span, now, height) for job in shown)
    number = sum(sizes[job] for job in shown)
    sample = f"A sample: {number:,} of {submitted:,} jobs" if number < submitted else ""
    legend = "".join(
        f'<span style="color: {colour}">&#9632;</span> {html.text(name)} &ensp;'
        for name, colour in _COLOURS.items()
    )
    axis = _axis(first, span, _LABEL_WIDTH if has_labels else "0")
    return f'{bars}<div style="font-size: 85%; margin-bottom: 4px">{axis}{legend}{sample}</div>'


def _axis(first: float, span: float, indent: str) -> str:
    """Return a line with ticks, and the time of day at each."""
    pattern, tick = "%H:%M:%S" if span < 1200 else "%H:%M", f"1px solid {html.GREY}"
    ticks = f'<div style="flex: 1; height: 4px; border-right: {tick}"></div>' * _AXIS_PARTS
    times = [html.clock(first + span * n / _AXIS_PARTS, pattern) for n in range(_AXIS_PARTS + 1)]
    # The inner labels are centred on their ticks, so the outer ones have half as much room.
    styles = [
        "flex: 1",
        *["flex: 2; text-align: center"] * (_AXIS_PARTS - 1),
        "flex: 1; text-align: right",
    ]
    labels = "".join(map(html.text, times, ["div"] * len(times), styles))
    return (
        f'<div style="margin: 2px 6px 0 {indent}">'
        f'<div style="display: flex; border-top: {tick}; border-left: {tick}">{ticks}</div>'
        f'<div style="display: flex">{labels}</div></div>'
    )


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
    style = f"flex: none; width: {_LABEL_WIDTH}; overflow: hidden; font-size: 85%; line-height: 1.3"
    name = f"{job.job_id} +{count - 1:,}" if count > 1 else job.job_id
    label = html.text(name, "div", style) if height == _LABELLED_HEIGHT else ""
    title = escape(" ".join(filter(None, [name, str(job.state), note(job.status)])))
    track = f'<div style="position: relative; flex: 1; margin-right: 6px">{"".join(boxes)}</div>'
    return f'<div title="{title}" style="display: flex; height: {height}px">{label}{track}</div>'
