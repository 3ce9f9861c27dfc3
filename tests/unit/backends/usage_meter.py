"""Pass a backend's report through a cluster's state, to see what usage() will make of it."""

from dask_drmaa.config.options import JobOptions
from dask_drmaa.state.cluster import ClusterState
from dask_drmaa.state.evidence import apply_poll
from dask_drmaa.state.jobs import JobArray


def meter_sees_lack_of_memory(report):
    state = ClusterState({}, max_jobs=1)
    state.add_pool("default", JobOptions())
    jobs = state.pools["default"].base
    jobs.submitted(["1"], JobArray(pool="default", memory=2**30))
    apply_poll(jobs, [("1", report)], 1)
    return state.meter.totals(1)["default"].out_of_memory
