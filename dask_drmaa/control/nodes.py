"""Find the node that has failed to start, in a job of several."""

import asyncio
import os
from time import monotonic

from ..batch import launchers, logs
from ..state import workers
from ..state.cluster import ClusterState
from ..state.job_set import JobSet
from ..state.jobs import Job
from .history import JobRecord

_LOG_LINES, _LOG_BYTES = 100_000, 2**22


async def watch(state: ClusterState) -> None:
    """Look at the jobs of which some nodes have connected, and others not yet."""
    for job_set in state.sets:
        for job in job_set.counted() if job_set.spec.nodes > 1 else ():
            if job.addresses and not job.is_complete:
                due = (job.connected_at or 0) + job_set.spec.start_timeout
                await examine(job_set, job, overdue=monotonic() > due)


async def examine(job_set: JobSet, job: Job, overdue: bool = False) -> None:
    if found := await asyncio.to_thread(_failed_node, job_set, job, overdue):
        workers.node_failed(job_set, job, *found, monotonic())


def _failed_node(job_set: JobSet, job: Job, overdue: bool) -> tuple[int, str] | None:
    """The number of the first node that has failed, and a sentence with its name and the cause."""
    record = JobRecord(job.job_id, job)
    hosts, ended = launchers.read_log(logs.tail(record.stderr, _LOG_LINES, _LOG_BYTES) or "")
    missing = set(range(job.array.nodes)) - job.nodes_up
    if not (failed := sorted(missing & ended or (missing if overdue else ()))):
        return None
    names = [hosts[node] if node < len(hosts) else f"number {node}" for node in failed]
    others = f" (as did {', '.join(names[1:10])}{', ...' * (len(names) > 10)})" * (len(names) > 1)
    log = record.node_log(failed[0])
    if not os.path.exists(log):
        cause = f"It wrote nothing to {log}: either the launcher failed, or it lacks that folder."
    elif failed[0] in ended:
        cause = logs.cause(log, job_set.spec.login_shell)
    else:
        cause = "It had no worker after start_timeout=; raise that if the start is only slow."
    return failed[0], f"The node {names[0]} failed to start{others}. {cause}".rstrip()
