"""A task starts only in a job that has the time for it, or saves its state and moves on."""

import math
import os
import time
from pathlib import Path

import dask
import pytest
from cells import wait_until
from distributed import Reschedule
from helpers import gated, stays

from dask_drmaa import BatchSystemError, time_left
from dask_drmaa.utils.backoff import Backoff

#: Tasks get 26 s of these jobs.
WALLTIME = "30s"


@pytest.fixture
def logged(tmp_path):
    """Give a task that sleeps, and a function that lists the job of each of its starts."""
    log = tmp_path / "starts"
    log.touch()

    def simulate(seconds, *_):
        with open(log, "a") as starts:
            starts.write(os.environ["DRMAA_JOB_ID"] + "\n")
        time.sleep(seconds)

    return simulate, lambda: log.read_text().split()


@pytest.mark.parametrize("given_as", ["keyword", "annotation", "nothing"])
def test_a_long_task_gets_a_fresh_job_at_its_first_or_second_start(system, logged, given_as):
    simulate, starts = logged
    duration = 19 if given_as == "keyword" else None
    cluster, client = system.running(1, walltime=WALLTIME, task_duration=duration)
    [first] = cluster.workers.values()
    with system.cell.full():  # or a successor might be up by then
        wait_until(lambda: first.status.limit_at < time.monotonic() + 21)
        with dask.annotate(**({"task_duration": "19s"} if given_as == "annotation" else {})):
            future = client.submit(simulate, 19)
        wait_until(lambda: len(cluster.jobs) == 2)
    future.result(120)
    expected = (2, True) if given_as == "nothing" else (1, False)
    assert (len(starts()), first.job_id in starts()) == expected


@pytest.mark.core
@pytest.mark.parametrize("count", [2, 3], ids=["assigned", "queued"])
def test_tasks_of_a_kind_that_has_been_seen_are_never_interrupted(system, logged, warned, count):
    simulate, starts = logged
    cluster, client = system.running(1, walltime=WALLTIME)
    client.gather(client.map(simulate, [14] * count, range(count)))
    assert len(starts()) == len(set(starts())) == count
    assert (warned(), cluster.usage().repeated_tasks) == ([], 0)


def test_a_task_that_can_never_fit_fails_before_any_job_is_submitted(system):
    cluster = system.cluster(walltime="10m")
    cluster.adapt()
    client = system.client(cluster)
    with dask.annotate(task_duration="10m"):
        futures = client.map(abs, range(10))
    for future in futures:
        with pytest.raises(
            BatchSystemError, match=r"task_duration of 0:10:00 .* tasks get 0:09:30"
        ):
            future.result(30)
    assert not cluster.jobs

    (long := cluster.add_pool("long", walltime="1h")).adapt()
    with dask.annotate(task_duration="10m"):
        assert client.submit(os.getenv, "DRMAA_JOB_ID").result(90) in long.workers
    with pytest.raises(ValueError, match=r"Bad task_duration: 2:00:00 .* Raise walltime="):
        cluster.add_pool("never", task_duration="2h")


@pytest.mark.on("slurm")
def test_a_sites_own_time_limit_counts_too(system):
    with system.cell.time_limit(2):
        _, client = system.running(1)
        wait_until(lambda: 60 < client.submit(time_left, pure=False).result() < 105)
    with dask.annotate(task_duration="5m"), pytest.raises(BatchSystemError, match="0:02:00"):
        client.submit(abs, -1).result(30)


@pytest.mark.core
def test_a_task_that_saves_its_state_crosses_three_jobs(system, warned):
    state = Path("state").absolute()
    state.touch()

    def train():
        while len(set(steps := state.read_text().split())) < 3:
            if time_left() < 12:
                raise Reschedule
            time.sleep(0.5)
            state.write_text(" ".join([*steps, os.environ["DRMAA_JOB_ID"]]))
        return set(steps)

    cluster, client = system.running(1, walltime=WALLTIME)
    assert client.submit(train).result(150) <= set(cluster.jobs)
    assert (warned(), cluster.usage().repeated_tasks) == ([], 0)
    assert time_left() == math.inf


def test_a_task_that_wants_more_time_than_any_job_has_is_slowed_down(system, warned, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.checkpoints.FUTILE_RUNS", 5)
    monkeypatch.setattr("dask_drmaa.control.checkpoints._BACKOFF", Backoff(60, longest=60))
    task, starts, _ = gated("gate")
    Path("gate/open").touch()

    def train():
        if task(1) and time_left() < 3600:
            raise Reschedule

    _, client = system.running(1, walltime="10m")
    future = client.submit(train)
    wait_until(lambda: warned(f"{future.key!r} keeps raising Reschedule"))
    stays(lambda: len(starts()) == 5, 2)
