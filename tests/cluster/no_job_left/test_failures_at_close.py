"""However the driver ends, no job and no key stays behind."""

import asyncio
import contextlib
import os
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cells import wait_until
from helpers import arrays, is_alive, job_processes, keeper_of, keepers, stopped, write_module

BUSY_CLUSTER = """
cluster = DRMAACluster(n_workers=1, connection_file="key.json")
cluster.start_workers(3, jobSubmissionState="drmaa_hold")
cluster.wait_for_workers(1)
"""


def keys():
    return [*Path().glob("dask-logs/*/private"), *Path().glob("key.json")]


def started(system, code=""):
    driver = system.driver(f"{BUSY_CLUSTER}{code}\nprint('ready'); time.sleep(600)")
    assert driver.stdout.readline() == "ready\n"
    assert len(system.queue()) == 4
    assert len(keys()) == 2
    return driver


@pytest.mark.on("all")
@pytest.mark.parametrize(
    ("kill", "number"),
    [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL), (os.killpg, signal.SIGTERM)],
    ids=["kill", "kill-group", "term-group"],
)
def test_a_killed_driver_leaves_nothing(system, kill, number):
    driver = started(system)
    keeper = keeper_of(driver)
    kill(driver.pid, number)
    wait_until(lambda: not system.queue() and not keys(), 10)
    wait_until(lambda: not is_alive(keeper))


def test_a_forked_child_of_the_driver_does_not_keep_the_jobs_alive(system):
    driver = started(system, "import os\nif not os.fork(): time.sleep(600)")
    [child] = [each for each in driver.children() if each != keeper_of(driver)]
    try:
        driver.kill()
        wait_until(lambda: not system.queue() and not keys(), 10)
    finally:
        child.kill()


def test_a_crashed_keeper_is_replaced_before_it_is_needed(system):
    driver = started(system)
    first = keeper_of(driver)
    first.send_signal(signal.SIGSEGV)
    wait_until(lambda: not is_alive(first))
    wait_until(
        lambda: any(child.num_threads() > 1 for child in driver.children() if is_alive(child))
    )
    driver.kill()
    wait_until(lambda: not system.queue() and not keys(), 10)


@pytest.mark.on("gridengine", "slurms", "pbses")
def test_jobs_of_a_driver_killed_in_an_outage_go_when_that_ends(system):
    driver = started(system, "print('ready'); input(); cluster.scale(6)")
    keeper = keeper_of(driver)
    with system.cell.frozen():
        driver.stdin.write("\n")
        driver.stdin.flush()
        assert "Cannot reach" in driver.stderr.readline()
        driver.kill()
        wait_until(lambda: not keys(), 10)
        wait_until(lambda: keeper.cmdline()[-1:] == ["0"])  # it has given up on the paused session
    wait_until(lambda: not is_alive(keeper))
    wait_until(lambda: not system.queue(), 10)


@pytest.mark.on("slurm")
def test_a_late_answer_does_not_harm_a_keeper_that_starts_afresh(system, commands, monkeypatch):
    slow_start = """
        import os, time
        def execve(*arguments, real=os.execve):
            time.sleep(1)
            os.remove("outage")
            real(*arguments)
        os.execve = execve
    """
    write_module("site/sitecustomize.py", slow_start)
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))
    paused = "trap 'sleep 0.3; exit 1' TERM; touch paused; while [ -e outage ]; do sleep 0.1; done"
    for name in ("squeue", "scancel"):
        commands(name, f'[ ! -e outage ] || {{ {paused}; exit 1; }}; exec $real "$@"')
    driver = started(system)
    Path("outage").touch()
    wait_until(Path("paused").exists)
    driver.kill()
    wait_until(lambda: not system.queue(), 20)


def test_a_kernel_restart_leaves_nothing(system):
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel()
    try:
        reply = kernel.execute_interactive(f"from dask_drmaa import *\n{BUSY_CLUSTER}", timeout=90)
        assert reply["content"]["status"] == "ok"
        assert len(system.queue()) == 4
        manager.restart_kernel()
        wait_until(lambda: not system.queue() and not keys(), 10)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_ctrl_c_in_a_computation_leaves_the_cluster_alive(system):
    driver = system.driver(
        """
        import gc, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.disable()  # Python drops a KeyboardInterrupt that lands in Dask's callback for it
        cluster = DRMAACluster(cores=2, n_workers=1)
        client = cluster.get_client()
        cluster.wait_for_workers(1)
        try:
            future = client.submit(time.sleep, 600)
            print("computing")
            future.result()
        except KeyboardInterrupt:
            print(client.submit(abs, -4).result(), len(cluster.start_workers()), len(cluster.jobs))
        """
    )
    assert driver.stdout.readline() == "computing\n"
    os.killpg(driver.pid, signal.SIGINT)
    assert driver.communicate(timeout=90)[0] == "4 1 2\n"


