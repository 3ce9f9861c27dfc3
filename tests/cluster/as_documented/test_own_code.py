"""What works on LocalCluster works here: modules, process pools, actors and scattering."""

import concurrent.futures
import gc
import importlib
import multiprocessing
import sys
import sysconfig
import venv
from pathlib import Path

import dask.config
import pytest
from cells import wait_until
from helpers import names, stays, write_module

import dask_drmaa


def other_python(**modules):
    """A Python that has our packages, and these modules of its own."""
    venv.create("other")
    [packages] = Path("other").glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    for name, text in modules.items():
        (packages / f"{name}.py").write_text(text)
    return str(Path("other/bin/python").absolute())


@pytest.mark.core
@pytest.mark.on("all")
def test_modules_beside_the_script_and_on_pythonpath_are_found(system, monkeypatch):
    write_module("project/model.py", "import shared\ndef answer(): return shared.VALUE")
    write_module("my libs/shared.py", "VALUE = 42")
    write_module(
        "project/run.py",
        """
        import subprocess, sys, model
        from dask_drmaa import DRMAACluster
        with DRMAACluster(n_workers=1) as cluster, cluster.get_client() as client:
            print(client.submit(model.answer).result())
            command = [sys.executable, "-c", "import shared"]
            print(client.submit(subprocess.call, command, cwd="/").result(), len(cluster.jobs))
        """,
    )
    monkeypatch.setenv("PYTHONPATH", "my libs")
    driver = system.spawn(sys.executable, "project/run.py")
    assert driver.communicate(timeout=120) == ("42\n0 1\n", "")


@pytest.mark.on("gridengine", "slurm")
def test_the_drivers_directories_shadow_nothing_of_another_python(system, monkeypatch):
    for name in ("both", "only_here"):
        write_module(f"libs/{name}.py", "WHOSE = 'driver'")
    monkeypatch.syspath_prepend(Path("libs").absolute())
    monkeypatch.setenv("PYTHONPATH", str(Path("libs").absolute()))
    _, client = system.running(1, python=other_python(both="WHOSE = 'node'"))
    whose = client.map(lambda name: importlib.import_module(name).WHOSE, ["both", "only_here"])
    assert client.gather(whose) == ["node", "driver"]


def test_the_working_directory_is_searched_after_pythons_own(system):
    for name in ("signal", "statistics", "helper"):
        write_module(f"{name}.py", "OLD = True")
    _, client = system.running(1)
    is_old = client.map(lambda it: hasattr(__import__(it), "OLD"), ["statistics", "helper"])
    assert client.gather(is_old) == [False, True]


def test_the_workers_of_a_users_script_find_the_modules_too(system, own_module):
    model = own_module("def answer(): return 42")
    Path("worker.sh").write_text('#!/bin/bash\nexec dask worker "$@" --nthreads 1\n')
    _, client = system.running(1, script="worker.sh")
    assert client.submit(model.answer).result() == 42


@pytest.mark.core
@pytest.mark.parametrize("daemon", [{}, {"distributed.worker.daemon": False}], ids=["usual", "off"])
def test_a_task_may_use_process_pools(system, own_module, daemon):
    model = own_module("def double(n): return 2 * n")

    def task(method):
        context = multiprocessing.get_context(method)
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            return list(pool.map(model.double, [1, 2]))

    with dask.config.set(daemon):
        _, client = system.running(1)
    for method in (None, "fork", "forkserver"):
        assert client.submit(task, method).result(60) == [2, 4]


def counter(client, name):
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

    return client.submit(Counter, actor=True, workers=[name], pure=False).result()


@pytest.mark.core
def test_shrinking_takes_the_job_without_an_actor(system, warned):
    cluster, client = system.running(2)
    older, newer = cluster.workers
    actor, data = counter(client, newer), client.scatter(b"x" * 10**6, workers=[older])
    cluster.scale(1)
    wait_until(lambda: list(system.queue()) == [newer])
    assert (actor.add().result(), len(data.result()), warned()) == (1, 10**6, [])


