"""However a detached cluster ends, no job is left, and the next use of its name says why."""

import json
import math
import os
import signal
from pathlib import Path

import pytest
from cells import wait_until
from helpers import (
    is_alive,
    keeper_of,
    keepers,
    key_files,
    kill_with_its_keeper,
    run,
    service_of,
    stays,
)

from dask_drmaa import DRMAACluster, UnreachableError
from dask_drmaa.detached import connection, health, records, stopping


def leave_running(system, **keywords):
    """Start a cluster with a running job and a held one of another name. Return its service."""
    with system.unopened(name="night", n_workers=1, connection_file="key", **keywords) as cluster:
        cluster.wait_for_workers(1, timeout=90)
        cluster.start_workers(1, jobSubmissionState="drmaa_hold", job_name="other")
    wait_until(lambda: "other" in records.read("night").job_names)
    return service_of("night")


@pytest.mark.on("gridengine+process", "slurm+process")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_jobs_are_cancelled_when_the_service_is_killed(system, number, warned):
    service = leave_running(system)
    cluster = system.stack.enter_context(DRMAACluster.from_name("night"))
    service.send_signal(number)
    wait_until(lambda: not system.cell.queue(), 30)
    why = "has died" if number == signal.SIGKILL else r"was terminated \(SIGTERM\)"
    wait_until(lambda: warned("has ended"))
    with pytest.raises(RuntimeError, match=f"'night' has ended. Its process .*{why}"):
        cluster.scale(1)
    wait_until(lambda: not key_files())


@pytest.mark.on("gridengine+process")
def test_a_keeper_that_is_killed_is_replaced(system):
    service = leave_running(system)
    old = keeper_of(service)
    old.kill()
    wait_until(lambda: keepers(service) not in ([], [old]))
    assert len(system.queue()) == 2
    assert run("stop", "night").returncode == 0
    assert not system.cell.queue()


@pytest.mark.on("gridengine+process", "slurm+process", "scheduler-jobs")
def test_after_the_keeper_has_died_too_the_next_list_cancels_by_tag(system):
    bystander = system.stack.enter_context(DRMAACluster(job_name="other"))
    spared = bystander.start_workers(1, jobSubmissionState="drmaa_hold")
    kill_with_its_keeper(leave_running(system))
    assert list(system.queue().values()).count("held") == 2
    done = run("list", "--json")
    assert json.loads(done.stdout) == []
    assert "'night' has ended" in done.stderr
    assert ", now cancelled" in done.stderr
    wait_until(lambda: list(system.cell.queue()) == spared, 20)
    bystander.close()
    assert not key_files()
    assert run("list").stderr == ""
    assert "now cancelled" in run("status", "night").stderr
    assert "runs in" in run("logs", "night").stdout


@pytest.mark.on("slurm+process")
@pytest.mark.parametrize("way", ["from_name", "stop", "detached"])
def test_any_other_use_of_the_name_cleans_up_too(system, way, warned, monkeypatch):
    kill_with_its_keeper(leave_running(system))
    if way == "from_name":
        with pytest.raises(ValueError, match=r"(?s)has died.*job.*cancelled"):
            DRMAACluster.from_name("night")
    elif way == "stop":
        monkeypatch.delenv("SLURM_CONF")  # as in a shell that has not loaded the site's module
        assert "now cancelled" in run("stop", "night").stdout
        assert records.names() == []
    else:
        assert not system.cluster(name="night").jobs
        assert warned(", now cancelled.\nA new one is started.")
    wait_until(lambda: not system.cell.queue(), 20)


@pytest.mark.on("slurm+process")
@pytest.mark.parametrize("damaged", ["record.json", "*.json"])
def test_jobs_are_cancelled_even_if_the_record_is_damaged(system, damaged):
    kill_with_its_keeper(leave_running(system))
    for path in Path(".local").rglob(damaged):
        path.write_text("")
    assert "now cancelled" in run("stop", "night").stdout
    assert key_files() == ([] if damaged == "record.json" else [Path("key")])


