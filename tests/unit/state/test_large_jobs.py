"""Large jobs are sized, and tasks are routed to them only when no pool will do."""

import pytest

from dask_drmaa.config.options import JobOptions
from dask_drmaa.state import large_jobs, meter
from dask_drmaa.state.adaptation import Demand, Round
from dask_drmaa.state.cluster import ClusterState
from dask_drmaa.state.policy import Work
from dask_drmaa.state.pool import AdaptiveSettings

GiB = 2**30
TEMPLATE = {"args": [], "nativeSpecification": ""}


def cluster_with(**keywords):
    state = ClusterState(dict(TEMPLATE), max_jobs=100)
    state.add_pool("default", JobOptions().changed(keywords))
    return state, state.pools["default"]


def wanted_for(state, needs, tasks=1):
    """Run a round for such tasks, and return the jobs that are wanted, by their memory in GiB."""
    large_jobs.add_sets(state, [needs])
    this_round = Round(state, Demand([(needs, Work(tasks, 0, seen=False))], 0, {}), 0)
    for pool in state.pools.values():
        if pool.settings:
            this_round.adapt(pool, pool.settings, 0)
        this_round.adapt_large_sets(pool, 0)
    return {it.spec.memory / GiB: it.wanted for it in state.sets if it.wanted}


@pytest.mark.parametrize(
    ("keywords", "needed", "size"),
    [
        ({"memory": "4GiB"}, 4, None),
        ({"memory": "4GiB"}, 6, 8),
        ({"memory": "4GiB"}, 7, 16),
        ({"memory": "4GiB"}, 19, 20),
        ({"memory": "4GiB"}, 21, None),
        ({"memory": "16GiB", "cores": 8, "processes": 8}, 3, 4),
        ({"memory": "4GiB", "worker_extra_args": "--memory-limit 1GiB"}, 1.5, 2),
        ({}, 0.1, 1),
    ],
)
def test_a_workers_memory_doubles_up_to_the_limit(keywords, needed, size):
    _, pool = cluster_with(max_memory="20GiB", **keywords)
    assert large_jobs.size_for(pool, (("memory", needed * GiB),)) == (size and size * GiB)


def test_a_large_job_has_one_worker_with_the_pools_resources_and_all_of_the_memory():
    keywords = {"cores": 8, "processes": 4, "nodes": 2, "gpus": 4, "memory": "8GiB"}
    own = {"resources": {"GPU": 1, "memory": GiB}, "worker_extra_args": "--memory-limit=1GiB"}
    state, pool = cluster_with(max_memory="64GiB", **keywords, **own)
    large_jobs.add_sets(
        state, [(("GPU", 1), ("memory", 3 * GiB)), (("TPU", 1), ("memory", 9 * GiB))]
    )
    [spec] = [job_set.spec for job_set in pool.large_sets]
    assert (spec.workers, spec.cores, spec.gpus, spec.worker_memory) == (1, 2, 1, 4 * GiB)
    assert spec.resources == {"GPU": 1, "memory": 4 * GiB}


def test_large_jobs_come_on_top_of_a_fixed_size_and_within_an_adaptive_one():
    needs = (("memory", 3 * GiB),)
    state, pool = cluster_with(memory="2GiB", max_memory="8GiB")
    assert wanted_for(state, needs, tasks=50) == {}
    state.scale("default", 3, "workers", False, None)
    assert wanted_for(state, needs, tasks=50) == {2: 3, 4: 3}
    state.scale("default", 4, "workers", False, None)
    assert pool.base.wanted == 4

    state, pool = cluster_with(memory="2GiB", max_memory="8GiB")
    pool.set_adaptive(True, AdaptiveSettings(0, 5, 5, 1, None))
    assert wanted_for(state, needs, tasks=50) == {4: 5}


def test_a_small_need_or_a_duration_starts_no_job_in_a_special_pool():
    state, pool = cluster_with(memory="2GiB")
    state.scale("default", 1, "workers", False, None)
    state.add_pool("special", pool.base.options.changed({"memory": "9GiB", "resources": {"A": 1}}))
    state.pools["special"].set_adaptive(True, AdaptiveSettings(0, 5, 5, 1, None))
    assert wanted_for(state, (("memory", GiB),)) == {2: 1}
    assert wanted_for(state, (("task_duration", 60),)) == {2: 1}
    assert wanted_for(state, (("memory", 3 * GiB),)) == {2: 1, 9: 1}


@pytest.mark.parametrize(("seconds", "keyword"), [(10, "max_memory"), (90, "memory")])
def test_the_advice_has_the_size_that_was_enough(seconds, keyword):
    state, pool = cluster_with(memory="2GiB", max_memory="64GiB")
    state.meter.note_task("default", 100, 1)
    state.meter.note_large_task("default", seconds, 8 * GiB)
    assert meter.advise(pool, state.meter.totals(0)["default"]) == {keyword: "8GiB"}
