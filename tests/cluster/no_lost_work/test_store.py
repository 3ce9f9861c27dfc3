"""Finished work is on disk, so it outlives its job and needs none to hold it."""

import ctypes
import math
import os
import signal
import sys
import time
from pathlib import Path

import dask
import distributed
import numpy
import psutil
import pytest
from cells import wait_until
from distributed import wait
from helpers import (
    counted,
    end_all_jobs,
    job_processes,
    stays,
    store_files,
    wait_until_stored,
)

from dask_drmaa import BatchSystemError
from dask_drmaa.dask_ext.store_scheduler import StoreScheduler

MIB = 2**20


@pytest.fixture(autouse=True)
def dask_checks_its_own_state():
    with dask.config.set({"distributed.scheduler.validate": True}):
        yield


@pytest.fixture
def no_idle_writes(monkeypatch):
    """Only costly results are stored, as on a worker that is never idle."""
    monkeypatch.setattr("dask_drmaa.control.results.saving._IDLE_SECONDS", 1e9)


def costly(value):
    """Return a task that takes long enough for its result to be stored at once."""
    return lambda *_: time.sleep(1.05) or value


def stored_keys(cluster):
    tasks = list(cluster.scheduler.tasks.values())
    return {task.key for task in tasks if cluster.scheduler.drmaa_store.has_record(task)}


def kill_worker(client):
    """Kill the only worker, and wait until its nanny has started another."""
    [(address, pid)] = client.run(os.getpid).items()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: set(client.nthreads()) - {address})


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm", "gridengine+process", "pbs")
def test_results_outlive_scaling_to_zero_and_serve_clients_and_tasks(system, warned, monkeypatch):
    monkeypatch.setattr(StoreScheduler, "_send_to_worker", None)  # nothing may pass through here
    run, runs = counted(".")
    cluster, client = system.running(1)
    data = client.scatter(numpy.arange(MIB))
    results = [client.submit(run, "costly", costly(1)), client.submit(run, "cheap", abs, -2)]
    wait(results)

    end_all_jobs(system, cluster)
    assert [future.status for future in [data, *results]] == ["finished"] * 3
    assert client.gather(results) == client.gather(results, direct=True) == [1, 2]
    assert (data.result() == numpy.arange(MIB)).all()
    wait_until_stored(cluster, 3)
    assert "In the store: 3 results, 8 MiB" in repr(cluster.usage())
    assert "In the store: 3 results, 8 MiB" in cluster.usage()._repr_html_()
    assert (cluster.usage().jobs, list(client.who_has([data])[data.key])) == (1, [])
    [file] = store_files()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)

    cluster.scale(1)
    assert client.submit(lambda x, *more: x[5] + sum(more), data, *results).result(60) == 8
    assert (runs(), cluster.usage().repeated_tasks, warned()) == ({"costly": 1, "cheap": 1}, 0, [])

    del data, results
    wait_until(lambda: not store_files())
    kept = client.scatter(7)
    assert store_files() and kept.status == "finished"
    cluster.shutdown() if system.detached else cluster.close()
    wait_until(lambda: not store_files())


@pytest.mark.on("gridengine", "slurm", "pbs")
def test_the_only_job_is_cancelled_while_the_queue_is_closed(system):
    cluster, client = system.running(1)
    [job] = cluster.workers.values()
    data, result = client.scatter([1, 2]), client.submit(abs, -3)
    wait(result)
    if system.name == "gridengine":  # it sends only SIGKILL, so the worker must have been idle
        wait_until_stored(cluster, 3)
    with system.cell.full():
        system.cell.cancel(job.job_id)
        wait_until(lambda: job.state == "ended")
        assert client.gather([*data, result]) == [1, 2, 3]
    if system.name == "slurm":
        assert job.exit_status != 137  # it did not wait to be killed


