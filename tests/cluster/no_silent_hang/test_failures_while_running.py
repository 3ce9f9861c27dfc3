"""Jobs that are lost, and controllers and libraries that fail."""

import asyncio
import contextlib
import os
import shutil
import signal
from types import SimpleNamespace

import distributed
import psutil
import pytest
from cells import wait_until
from helpers import arrays, gated, is_alive, keeper_of, keepers, names, states, stays

from dask_drmaa import SubmissionError, UnreachableError
from dask_drmaa.control.liveness import WorkerTracker

pytestmark = pytest.mark.on("gridengine", "slurms", "pbses")


@pytest.mark.core
@pytest.mark.on("all")
def test_a_cancelled_job_is_replaced_by_one_of_its_kind(system):
    cluster, client = system.running(1)
    [plain] = cluster.workers
    [lost] = cluster.start_workers(resources={"ODD": 1})
    cluster.wait_for_workers(2, timeout=90)
    system.cell.cancel(lost)

    wait_until(lambda: len(names(cluster) - {lost}) == 2 and lost not in cluster.workers)
    assert plain in names(cluster)
    assert client.submit(abs, -1, resources={"ODD": 1}).result(60) == 1
    assert cluster.jobs[lost].reason == "killed from outside"


@pytest.mark.on("gridengine")
def test_a_job_that_loses_one_of_its_workers_hands_over_to_a_whole_one(system):
    cluster, client = system.running(2, cores=2, processes=2)
    [job] = cluster.workers.values()
    lost, left = job.status.addresses
    data = client.scatter(7, workers=[left])
    cluster.loop.add_callback(cluster.scheduler.stream_comms[lost].comm.abort)
    wait_until(lambda: job.state == "ended" and len(names(cluster)) == 2)
    assert (job.reason, job.detail, data.result()) == (
        "lost contact",
        "one of its workers is gone",
        7,
    )


def test_a_nanny_that_dies_just_before_tls_counts_as_silent():
    async def identity():
        raise ValueError("IOStream is not idle; cannot convert to SSL")

    scheduler = SimpleNamespace(rpc=lambda _: SimpleNamespace(identity=identity))
    assert asyncio.run(WorkerTracker(scheduler, None, None)._answers("tls://nanny")) is False


@pytest.mark.on("batch")
def test_a_job_cancelled_in_the_queue_is_replaced(system):
    with system.cell.full():
        cluster = system.cluster()
        _, lost, _ = cluster.start_workers(3)
        system.cell.cancel(lost)
        wait_until(lambda: len(cluster.workers) == 3 and lost not in cluster.workers)
        assert set(system.queue()) == set(cluster.workers)
        assert cluster.jobs[lost].reason == "killed from outside"
        cluster.close()


@pytest.mark.on("batch")
def test_a_job_on_a_dead_node_is_replaced_before_the_batch_system_notices(system):
    cluster, client = system.running(1)
    [lost] = cluster.workers.values()
    guards = ("sge_shepherd", "slurmstepd", "condor_starter", "pbs_mom")
    parents = psutil.Process(client.submit(os.getpid).result()).parents()
    guard = next(parent for parent in parents if parent.name() in guards)
    guard.suspend()
    try:
        for process in guard.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: set(system.queue()) - {lost.job_id})
        assert lost.reason == "lost contact"
    finally:
        guard.resume()  # the cell has no other node
    wait_until(lambda: names(cluster) - {lost.job_id})


@pytest.mark.core
@pytest.mark.on("all")
def test_a_worker_that_its_nanny_restarts_is_not_a_dead_job(system, tmp_path):
    slow = (
        f"import os, time\ndef dask_setup(w):\n if os.path.exists('{tmp_path}/slow'): time.sleep(6)"
    )
    cluster, client = system.running(1, worker_extra_args=["--preload", slow])
    [job] = cluster.workers.values()
    client.run(os.getpid, nanny=True)  # it answers nothing until its own start is over
    (tmp_path / "slow").touch()
    os.kill(client.submit(os.getpid).result(), signal.SIGKILL)
    wait_until(lambda: job.state == "starting")
    wait_until(lambda: job.state != "starting")
    assert (job.state, list(cluster.jobs)) == ("running", [job.job_id])
    assert client.submit(abs, -1).result(60) == 1


