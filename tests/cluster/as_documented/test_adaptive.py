"""Adaptive scaling and pools, end to end."""

import math
import os

import dask
import distributed
import pytest
from cells import wait_until
from distributed import get_worker
from helpers import arrays, gated, names, stays

from dask_drmaa import Adaptive, SGECluster, SubmissionError

pytestmark = pytest.mark.on("gridengine", "slurm", "pbs")


def whereabouts():
    return lambda *_: get_worker().name


@pytest.mark.core
def test_unseen_tasks_get_one_array_and_all_run_at_once(system):
    cluster = system.cluster()
    client = system.client(cluster)
    assert isinstance(cluster.adapt(maximum=8, idle_timeout=1), Adaptive)
    task, starts, finish = gated("gate")
    futures = client.map(task, range(4))

    wait_until(lambda: starts() == [0, 1, 2, 3])  # so late workers took work from early ones
    assert (len(cluster.jobs), len(arrays(cluster.jobs))) == (4, 1)
    finish()
    wait_until(lambda: not system.queue() and not cluster.workers)
    assert client.gather(futures) == starts() == [0, 1, 2, 3]

    assert len(cluster.jobs) == 4
    decisions = [(each["jobs"], each["reason"]) for _, each in cluster.decisions]
    assert (decisions[0], decisions[-1]) == ((4, "4 tasks can run now"), (0, "idle for 1 s"))


def test_queued_jobs_stay_while_work_waits_and_go_with_it(system):
    cluster = system.cluster()
    client = system.client(cluster)
    cluster.adapt(maximum=1000)
    with system.cell.full():
        futures = client.map(abs, range(1000))
        queued = wait_until(system.queue)
        assert len(queued) == 64
        stays(lambda: system.queue() == queued, 3)
        client.cancel(futures)
        wait_until(lambda: not system.queue())


@pytest.mark.parametrize("policy", [Adaptive, distributed.Adaptive])
def test_jobs_of_several_processes_are_not_submitted_and_cancelled_in_turn(system, policy):
    cluster = system.cluster(cores=2, processes=2)
    client = system.client(cluster)
    cluster.adapt(policy, minimum=1, maximum=4, interval="100ms")
    future = client.submit(abs, -1)
    assert future.result(90) == 1
    stays(lambda: len(cluster.jobs) == 1 and future.status == "finished", 3)


@pytest.mark.on("gridengine")
def test_a_manual_scale_ends_adaptation(system):
    cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"}, cores=2, processes=2)
    adaptive = cluster.adapt(minimum_jobs=2, maximum_jobs=3, interval="100ms")
    assert (adaptive.minimum, adaptive.maximum) == (4, 6)
    wait_until(lambda: len(system.queue()) == 2)
    cluster.scale(jobs=5)
    assert adaptive.state == "stopped"
    cluster.sync(cluster.controller.adapt, "default", adaptive._settings())  # a round that was due
    wait_until(lambda: len(system.queue()) == 5)
    stays(lambda: len(cluster.workers) == 5, 1)

    with pytest.raises(ValueError, match="maximum_cores=1: one job has more"):
        cluster.adapt(maximum_cores=1)
    adaptive = cluster.adapt(maximum_jobs=math.inf, interval=120)
    assert (adaptive.minimum, adaptive.maximum, adaptive.interval) == (0, math.inf, 120)


@pytest.mark.on("gridengine")
def test_full_memory_brings_another_job_if_the_store_cannot_take_the_results(system):
    config = {f"distributed.worker.memory.{key}": False for key in ("pause", "terminate", "spill")}
    with dask.config.set(config):
        cluster = system.cluster(memory="300MB", max_store="100MB")
    client = system.client(cluster)
    cluster.adapt(maximum=4)
    future = client.submit(bytes, 200_000_000)
    wait_until(lambda: len(names(cluster)) == 2)
    assert future.status == "finished"
    assert cluster.decisions[-1][1]["reason"] == "the workers' memory is filling up"