@pytest.mark.core
def test_a_crash_repeats_no_costly_task_that_had_finished(system, no_idle_writes):
    run, runs = counted(".")
    with dask.config.set({"distributed.scheduler.allowed-failures": 1}):
        cluster, client = system.running(1, cores=3)
    results = [client.submit(run, n, costly(n)) for n in range(3)]
    cheap = client.submit(run, "cheap", abs, -1)
    wait([*results, cheap])
    wait_until_stored(cluster, 3)

    crash = client.submit(ctypes.string_at, 0)
    assert isinstance(crash.exception(60), distributed.KilledWorker)
    assert client.gather([*results, cheap]) == [0, 1, 2, 1]
    assert [runs()[str(n)] for n in range(3)] == [1, 1, 1]
    assert runs()["cheap"] > 1
    assert cluster.usage().repeated_tasks >= 1


def test_a_task_that_crashes_at_once_does_not_take_the_result_before_it_along(system):
    def crash_once(_):
        if not Path("crashed").exists():
            Path("crashed").touch()
            os._exit(1)

    run, runs = counted(".")
    _, client = system.running(1)
    first = client.submit(run, "first", time.sleep, 8)
    wait_until(lambda: any(client.processing().values()))
    client.submit(crash_once, 0).result(60)
    assert (first.result(60), runs()) == (None, {"first": 1})


@pytest.mark.core
def test_a_costly_input_is_kept_until_what_was_made_from_it_is_safe(system, no_idle_writes):
    run, runs = counted(".")
    cluster, client = system.running(1)
    source = client.submit(run, "source", costly(4 * MIB))
    wait_until_stored(cluster, 1)
    large = client.submit(run, "large", bytes, client.submit(run, "middle", abs, source))
    wait(large)
    key = source.key
    del source
    wait_until(lambda: cluster.scheduler.tasks[key].state == "released")
    stays(lambda: cluster.usage().stored_results == 1, 1)

    kill_worker(client)
    assert len(large.result(60)) == 4 * MIB
    assert runs() == {"source": 1, "middle": 2, "large": 2}
    assert cluster.usage().repeated_tasks == 2
    assert "Interrupted or repeated: 2 runs of tasks" in repr(cluster.usage())

    small = client.submit(len, large)
    wait(small)
    del large
    wait_until(lambda: stored_keys(cluster) == {small.key})


@pytest.mark.parametrize("text", ["1", "not a number"])
def test_a_retry_runs_the_released_inputs_again(system, no_idle_writes, text):
    path = Path("input").absolute()
    path.write_text(text)
    cluster, client = system.running(1, max_store=math.inf)
    source = client.submit(lambda: time.sleep(1.05) or path.read_text())
    wait_until_stored(cluster, 1)
    large = client.submit(lambda it: (it, numpy.ones(MIB)), source)  # so the record is retained
    number, key = client.submit(lambda it: (int(it), numpy.ones(MIB)), source), source.key
    wait([large, number])
    del source
    wait_until(lambda: cluster.scheduler.tasks[key].state == "released")
    assert key in stored_keys(cluster)

    path.write_text("2")
    number.retry()
    assert number.result(60)[0] == 2


def test_what_was_made_from_released_scattered_data_survives_a_crash(system, no_idle_writes):
    cluster, client = system.running(1)
    result = client.submit(abs, client.scatter(-7))
    wait(result)
    wait_until(lambda: result.key in stored_keys(cluster))
    kill_worker(client)
    assert result.result(60) == 7


def test_many_cheap_tasks_in_a_row_count_as_costly(system, no_idle_writes):
    cluster, client = system.running(1)
    step = dask.delayed(lambda n: time.sleep(0.2) or n + 1)
    result = client.compute(step(step(step(step(step(step(0)))))), optimize_graph=False)
    assert result.result(60) == 6
    wait_until(lambda: result.key in stored_keys(cluster))


@pytest.mark.core
def test_a_key_that_is_used_again_never_finds_its_old_result(system):
    cluster, client = system.running(1)
    old, named = client.submit(costly("old"), key="same"), client.scatter({"name": "old"})
    wait_until_stored(cluster, 2)
    end_all_jobs(system, cluster)
    del old
    wait_until(lambda: "same" not in cluster.scheduler.tasks)

    cluster.scale(1)
    new, named = client.submit(str, "new", key="same"), client.scatter({"name": "new"})
    wait(new)
    end_all_jobs(system, cluster)
    assert client.gather([new, named["name"]]) == ["new", "new"]