@pytest.mark.parametrize("answer", ["echo garbled >&2; exit 1", "kill -SEGV $$"])
def test_an_unreadable_status_is_not_a_dead_job(system, commands, tmp_path, warned, answer):
    for name in ("qstat", "squeue"):
        commands(name, f'if [ -e {tmp_path}/garble ]; then {answer}; fi; exec $real "$@"')
    cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"})
    (tmp_path / "garble").touch()
    job_ids = cluster.start_workers(2)
    wait_until(lambda: warned("Cannot reach"))
    stays(lambda: list(cluster.jobs) == job_ids and states(cluster) == ["queued"] * 2, 2)
    (tmp_path / "garble").unlink()
    wait_until(lambda: states(cluster) == ["held"] * 2)
    assert len(warned()) == 1


def test_a_frozen_controller_stops_no_task_and_doubles_no_job(system, warned):
    cluster, client = system.running(1, batch_timeout=2)
    with system.cell.frozen():
        cluster.scale(3)
        wait_until(lambda: warned("Cannot reach"))
        assert client.gather(client.map(abs, range(50))) == list(range(50))
    cluster.wait_for_workers(3, timeout=90)
    wait_until(lambda: len(cluster.workers) == 3)
    stays(lambda: set(system.queue()) == set(cluster.jobs) == names(cluster), 2)
    assert len(warned()) == 1


@pytest.mark.on("slurm", "htcondor", "pbs-commands")
def test_a_submission_whose_answer_is_lost_is_found_and_not_repeated(system, commands):
    for name in ("sbatch", "condor_submit", "qsub"):
        commands(name, '$real "$@" > /dev/null; kill -SEGV $PPID')
    cluster, _ = system.running(2)
    wait_until(lambda: states(cluster) == ["running"] * 2)
    assert set(system.queue()) == set(cluster.jobs) == names(cluster)


@pytest.mark.on("gridengine", "slurm-drmaa", "pbs-drmaa")
def test_a_libdrmaa_submission_whose_answer_is_lost_is_found(system, monkeypatch):
    from dask_drmaa.backends.keeper.client import KeeperClient

    async def call(keeper, method, *arguments, real=KeeperClient.call):
        answer = await real(keeper, method, *arguments)
        if method == "submit":
            keeper.discard()
            raise UnreachableError("lost")
        return answer

    monkeypatch.setattr(KeeperClient, "call", call)
    other = system.cluster(job_name="same", template={"jobSubmissionState": "drmaa_hold"})
    other.scale(1)
    cluster, _ = system.running(2, job_name="same")
    wait_until(lambda: states(cluster) == ["running"] * 2 and other.workers)
    assert set(system.queue()) == {*cluster.jobs, *other.jobs}
    assert names(cluster) == set(cluster.jobs)


@pytest.mark.on("gridengine", "slurms")
def test_a_controller_that_is_down_gives_one_warning_and_is_retried(system, warned, monkeypatch):
    with type(system.cell)() as cell:  # a restart may upset a cell for minutes
        for name, value in cell.env.items():
            monkeypatch.setenv(name, value)
        with system.cluster(batch_timeout=4) as cluster:
            cell.kill("controller")
            cluster.scale(2)
            wait_until(lambda: warned("Cannot reach"))
            cell.start_controller()
            wait_until(lambda: len(cluster.workers) == 2, 120)
            assert set(cell.queue()) == set(cluster.jobs)
            assert len(warned()) == 1
        wait_until(lambda: not keepers())  # it looks a while longer for the unanswered submissions


