"""What ``cluster.usage()`` returns."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from ..utils import units
from ..utils.output import aligned, counted
from . import html

_HEADINGS = ("pool", "core-hours", "GPU-hours", "busy", "peak memory", "queue wait", "jobs")


class Usage:
    """What a cluster's jobs have cost and used. It prints as a table.

    Get one from ``cluster.usage()``. The manual's page "What it costs" defines each figure.

    Parameters
    ----------
    figures : dict
        The attributes by name, as ``to_dict`` returns them.

    Attributes
    ----------
    core_hours, gpu_hours : float
        The time from each job's start to its end, times the cores or GPUs that it was granted.
    busy : float
        The share of the core-hours that was spent in tasks, from 0 to 1.
    repeated_tasks : int
        How many runs of tasks were extra, because a task was interrupted or its result was lost.
    repeated_core_hours : float
        The time of those runs.
    stored_results, stored_bytes : int
        How many results are in the store, and the size of its files. A pool's are always 0.
    peak_memory : int
        Bytes used on the node that came closest to its request.
    memory : int or None
        Bytes requested for that node.
    mean_queue_wait, longest_queue_wait : float
        Seconds in the queue, for the jobs that have started.
    jobs : int
        How many jobs were submitted.
    endings : dict
        How many jobs have ended, by reason.
    advice : dict
        Keywords that would fit better next time. The total has those of the default pool.
    pools : dict
        A ``Usage`` for each pool, by name.
    """

    core_hours: float
    gpu_hours: float
    busy: float
    # A usage.json from release 1.0.0 lacks these four.
    repeated_tasks: int = 0
    repeated_core_hours: float = 0
    stored_results: int = 0
    stored_bytes: int = 0
    peak_memory: int
    memory: int | None
    mean_queue_wait: float
    longest_queue_wait: float
    jobs: int
    endings: dict[str, int]
    advice: dict[str, Any]

    def __init__(self, figures: Mapping[str, Any]) -> None:
        self._figures = figures
        vars(self).update(figures)
        self.pools = {name: Usage(pool) for name, pool in figures.get("pools", {}).items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as plain data that can be written as JSON."""
        return copy.deepcopy(dict(self._figures))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __repr__(self) -> str:
        return "\n".join([aligned(self._table()), *self._notes(), *self._advice()])

    def _repr_html_(self, with_advice: bool = True) -> str:
        headings, *rows = self._table()
        advice = self._advice() if with_advice else ()
        return html.table(headings, rows) + "".join(map(html.line, [*self._notes(), *advice]))

    def _table(self) -> list[tuple[str, ...]]:
        """Return the headings and rows, without the column of GPU-hours if there are none."""
        rows = [pool._row(name) for name, pool in self.pools.items()]  # noqa: SLF001
        rows = [_HEADINGS, *rows, *([self._row("total")] if len(rows) != 1 else [])]
        return rows if self.gpu_hours else [row[:2] + row[3:] for row in rows]

    def _row(self, name: str) -> tuple[str, ...]:
        memory = units.short_size(self.peak_memory) if self.peak_memory else ""
        if memory and self.memory:
            memory += f" of {units.short_size(self.memory)}"
        mean, longest = map(units.short_time, (self.mean_queue_wait, self.longest_queue_wait))
        live = self.jobs - sum(self.endings.values())
        jobs = [f"{n:,} {how}" for how, n in {"live": live, **self.endings}.items() if n]
        hours = map(amount, (self.core_hours, self.gpu_hours))
        wait = mean if mean == longest else f"{mean}, at most {longest}"
        return name, *hours, f"{self.busy:.0%}", memory, wait, ", ".join(jobs) or "none"

    def _notes(self) -> Iterator[str]:
        if count := self.repeated_tasks:
            runs = "1 run of a task" if count == 1 else f"{count:,} runs of tasks"
            yield f"Interrupted or repeated: {runs}, {amount(self.repeated_core_hours)} core-hours"
        if count := self.stored_results:
            size = units.short_size(self.stored_bytes) if self.stored_bytes >= units.MiB else ""
            yield f"In the store: {counted(count, 'result')}, {size or 'under 1 MiB'}"

    def _advice(self) -> Iterator[str]:
        for name, pool in (self.pools or {"": self}).items():
            if pool.advice:
                which = f" for the pool {name!r}" if len(self.pools) > 1 else ""
                words = ", ".join(f"{key}={value!r}" for key, value in pool.advice.items())
                yield f"Next time{which}: {words}".replace("'", '"')


def amount(hours: float) -> str:
    """Format core-hours or GPU-hours: whole from 100, and to three digits below that."""
    return f"{hours:,.0f}" if hours >= 100 else f"{round(hours, 4):.3g}"
