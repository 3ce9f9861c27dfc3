"""Programs written for dask-jobqueue run with only their import changed."""

import os
import sys
from pathlib import Path

import dask.config
import distributed
import pytest
from distributed import Client
from helpers import ON_LOOPBACK, names

from dask_drmaa import WorkerStartError, jobqueue
from dask_drmaa.jobqueue.slurm import SLURMJob

KINDS = {
    "gridengine": jobqueue.SGECluster,
    "slurm": jobqueue.SLURMCluster,
    "pbs": jobqueue.PBSCluster,
    "htcondor": jobqueue.HTCondorCluster,
}
SMALL = {"cores": 1, "memory": "1GB"}


class OwnScheduler(distributed.Scheduler):
    pass


@pytest.mark.core
@pytest.mark.on(*KINDS)
def test_a_program_from_a_sites_manual(system, tmp_path, monkeypatch, warned):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    cluster = system.cluster(
        KINDS[system.name],
        cores=2,
        memory="2G",
        name="survey",
        shebang="#!/bin/bash -l",
        interface="lo",
        python="$PREFIX/python",
        log_directory="$SCRATCH/logs",
        local_directory="$FAST/spill",
        scheduler_cls=OwnScheduler,
        env_extra=[
            "no-such-module load python",
            f"export PREFIX={os.path.dirname(sys.executable)} FAST={tmp_path}",
            "shopt -q login_shell && export LOGIN=yes",
        ],
        extra=["--resources", '"A=1 B=2"', "--no-dashboard"],
        **({"disk": "1GB"} if system.name == "htcondor" else {}),
    )
    cluster.scale(1)
    with Client(cluster.scheduler_address) as client:
        client.wait_for_workers(2, timeout=90)
        assert client.submit(os.getenv, "LOGIN").result() == "yes"
    [job] = cluster.workers.values()
    assert names(cluster) == {f"{job.job_id}-0", f"{job.job_id}-1"}
    for worker in cluster.scheduler.workers.values():
        assert (worker.nthreads, worker.resources) == (1, {"A": 1, "B": 2})
        assert worker.memory_limit == pytest.approx(10**9, rel=0.001)
        assert Path(worker.local_directory).is_relative_to(tmp_path / "spill")
    assert Path(job.stderr).is_relative_to(tmp_path / "logs")
    assert "Status 127 at: no-such-module" in Path(job.stderr).read_text()
    assert isinstance(cluster.scheduler, OwnScheduler)
    assert (cluster.name, cluster.job_name, warned()) == ("survey", "dask-worker", [])


@pytest.mark.on("slurm")
def test_another_worker_command_is_run(system):
    Path("own_worker.py").write_text("from distributed.cli.dask_worker import main; main()")
    cluster, client = system.running(
        1, kind=jobqueue.SLURMCluster, worker_command="own_worker", extra=["--no-nanny"], **SMALL
    )
    [job_id] = cluster.workers
    assert client.submit(lambda: sys.argv[0]).result().endswith("own_worker.py")
    assert names(cluster) == {f"job-{job_id}"}


@pytest.mark.on("gridengine", "slurm")
def test_directives_from_a_manual_mean_what_they_did(system, tmp_path):
    (tmp_path / "work").mkdir()
    native = {"gridengine": ["-wd $HOME/work", "-w e"], "slurm": ["-D work"]}[system.name]
    _, client = system.running(1, kind=KINDS[system.name], job_extra_directives=native, **SMALL)
    assert client.submit(os.getcwd).result() == str(tmp_path / "work")


@pytest.mark.on("slurm")
def test_with_dash_e_in_the_shebang_a_failing_line_ends_the_job(system):
    keywords = {"shebang": "#!/bin/bash -e", "job_script_prologue": ["module load python"]}
    cluster = system.cluster(jobqueue.SLURMCluster, n_workers=1, **SMALL, **keywords)
    with pytest.raises(WorkerStartError, match="at: module load python"):
        cluster.wait_for_workers(1, timeout=90)


