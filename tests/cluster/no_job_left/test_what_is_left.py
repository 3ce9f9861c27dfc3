"""``close()`` and ``stop`` return when the queue shows none of our jobs, or say which are left."""

from pathlib import Path

import pytest
from cells import wait_until
from helpers import output

from dask_drmaa import UnreachableError
from dask_drmaa.detached import records, stopping

pytestmark = pytest.mark.on("slurm")

IGNORES_SIGTERM = "trap '' TERM; touch started; sleep 600"


def test_stop_waits_for_a_job_that_ignores_sigterm(system):
    output("start", "night", "1", f"--job-script-prologue={IGNORES_SIGTERM}")
    wait_until(Path("started").exists)
    said = output("stop", "night")
    assert ("none of its jobs is left" in said, "live" in said, system.queue()) == (True, False, {})


@pytest.fixture
def jobs_never_leave(commands):
    """squeue shows each cancelled job as completing, as it does for a job on a hung node."""
    commands("squeue", '$real "$@" | sed s/CANCELLED/COMPLETING/')


def test_close_names_the_jobs_that_are_left(system, jobs_never_leave, monkeypatch, warned):
    monkeypatch.setattr("dask_drmaa.control.runtime._CLOSE_SECONDS", 3)
    with system.cluster(template={"jobSubmissionState": "drmaa_hold"}) as cluster:
        [job_id] = cluster.start_workers()
    assert warned() == warned(f"The queue still shows 1 cancelled job: {job_id}.") != []


def test_shutdown_names_the_jobs_that_are_left(system, commands, monkeypatch, warned):
    monkeypatch.setattr("dask_drmaa.detached.health._ENDING_SECONDS", 0)
    service = '[[ $(tr "\\0" " " < /proc/$(ps -o ppid= $PPID | tr -d " ")/cmdline) = *.main* ]]'
    commands("squeue", f'{service} && exec $real "$@"; $real "$@" | sed s/CANCELLED/COMPLETING/')
    system.detached = "process"
    cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"})
    [job_id] = cluster.start_workers()
    cluster.shutdown()
    assert warned(f"was shut down. The queue still shows 1 cancelled job: {job_id}.")


def test_stop_gives_the_command_for_jobs_that_it_could_not_cancel(system, commands, monkeypatch):
    commands("scancel", f'[ -e {Path.cwd()}/deaf ] || exec $real "$@"')
    system.detached = "process"
    cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"})
    array = cluster.start_workers(2)[0].partition("_")[0]
    cluster.close()
    Path("deaf").touch()
    monkeypatch.setattr("dask_drmaa.detached.health._BATCH_TIMEOUT", 3)
    with pytest.raises(UnreachableError, match=f"To cancel the 2 jobs, run: scancel {array}\n"):
        stopping.kill(records.read(cluster.name), "It was killed.")
    Path("deaf").unlink()
