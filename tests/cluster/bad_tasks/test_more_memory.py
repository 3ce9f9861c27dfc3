"""A task that needs more memory gets a larger job, and other tasks stay in small ones."""

import os
import time

import dask
import distributed
import pytest
from cells import wait_until
from distributed import KilledWorker, wait
from helpers import stays

from dask_drmaa import BatchSystemError, SubmissionError

MiB = 2**20


def using(mebibytes):
    """A task that fills that much memory, and returns its job's id."""

    def task(*_):
        data = b"x" * (mebibytes * MiB)
        time.sleep(1 if mebibytes else 0.05)
        del data
        return os.environ["DRMAA_JOB_ID"]

    task.__name__ = f"using{mebibytes}"
    return task


def sizes(cluster):
    return sorted(job.status.array.memory // MiB for job in cluster.jobs.values())


@pytest.fixture(autouse=True)
def quick_release(monkeypatch):
    monkeypatch.setattr("dask_drmaa.state.large_jobs.IDLE_SECONDS", 3)


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm")
def test_memory_doubles_until_the_task_fits_and_the_large_job_then_goes(system, warned):
    cluster, client = system.running(1, memory="250MiB", max_memory="2GiB")
    [small] = cluster.workers
    large = client.submit(using(550))
    wait_until(lambda: len(cluster.scheduler.workers) == 2, 90)
    others = client.map(using(0), range(40))
    job_id = large.result(120)
    assert cluster.jobs[job_id].status.array.memory == 1000 * MiB
    assert set(client.gather(others)) == {small}
    wait_until(lambda: list(system.queue()) == [small], 60)
    assert (sizes(cluster), cluster.usage().jobs) == ([250, 500, 1000], 3)
    assert list(cluster.usage().advice.values()) == ["1GiB"]
    assert warned(f"{large.key!r} needs more than the 250 MiB")


def test_at_max_memory_the_task_fails_and_names_the_keyword(system):
    cluster, client = system.running(1, memory="250MiB", max_memory="400MiB")
    with pytest.raises(KilledWorker, match="max_memory, which is 400 MiB"):
        client.submit(using(550)).result(120)
    assert sizes(cluster) == [250, 400]


@pytest.mark.on("slurm")
@pytest.mark.parametrize("max_memory", [None, "4GiB"])
def test_a_pool_that_fits_is_used_first_or_else_the_errors_advice_works(system, max_memory):
    cluster = system.cluster(memory="250MiB", max_memory=max_memory)
    cluster.adapt(maximum=2)
    cluster.add_pool("gpu", memory="1GiB", gpus=1).adapt()
    (pool := cluster.add_pool("large", memory="2GiB", resources={"LARGE": 1})).adapt()
    client, task = system.client(cluster), using(550)
    future = client.submit(task)
    if not max_memory:
        with pytest.raises(KilledWorker, match=r"2 workers died(.|\n)*max_memory=.*pure=False"):
            future.result(120)
        future = client.submit(task, resources={"memory": 7e8}, pure=False)
    assert future.result(120) in pool.workers
    assert sizes(cluster) == [250, 2048]


@pytest.mark.on("gridengine", "slurm", "htcondor", "pbs", "detached")
def test_the_memory_resource_finds_or_makes_a_job(system):
    cluster = system.cluster(cores=2, processes=2, memory="600MiB", max_memory="1GiB")
    cluster.adapt(maximum=4)
    client = system.client(cluster)
    large = client.submit(using(0), 1, resources={"memory": "400MiB"}).result(90)
    small = client.submit(using(0), 2, resources={"memory": 1e8}).result(90)
    arrays = [cluster.jobs[job_id].status.array for job_id in (large, small)]
    assert [(it.memory // MiB, it.workers) for it in arrays] == [(600, 1), (600, 2)]
    with pytest.raises(BatchSystemError, match=r"2 GiB of memory .* max_memory=, which is 1 GiB"):
        client.submit(using(0), 3, resources={"memory": 2**31}).result(30)
    assert len(cluster.jobs) == 2


def test_without_max_memory_nothing_larger_is_asked_for(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.state.misfits.POOL_SECONDS", 2)
    cluster = system.cluster(memory="500MiB")
    cluster.adapt()
    with pytest.raises(BatchSystemError, match="Give the cluster max_memory="):
        system.client(cluster).submit(abs, -1, resources={"memory": 1e9}).result(30)
    assert not cluster.jobs


def test_a_memory_error_and_large_inputs_bring_a_large_job_too(system, warned):
    cluster, client = system.running(1, cores=2, memory="300MiB", max_memory="1200MiB")

    def allocate(needed):
        if distributed.get_worker().memory_manager.memory_limit < needed:
            raise MemoryError
        return os.environ["DRMAA_JOB_ID"]

    job_id = client.submit(allocate, 500 * MiB).result(90)
    assert cluster.jobs[job_id].status.array.memory == 600 * MiB
    with pytest.raises(MemoryError):
        client.submit(allocate, 5000 * MiB).result(90)
    assert warned("max_memory, which is 1200 MiB")
    with dask.annotate(resources={"memory": "800MiB"}):
        data = client.submit(bytes, 320 * MiB)
    assert client.submit(len, data).result(90) == 320 * MiB


@pytest.mark.on("slurm")
def test_a_large_job_that_the_site_refuses_fails_only_its_task(system):
    _, client = system.running(1, memory="300MiB", max_memory="100TiB")
    with pytest.raises(SubmissionError, match=r"(?i)memory"):
        client.submit(abs, -1, resources={"memory": "50TiB"}).result(60)
    assert client.submit(abs, -2).result(60) == 2


def test_large_jobs_count_towards_the_limits(system, warned):
    cluster, client = system.running(1, memory="300MiB", max_memory="1GiB", max_jobs=1)
    future = client.submit(using(0), resources={"memory": "400MiB"})
    wait_until(lambda: warned("has room for only 1 job"))
    cluster.scale(0)
    wait_until(lambda: not system.queue())
    stays(lambda: len(cluster.jobs) == 1, 2)
    cluster.adapt(maximum=1)
    wait(future, 90)
    assert sizes(cluster) == [300, 600]


def test_dasks_own_adaptive_leaves_a_queued_large_job_alone(system):
    cluster, client = system.running(1, memory="300MiB", max_memory="1GiB")
    cluster.adapt(distributed.Adaptive, minimum=1, maximum=1, interval="200ms")
    with system.cell.full():
        future = client.submit(using(0), resources={"memory": "400MiB"})
        wait_until(lambda: len(cluster.workers) == 2)
        stays(lambda: len(cluster.workers) == len(cluster.jobs) == 2, 3)
    wait(future, 90)
