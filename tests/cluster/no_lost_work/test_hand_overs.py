"""Without a store, results move between workers, and never into one that has no room for them."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy
import psutil
import pytest
from cells import wait_until
from distributed import wait
from helpers import address_of, job_processes, names, stays

MIB = 2**20


def array_on(client, job_id, mebibytes, value):
    future = client.submit(
        numpy.full, mebibytes * MIB, value, "uint8", workers=[job_id], allow_other_workers=True
    )
    wait(future)
    return future


def last_of(client, arrays):
    return [int(client.submit(lambda it: it[-1], array).result(60)) for array in arrays]


@pytest.mark.on("slurm")
def test_a_result_above_half_of_a_jobs_memory_moves(system, warned):
    cluster, client = system.running(2, memory="800MiB", max_store=0)
    leaving, staying = cluster.workers
    own, large = client.scatter(7, workers=[staying]), array_on(client, leaving, 430, 1)
    address = address_of(cluster, staying)
    cluster.stop_workers(leaving, sync=True)
    assert list(client.nthreads()) == [address]
    assert (own.result(), last_of(client, [large])) == (7, [1])
    assert (cluster.usage().repeated_tasks, warned()) == (0, [])


@pytest.mark.on("slurm")
@pytest.mark.parametrize("relief", ["none", "scratch", "store"])
def test_a_staying_worker_is_not_overfilled(system, warned, relief):
    def fill_scratch(dask_worker):
        dask_worker.data._slow_uncached.max_weight = 0

    cluster, client = system.running(
        2, memory="600MiB", max_store="1GiB" if relief == "store" else 0
    )
    if relief != "scratch":
        client.run(fill_scratch)
    jobs = list(cluster.workers)
    arrays = [array_on(client, jobs[n % 2], 120, n) for n in range(4)]
    addresses = set(client.nthreads())

    cluster.scale(1)
    if relief == "none":
        wait_until(lambda: warned("neither the store nor another worker can take"))
        stays(lambda: names(cluster) == set(jobs), 2)
        assert [array.result(60)[-1] for array in arrays] == [0, 1, 2, 3]
    else:
        wait_until(lambda: len(system.queue()) == 1)
        assert [array.result(60)[-1] for array in arrays] == [0, 1, 2, 3]
        assert not warned()
    assert set(client.nthreads()) <= addresses  # none has died
    assert cluster.usage().repeated_tasks == 0


@pytest.mark.on("local", "slurm")
@pytest.mark.parametrize("program", ["none", "long before", "cut short"])
def test_a_task_that_ends_after_a_signal_is_repeated_only_if_its_program_was_hit(system, program):
    def task():
        with open("starts", "a") as starts:
            starts.write("x")
        if program == "long before":
            subprocess.run(["true"])
            time.sleep(2)
        Path("ready").touch()
        if program == "cut short":
            subprocess.run("until [ -e open ]; do sleep 0.1; done", shell=True)
        while not Path("open").exists():
            time.sleep(0.05)

    # The successor waits, or it would take over the task.
    prologue = "while [ -e ready ] && ! [ -e go ]; do sleep 0.1; done"
    cluster, client = system.running(1, job_script_prologue=prologue)
    [job] = cluster.workers.values()
    client.submit(os.system, "true").result(60)
    data, future = client.scatter(7), client.submit(task)
    wait_until(Path("ready").exists)
    for process in job_processes(client, *job.status.addresses):
        with contextlib.suppress(psutil.NoSuchProcess):  # such as one of the program's sleeps
            process.send_signal(signal.SIGUSR1)
    wait_until(lambda: job.state == "draining")
    Path("open").touch()
    wait_until(lambda: job.state == "ended")
    Path("go").touch()
    assert client.gather([data, future]) == [7, None]
    assert Path("starts").read_text() == ("xx" if program == "cut short" else "x")
