"""A scheduler's job: what it asks for, the wait for it, and its failure to start."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import dask.config
import pytest
from cells import wait_until
from helpers import is_alive, keeper_of, run

from dask_drmaa import BatchSystemError, DRMAACluster, SubmissionError, WorkerStartError
from dask_drmaa.detached import records

pytestmark = pytest.mark.on("scheduler-jobs")


@pytest.mark.on("slurm+job")
def test_the_schedulers_job_and_the_workers_have_separate_sizes(system):
    configured = {"drmaa.scheduler-job": {"walltime": "2d", "job-name": "boss"}}
    with dask.config.set(configured):
        cluster, client = system.running(
            1, name="night", cores=2, memory="2GiB", account="a1", scheduler_job={"memory": "1GiB"}
        )
    own = system.cell.describe(records.read("night").job_id)
    for text in ("JobName=boss", "TimeLimit=2-00:00:00", "MinMemoryNode=1G", "CPUs/Task=1", "=a1"):
        assert text in own
    assert "MinMemoryNode=2G" in system.cell.describe(*cluster.workers)
    limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
    assert list(limits.values()) == [2**31]
    assert client.run_on_scheduler(os.getenv, "SLURM_JOB_ID") == records.read("night").job_id


def test_the_wait_shows_progress_and_the_job_keeps_its_place_after_ctrl_c(system):
    program = """if True:
        import dask_drmaa, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored under a shell's "&"
        dask_drmaa.DRMAACluster.detached("night", {}, n_workers=1)
    """
    reader, writer = pty.openpty()
    with system.cell.full(), open(reader, "rb", buffering=0) as screen, open(writer):
        driver = subprocess.Popen([sys.executable, "-c", program], stderr=writer)
        shown = b""
        while b": queued" not in shown:
            shown += screen.read(1000)
        driver.send_signal(signal.SIGINT)
        driver.wait(30)
        [job_id] = system.cell.queue()
        assert f"for the scheduler's job {job_id}: queued".encode() in shown
        assert b"dask-drmaa stop night" in screen.read(100_000)
        [listed] = json.loads(run("list", "--json").stdout)
        assert (listed["state"], listed["job_id"]) == ("queued", job_id)
        assert f"is queued in job {job_id}" in run("status", "night").stdout
    with DRMAACluster.from_name("night") as cluster:
        cluster.wait_for_workers(1, timeout=90)
    assert records.read("night").job_id == job_id


@pytest.mark.on("slurm+job")
def test_a_process_that_is_killed_while_it_polls_the_job_does_no_harm(system, commands):
    commands("squeue", '[ -z "$DRMAA_JOB_ID" ] && touch asking && sleep 1; exec $real "$@"')
    with system.cell.full():
        driver = system.driver("DRMAACluster.detached('night', {}, n_workers=1)")
        wait_until(Path("asking").exists)
        keeper = keeper_of(driver)
        driver.kill()
        wait_until(lambda: not is_alive(keeper))
    with DRMAACluster.from_name("night") as cluster:
        cluster.wait_for_workers(1, timeout=90)
        assert set(cluster.workers) == set(system.queue())


@pytest.mark.parametrize("by", ["us", "others"])
def test_a_wait_ends_when_the_queued_job_is_cancelled(system, by):
    with system.cell.full():
        driver = system.driver("DRMAACluster.detached('night', {})")
        assert "queued" in driver.stderr.readline()  # without a terminal, a warning says so
        if by == "us":
            assert run("stop", "night").returncode == 0
        else:
            system.cell.cancel(*system.cell.queue())
        _, errors = driver.communicate(timeout=60)
        assert "WorkerStartError: The cluster 'night' has failed to start" in errors
        assert ("shut down" if by == "us" else "cancelled") in errors
        assert not system.cell.queue()


def test_a_failure_to_start_is_explained_like_a_workers(system):
    with pytest.raises(WorkerStartError) as raised:
        system.cluster(name="night", job_script_prologue="module load python")
    text = str(raised.value)
    assert "with exit status 127" in text
    assert "at: module load python. Commands such as module" in text
    assert f"End of {records.read('night').log}:" in text
    wait_until(lambda: not system.cell.queue(), 20)


@pytest.mark.on("slurm+job")
def test_a_job_that_hangs_or_can_never_run_is_cancelled(system):
    hangs = {"job_script_prologue": "sleep 600", "start_timeout": 1}
    with pytest.raises(WorkerStartError, match="had no scheduler after 0:00:01"):
        system.cluster(scheduler_job=hangs)
    with system.cell.longest_time(10), pytest.raises(WorkerStartError, match=r"cannot run: Part"):
        system.cluster(scheduler_job={"walltime": "2d"})
    wait_until(lambda: not system.cell.queue(), 20)


@pytest.mark.on("gridengine+job")
def test_mistakes_raise_before_the_wait_and_free_the_name(system):
    with pytest.raises(ValueError, match=r"(?s)scheduler_job.*Did you mean 'walltime'"):
        system.cluster(scheduler_job={"waltime": "2d"})
    with pytest.raises(SubmissionError, match="none_such"):
        system.cluster(scheduler_job={"queue": "none_such"})
    with system.cell.full(), pytest.raises(ValueError, match="no digit at the start"):
        system.cluster(job_name="1st")
    assert records.names() == []
    assert not os.path.exists("dask-logs")


@pytest.mark.on("slurm+job")
def test_the_error_says_when_nodes_may_not_submit(system, commands):
    refusal = "error: Batch job submission failed: Access/permission denied"
    on_nodes = f'[ -z "$DRMAA_JOB_ID" ] || {{ echo "{refusal}" >&2; exit 1; }}'
    commands("sbatch", f'{on_nodes}; exec $real "$@"')
    with pytest.raises(SubmissionError, match=r"(?s)denied.*If nodes may not submit"):
        system.running(1)
    commands("scontrol", f'{on_nodes}; exec $real "$@"')
    with pytest.raises(BatchSystemError, match=r"(?s)failed to start.*If nodes may not submit"):
        system.cluster()
