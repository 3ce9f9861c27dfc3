"""A whole cluster as HTML, for the notebook and the dashboard alike.

The overview comes in sections. A live view replaces only the sections that have changed, so text
that is selected in the others stays selected. That is why sections with text worth copying give
times of day, and no times that count up or down.
"""

import math
from collections.abc import Mapping, Sequence

from ..control.history import History
from ..control.interface import Control, PoolStatus, Snapshot, TimedWarning
from ..utils import units
from ..utils.output import counted
from . import html, tasks
from .jobs import JobTable, counts
from .timeline import timeline
from .usage import Usage, amount

#: A live view says that it is out of date after this long without an update.
STALE_SECONDS = 10
#: Warnings beyond the latest few are folded away. Those of paused pools never are.
_UNFOLDED_WARNINGS = 3


def sections(
    kind: str, name: str, control: Control, history: History, is_closed: bool = False
) -> dict[str, str]:
    """Return the HTML of each section by its name, the most urgent first. Some may be empty."""
    snapshot, jobs = control.snapshot(), JobTable(history.jobs())
    usage = Usage(control.usage(fresh=False))
    contents = {
        "title": _title(kind, name, snapshot, is_closed),
        "staleness": "" if is_closed else _staleness(snapshot.time),
        "warnings": _warnings(snapshot.warnings),
        "tasks": tasks.progress_bar(snapshot.tasks, is_closed),
        "counts": "" if is_closed else _counts(snapshot, history, jobs),
        "addresses": "" if is_closed else _addresses(snapshot),
        "pools": _pools(snapshot, history, is_closed),
        "timeline": html.heading("Jobs") + timeline(jobs.values(), usage.jobs) if jobs else "",
        "jobs": _jobs(jobs, usage.jobs) if jobs else "",
        "usage": _usage(usage, snapshot.max_core_hours, is_closed) if usage.jobs else "",
    }
    style = f"margin-left: {html.INDENT}; max-width: 900px; line-height: 1.5"
    return {key: it and f'<div style="{style}">{it}</div>' for key, it in contents.items()}


def as_static(parts: Mapping[str, str], time: float) -> str:
    """Join the sections for an output that is never updated, and say when it was true."""
    moment = html.clock(time, "%H:%M:%S %Z")
    note = html.line(f"As of {moment}.", f"margin-left: {html.INDENT}; color: {html.GREY}")
    return "".join({**parts, "staleness": parts["staleness"] and note}.values())


def _title(kind: str, name: str, snapshot: Snapshot, is_closed: bool) -> str:
    icon = (
        f"float: left; margin-left: -{html.INDENT}; width: 24px; height: 24px; "
        "background: #e1e1e1; border: 3px solid #9d9d9d; border-radius: 5px"
    )
    badge = "border: 1px solid; border-radius: 4px; padding: 0 6px; margin-left: 8px"
    return "".join(
        [
            f'<div style="{icon}"></div>',
            html.text(kind, style="font-size: 130%; font-weight: bold"),
            html.text("Closed", style=badge) if is_closed else "",
            html.line(
                f"{name}, on {snapshot.site.system}" if snapshot.site.system else name,
                f"color: {html.GREY}",
            ),
        ]
    )


def _staleness(time: float) -> str:
    """Return a notice that the browser reveals unless a newer one replaces it in time.

    A kernel that has died or been restarted can no longer say so itself.
    """
    notice = html.alert(
        f"Out of date: last updated at {html.clock(time)}",
        "The process that updates this view has ended or is not answering. "
        "Jobs that are shown as running may have ended.",
        html.RED,
    )
    animation = f"animation: drmaa-stale {STALE_SECONDS}s step-end"
    return (
        "<style>@keyframes drmaa-stale { from { height: 0; visibility: hidden } }</style>"
        f'<div style="overflow: hidden; {animation}">{notice}</div>'
    )


