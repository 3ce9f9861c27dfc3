"""A task that hangs is ended, and costs neither its neighbours nor finished results."""

import asyncio
import ctypes
import math
import os
import subprocess
import threading
import time
from datetime import timedelta
from pathlib import Path

import dask
import psutil
import pytest
from cells import wait_until
from helpers import counted, gated, is_alive

from dask_drmaa import BatchSystemError, TaskTimeoutError, time_left


def hangs():
    """Tasks that never end, by their kind. They are nested so that they are pickled by value."""

    def in_python():
        while True:
            try:
                time.sleep(0.01)
            except Exception:
                continue

    def in_c():
        time.sleep(1000)

    def with_the_gil():
        ctypes.PyDLL(None).sleep(1000)

    async def in_a_coroutine():
        await asyncio.sleep(1000)

    return {it.__name__: it for it in (in_python, in_c, with_the_gil, in_a_coroutine)}


HANGS = hangs()


def timeout_of(future):
    with pytest.raises(TaskTimeoutError) as caught:
        future.result(90)
    assert isinstance(caught.value, BatchSystemError)
    assert repr(future.key) in str(caught.value)
    return str(caught.value)


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm")
def test_each_kind_of_hang_fails_and_frees_its_thread(system):
    cluster, client = system.running(1, task_timeout=2)
    [job] = cluster.workers
    run_counted, runs = counted(".")
    kept = client.scatter(7), client.submit(run_counted, "finished", abs, -1)
    for name, hang in HANGS.items():
        before = client.submit(os.getpid, pure=False).result(60)
        error = timeout_of(client.submit(hang))
        assert f"job {job} on" in error
        assert "task_timeout of 2 s" in error
        assert f"in {name}" in error
        if name in ("in_c", "with_the_gil"):
            wait_until(lambda before=before: not psutil.pid_exists(before))
        else:
            assert client.submit(os.getpid, pure=False).result(60) == before
    assert (client.gather(kept), runs(), list(cluster.jobs)) == ((7, 1), {"finished": 1}, [job])


def test_an_annotation_wins_over_the_keyword_and_retries_apply(system):
    _, client = system.running(1, cores=3, task_timeout=1)
    task, starts, _ = gated("gate")
    with dask.annotate(task_timeout=math.inf):
        unlimited = client.submit(lambda: time.sleep(3) or time_left())
    with dask.annotate(task_timeout=timedelta(seconds=30)):
        longer = client.submit(lambda: time.sleep(2) or time_left())
    assert "task_timeout of 1 s" in timeout_of(client.submit(task, 1, retries=1))
    assert (unlimited.result(), starts()) == (math.inf, [1, 1])
    assert 0 < longer.result() <= 28


@pytest.mark.parametrize(
    "command", ["sleep 1000 & echo $! > pid; wait", "(setsid sleep 1000 & echo $! > pid); sleep 99"]
)
def test_its_subprocesses_end_and_those_of_its_neighbour_do_not(system, command):
    _, client = system.running(1, cores=2)
    waiting = "touch waits; until [ -e go ]; do sleep 0.1; done"
    neighbour = client.submit(subprocess.call, waiting, shell=True)
    wait_until(Path("waits").exists)
    with dask.annotate(task_timeout=3):
        hung = client.submit(subprocess.run, command, shell=True, capture_output=True)
    pid = wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
    program = psutil.Process(int(pid))
    assert "subprocess.py" in timeout_of(hung)
    Path("go").touch()
    assert neighbour.result(60) == 0
    wait_until(lambda: not is_alive(program))


