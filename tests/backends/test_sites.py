"""Sites differ: some refuse job arrays, and some define their commands in a profile."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import pytest
from cells import Slurm, wait_until
from helpers import names, states

from dask_drmaa import SubmissionError, WorkerStartError

HOLD = {"jobSubmissionState": "drmaa_hold"}


def are_plain(job_ids):
    return all(re.fullmatch(r"\d+(\.[A-Za-z].*)?", job_id) for job_id in job_ids)


@pytest.mark.on("gridengine", "slurms", "pbses")
def test_plain_jobs_are_named_after_their_ids_and_leave_one_by_one(system, warned):
    cluster, _ = system.running(2, job_arrays=False)
    assert names(cluster) == set(cluster.workers) == set(system.queue())
    assert are_plain(cluster.workers)
    for job_id, job in cluster.workers.items():
        assert f"Starting worker {job_id}\n" in Path(job.stderr).read_text()

    held = cluster.start_workers(8, **HOLD)
    wait_until(lambda: states(cluster).count("held") == 8)
    cluster.stop_workers(held[:7], sync=True)
    first = cluster.jobs[min(names(cluster))]
    cluster.stop_workers(first, sync=True)
    assert set(system.queue()) == {*names(cluster), held[7]}
    assert (first.exit_status, warned()) == (0, [])


def falls_back(system, cell, warned, words):
    with system.cluster(template=HOLD, n_workers=3) as cluster:
        wait_until(lambda: len(cluster.workers) == 3)
        cluster.start_workers(2)
        assert set(cell.queue()) == set(cluster.workers)
        assert (len(cluster.workers), are_plain(cluster.workers)) == (5, True)
        assert not re.search(r"(?m)^#\S+ (--array|-t|-J)\b", cluster.job_script())
    [warning] = warned()
    assert re.search(f"(?s){words}.*job_arrays=False", warning)
    assert not cell.queue()


NO_ARRAYS = """
function slurm_job_submit(job)
    if job.array_inx then slurm.log_user("Job arrays are not allowed") return slurm.ERROR end
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


@pytest.mark.on("slurms")
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"MaxArraySize": 0}, "array specification"),
        ({"job_submit": NO_ARRAYS}, "not allowed"),
        ({"job_submit": NO_ARRAYS.replace("Job arrays are not allowed", "No")}, "refused"),
    ],
    ids=["MaxArraySize", "plug-in", "plug-in without a reason"],
)
def test_a_slurm_that_refuses_arrays_gets_plain_jobs(system, monkeypatch, warned, settings, words):
    with Slurm(**settings) as cell:
        monkeypatch.setenv("SLURM_CONF", cell.env["SLURM_CONF"])
        falls_back(system, cell, warned, words)


def test_a_grid_engine_that_refuses_arrays_gets_plain_jobs(system, commands, tmp_path, warned):
    commands(
        "jsv",
        "while read word name _; do case $word in\n"
        "START) verdict=ACCEPT; echo STARTED;;\n"
        "PARAM) [ $name = t_max ] && verdict='REJECT no array jobs here';;\n"
        "BEGIN) echo RESULT STATE $verdict;;\n"
        "QUIT) exit;; esac; done",
    )
    with system.cell.configured(jsv_url=tmp_path / "bin/jsv"):
        falls_back(system, system.cell, warned, "no array jobs")


@pytest.mark.on("pbs")
def test_a_pbs_that_refuses_arrays_gets_plain_jobs(system, warned):
    with system.cell.configured(max_array_size=0):
        falls_back(system, system.cell, warned, "exceeds")


@contextlib.contextmanager
def routed(cell, limit, value):
    """A queue named route, which passes jobs on to one with this limit."""
    cell.manage("create queue route queue_type=r, route_destinations=other, enabled=t, started=t")
    with cell.configured("queue other", **{limit: value}):
        yield
        wait_until(lambda: not cell.queue())
    cell.manage("delete queue route")


