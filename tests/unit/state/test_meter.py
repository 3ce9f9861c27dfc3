"""The totals over jobs, the advice that follows from them, and the renewal of idle jobs."""

import math
import pickle

import pytest
from helpers import no_load

from dask_drmaa.backends.jobs import Report, Size, State
from dask_drmaa.config import options
from dask_drmaa.control import usage
from dask_drmaa.errors import SubmissionError
from dask_drmaa.state import idleness, meter, workers
from dask_drmaa.state.cluster import ClusterState
from dask_drmaa.state.evidence import apply_poll
from dask_drmaa.state.jobs import JobArray
from dask_drmaa.state.meter import Totals
from dask_drmaa.state.policy import JobLoad
from dask_drmaa.state.pool import AdaptiveSettings

GIB = 2**30


def state_with(**keywords):
    """Return a cluster's state and its default pool, which has these job keywords."""
    state = ClusterState({}, max_jobs=10_000)
    state.add_pool("default", options.parse(keywords)[1])
    return state, state.pools["default"]


def test_ended_jobs_are_counted_without_being_stored():
    state, pool = state_with()
    sizes = []
    for wave in range(5):
        ids, began = [f"{wave}.{n}" for n in range(1000)], 1000 * wave
        pool.base.submitted(ids, JobArray(pool="default", size=Size(4, 1), submitted_at=began))
        apply_poll(pool.base, [(job_id, Report(State.RUNNING)) for job_id in ids[:900]], began + 10)
        state.meter.note_memory(ids[0], 0, "a", GIB)
        apply_poll(pool.base, [(job_id, Report(State.ENDED)) for job_id in ids], began + 46)
        sizes.append(len(pickle.dumps(state.meter)))
    report = usage.report(state)
    assert (report["core_hours"], report["gpu_hours"], report["mean_queue_wait"]) == (180, 45, 10)
    assert report["jobs"] == sum(report["endings"].values()) == 5000
    assert max(sizes) < 1000


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ({}, {}),
        ({"worker_tasks": 0, "worker_memory": 1}, {}),
        ({"worker_tasks": 2}, {"cores": 4}),
        ({"worker_memory": GIB}, {"memory": "4GiB"}),
        ({"worker_memory": GIB, "out_of_memory": True}, {"memory": "32GiB"}),
        ({"peak_memory": 15 * GIB}, {"memory": "32GiB"}),
        ({"worker_tasks": 2, "requests": {(Size(8), 16 * GIB), (Size(1), GIB)}}, {}),
        ({"jobs": 0}, {"walltime": "40m"}),
        ({"jobs": 0, "repeated_tasks": 1}, {}),
        ({"task_seconds": 50}, {"max_idle": "5m"}),
    ],
)
def test_advice_comes_only_where_the_request_was_far_off(seen, expected):
    _, pool = state_with(cores=8, processes=2, memory="16GiB", walltime="2h")
    fitting = {"jobs": 1, "worker_tasks": 4, "worker_memory": 4 * GIB, "memory": 16 * GIB}
    fitting["requests"] = {(Size(8), 16 * GIB)}
    totals = Totals(
        **{**fitting, "core_seconds": 999, "task_seconds": 500, "longest_run": 999, **seen}
    )
    assert meter.advise(pool, totals) == expected
    options.parse({"processes": 2, "cores": 8, **expected})  # the advice must be valid keywords


def test_the_advised_walltime_leaves_room_for_the_task_duration():
    _, pool = state_with(walltime="12h", task_duration="90m")
    totals = Totals(worker_tasks=1, longest_run=60, requests={(Size(1), None)})
    assert meter.advise(pool, totals) == {"walltime": "180m"}


def test_advice_lowers_job_cpu_and_job_mem_along_with_cores_and_memory():
    _, pool = state_with(cores=4, job_cpu=8, memory="4GiB", job_mem="16GiB")
    totals = Totals(jobs=1, worker_tasks=1, memory=16 * GIB, requests={(Size(8), 16 * GIB)})
    expected = {"cores": 1, "job_cpu": 1, "memory": "512MiB", "job_mem": "512MiB"}
    assert meter.advise(pool, totals) == expected


@pytest.mark.parametrize(
    ("max_idle", "data", "busy", "renewed"),
    [
        (None, 0, False, 0),
        (None, 1, False, 1),
        (None, 20, False, 4),
        (None, 0, True, 10),
        ("inf", 0, False, 10),
        ("10d", 0, False, 10),
    ],
)
def test_jobs_are_renewed_only_for_tasks_or_results_or_until_max_idle(
    max_idle, data, busy, renewed
):
    _, pool = state_with(max_idle=max_idle)
    job_set = pool.base
    job_set.resize(10)
    job_set.submitted([f"1.{n}" for n in range(10)], JobArray(walltime=7200))
    for job in job_set.jobs.values():
        workers.connected(job_set, job, job.job_id, "node", age=0, now=0)
    connected = {job_id: JobLoad(job_id, False, data, 100) for job_id in job_set.jobs}
    for now in range(0, 7200, 10):
        job_set.review(now, no_load)
        if busy:
            pool.wake()
        pool.note_time(now)
        if idleness.is_idle(pool, job_set, now):
            idleness.set_cap(pool, job_set, connected)
        assert now > 6000 or len(job_set.active_jobs()) == 10
    assert (job_set.missing(), job_set.wanted) == (renewed, 10)
    pool.wake()
    assert (job_set.missing(), job_set.cap) == (10, math.inf)


def adapting(minimum=0, maximum=5):
    """Return a function that turns on adaptive scaling for a pool."""
    return lambda pool: pool.set_adaptive(True, AdaptiveSettings(minimum, maximum, 5, 1, None))


def paused(pool):
    """Make a pool want one job, and pause its submissions."""
    pool.base.resize(1)
    pool.base.retries.paused_by = SubmissionError()


@pytest.mark.parametrize(
    ("default", "needs", "wakes"),
    [
        (lambda pool: pool.base.resize(1), (), False),
        (adapting(), (), False),
        (adapting(), (("GPU", 1),), True),
        (adapting(maximum=0), (), True),
        (paused, (), True),
        (lambda pool: None, (), True),
    ],
)
def test_an_idle_gpu_pool_wakes_only_for_tasks_that_no_other_pool_would_run(default, needs, wakes):
    state, pool = state_with()
    state.add_pool("gpu", options.parse({"gpus": 1, "resources": {"GPU": 1}})[1])
    gpu = state.pools["gpu"].base
    gpu.resize(1)
    gpu.cap = 0
    default(pool)
    state.wake_for(needs)
    assert gpu.missing() == wakes


@pytest.mark.parametrize(("minimum", "missing"), [(0, 0), (3, 3)])
def test_adapting_wakes_an_idle_pool_only_for_a_minimum(minimum, missing):
    _, pool = state_with()
    pool.base.resize(3)
    pool.base.cap = 0
    adapting(minimum)(pool)
    assert pool.base.missing() == missing


@pytest.mark.parametrize("bad", [0, -1, "many", True, math.nan, "5h", 10**400])
def test_a_bad_max_core_hours_is_refused(bad):
    with pytest.raises(ValueError, match="give a number of core-hours"):
        options.parse({"max_core_hours": bad})