@pytest.mark.on("all")
@pytest.mark.parametrize("fault", [signal.SIGSEGV, signal.SIGSTOP], ids=["crash", "hang"])
def test_a_broken_session_costs_only_a_keeper(system, fault):
    cluster, client = system.running(1, batch_timeout=3)
    data = client.scatter(7)
    keeper = keeper_of()
    keeper.send_signal(fault)
    if system.name == "local" and fault == signal.SIGSTOP:
        # A lost submission cannot be looked for here, so it is reported and not repeated.
        cluster.scale(2)
        with pytest.raises(SubmissionError, match="may have arrived"):
            cluster.wait_for_workers(2, timeout=90)
    elif fault == signal.SIGSEGV:
        wait_until(lambda: not is_alive(keeper))
    cluster.scale(2)
    cluster.wait_for_workers(2, timeout=90)
    assert not is_alive(keeper)
    assert data.result() == 7
    task, starts, _ = gated("gate")
    distributed.fire_and_forget(client.map(task, range(2)))  # so that the jobs must be killed
    wait_until(lambda: len(starts()) == 2)
    cluster.close()
    wait_until(lambda: not system.queue(), 10)


@pytest.mark.on("gridengine")
def test_a_job_limit_gives_one_warning_and_is_retried(system, warned):
    with system.cell.configured(max_u_jobs=1):
        blocker = system.cluster(template={"jobSubmissionState": "drmaa_hold"})
        cluster = system.cluster()
        blocker.start_workers()
        with pytest.raises(SubmissionError, match="only 1 jobs are allowed per user"):
            cluster.start_workers(2)
        cluster.scale(3)
        wait_until(lambda: warned("allowed per user"))
        stays(lambda: not cluster.workers, 2)
        blocker.close()
        cluster.wait_for_workers(3, timeout=90)
        assert len(warned()) == 1


@pytest.mark.on("slurm")
def test_a_limit_that_counts_tasks_lets_through_those_that_fit(system, commands, warned):
    # Real limits need slurmdbd and a database, so this stands in for the controller's check.
    commands(
        "sbatch",
        "if (( $(grep -oP -- '--array=1-\\K\\d+' <<< $*) + $(squeue -hr | wc -l) > 5 )); then\n"
        '  echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1\n'
        'fi; exec $real "$@"',
    )
    cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"}, n_workers=20)
    wait_until(lambda: len(cluster.workers) == 5)
    assert len(warned()) == 1


@pytest.mark.on("gridengine", "slurms")
def test_an_array_beyond_the_sites_limit_is_split(system, warned):
    small = system.name == "gridengine"
    with system.cell.configured(max_aj_tasks=1000) if small else contextlib.nullcontext():
        cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"})
        job_ids = cluster.start_workers(2100)
        assert set(system.queue()) == set(job_ids)
        assert (len(job_ids), len(arrays(job_ids))) == (2100, 3)
        assert len(warned()) == len(warned("split")) == 1


@pytest.mark.on("gridengine", "slurm-drmaa")
def test_libdrmaa_alone_is_enough(system, tmp_path, monkeypatch):
    """As on Torque, where no command helps the library."""
    (tmp_path / "bare").mkdir()
    for program in ("date", "mkdir", "mktemp", "rm"):  # Slurm's jobs inherit this PATH
        (tmp_path / "bare" / program).symlink_to(shutil.which(program))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path / "bare"))
        cluster = system.cluster()
    held = cluster.start_workers(8, jobSubmissionState="drmaa_hold")
    wait_until(lambda: states(cluster) == ["held"] * 8)
    cluster.stop_workers(held[:7], sync=True)
    assert list(system.queue()) == held[7:]

    [failing] = cluster.start_workers(job_script_prologue="exit 3")
    wait_until(lambda: cluster.jobs[failing].exit_status == 3)
    cluster.scale(0)
    wait_until(lambda: not cluster.workers)
    [lost] = cluster.start_workers()
    cluster.wait_for_workers(1, timeout=90)
    system.cell.cancel(lost)
    wait_until(lambda: names(cluster) - {lost})
