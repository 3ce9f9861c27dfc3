"""How a cluster shows itself: as text, as HTML, as a notebook widget, and through its logs."""

import asyncio
import importlib.util
from typing import TYPE_CHECKING, Any

from distributed import Status
from distributed.utils import Log, Logs

from ..control.history import History, JobRecord
from ..control.interface import Control
from ..dask_ext.cluster import BaseCluster
from ..jobscript.logs import tail
from . import overview
from .jobs import counts

if TYPE_CHECKING:
    from .widget import Widget


class ClusterView:
    """Renders one cluster. The cluster's display methods call it."""

    def __init__(
        self, cluster: BaseCluster, control: Control, history: History, is_handle: bool
    ) -> None:
        self._cluster, self._control, self._history = cluster, control, history
        self._is_handle = is_handle
        self._widget: Widget | None = None

    def text(self) -> str:
        """Return the cluster's ``repr``."""
        cluster, kind = self._cluster, type(self._cluster).__name__
        if cluster.status is Status.closed:
            return f"{kind}({cluster.name!r}, closed)"
        failed = self._control.snapshot().failed_jobs if cluster.status is Status.running else 0
        jobs = counts(self._history.jobs().values(), failed)
        return (
            f"{kind}({cluster.name!r}, {cluster.scheduler_address!r}, "
            f"workers={self._history.workers()}, jobs: {jobs})"
        )

    def sections(self) -> dict[str, str]:
        """Return the sections of the overview, for a view that keeps itself up to date."""
        cluster = self._cluster
        kind, is_closed = type(cluster).__name__, cluster.status is Status.closed
        sections = overview.sections(kind, cluster.name, self._control, self._history, is_closed)
        if is_closed and self._is_handle:  # it knows only why it has closed, which is a warning
            sections.update(dict.fromkeys(sections.keys() - {"title", "warnings"}, ""))
        return sections

    def html(self) -> str:
        """Return the overview as it is now."""
        return overview.as_static(self.sections(), self._control.snapshot().time)

    def widget(self) -> Any:
        """Return the live notebook widget, or None if ipywidgets is not installed."""
        if not self._widget and importlib.util.find_spec("ipywidgets"):
            from .widget import Widget

            self._widget = Widget(self._cluster, self.sections, self._is_handle)
        return self._widget and self._widget.box

    def refresh(self) -> None:
        """Update the widget at once, if there is one."""
        if self._widget:
            self._widget.update()

    async def job_logs(self) -> Logs:
        """Read the log files of the jobs that have no worker to ask, or that have lost a node."""
        logs = Logs()
        for job in self._history.jobs().values():
            has_no_worker = not job.status.addresses and not job.status.waits
            if has_no_worker or job.status.failed_node is not None:
                logs.update(await asyncio.to_thread(_read_logs, job))
        return logs


def _read_logs(job: JobRecord) -> dict[str, Log]:
    """Return the end of a job's error log, and of the log of each of its nodes."""
    nodes = range(job.status.array.nodes) if job.status.array.node_log else ()
    paths = {job.job_id: job.stderr, **{f"{job.job_id} node {n}": job.node_log(n) for n in nodes}}
    return {name: Log(text) for name, path in paths.items() if (text := tail(path, 1000))}
