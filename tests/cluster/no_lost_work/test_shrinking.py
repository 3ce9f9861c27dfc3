"""Leaving workers lose nothing that could be kept."""

import threading
import time
from collections import Counter
from pathlib import Path

import dask
import dask.array
import pytest
from cells import wait_until
from helpers import address_of, gated, names, states, stays

from dask_drmaa import BatchSystemError
from dask_drmaa.dask_ext import retirement

pytestmark = pytest.mark.on("gridengine", "slurm", "pbs")


@pytest.fixture(autouse=True)
def no_task_may_be_interrupted():
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        yield


@pytest.mark.core
@pytest.mark.on("batch")
def test_four_busy_workers_shrink_to_one_without_loss(system):
    cluster, client = system.running(4)
    data = client.scatter(list(range(8)))
    task, starts, finish = gated("gate")
    futures = client.map(task, range(12))
    wait_until(lambda: len(starts()) == 4)

    cluster.scale(1)
    wait_until(lambda: states(cluster) == ["draining"] * 3 + ["running"])
    leaving = [job for job in cluster.workers.values() if job.state == "draining"]
    for job in leaving:  # each hands back the task that it has not started
        wait_until(lambda job=job: len(client.processing()[address_of(cluster, job.job_id)]) == 1)
    finish()

    assert client.gather(futures) == starts() == list(range(12))
    wait_until(lambda: len(system.queue()) == len(cluster.workers) == 1)
    assert client.gather(data) == list(range(8))
    assert [job.exit_status for job in leaving] == [0, 0, 0]


@pytest.mark.on("batch")
def test_queued_jobs_go_first_and_then_idle_ones(system, calls):
    cluster, client = system.running(2)
    busy, idle = cluster.workers
    task, starts, finish = gated("gate")
    future = client.submit(task, 1, workers=[busy], allow_other_workers=True)
    wait_until(starts)
    held = cluster.start_workers(40, jobSubmissionState="drmaa_hold")

    cluster.scale(12)
    wait_until(lambda: set(system.queue()) == {busy, idle, *held[:10]})
    assert sum(map(calls().count, ["qdel", "scancel", "condor_rm"])) == 1
    cluster.scale(1)
    wait_until(lambda: set(system.queue()) == {busy})
    finish()
    assert future.result() == 1


@pytest.mark.on("gridengine")
def test_a_stopped_worker_waits_for_a_job_that_can_take_its_data(system):
    cluster, client = system.running(1, max_store=0)
    [leaving] = cluster.workers
    data = client.scatter(7)
    with system.cell.full():
        [coming] = cluster.start_workers()
        cluster.stop_workers(leaving)
        stays(lambda: leaving in names(cluster), 2)
    wait_until(lambda: set(cluster.workers) == {coming})
    assert data.result() == 7


@pytest.mark.on("gridengine")
def test_a_stopped_worker_waits_for_a_paused_one_that_can_take_its_data(system):
    def pause(dask_worker, at):
        dask_worker.memory_manager.memory_pause_fraction = at

    cluster, client = system.running(2, memory="1GiB", max_store=0)
    leaving, staying = cluster.workers
    data = client.scatter(7, workers=[leaving])
    client.run(pause, at=0.001, workers=[address_of(cluster, staying)])
    wait_until(lambda: len(cluster.scheduler.running) == 1)
    cluster.stop_workers(leaving)
    stays(lambda: leaving in names(cluster), 2)
    client.run(pause, at=0.8, workers=[address_of(cluster, staying)])
    wait_until(lambda: set(cluster.workers) == {staying})
    assert data.result() == 7


@pytest.mark.core
@pytest.mark.on("gridengine")
def test_scaling_up_again_takes_back_a_worker_that_is_still_draining(system):
    cluster, client = system.running(1)
    task, starts, finish = gated("gate")
    future = client.submit(task, -1)
    wait_until(starts)
    cluster.scale(0)
    wait_until(lambda: not cluster.scheduler.running)
    cluster.scale(1)
    finish()
    assert client.submit(abs, future).result(60) == 1
    assert (len(cluster.jobs), states(cluster), starts()) == (1, ["running"], [-1])


