"""Jobs that are refused, wait in the queue, or end before they connect."""

import asyncio
import re
import threading
from pathlib import Path

import dask
import pytest
from cells import wait_until
from helpers import names, states, stays

from dask_drmaa import SubmissionError, WorkerStartError

pytestmark = pytest.mark.on("batch")


@pytest.mark.core
@pytest.mark.on("all")
def test_a_bad_prologue_reaches_every_waiter_and_scale_resumes(system, tmp_path):
    cluster = system.cluster(job_script_prologue=[f"{tmp_path}/module load python", "true"])
    client = system.client(cluster)
    cluster.scale(2)
    single, many = client.submit(abs, -1), client.map(abs, range(20))

    with pytest.raises(WorkerStartError) as raised:
        cluster.wait_for_workers(1, timeout=120)
    job = cluster.jobs[re.search(r"Job (\S+?)( on |: )", str(raised.value))[1]]
    assert (job.reason, job.exit_status) == ("never connected", 127)
    for words in ("exit status 127", job.stderr, "module: No such file or directory"):
        assert words in str(raised.value)
    for wait in (single.result, lambda: client.gather(many), dask.delayed(abs)(-3).compute):
        with pytest.raises(WorkerStartError, match="module: No such file"):
            wait()
    tried = set(cluster.jobs)
    assert 4 <= len(tried) <= 6
    stays(lambda: set(cluster.jobs) == tried and not system.queue(), 2)

    (tmp_path / "module").symlink_to("/bin/true")
    cluster.scale(1)
    assert client.submit(abs, -5).result(90) == 5


def test_a_wrong_python_is_named(system):
    cluster = system.cluster(python="/no/such/python", n_workers=1)
    with pytest.raises(WorkerStartError, match="/no/such/python: No such file"):
        cluster.wait_for_workers(1, timeout=120)
    assert len(cluster.jobs) == 3


@pytest.mark.on("gridengine", "slurms", "htcondor")  # PBS finds out only when the job has ended
def test_a_bad_log_path_is_named(system):
    cluster = system.cluster(template={"errorPath": ":/proc/no/worker.err"}, n_workers=1)
    with pytest.raises(WorkerStartError, match=r"wrote nothing to /proc/no/worker\.err") as raised:
        cluster.wait_for_workers(1, timeout=120)
    own_words = {"gridengine": "can't open output file", "htcondor": "standard error"}
    assert own_words.get(system.name, "JobLaunchFailure") in str(raised.value)


@pytest.mark.on("slurm")
def test_a_missing_directory_for_the_output_alone_is_named(system):
    cluster = system.cluster(job_extra_directives="--output=/proc/no/%j.out", n_workers=1)
    with pytest.raises(WorkerStartError, match="write there, and to /proc/no/"):
        cluster.wait_for_workers(1, timeout=120)


