"""Whatever a task has started ends with its worker, and before the task starts again."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest
from cells import wait_until
from helpers import address_of, is_alive

#: Each notes its process id. The last two have left the job's process group, and lost their parent.
SIMULATION = """
    run='echo $$ >> "$0"; trap "" TERM INT; exec sleep 600'
    (setsid bash -c "$run" $0 &)
    (env -i setsid /bin/bash -c "$run" $0 &)
    exec bash -c "$run" $0
"""


def simulate(client, name="pids", **keywords):
    """Start it as a task, and return its three processes and its future."""
    path = Path(name).absolute()
    path.touch()
    future = client.submit(subprocess.check_call, ["bash", "-c", SIMULATION, path], **keywords)
    wait_until(lambda: len(path.read_text().split()) >= 3)
    return [psutil.Process(int(pid)) for pid in path.read_text().split()], future


def gone(processes):
    return wait_until(lambda: not any(map(is_alive, processes)), 30)


@pytest.mark.core
@pytest.mark.on("all")
def test_they_end_at_close(system):
    cluster, client = system.running(1)
    processes, _future = simulate(client)
    cluster.close()
    assert gone(processes)


@pytest.mark.parametrize("nanny", [True, False])
def test_they_end_when_the_job_is_killed(system, nanny):
    cluster, client = system.running(1, nanny=nanny)
    processes, _future = simulate(client)
    with system.cell.full():
        system.cell.cancel(*cluster.workers)
        assert gone(processes)


def test_they_end_at_scale_to_zero(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.drain.PATIENCE_SECONDS", 1)
    cluster, client = system.running(1)
    processes, _future = simulate(client)
    cluster.scale(0)
    assert gone(processes)


def test_those_of_a_dead_worker_end_and_those_of_its_neighbour_do_not(system):
    cluster, client = system.running(2, cores=2, processes=2)
    first, second = (address_of(cluster, f"{next(iter(cluster.workers))}-{n}") for n in (0, 1))
    dying, _future = simulate(client, "first", workers=[first])
    daemon = "env -i setsid sleep 600 >/dev/null & echo $!"
    pid = client.submit(subprocess.check_output, daemon, shell=True, workers=[second]).result()
    neighbour = psutil.Process(int(pid))
    psutil.Process(client.run(os.getpid)[first]).kill()
    assert gone(dying)
    assert is_alive(neighbour)


@pytest.mark.parametrize(
    ("how", "keywords"),
    [
        pytest.param("retire", {}, marks=pytest.mark.core),
        ("retire", {"nanny": False}),
        ("retire", {"script": "worker.sh"}),
        ("signal", {}),
        ("walltime", {"walltime": "40s"}),
    ],
    ids=["retire", "retire-no-nanny", "retire-script", "signal", "walltime"],
)
def test_they_have_ended_when_the_task_starts_again(system, how, keywords):
    Path("worker.sh").write_text('#!/bin/bash\nexec dask worker "$@" --nthreads 1\n')
    cluster, client = system.running(1 if how == "walltime" else 2, **keywords)
    directory = Path().absolute()

    def task():
        """A first copy runs for ever, and one that follows says whether it has the lock."""
        if (directory / "locked").exists():
            return subprocess.call(["flock", "--nonblock", directory / "lock", "true"])
        holder = "(env -i setsid flock lock sh -c 'touch locked; exec sleep 600' &); sleep 600"
        return subprocess.check_call(holder, shell=True, cwd=directory)

    future = client.submit(task)
    wait_until(Path("locked").exists)
    [address] = [address for address, keys in client.processing().items() if keys]
    if how == "retire":
        client.retire_workers([address])
    elif how == "signal":
        worker = psutil.Process(client.run(os.getpid)[address])
        worker.parent().parent().terminate()
    assert future.result(90) == 0
    assert cluster.scheduler.tasks[future.key].suspicious == 0


@pytest.mark.on("slurm")
def test_a_result_that_a_cancellation_has_cut_short_is_not_kept(system):
    cluster, client = system.running(1)
    program = "[ -e began ] || { touch began; sleep 600; } && echo whole"
    future = client.submit(lambda: subprocess.run(program, shell=True, stdout=-1).stdout)
    wait_until(Path("began").exists)
    system.cell.cancel(*cluster.workers)
    assert future.result(90) == b"whole\n"


def test_a_task_that_signals_its_own_job_is_named(system, warned):
    _, client = system.running(1)
    future = client.submit(subprocess.call, "kill 0", shell=True)
    [warning] = wait_until(lambda: warned("start_new_session"), 90)
    assert future.key in warning
