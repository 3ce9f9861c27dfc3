"""``python=`` may be any wrapper, and tasks may call the batch system's launcher themselves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from cells import wait_until
from helpers import job_processes

from dask_drmaa import WorkerStartError

pytestmark = pytest.mark.on("slurm")

ITEMS = list(range(8))
#: As ``conda run`` does, it drops standard input and dies of SIGTERM, and Python does not.
LIKE_CONDA = """
import signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_DFL)
sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], stdin=subprocess.DEVNULL))
"""
#: As a container does, it has the job's files elsewhere.
HIDES_FILES = f'exec {sys.executable} "${{@/%settings.json/hidden}}"'


@pytest.mark.parametrize("wrapper", ["conda", "srun"])
def test_a_cancelled_job_hands_over_behind_a_wrapper(system, wrapper):
    Path("conda.py").write_text(LIKE_CONDA)
    python = [sys.executable, "conda.py"] if wrapper == "conda" else ["srun", sys.executable]
    cluster, client = system.running(2, python=python, max_store=0)
    job = next(iter(cluster.workers.values()))
    data = client.scatter(ITEMS, workers=[job.job_id])
    for process in job_processes(client, *job.status.addresses) if wrapper == "conda" else ():
        assert "PRIVATE KEY" not in f"{process.cmdline()} {process.environ()}"
    system.cell.cancel(job.job_id)
    wait_until(lambda: job.state == "ended")
    assert client.gather(data) == ITEMS
    if wrapper == "conda":
        assert f"Job {job.job_id} leaves after SIGTERM" in Path(job.stderr).read_text()


@pytest.mark.on("local")
def test_the_settings_pass_a_wrapper_that_hides_our_files_unless_it_drops_input_too(system):
    _, client = system.running(1, python=["bash", "-c", HIDES_FILES, "python"])
    assert client.submit(abs, -1).result() == 1
    python = ["bash", "-c", f"{HIDES_FILES} < /dev/null", "python"]
    with pytest.raises(WorkerStartError, match=r"python= hides .* passes on no standard input"):
        system.cluster(python=python, n_workers=1).wait_for_workers(1, timeout=90)


@pytest.mark.parametrize("python", [[], ["srun"]], ids=["plain", "behind srun"])
def test_a_task_calls_srun_in_a_wide_job_with_the_jobs_own_settings(system, python, monkeypatch):
    def call():
        command = ["srun", "printenv", "SLURM_JOB_ID"]
        seen = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
        return seen.split(), os.getenv("SLURM_MPI_TYPE"), os.getenv("SLURM_OVERLAP")

    monkeypatch.setenv("SLURM_MPI_TYPE", "pmi2")
    keywords = {"nodes": 2, "queue": "wide.q", "memory": "1GiB", "gpus": 1, "job_arrays": False}
    cluster, client = system.running(2, python=[*python, sys.executable], **keywords)
    [job_id] = cluster.workers
    assert list(client.run(call).values()) == [([job_id] * 2, "pmi2", None)] * 2
    assert len({worker.extra["job_host"] for worker in cluster.scheduler.workers.values()}) == 2
