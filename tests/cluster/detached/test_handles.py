"""A detached cluster outlives the process that started it, and is the same through every handle."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from cells import wait_until
from distributed import fire_and_forget
from helpers import is_alive, run, service_of, states, stays, stopped

from dask_drmaa import DRMAACluster, WorkerStartError
from dask_drmaa.detached import connection, records, remote
from dask_drmaa.jobqueue import SLURMCluster

pytestmark = pytest.mark.on("gridengine+process")


def attach(system, name="night"):
    return system.stack.enter_context(DRMAACluster.from_name(name))


@pytest.mark.core
@pytest.mark.parametrize("number", [None, signal.SIGKILL, signal.SIGHUP])
def test_work_survives_the_process_that_started_the_cluster(system, number):
    driver = system.driver(
        """
        from pathlib import Path
        from distributed import fire_and_forget
        cluster = DRMAACluster.detached("night")
        client = cluster.get_client()
        client.publish_dataset(total=client.submit(sum, [1, 2, 3]))
        fire_and_forget(client.submit(Path("saved").absolute().touch))
        sent = lambda dask_scheduler: len(dask_scheduler.clients["fire-and-forget"].wants_what)
        while not client.run_on_scheduler(sent):  # a client sends in batches
            time.sleep(0.01)
        cluster.adapt(maximum=1)
        print("ready")
        input()
        """
    )
    with system.cell.full():
        assert driver.stdout.readline() == "ready\n"
        if number:
            os.killpg(driver.pid, number)
        assert driver.communicate("\n", timeout=60) == ("", "")
    wait_until(Path("saved").exists)
    cluster = attach(system)
    assert system.client(cluster).get_dataset("total").result() == 6
    assert set(cluster.workers) == set(system.queue())
    assert "Adapts from" in cluster._repr_html_()
    assert cluster.decisions


def test_close_detaches_and_shutdown_ends_the_cluster(system):
    cluster, client = system.running(1, name="night", connection_file="key.json")
    service, jobs = service_of("night"), set(cluster.workers)
    with pytest.raises(AttributeError, match="in another process"):
        cluster.scheduler  # noqa: B018
    client.close()
    cluster.close()
    with pytest.raises(RuntimeError, match=r"handle is closed.*from_name\('night'\)"):
        cluster.scale(2)
    with pytest.raises(RuntimeError, match="handle is closed"):
        cluster.get_logs()
    assert set(attach(system).workers) == jobs == set(system.queue())

    cluster.shutdown()
    assert not system.cell.queue()
    wait_until(lambda: not is_alive(service))
    assert [path for path in Path().rglob("*") if b"PRIVATE KEY" in content(path)] == []
    with pytest.raises(ValueError, match="no detached cluster named 'night'"):
        DRMAACluster.from_name("night")


def content(path):
    return path.read_bytes() if path.is_file() else b""


def test_handles_share_pools_jobs_and_the_template(system):
    first = system.cluster(name="night")
    second = attach(system)
    assert system.client(first) is not system.client(second)
    first.template["jobEnvironment"]["COLOUR"] = "blue"
    first.add_pool("big", cores=2).scale(1)
    second.wait_for_workers(1, timeout=90)
    assert second.template["jobEnvironment"] == {"COLOUR": "blue"}
    assert set(second.pools["big"].workers) == set(system.queue())
    assert second.get_client().submit(os.getenv, "COLOUR").result() == "blue"
    wait_until(lambda: len(first.scheduler_info["workers"]) == 1)
    assert min(second.workers) in second._repr_html_()

    assert second.add_pool("big", cores="2") is second.pools["big"]
    with pytest.raises(ValueError, match="already has a pool"):
        second.add_pool("big", cores=3)
    second.pools["big"].scale(0)
    wait_until(lambda: not first.workers and not first.scheduler_info["workers"])
    assert [job.reason for job in attach(system).jobs.values()] == ["stopped by us"]


def test_the_latest_choice_of_size_holds_whichever_handle_made_it(system):
    first = system.cluster(name="night", template={"jobSubmissionState": "drmaa_hold"})
    second = attach(system)
    adaptive = first.adapt(minimum=1, maximum=4)
    adaptive.minimum = 2
    wait_until(lambda: len(system.queue()) == 2)
    assert second.adapt(minimum=3).maximum == 4
    wait_until(lambda: len(first.workers) == 3)
    adaptive.stop()
    second.close()
    assert "Adapts from" in attach(system)._repr_html_()
    first.adapt(minimum=3)
    attach(system).scale(1)
    wait_until(lambda: len(system.queue()) == 1)
    stays(lambda: len(system.queue()) == 1, 1.5)


def test_a_cell_can_be_run_again_and_other_keywords_are_named(system):
    first = system.cluster(name="night", memory="2GiB", env={"A": "secret", "B": "2"})
    again = system.cluster(name="night", env={"B": "2", "A": "secret"}, memory="2048MiB")
    assert again.scheduler_address == first.scheduler_address
    with pytest.raises(ValueError, match="other keywords") as raised:
        system.cluster(name="night", cores=2, memory="4GiB", env={"A": "other"})
    assert str(raised.value).splitlines()[1:4] == [
        "    cores: not set, and here 2",
        "    env differs",
        "    memory: '2GiB', and here '4GiB'",
    ]


def test_simultaneous_starts_share_one_cluster(system):
    drivers = system.drivers_at_once(3, "print(DRMAACluster.detached('night').scheduler_address)")
    assert len({driver.communicate(timeout=60) for driver in drivers}) == 1
    assert [driver.returncode for driver in drivers] == [0] * 3
    assert len(list(Path("dask-logs").iterdir())) == 1


def test_errors_and_warnings_come_once_and_are_kept_for_the_next_handle(system, warned, recwarn):
    cluster = system.cluster(name="night", job_script_prologue="echo no such luck >&2; false")
    attach(system)
    future = system.client(cluster).submit(abs, -1)
    cluster.scale(1)
    with pytest.raises(WorkerStartError, match="no such luck"):
        cluster.wait_for_workers(1)
    with pytest.raises(WorkerStartError, match="no such luck"):
        future.result()
    wait_until(lambda: warned("no more will be submitted"))
    stays(lambda: len(warned("no more will be submitted")) == 1, 1)
    assert [warning for warning in recwarn if "submitted" in str(warning.message)] == []
    assert "no such luck" in cluster.get_logs()["Cluster"]

    _, errors = system.driver("DRMAACluster.from_name('night')").communicate(timeout=60)
    assert errors.startswith(time.strftime("%Y-"))
    assert errors.count("no more will be submitted") == 1
    assert "no such luck" in run("status", "night").stdout


def test_work_that_nobody_waits_for_outlasts_failed_starts(system, warned):
    with system.unopened(name="night", job_script_prologue="test -e ready") as cluster:
        with cluster.get_client() as client:
            client.publish_dataset(total=client.submit(abs, client.submit(sum, [1, 2])))
            fire_and_forget(client.submit(Path("ran").absolute().touch))
            fire_and_forget(client.submit(divmod, 1, 0))
            client.list_datasets()
        cluster.scale(1)
    cluster = attach(system)
    client = system.client(cluster)
    with pytest.raises(WorkerStartError):
        client.submit(abs, client.submit(abs, -1)).result()
    Path("ready").touch()
    cluster.scale(1)
    assert client.get_dataset("total").result() == 3
    wait_until(Path("ran").exists)
    wait_until(lambda: warned("divmod(1, 0) has failed: ZeroDivisionError"))
    with pytest.raises(ValueError, match="invalid literal"):
        client.submit(int, "x").result()
    assert len(cluster.get_logs()["Cluster"].split("has failed: ")) == 2


@pytest.mark.on("gridengine+process", "slurm+process")
def test_a_working_directory_can_be_deleted_and_made_again(system, tmp_path):
    Path("project").mkdir()
    os.chdir("project")
    cluster = system.cluster(log_directory=tmp_path / "logs")
    os.chdir(tmp_path)
    Path("project").rmdir()
    Path("project").mkdir()
    cluster.scale(1)
    assert system.client(cluster).submit(os.getcwd).result() == str(tmp_path / "project")


@pytest.mark.on("local+process")
def test_starting_inside_a_job_warns_that_the_cluster_may_end_with_it(system, monkeypatch, warned):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    system.cluster()
    assert warned("pass scheduler_job=")


def test_relative_paths_are_resolved_in_the_handles_process(system, own_module, monkeypatch):
    module = own_module("def answer(): return 42")
    cluster = system.cluster()
    Path("elsewhere/inner").mkdir(parents=True)
    monkeypatch.chdir("elsewhere")
    cluster.start_workers(1, workingDirectory="inner")
    client = system.client(cluster)
    assert client.submit(os.getcwd).result() == os.path.abspath("inner")
    assert client.submit(module.answer).result() == 42


def test_bad_input_raises_as_it_would_without_a_service(system):
    with pytest.raises(ValueError, match="no digit at the start"):
        system.cluster(name="night", job_name="1st")
    with pytest.raises(TypeError, match="Did you mean 'memory'"):
        system.cluster(name="night", memroy="1GB")
    with pytest.raises(ValueError, match="only over TLS"):
        system.cluster(name="night", security=False)
    with pytest.raises(TypeError, match=r"scheduler_job= is for .*detached"):
        DRMAACluster(scheduler_job={})
    assert run("list", "--json").stdout == "[]\n"
    with pytest.raises(ValueError, match="max_jobs"):
        system.cluster(name="night", max_jobs=2).scale(3)


def test_a_frozen_service_gives_a_warning_and_then_an_error(system, warned, monkeypatch):
    monkeypatch.setattr(connection, "_WARN_SECONDS", 1)
    monkeypatch.setattr(connection, "_GIVE_UP_SECONDS", 3)
    cluster = system.cluster(name="night", template={"jobSubmissionState": "drmaa_hold"})
    with stopped([service_of("night")]), pytest.raises(ConnectionError, match="suspended"):
        cluster.scale(1)
    assert len(warned("has not answered for 1 s")) == 1
    cluster.scale(2)
    wait_until(lambda: states(cluster) == ["held", "held"])


@pytest.mark.parametrize("noticed_in", ["record", "greeting"])
def test_a_handle_of_another_release_is_refused_and_can_stop_it(system, monkeypatch, noticed_in):
    system.cluster(name="night").close()
    monkeypatch.setattr(connection, "RELEASE", "9.0 (protocol 9)")
    if noticed_in == "record":
        monkeypatch.setattr(connection.Connection, "open", None)
    else:
        monkeypatch.setattr(remote, "require_release", lambda *_: None)
    message = f"runs dask_drmaa {re.escape(records.RELEASE)}.*dask-drmaa stop night"
    with pytest.raises(ValueError, match=message):
        DRMAACluster.from_name("night")


@pytest.mark.on("slurm+process")
def test_a_cluster_with_dask_jobqueues_keywords_can_be_detached(system):
    cluster = system.cluster(SLURMCluster, name="night", cores=2, processes=2, memory="1GB")
    cluster.scale(jobs=1)
    SLURMCluster.from_name("night").close()
    cluster.wait_for_workers(2, timeout=90)
    assert "--time=0:30:00" in cluster.job_header