def test_a_stuck_thread_is_replaced_while_a_neighbour_runs_on(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.restarts.PATIENCE_SECONDS", 1)
    _, client = system.running(1, cores=2)
    task, starts, finish = gated("gate")
    neighbour, pid = client.submit(task, 1), client.submit(os.getpid).result()
    with dask.annotate(task_timeout=1):
        timeout_of(client.submit(HANGS["in_c"]))
    assert client.submit(os.getpid, pure=False).result(60) == pid
    finish()
    wait_until(lambda: not psutil.pid_exists(pid))
    assert (neighbour.result(60), starts()) == (1, [1])


def test_a_worker_with_data_that_cannot_be_saved_is_not_restarted(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.restarts.PATIENCE_SECONDS", 1)
    _, client = system.running(1, max_store=0, task_timeout=1)
    data, pid = client.scatter(-7), client.submit(os.getpid).result()
    timeout_of(client.submit(HANGS["in_c"]))
    assert client.submit(abs, data).result(60) == 7
    del data
    wait_until(lambda: not psutil.pid_exists(pid))


def test_a_neighbour_of_a_task_that_holds_the_gil_is_not_blamed(system):
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        _, client = system.running(1, cores=2, task_timeout=3)
    started = Path("started").absolute()
    neighbour = client.submit(lambda: started.touch() or time.sleep(2) or 1)
    wait_until(started.exists)
    timeout_of(client.submit(HANGS["with_the_gil"]))
    assert neighbour.result(60) == 1


@pytest.mark.parametrize("name", ["in_c", "with_the_gil"])
def test_without_a_nanny_the_job_is_replaced(system, name):
    cluster, client = system.running(1, nanny=False, task_timeout=1)
    [first] = cluster.workers
    timeout_of(client.submit(HANGS[name]))
    assert client.submit(abs, -1).result(90) == 1
    wait_until(lambda: cluster.jobs[first].state == "ended")
    cluster.wait_for_workers(1, timeout=90)


@pytest.mark.parametrize("name", ["in_c", "with_the_gil"])
def test_a_cancelled_task_that_never_ends_does_not_block_the_next(system, warned, name):
    cluster = system.cluster()
    cluster.adapt(maximum=2)
    client, started, hang = system.client(cluster), Path("started").absolute(), HANGS[name]
    hung = client.submit(lambda: started.touch() or hang())
    wait_until(started.exists)
    hung.cancel()
    assert client.submit(abs, -1).result(90) == 1
    assert wait_until(lambda: warned("cancelled"))


@pytest.mark.on("local")
def test_a_bad_annotation_fails_its_tasks_by_name_and_starts_no_job(system):
    cluster = system.cluster()
    cluster.adapt()
    client = system.client(cluster)
    for name, value in [
        ("task_timeout", "soon"),
        ("task_timeout", -1),
        ("task_duration", math.nan),
        ("task_duration", {1, 2}),
        ("resources", {"memory": "a lot"}),
        ("resources", {"memory": -1}),
    ]:
        with dask.annotate(**{name: value}):
            futures = client.map(abs, range(5), pure=False)
        for future in (*futures, client.submit(sum, futures)):
            with pytest.raises(ValueError, match=f"Bad {name}="):
                future.result(30)
    assert not cluster.jobs


def test_a_hung_call_that_is_cancelled_and_submitted_again_gets_its_new_limit(system, warned):
    cluster, client = system.running(1, cores=2)
    task, starts, _ = gated("gate")
    hung = client.submit(task, 1)
    wait_until(starts)
    hung.cancel()
    del hung
    wait_until(lambda: not cluster.scheduler.tasks)
    client.submit(abs, -1).result(60)  # Dask's notice of the cancellation would hit the new future
    with dask.annotate(task_timeout=1):
        timeout_of(client.submit(task, 1))
    assert (starts(), len(warned("cancelled"))) == ([1, 1], 1)


def test_a_program_that_a_helper_thread_has_started_ends_too(system):
    _, client = system.running(1, task_timeout=2)

    def task():
        command = "echo $$ > pid; exec sleep 1000"
        threading.Thread(target=lambda: subprocess.call(command, shell=True), daemon=True).start()
        while True:
            time.sleep(0.01)

    timeout_of(client.submit(task))
    wait_until(lambda: not psutil.pid_exists(int(Path("pid").read_text())))


def test_a_retry_waits_until_the_stuck_run_has_ended(system, tmp_path, warned):
    def task():
        if (first := tmp_path / "first").exists():
            return os.path.exists(f"/proc/{first.read_text()}/fd/0")
        first.write_text(str(os.getpid()))
        return time.sleep(600)

    _, client = system.running(2, cores=2, processes=2, task_timeout=1)
    first_was_alive = client.submit(task, retries=1).result(60)
    assert (first_was_alive, len(warned("does not run twice at once"))) == (False, 1)


@pytest.mark.on("slurm")
@pytest.mark.parametrize("ending", ["timeout", "crash"])
def test_a_step_that_a_task_has_started_with_srun_ends_before_the_retry(system, ending):
    _, client = system.running(1, task_timeout=4 if ending == "timeout" else None)
    lock, started = os.path.abspath("lock"), os.path.abspath("started")

    def run_step():
        if os.path.exists(started):
            return subprocess.call(["flock", "--nonblock", lock, "true"])
        step = subprocess.Popen(["srun", "flock", lock, "sh", "-c", f"touch {started}; sleep 600"])
        while ending == "crash":
            if os.path.exists(started):
                os.kill(os.getpid(), 9)
            time.sleep(0.1)
        return step.wait()

    assert client.submit(run_step, retries=1).result(timeout=90) == 0