@pytest.mark.on("slurm")
def test_the_header_shows_the_request_and_pools_can_change_it(system):
    with dask.config.set({"drmaa.queue": "nowhere", "drmaa.job_mem": "9GB", "drmaa.gpus": 1}):
        cluster = system.cluster(jobqueue.SLURMCluster, cores=4, memory="8GB", account="physics")
    lines = cluster.job_header.splitlines()
    assert {line.split()[0] for line in lines} == {"#SBATCH"}
    asked = {"--account=physics", "--mem=8192", "--time=0:30:00", "--gres=gpu:1"}
    assert asked < {line.split()[1] for line in lines}
    with system.cell.full():
        [job_id] = cluster.start_workers(memory="3GiB", walltime="2h")
        assert all(it in system.cell.describe(job_id) for it in ("Node=3G", "Limit=02:00:00"))
        cluster.scale(0)
        assert cluster.adapt(maximum_memory="16G").maximum == 8
        cluster.close()


@pytest.mark.on("htcondor")
def test_htcondors_own_keywords(system, warned):
    cluster = system.cluster(
        jobqueue.HTCondorCluster,
        **SMALL,
        disk="2GB",
        job_extra_directives={"+JobFlavour": '"espresso"', "log": "mine.log", "hold": True},
        submit_command_extra=["-verbose", "-append", "priority = 7"],
        cancel_command_extra=["-forcex"],
    )
    description = system.cell.describe(*cluster.start_workers())
    asked = ["RequestDisk = 1953125", "RequestMemory = 953", '= "espresso"', "JobPrio = 7"]
    assert [text for text in asked if text not in description] == []
    assert len(warned()) == len(warned("log is left out")) == 1


@pytest.fixture
def made(tmp_path):
    """A cluster of this class on the local backend, after reading a file."""

    def make(text="", kind=jobqueue.SLURMCluster, **keywords):
        (tmp_path / "jobqueue.yaml").write_text(text)
        with dask.config.set(dask.config.collect([tmp_path], env={})):
            kind(backend="local", **{**SMALL, **keywords}).close()

    return make


