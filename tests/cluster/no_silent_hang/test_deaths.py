"""Whoever waits is told why workers died, where, and what to change."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import dask
import pytest
from cells import wait_until
from distributed import CancelledError, KilledWorker
from helpers import write_module

from dask_drmaa import WorkerStartError
from dask_drmaa.dask_ext.removal import clients_accept_cause


def failure(future):
    with pytest.raises(KilledWorker) as caught:
        future.result(120)
    assert caught.value.task == future.key
    return str(caught.value)


@pytest.fixture
def one_try():
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        yield


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm")
def test_out_of_memory_is_named_with_the_limit_and_the_log(system, warned):
    cluster, client = system.running(1, memory="300MiB")
    [job] = cluster.workers.values()
    hungry = client.submit(lambda: [b"x" * 2**29, time.sleep(60)])
    dependent = client.submit(len, hungry)
    error = failure(hungry)
    for text in (error, job.detail, warned("has died")[0]):
        assert "out of memory" in text
        assert "300 MiB" in text
        assert "memory=" in text
    assert "2 workers died" in error
    assert f"job {job.job_id} on {job.host}" in error
    assert error.endswith(job.stderr)
    assert str(dependent.exception()) == error

    cluster.wait_for_workers(1)
    cluster.stop_workers(job.job_id, sync=True)
    assert job.exit_status > 128
    assert "out of memory" in job.detail


@pytest.mark.usefixtures("one_try")
def test_each_way_to_die_has_its_own_words(system):
    cluster, client = system.running(1)
    [job] = cluster.workers.values()
    for words, task in {
        "SIGSEGV, a crash": lambda: ctypes.string_at(0),
        "SIGKILL, often a sign": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "SIGTERM": lambda: [os.kill(os.getpid(), signal.SIGTERM), time.sleep(60)],
        "status 3": lambda: os._exit(3),
        "SystemExit: 4": lambda: sys.exit(4),
    }.items():
        assert words in failure(client.submit(task))
        assert words in job.detail
    assert "in string_at" in Path(job.stderr).read_text()
    assert list(cluster.jobs) == [job.job_id]


@pytest.mark.usefixtures("one_try")
@pytest.mark.on("gridengine", "slurm")
def test_without_a_nanny_the_jobs_end_is_the_cause(system):
    cluster, client = system.running(1, nanny=False)
    [job] = cluster.workers.values()
    assert "SIGABRT" in failure(client.submit(os.abort))
    assert job.exit_status == 128 + signal.SIGABRT
    assert "SIGABRT" in job.detail


@pytest.mark.core
def test_a_task_that_waits_to_kill_a_first_worker_costs_no_job(system):
    cluster = system.cluster()
    future = system.client(cluster).submit(os.abort)
    cluster.scale(1)
    assert "SIGABRT" in failure(future)
    assert len(cluster.jobs) == 1


@pytest.mark.core
def test_a_task_whose_scattered_input_dies_with_it_is_told_the_cause(system):
    cluster, client = system.running(1, max_store=0)
    [job] = cluster.workers.values()
    future = client.submit(lambda _: os.abort(), client.scatter(1))
    cause = f"job {job.job_id} on .* killed by SIGABRT" if clients_accept_cause() else future.key
    with pytest.raises(CancelledError, match=cause):
        future.result(60)


def test_a_prologue_keeps_its_exit_trap(system):
    cluster, _ = system.running(1, job_script_prologue=["set -u", "trap 'touch \"it ran\"' EXIT"])
    cluster.stop_workers(cluster.workers, sync=True)
    assert Path("it ran").exists()


def test_a_first_worker_that_dies_before_it_answers_its_nanny_is_started_again(system):
    write_module(
        "once.py",
        """
        import os
        def dask_setup(worker):
            if not os.path.exists("died"):
                os.mkdir("died")
                os.abort()
        """,
    )
    cluster, _ = system.running(1, worker_extra_args=["--preload", "once.py"])
    assert (Path("died").exists(), len(cluster.jobs)) == (True, 1)


@pytest.mark.usefixtures("one_try")
def test_a_task_that_has_failed_so_can_be_tried_again(system):
    _, client = system.running(1)
    fixed = Path("fixed").absolute()
    future = client.submit(lambda: fixed.exists() or os.abort())
    failure(future)
    fixed.touch()
    future.retry()
    assert future.result(60)


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm")
def test_a_module_that_the_nodes_lack_is_named_and_costs_no_job(system, own_module):
    cluster, client = system.running(1)
    kept = client.scatter(7)
    model = own_module("def answer(): return 42")  # its directory is new to sys.path
    [job] = cluster.workers.values()
    futures = [client.submit(model.answer), client.submit(abs, -1)]
    error = failure(futures[0])
    assert f"No module named {model.__name__!r}" in error
    assert f"No module named {model.__name__!r}" in job.detail
    assert f"job {job.job_id} on {job.host}" in error
    assert error.endswith(job.stderr)
    assert (futures[1].result(), kept.result(), list(cluster.jobs)) == (1, 7, [job.job_id])


def test_a_task_that_one_kind_of_job_cannot_read_runs_on_another(system, own_module):
    model = own_module(
        """
        import os
        assert "OK" in os.environ or "DRMAA_JOB_ID" not in os.environ
        def answer(n): return n
        """
    )
    cluster, client = system.running(1)
    cluster.start_workers(1, env={"OK": "1"})
    cluster.wait_for_workers(2)
    assert client.gather(client.map(model.answer, range(8))) == list(range(8))


def test_other_versions_on_the_node_are_named(system, warned):
    write_module("old/distributed-2021.1.0.dist-info/METADATA", "Version: 2021.1.0")
    write_module(
        "old/sitecustomize.py",
        """
        import distributed, distributed.worker_state_machine as machine
        distributed.__version__ = "2021.1.0"
        machine.ComputeTaskEvent.__init__ = lambda self, key, duration: None
        """,
    )
    cluster, client = system.running(1, env={"PYTHONPATH": str(Path("old").absolute())})
    assert "The node has distributed 2021.1.0" in failure(client.submit(abs, -1))
    assert (len(warned("distributed 2021.1.0")), len(cluster.jobs)) == (1, 1)


@pytest.mark.usefixtures("one_try")
def test_a_full_scratch_directory_is_named_and_memory_is_not_blamed(system, warned, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.monitor._PAUSE_SECONDS", 1)
    scratch = str(Path("scratch").absolute())
    options = {"local_directory": scratch, "job_script_prologue": ["ulimit -f 1024"]}
    _, client = system.running(1, memory="1GiB", cores=2, **options)
    grow = Path("grow").absolute()

    def hungry():
        while not grow.exists():
            time.sleep(0.1)
        return b"x" * 2**29, time.sleep(60)

    last = client.submit(hungry, priority=1)
    _blocks = client.map(lambda n: [os.urandom(2**25), time.sleep(0.2)], range(40))
    wait_until(lambda: warned("every worker has paused"))
    assert all(scratch in text and "memory=" not in text for text in warned())
    grow.touch()
    assert f"scratch directory {scratch} (File too large)" in failure(last)


@pytest.mark.on("batch")
@pytest.mark.parametrize(
    ("line", "status"),
    [("test -d '/no $(touch hacked)'", 1), ("load python/3", 5), ("exit 3", 3)],
    ids=["command", "function", "exit"],
)
def test_a_prologue_line_that_fails_without_a_word_is_named(system, line, status):
    cluster = system.cluster(job_script_prologue=["load() { false; return 5; }", line, "true"])
    cluster.scale(1)
    with pytest.raises(WorkerStartError) as caught:
        cluster.wait_for_workers(1, timeout=90)
    cause = f"The prologue ended with status {status} at: {line}"
    assert cause in str(caught.value)
    assert cause in next(iter(cluster.jobs.values())).detail
    assert not Path("hacked").exists()


def test_a_crash_before_any_worker_is_up_is_named(system):
    write_module("crash.py", "import os; os.abort()")
    cluster = system.cluster(n_workers=1, worker_extra_args=["--preload", "crash.py"])
    with pytest.raises(WorkerStartError, match="killed by SIGABRT"):
        cluster.wait_for_workers(1, timeout=90)


def test_a_scratch_directory_that_cannot_be_made_is_named(system):
    cluster = system.cluster(n_workers=1, local_directory="/proc/no such")
    with pytest.raises(
        WorkerStartError, match=r"scratch directory /proc/no such .*local_directory="
    ):
        cluster.wait_for_workers(1, timeout=90)


@pytest.mark.on("local")
def test_out_of_memory_is_named_even_if_dasks_own_event_is_lost(system, one_try, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.deaths.OUT_OF_MEMORY", "never sent")
    _, client = system.running(1, memory="300MiB")
    hungry = client.submit(lambda: [b"x" * 2**29, time.sleep(60)])
    assert "It ran out of memory, at its limit of 300 MiB" in failure(hungry)
