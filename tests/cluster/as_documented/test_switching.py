"""Programs written for dask-drmaa 0.2 and for dask-jobqueue."""

import logging
import os
from pathlib import Path

import dask.config
import pytest
from cells import wait_until
from cells.base import free_ports
from distributed import Client

from dask_drmaa import BatchSystemError, DRMAACluster, SGECluster, get_session
from dask_drmaa.adaptive import Adaptive


@pytest.mark.core
def test_the_keywords_of_0_2(system):
    port, dashboard = free_ports(2)
    logs = f":{os.getcwd()}/old.$JOB_ID.$drmaa_incr_ph$"
    with (
        DRMAACluster(
            {"jobName": "old", "outputPath": f"{logs}.out", "errorPath": f"{logs}.err"},
            cleanup_interval=100,
            hostname="localhost",
            ip="127.0.0.1",
            preexec_commands=["export OLD=yes"],
            scheduler_port=port,
            diagnostics_port=dashboard,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        assert cluster.scheduler.port == port
        assert f"tls://localhost:{port}" in Path(cluster.script).read_text()
        [job_id] = cluster.start_workers(1, nativeSpecification="-A legacy")
        assert client.submit(os.getenv, "OLD").result(90) == "yes"
        assert "legacy" in system.cell.describe(job_id)
        assert cluster.workers[job_id].stderr == f"{os.getcwd()}/old.{job_id}.err"
        assert job_id in Path(cluster.workers[job_id].stderr).read_text()
        cluster.stop_workers(cluster.workers, sync=True)
        assert not cluster.workers
    assert not os.path.exists(cluster.script)


@pytest.mark.parametrize("copy_script", [True, False])
def test_a_script_is_copied_unless_told_otherwise(system, copy_script):
    script = Path("mine.sh").absolute()
    script.write_text('#!/bin/bash\nRAN=$0 dask worker "$1" --name $JOB_ID.$SGE_TASK_ID\n')
    script.chmod(0o755)
    cluster, client = system.running(1, script="mine.sh", copy_script=copy_script)
    assert (client.submit(os.getenv, "RAN").result() != str(script)) == copy_script
    assert Path(cluster.script).read_text() == script.read_text()
    cluster.close()
    assert script.exists()
    assert os.path.exists(cluster.script) != copy_script


def test_sgecluster_splits_memory_between_tasks_and_dask(system):
    cluster = system.cluster(SGECluster)
    [job_id] = cluster.start_workers(1, cpus=2, memory=4e9, memory_fraction=0.25)
    cluster.wait_for_workers(1, timeout=90)
    [worker] = cluster.scheduler.workers.values()
    assert (worker.nthreads, worker.resources, worker.memory_limit) == (2, {"memory": 1e9}, 3e9)
    assert "mem_free=3815M" in system.cell.describe(job_id)


def test_adaptive_is_made_as_in_0_2(system):
    cluster = system.cluster()
    adaptive = Adaptive(cluster, cluster.scheduler, interval=200, startup_cost=1, scale_factor=2)
    assert adaptive.interval == 0.2
    assert system.client(cluster).submit(abs, -1).result(90) == 1
    adaptive.stop()


@pytest.mark.on("gridengine", "slurm-drmaa")
def test_get_session_runs_jobs_and_ends_them_on_exit(system):
    session = get_session()
    system.stack.callback(session.exit)
    assert get_session() is session
    assert session.drmsInfo.startswith(("SGE", "SLURM"))
    [held] = system.cluster().start_workers(jobSubmissionState="drmaa_hold")
    if system.name == "gridengine":  # slurm-drmaa may call a held job undetermined
        assert session.jobStatus(held) == "user_on_hold"

    template = session.createJobTemplate()
    template.outputPath = template.errorPath = ":/dev/null"
    template.remoteCommand, template.args = "/bin/sh", ["-c", "exit 3"]
    assert session.wait(session.runJob(template), session.TIMEOUT_WAIT_FOREVER).exitStatus == 3
    with pytest.raises(BatchSystemError, match="Exception"):
        session.control("999999", "suspend")
    template.args = ["-c", "sleep 600"]
    session.runBulkJobs(template, 1, 2, 1)
    assert len(system.queue()) == 3
    session.exit()
    wait_until(lambda: list(system.queue()) == [held])


@pytest.mark.on("gridengine", "slurm")
def test_a_typical_dask_jobqueue_call(system, tmp_path):
    own = {"resource_spec": "h_rss=3G"} if system.name == "gridengine" else {"job_mem": "3GiB"}
    if system.name == "gridengine":
        system.cell.add_project("physics")
    cluster, client = system.running(
        2,
        queue="all.q",
        project="physics",
        cores=2,
        processes=2,
        job_cpu=4,
        memory="2GiB",
        walltime="00:30:00",
        interface="lo",
        local_directory="$TMPDIR",
        death_timeout=120,
        worker_extra_args=["--resources GPU=1 --no-dashboard"],
        job_script_epilogue=[f"touch {tmp_path}/after"],
        **own,
    )
    workers = cluster.scheduler.workers.values()
    assert [(w.nthreads, w.memory_limit, w.resources) for w in workers] == [
        (1, 2**30, {"GPU": 1})
    ] * 2
    description = " ".join(system.cell.describe(*cluster.workers).split())
    expected = {
        "gridengine": ["project: physics", "range: 4", "h_rss=3G"],
        "slurm": ["Account=physics", "CPUs/Task=4", "Node=3G"],
    }
    assert [text for text in expected[system.name] if text not in description] == []
    client.close()
    cluster.close()
    assert (tmp_path / "after").exists()


def test_dask_jobqueues_requests_fit_with_site_defaults_and_pools(system):
    site = {"drmaa.processes": 2, "drmaa.job_extra_directives": "-A site"}
    with dask.config.set(site):
        sizes = {"cores": 4, "memory": "4GiB", "job_cpu": 6, "job_mem": "5GiB"}
        cluster = system.cluster(**sizes, resource_spec="h_cpu=900")
    assert "--nworkers=2 --nthreads=2 --memory-limit=2147483648" in cluster.job_script()
    assert all(text in cluster.job_script() for text in ("smp 6", "5120M", "-A site", "h_cpu=900"))
    cluster.add_pool("large", cores=3, processes=1, memory="6GiB").scale(1)
    cluster.wait_for_workers(1, timeout=90)
    [worker] = cluster.scheduler.workers.values()
    assert (worker.nthreads, worker.memory_limit) == (3, 6 * 2**30)
    assert "range: 3" in system.cell.describe(worker.name)