@pytest.mark.on("gridengine", "slurm+job")
def test_an_adapting_cluster_keeps_no_job_for_a_published_result(system, warned):
    cluster = system.cluster()
    client = system.client(cluster)
    cluster.adapt(minimum=0, idle_timeout="1s")
    client.publish_dataset(answer=client.submit(abs, -42))
    wait_until(lambda: cluster.usage().endings and not cluster.workers)
    assert client.get_dataset("answer").result(10) == 42
    stays(lambda: not system.queue(), 2)
    assert (cluster.usage().jobs, warned()) == (1, [])


def test_a_signalled_job_leaves_without_a_successor(system, warned):
    cluster, client = system.running(1)
    [job] = cluster.workers.values()
    wait(result := client.submit(abs, -1))
    with system.cell.full():
        job_processes(client, *job.status.addresses)[0].send_signal(signal.SIGUSR1)
        wait_until(lambda: job.state == "ended")
        assert result.result(10) == 1
    assert not warned("will be lost")


@pytest.mark.core
def test_stored_results_reach_a_foreign_worker_a_replica_and_a_tasks_client(system):
    def fetch(futures):
        with distributed.worker_client() as inner:
            return inner.gather(inner.get_dataset("two"))

    cluster, client = system.running(1, security=False)
    one, two, three, four = client.scatter([1, 2, 3, 4])
    client.publish_dataset(two=two)
    end_all_jobs(system, cluster)
    command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
    foreign = system.spawn(*command, "--no-nanny", "--no-dashboard", "--host", "127.0.0.1")
    assert client.submit(abs, one).result(60) == 1
    foreign.kill()
    wait_until(lambda: not client.nthreads())

    cluster.scale(1)
    assert client.submit(fetch, None).result(60) == 2
    client.replicate(three)
    [address] = client.nthreads()
    assert list(client.who_has([four])[four.key]) == [address]
    assert set(client.has_what()[address]) >= {two.key, three.key, four.key}


@pytest.mark.on("slurm+job")
def test_a_result_reaches_the_client_past_a_scheduler_that_is_too_small_for_it(system):
    def unpicklable():
        class Large:
            def __sizeof__(self):
                return 400 * MIB

            def __reduce__(self):
                raise TypeError

        return Large()

    _, client = system.running(1, memory="1GiB", scheduler_job={"memory": "300MiB"})
    assert client.submit(numpy.ones, 40 * MIB).result(60).sum() == 40 * MIB
    peak = client.run_on_scheduler(lambda: Path("/proc/self/status").read_text())
    assert int(peak.split("VmHWM:")[1].split()[0]) * 1024 < 300 * MIB
    with pytest.raises(BatchSystemError, match=r"take 400 MiB, but only .* direct=True"):
        client.submit(unpicklable).result(60)


@pytest.mark.on("gridengine", "gridengine+process")
def test_a_store_elsewhere_is_deleted_when_its_driver_is_killed(system):
    make = "DRMAACluster.detached('night', " if system.detached else "DRMAACluster("
    driver = system.driver(f"""
        import os
        cluster = {make}n_workers=1, store_directory="scratch/of mine")
        client = cluster.get_client()
        data = client.scatter(7)
        print(client.run_on_scheduler(os.getpid))
        time.sleep(600)
    """)
    scheduler = psutil.Process(int(driver.stdout.readline()))
    wait_until(lambda: store_files("scratch"))
    Path("scratch/of mine/precious").touch()
    scheduler.kill()
    wait_until(lambda: os.listdir("scratch/of mine") == ["precious"])


@pytest.mark.on("htcondor")
def test_without_a_shared_directory_the_store_is_off_unless_one_is_named(system):
    for keywords, files in [({}, 0), ({"store_directory": "shared"}, 1)]:
        cluster, client = system.running(1, **keywords)
        assert client.scatter(7).result() == 7
        assert len(store_files(".")) == files
        cluster.close()