def test_a_surplus_job_stays_until_its_actor_is_released(system, warned):
    cluster, client = system.running(2)
    actors = {name: counter(client, name) for name in cluster.workers}
    cluster.scale(1)
    [warning] = wait_until(warned)
    assert "stays until they are released" in warning
    stays(lambda: all(each.add().result() for each in actors.values()), 3)
    [leaving] = [job.job_id for job in cluster.workers.values() if job.state == "draining"]
    del actors[leaving]
    gc.collect()
    wait_until(lambda: list(system.queue()) == list(actors))


def test_stopping_the_very_job_of_an_actor_ends_it_with_a_warning(system, warned):
    cluster, client = system.running(2)
    first, second = cluster.workers
    actor = counter(client, first)
    data = client.scatter(7, workers=[first])
    cluster.stop_workers(first, sync=True)
    assert (names(cluster), data.result(), len(warned())) == ({second}, 7, 1)
    assert "1 actor," in warned()[0]
    with pytest.raises(RuntimeError, match="Actor was lost"):
        actor.add().result()


def test_a_walltime_that_will_end_an_actor_is_told_beforehand(system, warned):
    cluster, client = system.running(1, walltime="40s")
    [first] = cluster.workers
    actor = counter(client, first)
    [warning] = wait_until(lambda: warned("actor"))
    assert f"The walltime of job {first} will end 1 actor," in warning
    assert actor.add().result() == 1
    wait_until(lambda: cluster.jobs[first].state == "ended")
    assert (cluster.jobs[first].exit_status, len(warned("actor"))) == (0, 1)


@pytest.mark.core
def test_scatter_waits_for_a_queued_job(system):
    with dask.config.set({"distributed.comm.timeouts.connect": "5s"}):
        cluster = system.cluster()
        client = system.client(cluster)
        with concurrent.futures.ThreadPoolExecutor() as thread, system.cell.full():
            cluster.scale(1)
            with pytest.raises(TimeoutError, match="Leave out timeout="):
                client.scatter(1, timeout=0.5)
            scattering = thread.submit(client.scatter, 7)
            stays(lambda: not scattering.done(), 7)
            system.cell.run("qmod", "-e", "all.q")
            assert scattering.result(60).result() == 7


def test_scatter_starts_a_job_under_adapt_and_else_says_what_to_call(system):
    cluster = system.cluster()
    client = system.client(cluster)
    with pytest.raises(TimeoutError, match=r"call scale\(\) or adapt\(\)"):
        client.scatter(1, timeout=0.5)
    cluster.adapt(maximum=3)
    assert (client.scatter(7).result(), len(cluster.jobs)) == (7, 1)


def test_scatter_tries_again_if_its_worker_goes_meanwhile(system, own_module):
    model = own_module(
        """
        import os
        class Data:
            def __reduce__(self): return arrive, ()
        def arrive():
            if not os.path.exists("once"):
                os.mkdir("once")
                os._exit(1)
            return 7
        """
    )
    _, client = system.running(1)
    assert client.scatter(model.Data(), hash=False).result() == 7
    assert Path("once").exists()


def test_scatter_raises_why_no_job_starts(system, caplog):
    client = system.client(system.cluster(n_workers=1, job_script_prologue=["false"]))
    for direct in (False, True):
        with pytest.raises(dask_drmaa.WorkerStartError):
            client.scatter(1, direct=direct)
    assert "Exception while handling" not in caplog.text


@pytest.mark.parametrize("place", ["node99", "17.1"], ids=["host", "name"])
def test_a_task_tied_to_what_is_not_there_warns_and_starts_no_job(system, warned, place):
    cluster = system.cluster()
    cluster.adapt(maximum=2)
    future = system.client(cluster).submit(abs, -1, workers=[place])
    wait_until(lambda: warned(f"may run only on {place}"))
    stays(lambda: not cluster.jobs, 2)
    assert future.status == "pending"