@pytest.mark.on("gridengine", "slurm-drmaa")
def test_a_script_that_the_node_cannot_see_is_named(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.jobscript.files.ClusterFiles.store", lambda *_: None)
    cluster = system.cluster(n_workers=1)
    with pytest.raises(WorkerStartError, match=r"(?s)job\.sh: No such file.*log_directory="):
        cluster.wait_for_workers(1, timeout=120)


def test_one_bad_job_in_five_is_replaced(system, tmp_path, warned):
    cluster, _ = system.running(5, job_script_prologue=f"mkdir {tmp_path}/bad && exit 9; true")
    assert [job.exit_status for job in cluster.jobs.values() if job.state == "ended"] == [9]
    assert len(warned("exit status 9")) == 1


@pytest.mark.on("gridengine")
def test_healthy_workers_outlive_a_pause(system, tmp_path):
    cluster, client = system.running(
        1, job_script_prologue=f"test ! -e {tmp_path}/broken", retry_timeout="5s"
    )
    healthy = names(cluster)
    (tmp_path / "broken").touch()
    cluster.scale(2)
    with pytest.raises(WorkerStartError):
        client.wait_for_workers(2, timeout=120)
    assert client.gather(client.map(abs, range(-30, 0))) == list(range(30, 0, -1))
    assert names(cluster) == healthy


@pytest.mark.core
@pytest.mark.on("gridengine", "slurms", "pbses")
def test_a_refusal_is_raised_in_the_batch_systems_words(system):
    cluster = system.cluster(queue="nowhere")
    words = 'unknown queue "nowhere"|Invalid partition name|Unknown queue'
    with pytest.raises(SubmissionError, match=words) as raised:
        cluster.start_workers(2)
    assert re.search("all.q: 32 |workq: ncpus=32", str(raised.value))
    assert not cluster.plan

    future = system.client(cluster).submit(abs, -1)
    cluster.scale(2)
    with pytest.raises(SubmissionError, match=words):
        cluster.wait_for_workers(1, timeout=60)
    with pytest.raises(SubmissionError, match=words):
        future.result(60)


@pytest.mark.on("htcondor")
def test_a_refusal_is_raised_in_htcondors_words(system):
    with pytest.raises(SubmissionError, match="nowhere"):
        system.cluster().start_workers(job_extra_directives={"universe": "nowhere"})


def test_the_deadline_to_connect_leaves_out_time_in_the_queue(system):
    cluster = system.cluster(job_script_prologue="sleep 600", start_timeout="1s")
    with system.cell.full():
        [first] = cluster.start_workers()
        stays(lambda: states(cluster) == ["queued"], 3)
    with pytest.raises(WorkerStartError, match="start_timeout=") as raised:
        cluster.wait_for_workers(1, timeout=120)
    assert cluster.scheduler_address in str(raised.value)
    assert "contact_address" in str(raised.value)
    assert cluster.jobs[first].reason == "never connected"
    wait_until(lambda: not system.queue())


@pytest.mark.on("gridengine", "slurms", "pbses")
def test_a_long_wait_is_no_error_and_shows_its_reason(system, warned):
    cluster = system.cluster()
    with system.cell.full():
        cluster.scale(1)
        wait_until(lambda: re.search("not available|PartitionDown|not started", repr(cluster.jobs)))
        with pytest.raises(asyncio.TimeoutError, match="Only 0/"):
            cluster.wait_for_workers(1, timeout=0.2)
        assert states(cluster) == ["queued"]
    cluster.wait_for_workers(1, timeout=90)
    assert not warned()


def test_a_job_on_hold_is_no_error(system):
    cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"}, n_workers=2)
    wait_until(lambda: states(cluster) == ["held", "held"])
    assert system.queue() == dict.fromkeys(cluster.workers, "held")


@pytest.mark.on("gridengine")
def test_a_job_in_grid_engines_error_state_counts_as_a_failed_start(system):
    cluster = system.cluster()
    prolog = Path("exit100").absolute()
    prolog.write_text("#!/bin/sh\nexit 100\n")
    prolog.chmod(0o755)
    system.cell.run("qconf", "-mattr", "queue", "prolog", prolog, "all.q")
    system.stack.callback(system.cell.run, "qconf", "-mattr", "queue", "prolog", "NONE", "all.q")
    cluster.scale(1)
    with pytest.raises(WorkerStartError, match="prolog"):
        cluster.wait_for_workers(1, timeout=120)
    wait_until(lambda: not system.queue())


@pytest.mark.on("gridengine")
def test_jobs_that_connect_and_then_die_are_not_replaced_for_ever(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.state.retries.SHORT_LIVES", 2)
    dies = "import os, threading\ndef dask_setup(w): threading.Timer(3, os._exit, [7]).start()"
    cluster = system.cluster(nanny=False, worker_extra_args=["--preload", dies], n_workers=1)
    future = system.client(cluster).submit(abs, -1, workers=["nobody"])
    with pytest.raises(WorkerStartError, match=r"(?s)ended early.*exit status 7"):
        future.result(120)


@pytest.mark.on("gridengine")
def test_closing_ends_a_wait_for_workers(system):
    cluster = system.cluster()
    threading.Timer(0.5, cluster.close).start()
    with pytest.raises(RuntimeError, match="closed"):
        cluster.wait_for_workers(1)


@pytest.mark.on("gridengine")
def test_a_cluster_that_was_never_scaled_gives_a_hint(system, warned):
    future = system.client(system.cluster()).submit(abs, -1)
    wait_until(lambda: warned("Call scale(n) or adapt()"))
    assert future.status == "pending"
