"""A whole cluster as HTML, for the notebook and the dashboard alike."""

import math
import textwrap
from collections.abc import Callable

from tornado.web import RequestHandler

from ..control.history import History
from ..control.interface import Control, PoolStatus, Snapshot
from ..dask_ext import dashboard
from ..dask_ext.scheduler import Scheduler
from ..utils import units
from . import html, tasks
from .jobs import JobTable, counts, timeline
from .usage import Usage, amount

#: How many of the latest warnings are shown.
_WARNINGS = 3


def overview(title: str, control: Control, history: History, closed: bool = False) -> str:
    """Return HTML that shows a cluster's tasks, pools, usage, latest warnings and jobs."""
    snapshot, jobs = control.snapshot(), JobTable(history.jobs())
    usage = Usage(control.usage(fresh=False))
    badge = "border: 1px solid; border-radius: 4px; padding: 0 6px; margin-left: 8px"
    parts = [
        html.text(title, style="font-size: 130%; font-weight: bold"),
        html.text("Closed", style=badge) if closed else "",
        html.line(_summary(snapshot, history, jobs, closed)),
    ]
    if snapshot.dashboard_link:
        parts += [html.text("Dashboard: "), html.link(snapshot.dashboard_link)]
    parts.append(tasks.progress_bar(snapshot.tasks))
    pools = [
        (name, "" if closed else size(pool), _describe_job(pool))
        for name, pool in snapshot.pools.items()
    ]
    parts += [html.heading("Pools"), html.table(("pool", "size", "each job"), pools)]
    if usage.jobs:
        limit = snapshot.max_core_hours
        of_limit = f": {amount(usage.core_hours)} of max_core_hours={limit:g}" if limit else ""
        parts += [html.heading(f"Usage{of_limit}"), usage._repr_html_(with_advice=closed)]
    if warnings := [*history.warnings.copy()][-_WARNINGS:]:
        style = "border-left: 3px solid #e69f00; padding-left: 8px; margin: 3px 0"
        lines = (html.line(textwrap.shorten(warning, 400), style) for warning in warnings)
        parts += [html.heading("Latest warnings"), *lines]
    if jobs:
        parts += [html.heading("Jobs"), timeline(jobs.values()), jobs._repr_html_()]
    return f'<div style="opacity: {0.7 if closed else 1}">{"".join(parts)}</div>'


def _summary(snapshot: Snapshot, history: History, jobs: JobTable, closed: bool) -> str:
    system = snapshot.site.system or "Not started"
    if closed:
        return system
    scheduler = f" Scheduler at {snapshot.address}" if snapshot.address else ""
    return f"{system}. Workers: {history.workers()}. Jobs: {counts(jobs.values())}.{scheduler}"


def size(pool: PoolStatus) -> str:
    """Describe the size that a pool aims for, in words that can follow the pool's name."""
    words = f"wants {pool.wanted} worker(s)"
    if bounds := pool.settings:
        most = "any number" if bounds.maximum == math.inf else bounds.maximum
        words += f", and adapts from {bounds.minimum} to {most}"
    elif pool.adapts:
        words += ", and adapts"
    if pool.idle:
        words += "; idle until its next task"
    if pool.paused:
        words += "; paused, because jobs fail to start"
    return words


def _describe_job(pool: PoolStatus) -> str:
    """Describe what one job of a pool asks for."""
    spec = pool.spec
    nodes = f"{spec.nodes} nodes, each with " if spec.nodes > 1 else ""
    facts = [
        f"{nodes}{spec.cores} core(s)",
        spec.processes > 1 and f"{spec.processes} workers",
        spec.memory and units.short_size(spec.memory),
        spec.gpus and f"{spec.gpus} GPU(s)",
        spec.queue and f"queue {spec.queue}",
        spec.account_or_project and f"account {spec.account_or_project}",
        spec.walltime and f"walltime {units.hms(spec.walltime)}",
        " ".join(word for lines in spec.option_sources for word in " ".join(lines).split()),
    ]
    return ", ".join(str(fact) for fact in facts if fact)


_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="color-scheme" content="light dark">
<title>Dask: Jobs</title>
<body style="font: 14px sans-serif; margin: 24px">
<p><a href="status">Dask's dashboard</a></p>
<main>{}</main>
<script>
const main = document.querySelector("main");
async function refresh() {{
  try {{
    const page = await (await fetch(location.href)).text();
    const fresh = new DOMParser().parseFromString(page, "text/html").querySelector("main");
    if (getSelection().isCollapsed) main.innerHTML = fresh.innerHTML;
    document.title = "Dask: Jobs";
    main.style.opacity = 1;
  }} catch {{
    document.title = "Dask: Jobs (the cluster does not answer)";
    main.style.opacity = 0.4;
  }}
  setTimeout(refresh, 2000);
}}
setTimeout(refresh, 2000);
</script>
</html>
"""


def add_jobs_page(scheduler: Scheduler, content: Callable[[], str]) -> None:
    """Add the page ``/jobs`` to the dashboard. It shows ``content()``, and reloads every 2 s."""

    class Jobs(RequestHandler):
        def get(self) -> None:
            self.write(_PAGE.format(content()).encode(errors="replace"))

    dashboard.add_page(scheduler, "jobs", Jobs)
