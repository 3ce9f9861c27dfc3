"""joblib's own recipe for Dask runs its calls in jobs, however long those wait in the queue."""

import concurrent.futures
import os
import time

import joblib
import pytest
from distributed import Client, KilledWorker
from helpers import stays

from dask_drmaa import TaskTimeoutError, WorkerStartError


def job_ids(client, **keywords):
    with joblib.parallel_config("dask", client=client, **keywords):
        return joblib.Parallel()(joblib.delayed(os.getenv)("DRMAA_JOB_ID") for _ in range(6))


@pytest.mark.core
@pytest.mark.on("gridengine", "detached")
def test_with_one_thread_the_calls_still_run_in_a_job(system, warned):
    cluster = system.cluster()
    cluster.adapt(maximum=1)
    with Client(cluster) as client:
        assert set(job_ids(client)) == set(job_ids(client)) == set(cluster.jobs)
        assert list(client.ncores().values()) == [1]
    assert not warned()


def test_it_waits_for_the_queue_unless_it_is_given_a_timeout(system):
    with concurrent.futures.ThreadPoolExecutor() as thread:
        with system.cell.full():
            client = system.client(cluster := system.cluster(n_workers=1))
            computing = thread.submit(job_ids, client)
            with pytest.raises(TimeoutError, match="no worker in 1 s"):
                job_ids(client, wait_for_workers_timeout=1)
            stays(lambda: not computing.done(), 11)
        assert set(computing.result(60)) == set(cluster.jobs)


def test_it_raises_why_no_job_starts(system):
    client = system.client(system.cluster(n_workers=1, job_script_prologue=["false"]))
    with pytest.raises(WorkerStartError):
        job_ids(client)


def test_a_call_that_hangs_or_crashes_raises_and_a_batch_shares_no_time_limit(system):
    _, client = system.running(1, task_timeout=2)

    def call_all(function, values):
        with joblib.parallel_config("dask", client=client):
            return joblib.Parallel()(joblib.delayed(function)(value) for value in values)

    with pytest.raises(TaskTimeoutError):
        call_all(time.sleep, [0, 99])
    with pytest.raises(KilledWorker):
        call_all(os._exit, [3])
    assert len(call_all(time.sleep, [0] * 150 + [0.4] * 12)) == 162
