"""The driver's process may stop for a while, or run short of open files."""

import os
import pty
import subprocess
import sys
import time
from pathlib import Path

import dask.config
import pytest
from cells import wait_until
from helpers import stays, stopped


@pytest.mark.core
@pytest.mark.parametrize("how", ["stopped", "lock"])
def test_workers_keep_their_data_through_a_stall_longer_than_worker_ttl(system, how):
    driver = system.driver(
        f"""
        import ctypes, dask
        dask.config.set({{"distributed.scheduler.worker-ttl": "10s"}})
        with DRMAACluster(n_workers=1, batch_timeout=8) as cluster, cluster.get_client() as client:
            data = client.scatter(7)
            before = client.nthreads()
            print("ready"); input()
            {"ctypes.PyDLL(None).sleep(22)" if how == "lock" else ""}
            time.sleep(3)
            print(data.result(), client.nthreads() == before)
        """
    )
    assert driver.stdout.readline() == "ready\n"
    if how == "stopped":
        with stopped([driver]):
            time.sleep(22)
    output, errors = driver.communicate("\n", timeout=90)
    assert (output, errors) == ("7 True\n", "")


def test_a_worker_outlasts_a_driver_that_reads_nothing(system):
    driver = system.driver(
        """
        import dask, distributed, os
        dask.config.set({"distributed.comm.timeouts.tcp": "11s"})

        def chatter():
            while not os.path.exists("stopped"):
                time.sleep(0.1)
            for _ in range(100):
                distributed.get_worker().log_event("chatter", os.urandom(200_000))

        with DRMAACluster(n_workers=1) as cluster, cluster.get_client() as client:
            data, future = client.scatter(7), client.submit(chatter)
            time.sleep(1)
            print("ready")
            print(future.result(), data.result())
        """
    )
    assert driver.stdout.readline() == "ready\n"
    with stopped([driver]):
        Path("stopped").touch()
        time.sleep(25)
    assert driver.communicate(timeout=90) == ("None 7\n", "")


def test_jobs_that_give_up_during_a_stall_are_no_failed_starts(system):
    with system.cell.full():
        driver = system.driver(
            """
            with DRMAACluster(death_timeout=10) as cluster, cluster.get_client() as client:
                for _ in range(3):
                    cluster.start_workers(1)
                future = client.submit(abs, -1)
                print("ready")
                cluster.wait_for_workers(3)
                print(future.result(), len(cluster.jobs))
            """
        )
        assert driver.stdout.readline() == "ready\n"
        driver.suspend()
    try:
        wait_until(lambda: not system.queue())
    finally:
        driver.resume()
    output, errors = driver.communicate(timeout=90)
    assert output == "1 6\n"
    assert "The scheduler's process did not run" in errors
    assert "firewall" not in errors


@pytest.mark.parametrize("nanny", [True, False])
def test_a_job_looks_for_the_scheduler_until_death_timeout(system, nanny):
    nobody = {"host": "127.0.0.1", "dashboard": False, "contact_address": "127.0.0.1:1"}
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        cluster = system.cluster(death_timeout=15, nanny=nanny, scheduler_options=nobody)
    cluster.start_workers()
    [job] = cluster.workers.values()
    wait_until(lambda: os.path.exists(job.stderr) and "Starting" in Path(job.stderr).read_text())
    stays(lambda: "could not start" not in Path(job.stderr).read_text(), 10)
    wait_until(lambda: job.exit_status == 1)
    assert "No worker reached the scheduler" in job.detail


def test_a_low_soft_limit_on_open_files_is_raised(system):
    driver = system.driver(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1000))
        with DRMAACluster():
            print(resource.getrlimit(resource.RLIMIT_NOFILE))
        """
    )
    assert driver.communicate(timeout=90) == ("(500, 1000)\n", "")


@pytest.mark.parametrize("left", [20, 0], ids=["few", "none"])
def test_running_out_of_open_files_gives_one_clear_error(system, left):
    driver = system.driver(
        f"""
        import contextlib, os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        with DRMAACluster() as cluster:
            cluster.start_workers(2)
            files = []
            with contextlib.suppress(OSError):
                while True:
                    files.append(open("/dev/null"))
            del files[len(files) - {left}:]
            try:
                cluster.wait_for_workers(2, timeout=60)
            except OSError as error:
                print(error)
            files.clear()
        """
    )
    output, errors = driver.communicate(timeout=120)
    assert "run out of open files, at its limit of 200" in output, errors
    assert (errors.count("ulimit -n"), "Traceback" in errors) == (1, False), errors


def test_a_wait_goes_on_when_the_terminal_has_gone(system):
    ours, theirs = pty.openpty()
    code = """if True:
        import dask_drmaa, os, sys
        with dask_drmaa.DRMAACluster(n_workers=1) as cluster:
            sys.stderr.isatty = lambda: True  # it has gone just after the question
            cluster.wait_for_workers(1)
            print("up", flush=True)
    """
    with system.cell.full():
        driver = subprocess.Popen([sys.executable, "-c", code], stdout=-1, stderr=theirs, text=True)
        system.stack.callback(driver.kill)
        os.close(theirs)
        assert b"Waiting for workers" in os.read(ours, 1000)
        os.close(ours)
        stays(lambda: driver.poll() is None, 3)
    assert driver.communicate(timeout=90)[0] == "up\n"