@pytest.mark.on("gridengine")
def test_workers_that_pause_without_data_bring_a_warning_and_no_more_jobs(system, warned):
    with dask.config.set({"distributed.worker.memory.pause": 0.001}):
        cluster = system.cluster(memory="1GiB", max_jobs=4)
    client = system.client(cluster)
    cluster.adapt(minimum=1)
    workers = cluster.scheduler.workers
    wait_until(lambda: [each.status.name for each in list(workers.values())] == ["paused"])
    future = client.submit(abs, -1)
    wait_until(lambda: warned("every worker has paused"))
    assert (len(cluster.jobs), future.status) == (1, "pending")


@pytest.mark.core
def test_tasks_start_jobs_only_in_a_pool_that_serves_them(system, warned):
    cluster = system.cluster(env={"INHERITED": "yes"})
    client = system.client(cluster)
    gpu = cluster.add_pool("gpu", resources={"GPU": 1})
    cluster.adapt(maximum=2)
    gpu.adapt(maximum=2, idle_timeout=1)

    impossible = client.map(abs, range(3), resources={"TPU": 1})
    wait_until(lambda: warned("TPU"))
    assert not cluster.jobs
    plain = client.submit(whereabouts())
    assert [plain.result(90)] == list(cluster.jobs)
    assert not gpu.workers

    special = client.submit(
        lambda: (get_worker().name, os.environ["INHERITED"]), resources={"GPU": 1}
    )
    name, inherited = special.result(90)
    assert (cluster.jobs[name].pool, inherited) == ("gpu", "yes")
    wait_until(lambda: not gpu.workers)  # its result has moved to the cheaper worker
    assert client.gather(client.submit(lambda pair: pair[0], special)) == name
    assert len(cluster.jobs) == 2
    assert len(warned()) == 1
    assert {future.status for future in impossible} == {"pending"}


def test_a_broken_pool_fails_its_own_tasks_and_no_others(system):
    cluster, client = system.running(1)
    cluster.add_pool("gpu", queue="broken", resources={"GPU": 1}).adapt(maximum=1)
    with pytest.raises(SubmissionError, match=r"broken|Invalid partition"):
        client.submit(abs, -1, resources={"GPU": 1}).result(60)
    cluster.scale(2)
    cluster.wait_for_workers(2, timeout=90)
    assert client.submit(abs, -2).result() == 2


def test_a_pool_is_scaled_and_mended_on_its_own(system):
    cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"})
    big = cluster.add_pool("big", cores=2)
    big.scale(cores=4)
    cluster.scale(1)
    wait_until(lambda: len(cluster.workers) == 3)
    lost = min(big.workers)
    system.cell.cancel(lost)
    cluster.scale(0)
    wait_until(lambda: len(cluster.workers) == len(big.workers) == 2 and lost not in big.workers)
    assert set(system.queue()) == set(big.workers)


@pytest.mark.on("slurms")
def test_processes_of_a_job_each_get_their_own_gpus(system):
    cluster = system.cluster()
    client = system.client(cluster)
    cluster.add_pool("gpu", cores=2, processes=2, gpus=4).scale(2)
    cluster.wait_for_workers(2, timeout=90)
    assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["0,2", "1,3"]


@pytest.mark.on("gridengine")
def test_sgecluster_sizes_a_job_for_a_task_that_needs_more_memory(system, warned):
    cluster = system.cluster(SGECluster)
    client = system.client(cluster)
    cluster.adapt(maximum=3)
    name = client.submit(whereabouts(), resources={"memory": 1e9}).result(90)
    assert list(cluster.jobs) == [name]
    assert "mem_free=2048M" in system.cell.describe(name)
    [worker] = cluster.scheduler.workers.values()
    assert (worker.resources, worker.memory_limit) == ({"memory": 2**31}, 2**31)
    assert not warned()


@pytest.mark.on("gridengine")
def test_a_large_task_gets_its_job_even_at_the_maximum(system, warned):
    cluster = system.cluster(SGECluster)
    client = system.client(cluster)
    cluster.adapt(minimum=1, maximum=1)
    cluster.wait_for_workers(1, timeout=90)
    held = client.scatter(-7)
    name = client.submit(whereabouts(), resources={"memory": 1e9}).result(90)
    wait_until(lambda: len(system.queue()) == 1 and name not in system.queue())
    assert (held.result(), client.submit(abs, held).result(90), warned()) == (-7, 7, [])