@pytest.mark.on("local")
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"job_cls": object}, "subclass of .*SLURMJob.*job_extra_directives="),
        ({"kind": type("Mine", (jobqueue.SLURMCluster,), {"job_cls": object})}, "SLURMJob"),
        ({"job_cls": type("Mine", (SLURMJob,), {"job_script": str})}, "job_script would have no"),
        ({"job_cls": type("Mine", (SLURMJob,), {"config_name": "big"})}, "no jobqueue.big"),
        ({"memory": None}, "needs the cores and the memory.*jobqueue.slurm"),
        ({"memory": "much", "walltime": "soon"}, "Bad memory=.*\nBad walltime="),
        ({"job_mem": "8 gigs"}, "Bad job_mem=.*--mem"),
        ({"partition": "main", "select": 1, "cores": 0}, "cores=0.*\n.*queue=.*\n.*resource_spec="),
        ({"queu": "a", "walltime": "soon", "gpus": "two"}, "walltime=.*\n.*'queue'.*\n.*gpus="),
        ({"cores": None, "core": 4}, "needs the cores.*\n.*'core'. Did you mean 'cores'"),
        ({"cores": None, "text": "jobqueue: {slurm: {core: 4}}"}, "\n.*slurm.core is ignored"),
        ({"cores": None, "text": "jobqueue: {SLURM: {cores: 4}}"}, "\n.*SLURM is ignored"),
        (
            {"text": "jobqueue: {slurm: {job-cpu: 0}}", "processes": -1, "qos": "a"},
            "job-cpu: Bad.*\nBad processes=.*\n.*--qos",
        ),
        ({"text": "drmaa: {gpus: two}", "qos": "a"}, "drmaa.gpus: Bad.*\n.*--qos"),
        ({"preexec_commands": ["true"]}, "use job_script_prologue="),
        ({"config_name": "slrum"}, "no jobqueue.slrum"),
        ({"shebang": "#!/bin/tcsh"}, "the job script is bash"),
        ({"worker_extra_args": ["--name", "mine"]}, "named after their jobs"),
        ({"worker_extra_args": ["--host $(hostname -s)"]}, "no shell reads it"),
        ({"local_directory": "/tmp/$(id -un)"}, r"cannot hold \$\(id"),
        ({"log_directory": "$NOT_SET/logs"}, "NOT_SET is not set"),
        ({"kind": jobqueue.HTCondorCluster}, 'disk="1GB"'),
        ({"kind": jobqueue.HTCondorCluster, "submit_command_extra": ["-name", "a"]}, "SCHEDD_HOST"),
        ({"text": "jobqueue: {slurm: {walltime: 10:00:00}}"}, "36000 is a bare number"),
        (
            {"text": "jobqueue: {slurm: {job-cpu: 0, shebang: csh, walltime: 1:00:00, time: 1}}"},
            "job-cpu: Bad.*\n.*shebang: Bad.*\n.*walltime: 3600.*\n.*time is ignored",
        ),
    ],
)
def test_what_cannot_carry_over_says_what_to_use(system, made, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        made(**keywords)


@pytest.mark.on("local")
def test_an_override_may_have_only_one_of_its_two_names(system):
    cluster = system.cluster(jobqueue.SLURMCluster, backend="local", **SMALL)
    with pytest.raises(TypeError, match="another name"):
        cluster.start_workers(job_extra="-V", job_extra_directives="-V")


@pytest.mark.on("local")
def test_a_key_that_dask_jobqueue_ignores_is_named_and_blank_ones_pass(system, made, warned):
    made("jobqueue: {slurm: {partition: main, disk: null, queue: '', job-extra: {-p main}}}")
    [warning] = warned()
    assert "jobqueue.slurm.partition is ignored, as by dask-jobqueue; use queue=" in warning


@pytest.mark.on("local")
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("jobqueue: {slurm: {account: 0123}}", "slurm.account: 83 is a bare number"),
        ("jobqueue: {slurm: {walltime: 30:00}}", "slurm.walltime: 1800 is a bare number"),
        ("jobqueue: {slurm: null, queue: main}", "jobqueue.queue is ignored"),
        ("jobqueue: {slurm: {job-arrays: false}}", "put it under drmaa:"),
        ("jobqueue: {slurm: {job-name: mine}}", "the key is name"),
        ("jobqueue: {SLURM: {queue: main}}", "jobqueue.SLURM is ignored"),
        ("drmaa: {queue: main, walltime: 2h}", "do not take queue, walltime from the drmaa:"),
    ],
)
def test_a_slip_in_a_file_brings_a_warning(system, made, warned, text, words):
    made(text)
    assert len(warned()) == len(warned(words)) == 1


@pytest.mark.on("gridengine", "pbs")
def test_the_scratch_directories_variables_need_not_be_set_on_the_node(
    system, tmp_path, monkeypatch
):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "it's mine"))
    directory, plain = "$SCRATCH/${NOT_SET:-a b}$NOR_THIS", {"protocol": "tcp", **ON_LOOPBACK}
    kind = KINDS[system.name]
    cluster, _ = system.running(
        1, kind=kind, local_directory=directory, scheduler_options=plain, **SMALL
    )
    [worker] = cluster.scheduler.workers.values()
    assert Path(worker.local_directory).is_relative_to(tmp_path / "it's mine/a b")
    assert worker.address.startswith("tcp://")


def test_a_limit_on_address_space_that_leaves_less_memory_says_what_to_ask_for(system, warned):
    keywords = {"kind": jobqueue.SGECluster, "cores": 2, "processes": 1, "memory": "2GiB"}
    cluster, _ = system.running(1, resource_spec="h_vmem=1792M", **keywords)
    assert [worker.memory_limit for worker in cluster.scheduler.workers.values()] == [2 * 2**30]
    assert not warned()
    cluster.start_workers(resource_spec="h_vmem=1G", jobSubmissionState="drmaa_hold")
    assert len(warned()) == len(warned("Ask for h_vmem=1792M")) == 1