@pytest.mark.on("gridengine")
def test_scaling_to_zero_and_up_again_keeps_an_idle_workers_data(system):
    cluster, client = system.running(1, max_store=0)
    data = client.scatter(7)
    cluster.scale(0)
    wait_until(lambda: states(cluster) == ["draining"])
    stays(lambda: data.status == "finished", 1)
    cluster.scale(1)
    assert client.submit(abs, data).result(60) == 7
    assert len(cluster.jobs) == 1


@pytest.mark.core
@pytest.mark.on("gridengine")
def test_data_on_two_workers_that_leave_together_is_kept(system):
    with dask.config.set({"distributed.scheduler.active-memory-manager.start": False}):
        cluster, client = system.running(3, max_store=0)
    *leaving, staying = cluster.workers
    data = client.scatter(list(range(20)), workers=leaving, broadcast=True)
    cluster.stop_workers(leaving)
    wait_until(lambda: names(cluster) == {staying})
    assert client.gather(data) == list(range(20))


@pytest.mark.on("gridengine")
def test_a_worker_that_reports_itself_running_again_still_hands_over(system, monkeypatch):
    cluster, client = system.running(2, max_store=0)
    leaving, staying = cluster.workers
    scheduler, address = cluster.scheduler, address_of(cluster, leaving)
    reschedule, reports = retirement.reschedule_unstarted, [1, 2]

    async def report_late(*arguments):
        await reschedule(*arguments)
        if reports and reports.pop():
            scheduler.handle_worker_status_change("running", address, "late")

    monkeypatch.setattr(retirement, "reschedule_unstarted", report_late)
    data = client.scatter(7, workers=[leaving])
    cluster.stop_workers(leaving, sync=True)
    assert (names(cluster), data.result(), reports) == ({staying}, 7, [])


