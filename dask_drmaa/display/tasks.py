"""Show how far a cluster's tasks have come, and which have failed."""

import textwrap
from collections.abc import Sequence

from ..control.interface import Failure, TaskCounts
from ..errors import printable
from ..utils import units
from . import html

#: The parts of the progress bar. Pending tasks are its empty rest.
_COLOURS = {"done": "#009e73", "failed": "#d55e00", "running": "#56b4e9"}


def summary(counts: TaskCounts, is_closed: bool = False) -> str:
    """Return the counts, and any estimate of the time left, as one line."""
    if is_closed:
        dropped = f"{counts.unfinished:,} dropped at the close"
        return f"Tasks: {counts.done:,} done, {counts.failed:,} failed, {dropped}."
    names = (*_COLOURS, "pending")
    text = f"Tasks: {', '.join(f'{getattr(counts, name):,} {name}' for name in names)}."
    if counts.unfinished and counts.seconds_left is not None:
        return f"{text} About {units.short_time(max(1, counts.seconds_left))} left."
    return text


def progress_bar(counts: TaskCounts, is_closed: bool) -> str:
    """Return HTML with the summary and a bar, or nothing before the first task."""
    if not (total := counts.done + counts.failed + counts.unfinished):
        return ""
    parts = "".join(
        html.text("", "div", f"width: {n / total:.2%}; min-width: 2px; background: {colour}")
        for name, colour in _COLOURS.items()
        if (n := getattr(counts, name)) and not (is_closed and name == "running")
    )
    style = "display: flex; height: 12px; background: rgba(128, 128, 128, 0.25)"
    values = f'aria-valuemax="{total}" aria-valuenow="{counts.done + counts.failed}"'
    bar = f'<div role="progressbar" {values} style="{style}">{parts}</div>'
    return html.line(summary(counts, is_closed), "margin-top: 8px") + bar


def failure_list(failures: Sequence[Failure]) -> str:
    """Return the failures as text for a terminal, a paragraph for each."""
    return "\n\n".join(map(_paragraph, failures))


def _paragraph(failure: Failure) -> str:
    details = [
        failure["traceback"].rstrip(),
        failure["cause"],
        f"Key: {failure['key']}",
        failure["log"] and f"Log: {failure['log']}",
    ]
    heading = f"{failure['function']}({failure['arguments']}) failed at {failure['time']}"
    return printable(f"{heading}\n" + textwrap.indent("\n".join(filter(None, details)), "  "))