@pytest.mark.on("pbs")
@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [("max_queued", "'[u:PBS_GENERIC=2]'", "has stayed"), ("max_array_size", 2, "rejected by all")],
)
def test_an_array_that_a_routing_queue_cannot_pass_on_is_replaced(
    system, warned, limit, value, words
):
    with routed(system.cell, limit, value), system.cluster(queue="route", n_workers=3) as cluster:
        cluster.wait_for_workers(2, timeout=90)
        wait_until(lambda: are_plain(system.queue()) and len(system.queue()) == 3)
    [warning] = warned()
    assert re.search(f"(?s){words}.*job_arrays=False", warning)


@pytest.mark.on("slurm")
def test_a_refusal_that_only_mentions_arrays_is_raised_as_it_is(system, warned):
    with pytest.raises(SubmissionError, match="invalid partition specified: array"):
        system.cluster(queue="array").start_workers(2)
    assert not warned()


@pytest.mark.on("gridengine", "slurm", "pbs", "local")
def test_a_missing_module_command_points_to_a_login_shell_which_has_it(system, tmp_path, warned):
    keywords = {"job_script_prologue": ["module load python"]}
    cluster = system.cluster(n_workers=1, **keywords)
    wait_until(lambda: warned("pass login_shell=True"))
    with pytest.raises(WorkerStartError, match="pass login_shell=True"):
        cluster.wait_for_workers(1, timeout=90)
    if system.name in ("slurm", "local"):  # only their jobs have the test's home directory
        (tmp_path / ".bash_profile").write_text("module() { export LOADED=$2; }")
        _, client = system.running(1, login_shell=True, **keywords)
        assert client.submit(os.getenv, "LOADED").result() == "python"


@pytest.mark.on("gridengine", "slurm", "pbs")
def test_the_shown_script_books_the_same_job_when_submitted_by_hand(system):
    cluster = system.cluster(template=HOLD, cores=3, walltime="2h", account="physics")
    script = cluster.job_script()
    assert "drmaa_incr_ph" not in script
    command = "sbatch" if system.name == "slurm" else "qsub"
    subprocess.run([command], input=script, text=True, check=True, env=system.cell.environ)
    [(job_id, state)] = system.queue().items()
    description = system.cell.describe(job_id)
    system.cell.cancel(job_id)
    for pattern in ("physics", "02:00:00|h_rt=7200", "range: 3|CPUs/Task=3|ncpus=3", cluster.name):
        assert re.search(pattern, description)
    assert (state, are_plain([job_id])) == ("held", False)


@pytest.mark.on("local")
@pytest.mark.parametrize(
    ("keywords", "warning"),
    [
        ({"cores": 3, "processes": 2}, "only 2 of its 3 cores"),
        ({"log_directory": "$SCRATCH/logs"}, "a directory named $SCRATCH"),
        ({"store_directory": "$SCRATCH"}, "store_directory= does not expand variables"),
    ],
)
def test_what_is_hardly_meant_brings_a_warning(system, warned, keywords, warning):
    system.cluster(**keywords).start_workers()
    assert len(warned()) == len(warned(warning)) == 1


def test_lifetime_beside_a_walltime_brings_a_warning(system, warned):
    cluster = system.cluster(template=HOLD, worker_extra_args=["--lifetime", "55m"])
    cluster.start_workers()
    assert not warned()
    cluster.start_workers(walltime="1h")
    assert len(warned("--lifetime interrupts")) == 1


@pytest.mark.on("pbses")
def test_a_job_that_pbs_kills_outright_has_not_exited_well(system, warned):
    cluster, _ = system.running(1)
    [job] = cluster.workers.values()
    system.cell.run("qsig", "-s", "KILL", job.job_id)
    wait_until(lambda: warned("killed from outside"))
    assert (job.state, job.exit_status) == ("ended", None)


@pytest.mark.on("pbs")
def test_more_plain_jobs_than_pbs_has_reserved_ports(system, warned):
    with system.cluster(template=HOLD, job_arrays=False) as cluster:
        assert set(cluster.start_workers(600)) == set(system.queue())
        wait_until(lambda: states(cluster) == ["held"] * 600)
    assert (system.queue(), warned()) == ({}, [])
