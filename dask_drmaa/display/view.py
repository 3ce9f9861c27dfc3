"""The part of a cluster that only shows it: its jobs, its logs, its text and its HTML."""

import asyncio
from typing import Any

from distributed.utils import Log, Logs

from ..batch.logs import tail
from ..control.failures import log_of
from ..control.history import History
from ..control.interface import DEFAULT_POOL, Control
from ..scheduling.cluster import BaseCluster
from .table import JobTable, cluster_html, counts, scaling_html


class ClusterView(BaseCluster):
    controller: Control
    history: History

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
            if silent and (text := await asyncio.to_thread(tail, await log_of(job), 1000)):
                logs[job.job_id] = Log(text)
            nodes = range(job.status.array.nodes) if silent and job.status.array.node_log else ()
            for node in {*nodes, job.status.failed_node} - {None}:
                if text := await asyncio.to_thread(tail, job.node_log(node or 0), 1000):
                    logs[f"{job.job_id} node {node}"] = Log(text)
        return logs

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.name!r}, {self.scheduler_address!r}, "
            f"workers={self._worker_count()}, jobs: {counts(self.jobs.values())})"
        )

    def _repr_html_(self, cluster_status: object = None) -> str:
        jobs, snapshot = self.jobs, self.controller.snapshot()
        facts = {
            "Batch system": snapshot.site.system or "not started",
            "Scheduler": self.scheduler_address,
            "Workers": str(self._worker_count()),
            "Jobs": counts(jobs.values()),
        }
        title = f"{type(self).__name__} {self.name}"
        return cluster_html(title, facts, snapshot.dashboard_link, jobs)

    def _scaling_status(self) -> str:
        """Dask would know only of a policy that this handle has set."""
        pool = self.controller.snapshot().pools[DEFAULT_POOL]
        return scaling_html(pool, self._worker_count())

    def _worker_count(self) -> int:
        return sum(len(job.status.addresses) for job in self.workers.values())