@pytest.mark.on("gridengine", "slurms")
def test_a_close_without_a_controller_says_what_remains(system, warned, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.runtime._CLOSE_SECONDS", 3)
    cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"}, batch_timeout=2)
    [array] = arrays(cluster.start_workers(3))
    with system.cell.frozen():
        cluster.close()
        [warning] = warned("3 jobs")
        assert f"{'qdel' if system.name == 'gridengine' else 'scancel'} {array}\n" in warning
        assert not keys()
        assert keepers()
    wait_until(lambda: not system.queue())
    wait_until(lambda: not keepers())


@pytest.mark.on("gridengine", "slurm")
def test_a_close_waits_for_polls_that_are_only_slow(system, commands, warned):
    for name in ("qstat", "squeue"):
        commands(name, '[ ! -e slow ] || sleep 2.2; exec $real "$@"')
    cluster = system.cluster()
    cluster.start_workers(1, jobSubmissionState="drmaa_hold")
    keeper = keeper_of()
    Path("slow").touch()
    cluster.close()
    assert not (warned() or is_alive(keeper) or system.queue())


def test_jobs_go_even_if_a_new_keeper_gets_no_thread_to_talk_through(system):
    limit = """
        import threading, dask_drmaa.control.runtime
        dask_drmaa.control.runtime._CLOSE_SECONDS = 2
        def start(thread, real=threading.Thread.start):
            if "_exchange" in thread.name:
                raise RuntimeError("can't start new thread")
            real(thread)
        threading.Thread.start = start
        print("ready"); input(); cluster.close(); sys.exit()
    """
    driver = started(system, textwrap.dedent(limit))
    keeper_of(driver).kill()
    assert "4 jobs" in driver.communicate("\n", timeout=60)[1]
    wait_until(lambda: not system.queue() and not keys(), 20)


def test_a_scheduler_that_closes_itself_takes_the_jobs_along(system):
    cluster = system.cluster(scheduler_options={"idle_timeout": "3s"})
    cluster.start_workers(2, jobSubmissionState="drmaa_hold")
    wait_until(lambda: cluster.status.name == "closed")
    assert not system.queue()
    assert not keys()


@pytest.mark.on("local")
def test_a_close_just_after_a_fetch_from_a_frozen_worker_has_timed_out(system, warned):
    cluster, client = system.running(1, nanny=False)
    data, [job] = client.scatter(1), cluster.workers.values()
    with stopped(job_processes(client, *job.status.addresses)[1:]):
        cluster.scheduler.rpc.remove(*job.status.addresses)  # as when it is taken for frozen
        with pytest.raises(TimeoutError):
            data.result(timeout=1)
        cluster.close()
        assert (system.queue(), warned("not confirmed")) == ({}, [])


@pytest.mark.on("slurm")
def test_a_job_that_starts_during_the_close_ends_even_if_its_cancellation_does_nothing(
    system, commands, warned
):
    commands("scancel", f"touch {Path('cancelled').absolute()}")
    with ThreadPoolExecutor() as thread:
        with system.cell.full():
            cluster = system.cluster(n_workers=1)
            wait_until(system.queue)
            closing = thread.submit(cluster.close)
            wait_until(Path("cancelled").exists)
        closing.result(60)
    assert (system.queue(), warned("not confirmed")) == ({}, [])


@pytest.mark.on("local")
def test_close_returns_even_if_a_loop_misses_its_cancellation(system, monkeypatch):
    missed = []

    async def miss_one_cancellation(_):
        if not missed:
            missed.append(True)
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    monkeypatch.setattr("dask_drmaa.control.poller.Poller.run", miss_one_cancellation)
    cluster = system.cluster()
    wait_until(lambda: missed)
    cluster.close(timeout=60)
    assert cluster.status.name == "closed"