@pytest.mark.core
@pytest.mark.on("gridengine")
def test_a_result_that_cannot_be_moved_keeps_its_worker(system, warned, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.drain.PATIENCE_SECONDS", 2)
    cluster, client = system.running(2)
    holder, other = cluster.workers
    lock = client.submit(lambda: threading.Lock(), workers=[holder])
    big = client.scatter(bytes(10_000), workers=[other])  # so that the holder is the one to go
    wait_until(lock.done)

    adaptive = cluster.adapt(minimum=1, idle_timeout=0)
    wait_until(lambda: cluster.workers[holder].state == "draining")
    adaptive.stop()
    wait_until(lambda: cluster.workers[holder].state == "running")
    assert client.submit(lambda it: it.locked(), lock, workers=[holder]).result(60) is False

    cluster.stop_workers(holder)
    wait_until(lambda: warned("neither the store nor another worker can take"))
    client.cancel(lock)
    wait_until(lambda: set(system.queue()) == {other})
    assert big.status == "finished"


@pytest.mark.on("gridengine")
def test_tasks_tied_to_a_worker_that_has_left_bring_a_warning(system, warned):
    cluster, client = system.running(2)
    leaving, _ = cluster.workers
    address = address_of(cluster, leaving)
    task, starts, finish = gated("gate")
    futures = client.map(task, range(2), workers=[leaving])
    wait_until(starts)
    cluster.stop_workers(leaving)
    wait_until(lambda: cluster.scheduler.unrunnable)
    finish()
    wait_until(lambda: warned(f"only on {address},"))
    assert sorted(future.status for future in futures) == ["finished", "pending"]


def half_done_shuffle(cluster, client):
    """A peer-to-peer rechunk of which all workers hold a part, and whose last input is gated."""
    task, starts, finish = gated("gate")

    def load(block, block_id):
        return block * task(1) if block_id == (0, 0) else block

    array = dask.array.ones((8, 8), chunks=(1, 8)).map_blocks(load, meta=dask.array.ones((1, 1)))
    with dask.config.set({"array.chunk-size": "64B"}):  # or Dask would join the inputs first
        future = client.compute(array.rechunk((8, 1), method="p2p").sum())
    wait_until(lambda: starts() and cluster.scheduler.extensions["shuffle"].active_shuffles)
    return future, starts, finish


@pytest.mark.on("gridengine")
def test_work_that_no_job_lives_long_enough_for_fails(system, warned, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.interruptions.TRIES", 2)
    cluster, client = system.running(1, cores=3, walltime="30s")
    long = client.submit(time.sleep, 600)
    shuffle, _, _ = half_done_shuffle(cluster, client)
    with pytest.raises(BatchSystemError, match=rf"{long.key}' after 0:00:\d\d\. That makes 2"):
        long.result(150)
    with pytest.raises(BatchSystemError, match=r"a shuffle\. That makes 2 times"):
        shuffle.result(60)
    assert warned(f"interrupted the task {long.key!r}")
    assert warned("interrupted a shuffle")
    assert client.submit(abs, -1).result(60) == 1


@pytest.mark.on("gridengine")
def test_scale_zero_does_not_wait_for_ever_and_says_what_is_lost(system, warned, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.drain.PATIENCE_SECONDS", 2)
    monkeypatch.setattr("dask_drmaa.state.job_set.EXIT_SECONDS", 2)
    cluster, client = system.running(1, max_store=0)
    data = client.scatter([1, 2])
    task, starts, _ = gated("gate")
    future = client.submit(task, 1)
    wait_until(starts)
    cluster.scale(0)
    wait_until(lambda: not cluster.workers and not system.queue())
    assert warned("2 results and 1 running task will be lost")
    assert future.status == "pending"
    wait_until(lambda: "finished" not in {each.status for each in data})  # the warning was true


@pytest.mark.on("gridengine")
def test_scale_zero_warns_of_a_running_task_while_it_can_still_be_saved(system, warned):
    cluster, client = system.running(1)
    task, starts, open_gate = gated("gate")
    future = client.submit(task, 1)
    wait_until(starts)
    cluster.scale(0)
    wait_until(lambda: warned("within 30 s of stopping it, 1 running task will be lost"))
    cluster.scale(1)
    open_gate()
    future.result(60)
    assert len(starts()) == 1


def test_a_computation_outlives_its_workers_walltime(system, tmp_path, warned):
    walltime = "40s" if system.name == "gridengine" else "1m"  # Slurm counts whole minutes
    cluster, client = system.running(2, walltime=walltime)
    first = list(cluster.workers.values())
    data = client.scatter(list(range(8)))

    def task(number):
        with open(tmp_path / "starts", "a") as starts:
            starts.write(f"{number}\n")
        time.sleep(2)
        return number

    assert client.gather(client.map(task, range(80))) == list(range(80))
    assert Counter(map(int, (tmp_path / "starts").read_text().split())) == Counter(range(80))
    assert client.gather(data) == list(range(8))
    assert [(job.reason, job.exit_status) for job in first] == [("walltime", 0)] * 2
    assert not warned()


@pytest.mark.on("gridengine", "htcondor")
def test_a_lone_workers_data_reaches_its_successor(system):
    cluster, client = system.running(1, walltime="30s", max_store=0)
    [first] = cluster.workers.values()
    data = client.scatter(7)
    wait_until(lambda: first.state == "ended")
    assert (first.reason, first.exit_status) == ("walltime", 0)
    assert data.result() == 7


@pytest.mark.on("gridengine")
@pytest.mark.parametrize("max_store", ["1GiB", 0])
def test_a_walltime_with_no_successor_loses_results_only_without_a_store(system, warned, max_store):
    # A successor is asked for only once the job has connected, so the queue is full by then.
    gate = "until [ -e open ]; do sleep 0.1; done"
    cluster = system.cluster(
        walltime="30s", job_script_prologue=gate, n_workers=1, max_store=max_store, max_idle="inf"
    )
    client = system.client(cluster)
    wait_until(lambda: states(cluster) == ["starting"])
    [first] = cluster.workers.values()
    with system.cell.full():
        Path("open").touch()
        cluster.wait_for_workers(1, timeout=90)
        data = [*client.scatter([1, 2]), client.submit(abs, -3)]
        wait_until(lambda: first.state == "ended" if max_store else warned("3 results"))
        assert client.gather(data) == [1, 2, 3]  # after a warning, there is still time for that
        wait_until(lambda: first.state == "ended")
        assert (first.reason, first.exit_status) == ("walltime", 0 if max_store else 137)
        assert states(cluster) == ["queued"]
    assert not (max_store and warned())
