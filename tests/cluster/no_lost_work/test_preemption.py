"""Jobs that are cancelled, preempted, suspended, or given a time limit by the site."""

import os
import signal
import subprocess
import time
from pathlib import Path

import dask
import distributed
import psutil
import pytest
from cells import wait_until
from helpers import address_of, gated, job_processes, names, stays, stopped

pytestmark = pytest.mark.on("gridengine", "slurm", "pbs")

ITEMS = list(range(8))


@pytest.fixture(autouse=True)
def no_task_may_be_blamed():
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        yield


@pytest.fixture
def noticed_soon(monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.frozen.SILENT_SECONDS", 3)
    monkeypatch.setattr("dask_drmaa.control.frozen.NANNY_SECONDS", 3)


@pytest.mark.on("gridengine", "slurms", "pbses")
def test_a_sites_default_time_limit_is_handed_over_before(system, warned):
    with system.cell.time_limit(1 if "slurm" in system.name else 0.7):
        cluster, client = system.running(1, max_idle="inf")
        [first] = cluster.workers.values()
        data = client.scatter(ITEMS)
        wait_until(lambda: first.state == "ended", 90)
    assert (first.reason, first.exit_status, warned()) == ("walltime", 0, [])
    assert client.gather(data) == ITEMS


@pytest.mark.on("gridengine")
def test_a_running_job_keeps_its_limit_when_its_queue_gets_another(system, commands):
    cluster, _ = system.running(1)
    [job] = cluster.workers.values()
    commands(
        "qstat", 'echo >> calls; [ -e lie ] && exec echo "<a><job_info/></a>"; exec $real "$@"'
    )

    def some_listings():
        Path("calls").write_text("")
        wait_until(lambda: len(Path("calls").read_text()) > 1)

    some_listings()
    Path("lie").touch()
    with system.cell.time_limit(10):
        some_listings()
        Path("lie").unlink()
        [later] = cluster.start_workers()
        wait_until(lambda: cluster.jobs[later].status.walltime == 600)
    assert job.status.walltime is None


@pytest.mark.on("local")
def test_a_job_whose_first_worker_has_gone_still_hands_over(system):
    cluster, client = system.running(2, cores=2, processes=2)
    [job] = cluster.workers.values()
    client.retire_workers([address_of(cluster, f"{job.job_id}-0")])
    wait_until(lambda: len(job.status.addresses) == 1)
    data = client.scatter(ITEMS)
    job_processes(client, *job.status.addresses)[0].terminate()
    wait_until(lambda: job.state == "ended")
    assert client.gather(data) == ITEMS


@pytest.mark.on("slurm")
def test_a_time_limit_that_an_administrator_changes_is_followed(system):
    cluster, client = system.running(2, walltime="1h")
    cut, extended = cluster.workers.values()
    data = client.scatter(ITEMS)
    system.cell.run("scontrol", "update", f"JobId={cut.job_id}", "TimeLimit=1")
    system.cell.run("scontrol", "update", f"JobId={extended.job_id}", "TimeLimit=2-0")
    wait_until(lambda: cut.state == "ended", 90)
    assert (cut.reason, cut.exit_status, client.gather(data)) == ("walltime", 0, ITEMS)
    assert " 47h 5" in repr(cluster.workers)


@pytest.mark.core
@pytest.mark.on("gridengine", "slurms", "htcondor", "pbses")
def test_a_cancelled_job_hands_over_its_data_and_its_task(system):
    # Without -notify, Grid Engine gives no warning.
    notify = "-notify" if system.name == "gridengine" else ""
    cluster, client = system.running(2, job_extra_directives=notify)
    job, _ = cluster.workers.values()
    data = client.scatter(ITEMS)
    wait = f"cd {Path.cwd()}; touch started; until [ -e open ]; do sleep 0.1; done"
    place = {"workers": [job.job_id], "allow_other_workers": True}
    future = client.submit(subprocess.check_call, wait, shell=True, **place)
    wait_until(Path("started").exists)
    system.cell.cancel(job.job_id)
    wait_until(lambda: job.state == "ended")
    Path("open").touch()
    assert (future.result(60), client.gather(data)) == (0, ITEMS)
    assert (job.reason, job.detail.lower()[:9]) == ("killed from outside", "cancelled")
    assert job.exit_status != 137  # it did not wait to be killed
    wait_until(lambda: len(names(cluster)) == 2)


@pytest.mark.on("gridengine", "local")
@pytest.mark.parametrize(
    ("number", "whom", "keywords"),
    [
        (signal.SIGTERM, slice(None), {}),
        (signal.SIGTERM, slice(None), {"nanny": False}),
        (signal.SIGUSR1, slice(1), {"cores": 2, "processes": 2}),
    ],
    ids=["term-all", "term-no-nanny", "usr1-shell"],
)
def test_the_only_job_waits_for_its_successor_after_a_signal(system, number, whom, keywords):
    workers = keywords.get("processes", 1)
    cluster, client = system.running(
        workers, job_script_epilogue="touch epilogue", max_store=0, **keywords
    )
    [job] = cluster.workers.values()
    data = client.scatter(ITEMS)
    for process in job_processes(client, job.status.addresses[0])[whom]:
        process.send_signal(number)
    wait_until(lambda: job.state == "ended")
    assert client.gather(data) == ITEMS
    assert (job.reason, job.exit_status) == ("killed from outside", 128 + number)
    assert number.name in job.detail
    assert not Path("epilogue").exists()


@pytest.mark.on("gridengine")
def test_adaptive_scaling_keeps_the_successor_of_an_idle_job_that_holds_data(system):
    cluster, client = system.running(1, max_store=0)
    [job] = cluster.workers.values()
    data = client.scatter(ITEMS)
    cluster.adapt(minimum=0, idle_timeout=1)
    with system.cell.full():
        job_processes(client, *job.status.addresses)[0].send_signal(signal.SIGUSR1)
        wait_until(lambda: len(cluster.workers) == 2)
        stays(lambda: len(cluster.workers) == 2, 5)
    wait_until(lambda: job.state == "ended")
    assert client.gather(data) == ITEMS


@pytest.mark.on("gridengine")
def test_a_signalled_job_ends_even_if_no_successor_comes(system, warned, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.runtime._WARNING_SECONDS", 3)
    cluster, client = system.running(1, max_store=0)
    [job] = cluster.workers.values()
    data, future = client.scatter(ITEMS), client.submit(time.sleep, 600)
    with system.cell.full():
        wait_until(lambda: any(client.processing().values()))
        job_processes(client, *job.status.addresses)[0].send_signal(signal.SIGUSR1)
        wait_until(lambda: job.state == "ended")
    assert warned(f"{len(data)} results and 1 running task will be lost")
    assert future.status == "pending"


@pytest.mark.on("local")
def test_a_signal_to_one_worker_or_to_a_tasks_child_ends_only_that(system):
    def end_a_child():
        if not (pid := os.fork()):
            time.sleep(600)
        time.sleep(0.5)
        os.kill(pid, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    cluster, client = system.running(1)
    assert client.submit(end_a_child).result(60) == -signal.SIGTERM
    [pid] = client.run(os.getpid).values()
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not psutil.pid_exists(pid))
    assert client.submit(abs, -1).result(60) == 1
    assert [job.state for job in cluster.jobs.values()] == ["running"]


@pytest.mark.on("slurms")
def test_a_preempted_job_hands_over_to_a_successor_within_its_grace_time(system):
    with system.cell.partition(GraceTime=40):
        cluster, client = system.running(1, gpus=1)
        [job] = cluster.workers.values()
        data = client.scatter(ITEMS)
        cluster.template["nativeSpecification"] = "-p spare.q --gres=gpu:0"  # room for a successor
        system.cell.preempt()
        wait_until(lambda: job.state == "ended")
    assert client.gather(data) == ITEMS
    assert (job.reason, job.detail, job.exit_status) == ("killed from outside", "PREEMPTED", 0)


@pytest.mark.on("htcondor")
def test_an_evicted_job_is_replaced_and_does_not_run_again(system):
    cluster, _ = system.running(1)
    [job] = cluster.workers.values()
    with system.cell.full():  # or it may be running again before a listing shows the eviction
        system.cell.run("condor_vacate_job", "-fast", job.job_id)
        wait_until(lambda: job.state == "ended")
    wait_until(lambda: names(cluster))
    assert job.job_id not in {*system.queue(), *names(cluster)}


@pytest.mark.core
@pytest.mark.parametrize("how", ["suspended", "frozen", "worker frozen"])
def test_the_work_of_a_job_that_has_stopped_goes_elsewhere(system, warned, noticed_soon, how):
    cluster, client = system.running(1)
    [job] = cluster.workers.values()
    task, starts, finish = gated("gate")
    stored = client.scatter(7)  # which is no reason to keep the job
    distributed.wait(done := client.submit(abs, -1))
    future = client.submit(task, done)
    wait_until(starts)
    some = job_processes(client, *job.status.addresses)
    if how == "worker frozen":
        some = [psutil.Process(*client.run(os.getpid).values())]
    with system.cell.suspended(job.job_id) if how == "suspended" else stopped(some):
        wait_until(lambda: starts() == [1, 1])
        finish()
        assert client.gather([future, stored]) == [1, 7]
        assert job.reason == "lost contact"
        assert job.detail in ("suspended", "frozen")
        assert len(warned("its work goes to other workers")) == 1
        wait_until(lambda: job.job_id not in system.queue())


@pytest.mark.core
@pytest.mark.on("gridengine")
def test_a_suspended_job_is_kept_for_data_that_only_it_has(system, warned, noticed_soon):
    with dask.config.set({"distributed.scheduler.validate": True}):
        cluster, client = system.running(2, max_store=0, scheduler_options={"worker_ttl": "12s"})
    job, other = cluster.workers.values()
    here = {"workers": [job.job_id], "allow_other_workers": True}
    data = client.scatter(7, workers=[job.job_id])
    derived = client.submit(abs, client.scatter(-8, workers=[job.job_id]), **here)
    distributed.wait([derived, computed := client.submit(abs, -9, **here)])
    with system.cell.suspended(job.job_id):
        waiting = client.submit(abs, data, workers=[other.job_id])
        assert client.submit(abs, computed, workers=[other.job_id]).result(60) == 9
        wait_until(lambda: warned("It alone has results"))
        stays(lambda: address_of(cluster, job.job_id), 15)
    wait_until(lambda: job.state == "ended")
    assert client.gather([data, derived, waiting]) == [7, 8, 7]


@pytest.mark.on("local")
def test_a_task_that_holds_the_gil_is_not_a_frozen_job(system, warned, noticed_soon):
    def hold():
        import ctypes

        return ctypes.PyDLL(None).sleep(12)

    cluster, client = system.running(1)
    assert client.submit(hold).result(60) == 0
    assert (len(cluster.jobs), warned()) == (1, [])


@pytest.mark.on("gridengine", "slurm", "pbs", "htcondor")
def test_a_frozen_job_is_killed_before_its_task_starts_again(system, noticed_soon, tmp_path):
    def task():
        if (first := tmp_path / "first").exists():
            return os.path.exists(f"/proc/{first.read_text()}/fd/0")
        first.write_text(str(os.getpid()))
        while True:
            (tmp_path / "running").touch()
            time.sleep(0.001)

    _, client = system.running(2)
    future = client.submit(task)
    wait_until((tmp_path / "running").exists)
    [address] = [address for address, keys in client.processing().items() if keys]
    with stopped(processes := job_processes(client, address)):
        wait_until(lambda: {it.status() for it in processes} == {psutil.STATUS_STOPPED})
        (tmp_path / "running").unlink()
        first_was_alive = future.result(90)
        assert (first_was_alive, (tmp_path / "running").exists()) == (False, False)


@pytest.mark.on("slurm")
def test_an_interrupted_task_starts_again_only_when_its_worker_has_exited(system, tmp_path):
    def task():
        import ctypes

        if (first := tmp_path / "first").exists():
            return os.path.exists(f"/proc/{first.read_text()}/fd/0")
        first.write_text(str(os.getpid()))
        return ctypes.PyDLL(None).system(b"touch started; exec sleep 600")  # this holds the GIL

    cluster, client = system.running(2)
    future = client.submit(task)
    wait_until(Path("started").exists)
    [busy] = [it.name for it in cluster.scheduler.workers.values() if it.processing]
    system.cell.run("scancel", "--batch", "--signal=TERM", busy)
    first_was_alive = future.result(90)
    assert not first_was_alive
