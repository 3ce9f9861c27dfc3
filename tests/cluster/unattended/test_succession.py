"""A scheduler's job that must end gets a successor, for as long as work is unfinished."""

import re
import time
from pathlib import Path

import pytest
from cells import wait_until
from distributed import Reschedule, fire_and_forget
from helpers import counted, gated, key_files, kill_scheduler, output, status_of, stays

from dask_drmaa import DRMAACluster, time_left
from dask_drmaa.detached import records

pytestmark = pytest.mark.usefixtures("strict_schedulers")


def scheduler_job():
    return records.read("night").job_id


def wait_for_successor(old):
    wait_until(lambda: scheduler_job() != old and records.read("night").address, 120)


@pytest.mark.on("gridengine+job")
def test_a_run_crosses_time_limits_with_nobody_attached(system):
    run_counted, runs = counted(".")
    stop = Path("stop").absolute()

    def simulate(n):
        time.sleep(0.01 if stop.exists() else 1)
        return n * n

    keywords = {
        "name": "night",
        "scheduler_job": {"walltime": "40s"},
        "connection_file": "key.json",
    }
    with system.unopened(**keywords, n_workers=1) as cluster, cluster.get_client() as client:
        [held] = cluster.start_workers(1, jobSubmissionState="drmaa_hold")
        futures = [client.submit(run_counted, n, simulate, n) for n in range(100)]
        client.publish_dataset(squares=futures)
    for _ in range(2):
        wait_for_successor(scheduler_job())
    assert system.queue()[held] == "held"
    system.cell.run("qrls", held)
    log = Path(records.read("night").log_directory, f"worker.{held}.err")
    wait_until(lambda: log.exists() and "Registered to" in log.read_text())
    stop.touch()

    with DRMAACluster.from_name("night") as cluster, cluster.get_client() as client:
        assert client.gather(client.get_dataset("squares")) == [n * n for n in range(100)]
    assert set(runs().values()) == {1}
    wait_until(lambda: not system.cell.queue(), 120)
    status = status_of("night")
    assert (status["state"], status["tasks"]["done"]) == ("saved", 100)
    assert "It got no successor, because no task is unfinished" in status["ending"]
    job_ids = set(re.findall(r"Job (\d+\.\d+) ", output("logs", "night")))
    assert status["usage"]["jobs"] == sum(status["usage"]["endings"].values()) == len(job_ids)
    assert not key_files()


@pytest.mark.on("slurm+job")
def test_handles_and_clients_follow_a_preempted_scheduler(system):
    task, starts, open_gate = gated("gate")
    preemptible = {"job_extra_directives": ["--gres=gpu:1"]}
    system.stack.enter_context(system.cell.partition(GraceTime=40))
    cluster, client = system.running(1, name="night", scheduler_job=preemptible)
    data, finished = client.scatter([5]), client.submit(abs, -3)
    assert finished.result() == 3
    waiting = client.submit(task, 7)
    wait_until(starts)
    old, old_workers = scheduler_job(), set(cluster.workers)
    system.cell.preempt()
    run_counted, runs = counted(".")
    fired, deadline = 0, time.monotonic() + 120
    while scheduler_job() == old and time.monotonic() < deadline:  # right through the hand-over
        fire_and_forget(client.submit(run_counted, fired, int))
        if (fired := fired + 1) % 20 == 0:
            client.publish_dataset(latest=client.submit(abs, fired), override=True)
        time.sleep(0.03)

    cluster.scale(2)  # these wait for the successor
    total = client.submit(sum, [*data, finished, waiting])
    open_gate()
    assert total.result(90) == 15
    client.publish_dataset(total=total)
    cluster.wait_for_workers(2, timeout=90)
    assert set(cluster.workers) == set(system.queue()) - old_workers - {old}
    wait_until(lambda: len(cluster.scheduler_info["workers"]) == 2)
    assert cluster.scheduler_address == records.read("night").local_address
    wait_until(lambda: len(runs()) == fired)
    client.close()  # this raises if a task may have been lost
    assert "hands over to job" in output("logs", "night")


@pytest.mark.on("gridengine+job")
@pytest.mark.parametrize("how", ["kill", "cancel", "stop"])
def test_a_queued_successor_does_not_outlive_its_scheduler(system, how):
    with system.unopened(name="night", scheduler_job={"walltime": "80s"}) as cluster:
        cluster.start_workers(1, jobSubmissionState="drmaa_hold")
        with cluster.get_client() as client:
            client.publish_dataset(x=client.submit(abs, -1))
    with system.cell.full():
        wait_until(lambda: len(system.cell.queue()) == 3)
        if how == "kill":
            kill_scheduler("night")
        elif how == "cancel":
            system.cell.cancel(scheduler_job())
        else:
            assert "dropped 0 published results and 1 unfinished task" in output("stop", "night")
        wait_until(lambda: not system.cell.queue(), 30)
    stays(lambda: not system.cell.queue(), 1)


@pytest.mark.on("gridengine+job")
def test_a_successor_that_fails_is_submitted_again(system, warned):
    fails_once = {"walltime": "80s", "job_script_prologue": "if rm broken; then exit 3; fi"}
    cluster = system.cluster(name="night", scheduler_job=fails_once)
    cluster.start_workers(1, jobSubmissionState="drmaa_hold")
    client = system.client(cluster)
    client.publish_dataset(x=client.submit(abs, -1))
    Path("broken").touch()
    wait_for_successor(scheduler_job())
    assert warned("has ended or cannot run")


@pytest.mark.on("gridengine+job")
@pytest.mark.parametrize("saves_state", [False, True])
def test_a_task_that_outlasts_every_scheduler_must_save_its_state(system, saves_state):
    def train():
        time.sleep(min(1, time_left()) if saves_state else 1000)
        raise Reschedule

    cluster = system.unopened(name="night", n_workers=1, scheduler_job={"walltime": "30s"})
    with cluster, cluster.get_client() as client:
        client.publish_dataset(model=client.submit(train))

    def has_fourth_scheduler():
        return len(list(Path().glob("dask-logs/*/scheduler.*.err"))) > 3

    if saves_state:
        wait_until(has_fourth_scheduler, 180)
    else:
        assert "no task has finished under the last 3" in wait_until(
            lambda: records.read("night").ending, 240
        )