@pytest.mark.on("slurm+process")
def test_a_record_stays_until_the_jobs_are_known_to_be_gone(system, commands, monkeypatch):
    commands("squeue", '[ ! -e outage ] || { echo down >&2; exit 1; }; exec $real "$@"')
    kill_with_its_keeper(leave_running(system))
    Path("outage").touch()
    with pytest.raises(UnreachableError, match=r"(?s)may be left.*down.*cancel any jobs named"):
        DRMAACluster.from_name("night")
    assert run("stop", "night").returncode == 1
    Path("outage").unlink()
    assert run("stop", "night").returncode == 0


@pytest.mark.on("scheduler-jobs")
def test_jobs_are_cancelled_with_the_schedulers_job(system):
    leave_running(system)
    system.cell.cancel(records.read("night").job_id)
    wait_until(lambda: not system.cell.queue(), 30)
    wait_until(lambda: "was cancelled" in run("list").stderr)  # its job may still be exiting
    assert not key_files()
    assert not list(Path().glob("dask-logs/*/*private"))


@pytest.mark.on("gridengine+job")
def test_a_time_limit_is_announced_and_ends_all_jobs(system, warned):
    with system.cell.time_limit(0.5):  # a limit of the site's, not of the request
        cluster = system.cluster(name="night")
        cluster.scale(1)
        cluster.start_workers(1, jobSubmissionState="drmaa_hold")
        wait_until(lambda: warned("runs out of time at"))
    assert not records.read("night").ending
    wait_until(lambda: warned("has reached its time limit, 0:00:30"))
    wait_until(lambda: not system.cell.queue(), 20)
    assert len(warned("runs out of time")) == 1


@pytest.mark.on("slurm+job")
def test_a_job_without_a_time_limit_gives_no_warning(system, warned):
    system.cluster()
    stays(lambda: not warned(), 3)


@pytest.mark.on("gridengine+process")
def test_an_unused_cluster_ends_itself_unless_a_result_is_not_on_disk(system):
    cluster = system.unopened(name="night", n_workers=1, unused_timeout=1, max_store=0)
    with cluster, cluster.get_client() as client:
        client.publish_dataset(total=client.submit(sum, [1, 2]))
    stays(lambda: not records.read("night").ending, 3)
    with DRMAACluster.from_name("night") as cluster:
        with cluster.get_client() as client:
            client.unpublish_dataset("total")
        stays(lambda: not records.read("night").ending, 2)
    wait_until(lambda: not system.cell.queue())
    with pytest.raises(ValueError, match=r"no handle, client or unfinished task .*unused_timeout="):
        DRMAACluster.from_name("night")
    system.cluster(name="night", unused_timeout=math.inf)


@pytest.mark.on("gridengine+process", "slurm+job")
def test_a_frozen_service_can_be_stopped(system, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 1)
    service = leave_running(system)
    service.suspend()
    stopping.stop(records.read("night"))
    wait_until(lambda: not system.cell.queue() and not is_alive(service), 20)
    assert not key_files()


@pytest.mark.on("slurm+process", "slurm+job")
def test_from_another_host_silence_alone_does_not_count_as_death(system, monkeypatch):
    service = leave_running(system)
    monkeypatch.setattr("socket.gethostname", lambda: "login2")
    with DRMAACluster.from_name("night") as cluster:
        assert len(cluster.workers) == 2
    kill_with_its_keeper(service)
    if system.detached == "process":
        monkeypatch.setattr(connection, "_CONNECT_SECONDS", 1)
        with pytest.raises(ConnectionError, match=r"firewall.*silent for 120 s"):
            DRMAACluster.from_name("night")
        assert "held" in system.queue().values()
        [path] = Path().rglob("record.json")
        os.utime(path, (0, path.stat().st_mtime - 180))
    else:
        wait_until(lambda: not health.poll_scheduler_job(records.read("night")).alive)
    with pytest.raises(ValueError, match=r"(?s)(no sign of life for 3 min|status 137).*cancelled"):
        DRMAACluster.from_name("night")
