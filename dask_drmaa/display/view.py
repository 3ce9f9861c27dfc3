"""The part of a cluster that only shows it: its jobs, logs and usage, its text and its HTML."""

import asyncio
import importlib.util
from typing import Any

from distributed import Status
from distributed.utils import Log, Logs
from tornado.ioloop import PeriodicCallback

from ..control.history import History, JobRecord
from ..control.interface import Control
from ..dask_ext.cluster import BaseCluster
from ..jobscript.logs import tail
from .jobs import JobTable, counts
from .overview import overview
from .usage import Usage

_REFRESH_SECONDS = 1


class ClusterView(BaseCluster):
    controller: Control
    history: History
    _live_view: Any = None

    @property
    def workers(self) -> JobTable:
        """Live jobs, by job id."""
        return JobTable(self.history.live)

    @property
    def jobs(self) -> JobTable:
        """Live and recently ended jobs, by job id."""
        return JobTable(self.history.jobs())

    @property
    def decisions(self) -> list[tuple[float, dict[str, Any]]]:
        """What adaptive scaling has lately decided, and why: (time, decision), oldest first."""
        return list(self.history.decisions.copy())

    @property
    def dashboard_link(self) -> str:
        return self.controller.snapshot().dashboard_link

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """Our warnings, and the logs of the scheduler, the workers and ended jobs."""
        if scheduler or workers:
            self.controller.require_open()
        return self.sync(self._collect_logs, cluster, scheduler, workers)

    async def _collect_logs(self, cluster: bool, scheduler: bool, workers: Any) -> Logs:
        logs = Logs({"Cluster": Log("\n".join(self.history.warnings))} if cluster else {})
        logs.update(await super().get_logs(False, scheduler, workers))  # type: ignore[no-untyped-call]
        for job in self.jobs.values() if workers is True else ():
            silent = not job.status.addresses and not job.status.waits
            if silent or job.status.failed_node is not None:
                logs.update(await asyncio.to_thread(_logs_of, job))
        return logs

    def usage(self) -> Usage:
        """What the jobs have cost and used so far, in total and for each pool."""
        return Usage(self.controller.usage())

    def __repr__(self) -> str:
        kind = type(self).__name__
        if self.status is Status.closed:
            return f"{kind}({self.name!r}, closed)"
        return (
            f"{kind}({self.name!r}, {self.scheduler_address!r}, "
            f"workers={self.history.workers()}, jobs: {counts(self.jobs.values())})"
        )

    def _repr_html_(self, cluster_status: object = None) -> str:
        title, closed = f"{type(self).__name__} {self.name}", self.status is Status.closed
        return overview(title, self.controller, self.history, closed)

    def _widget(self) -> Any:
        """Dask shows this in a notebook, or else the HTML."""
        if not self._live_view and importlib.util.find_spec("ipywidgets"):
            from .widget import ClusterWidget

            self._live_view = ClusterWidget(self)
            if self.status is not Status.closed:
                timer = PeriodicCallback(self._live_view.update, 1000 * _REFRESH_SECONDS)
                self.periodic_callbacks["cluster-repr"] = timer
                self.loop.add_callback(timer.start)
        return self._live_view and self._live_view.box

    def _release(self) -> None:
        super()._release()
        if self._live_view:
            self._live_view.update()


def _logs_of(job: JobRecord) -> dict[str, Log]:
    nodes = range(job.status.array.nodes) if job.status.array.node_log else ()
    paths = {job.job_id: job.stderr, **{f"{job.job_id} node {n}": job.node_log(n) for n in nodes}}
    return {name: Log(text) for name, path in paths.items() if (text := tail(path, 1000))}
