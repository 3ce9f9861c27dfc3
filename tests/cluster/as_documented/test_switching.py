"""What carries over from dask-drmaa 0.2 and dask-jobqueue, and the changelog's upgrade steps."""

import logging
import os
from pathlib import Path

import dask.config
import distributed
import pytest
from cells.base import free_ports
from distributed import Client

from dask_drmaa import DRMAACluster, SGECluster
from dask_drmaa.adaptive import Adaptive


@pytest.mark.core
def test_an_upgraded_program_for_0_2(system):
    [port] = free_ports(1)
    logs = f":{os.getcwd()}/old.$JOB_ID.$drmaa_incr_ph$"
    with (
        DRMAACluster(
            {"jobName": "old", "outputPath": f"{logs}.out", "errorPath": f"{logs}.err"},
            scheduler_options={"host": "127.0.0.1", "contact_address": "localhost"},
            job_script_prologue=["export OLD=yes"],
            scheduler_port=port,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        assert cluster.scheduler.port == port
        assert f"drmaa://localhost:{port}" in Path(cluster.script).read_text()
        [job_id] = cluster.start_workers(1, nativeSpecification="-A legacy")
        assert client.submit(os.getenv, "OLD").result(90) == "yes"
        assert "legacy" in system.cell.describe(job_id)
        assert cluster.workers[job_id].stderr == f"{os.getcwd()}/old.{job_id}.err"
        assert job_id in Path(cluster.workers[job_id].stderr).read_text()
        cluster.stop_workers(cluster.workers, sync=True)
        assert not cluster.workers
    assert not os.path.exists(cluster.script)


@pytest.mark.on("local")
def test_the_keywords_that_are_short_for_scheduler_options(system):
    port, dashboard = free_ports(2)
    with dask.config.set({"drmaa.scheduler_options": {"host": "127.0.0.1"}}):
        cluster = system.cluster(
            scheduler_port=port, dashboard_address=f"127.0.0.1:{dashboard}", protocol="tcp"
        )
    assert cluster.scheduler_address == f"tcp://127.0.0.1:{port}"
    assert cluster.scheduler.http_server.port == dashboard


@pytest.mark.parametrize("copied", [True, False])
def test_a_script_is_copied_and_a_remote_command_is_not(system, copied):
    script = Path("mine.sh").absolute()
    script.write_text('#!/bin/bash\nRAN=$0 dask worker "$1" --name $JOB_ID.$SGE_TASK_ID\n')
    script.chmod(0o755)
    keywords = {"script": "mine.sh"} if copied else {"template": {"remoteCommand": script}}
    cluster, client = system.running(1, **keywords)
    assert (client.submit(os.getenv, "RAN").result() != str(script)) == copied
    assert Path(cluster.script).read_text() == script.read_text()
    cluster.close()
    assert script.exists()
    assert os.path.exists(cluster.script) != copied


def test_sgecluster_splits_memory_between_tasks_and_dask_only_on_request(system):
    cluster = system.cluster(SGECluster)
    split = {"resources": {"memory": 1e9}, "args": ["--memory-limit=3e9"]}
    job_ids = [
        *cluster.start_workers(1, cores=2, memory=4e9, **split),
        *cluster.start_workers(1, memory=4e9),
    ]
    cluster.wait_for_workers(2, timeout=90)
    workers = {
        worker.name: (worker.nthreads, worker.resources, worker.memory_limit)
        for worker in cluster.scheduler.workers.values()
    }
    assert [workers[job_id] for job_id in job_ids] == [(2, {"memory": 1e9}, 3e9), (1, {}, 4e9)]
    assert all("mem_free=3815M" in system.cell.describe(job_id) for job_id in job_ids)


def test_an_adaptive_that_is_made_by_hand_counts_in_seconds(system):
    cluster = system.cluster()
    assert Adaptive(cluster, interval=120).interval == 120
    adaptive = Adaptive(cluster, interval="200ms")
    assert adaptive.interval == 0.2
    assert system.client(cluster).submit(abs, -1).result(90) == 1
    adaptive.stop()


@pytest.mark.on("local")
def test_removed_arguments_say_what_to_write_and_change_nothing(system):
    cluster = system.cluster(SGECluster, backend="local", dialect=None)
    for call, message in [
        (lambda: Adaptive(cluster.scheduler, cluster), "takes no scheduler"),
        (lambda: Adaptive(cluster, cluster.scheduler), "takes no scheduler"),
        (lambda: Adaptive(cluster.scheduler), "takes no scheduler"),
        (lambda: Adaptive(cluster, scheduler=cluster.scheduler), "'scheduler'.*leave it out"),
        (lambda: Adaptive(cluster, startup_cost=1), "'startup_cost'.*leave it out"),
        (lambda: cluster.adapt(scale_factor=2), "'scale_factor'.*leave it out"),
        (lambda: cluster.adapt(worker_key=str), "'worker_key'.*leave it out"),
        (lambda: cluster.start_workers(1, "-l ssd=1"), "positional"),
        (lambda: cluster.start_workers(cpus=2), "use cores="),
        (lambda: cluster.start_workers(memory=4e9, memory_fraction=0.5), "use resources="),
        (lambda: cluster.start_workers(job_extra=["-V"]), "use job_extra_directives="),
        (lambda: cluster.add_pool("old", env_extra=["true"]), "use job_script_prologue="),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    assert (list(cluster.pools), cluster.jobs, cluster._adaptive) == (["default"], {}, None)


@pytest.mark.on("local")
def test_our_policy_can_follow_dasks_with_a_worker_key(system):
    cluster = system.cluster()
    cluster.adapt(distributed.Adaptive, maximum=3, worker_key=str)
    assert cluster.adapt().maximum == 3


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