def _warnings(warnings: Sequence[TimedWarning]) -> str:
    """Return the warnings whole: those of paused pools, and then the latest first."""
    pauses: list[str] = []
    others: list[str] = []
    for time, event in reversed(warnings):
        if event.is_pause:
            title = f"Paused at {html.clock(time)}: no more jobs are submitted"
            pauses.append(html.alert(title, str(event), html.RED))
        else:
            others.append(html.alert(f"Warning at {html.clock(time)}", str(event), html.AMBER))
    shown, folded = others[:_UNFOLDED_WARNINGS], others[_UNFOLDED_WARNINGS:]
    if folded:
        shown.append(f"<details><summary>Earlier warnings</summary>{''.join(folded)}</details>")
    return "".join([*pauses, *shown])


def _facts(facts: Mapping[str, str]) -> str:
    """Return labelled pieces of HTML, side by side if there is room."""
    cells = (
        f'<div style="flex: 1 1 20em"><strong>{label}:</strong> {value}</div>'
        for label, value in facts.items()
    )
    return f'<div style="display: flex; flex-wrap: wrap; margin-top: 4px">{"".join(cells)}</div>'


def _counts(snapshot: Snapshot, history: History, jobs: JobTable) -> str:
    job_counts = counts(jobs.values(), snapshot.failed_jobs)
    return _facts({"Workers": f"{history.workers():,}", "Jobs": job_counts})


def _addresses(snapshot: Snapshot) -> str:
    if not snapshot.address:
        return ""
    link, address = html.link(snapshot.dashboard_link), html.text(snapshot.address)
    return _facts({"Dashboard": link, "Scheduler": address})


def _pools(snapshot: Snapshot, history: History, is_closed: bool) -> str:
    rows = [
        (name, "" if is_closed else size(pool, history.workers(name)), _describe_job(pool))
        for name, pool in snapshot.pools.items()
    ]
    return html.heading("Pools") + html.table(("pool", "size", "each job"), rows)


def _jobs(jobs: JobTable, submitted: int) -> str:
    older = submitted - len(jobs)
    note = f"Not listed: {counted(older, 'job')} that ended earlier." if older > 0 else ""
    return jobs._repr_html_() + html.line(note, f"color: {html.GREY}")


def _usage(usage: Usage, limit: float | None, with_advice: bool) -> str:
    of_limit = f": {amount(usage.core_hours)} of max_core_hours={limit:g}" if limit else ""
    return html.heading(f"Usage{of_limit}") + usage._repr_html_(with_advice)


def size(pool: PoolStatus, connected: int) -> str:
    """Describe a pool's size, as in "Paused. 0 of 2 workers."."""
    sentences = ["Paused."] if pool.paused else []
    if connected > pool.wanted:
        sentences.append(f"{counted(connected, 'worker')}, {pool.wanted:,} wanted.")
    else:
        sentences.append(f"{connected:,} of {counted(pool.wanted, 'worker')}.")
    if (bounds := pool.settings) and bounds.maximum < math.inf:
        sentences.append(f"Adapts from {bounds.minimum:,} to {bounds.maximum:,}.")
    elif bounds:
        sentences.append(f"Adapts from {bounds.minimum:,} up.")
    elif pool.adapts:
        sentences.append("Adapts.")
    if pool.idle:
        sentences.append("Idle until its next task.")
    return " ".join(sentences)


def _describe_job(pool: PoolStatus) -> str:
    """Describe what one job of a pool asks for."""
    spec = pool.spec
    nodes = f"{spec.nodes} nodes, each with " if spec.nodes > 1 else ""
    facts = [
        nodes + counted(spec.cores, "core"),
        spec.processes > 1 and f"{spec.processes} workers",
        spec.memory and units.short_size(spec.memory),
        spec.gpus and counted(spec.gpus, "GPU"),
        spec.queue and f"queue {spec.queue}",
        spec.account_or_project and f"account {spec.account_or_project}",
        spec.walltime and f"walltime {units.hms(spec.walltime)}",
        " ".join(word for lines in spec.option_sources for word in " ".join(lines).split()),
    ]
    return ", ".join(str(fact) for fact in facts if fact)
