"""When a worker dies, only the task that has killed it fails."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

import dask
import distributed
import pytest
from cells import wait_until
from distributed import KilledWorker
from helpers import counted, gated, job_processes, stopped


def sweep(client, count, bad):
    """Submit tasks of which ``bad`` crashes, and return them with a count of their starts."""
    log = Path("starts").absolute()

    def simulate(number):
        with open(log, "a") as starts:
            starts.write(f"{number}\n")
        time.sleep(0.2 if number == bad else 0.5)
        return os.abort() if number == bad else number

    futures = client.map(simulate, range(count))
    distributed.wait(futures, 120)
    return futures, Counter(map(int, log.read_text().split()))


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm")
@pytest.mark.parametrize(("cores", "crashes"), [(1, 2), (3, 3)])
def test_only_the_guilty_task_fails_at_its_second_crash_alone(system, cores, crashes):
    cluster, client = system.running(1, cores=cores)
    futures, starts = sweep(client, 8, bad=1)
    with pytest.raises(KilledWorker, match=f"{crashes} workers died .*\n.*SIGABRT"):
        futures.pop(1).result()
    assert client.gather(futures) == [0, *range(2, 8)]
    assert (starts[1], len(cluster.jobs)) == (crashes, 1)


@pytest.mark.parametrize("nanny", [True, False])
def test_neighbours_survive_even_if_no_failure_is_allowed(system, nanny):
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        cluster, client = system.running(1, cores=2, nanny=nanny)
    futures, _ = sweep(client, 4, bad=0)
    assert [future.status for future in futures] == ["error", *["finished"] * 3]
    cluster.wait_for_workers(1, timeout=90)


def test_a_task_that_dies_in_different_ways_or_has_retries_gets_more_tries(system):
    _, client = system.running(1)

    def die(directory, signals):
        Path(directory).mkdir(exist_ok=True)
        tries = len(os.listdir(directory))
        Path(directory, str(tries)).touch()
        return os.kill(os.getpid(), signals[tries]) if tries < len(signals) else tries

    assert client.submit(die, "a", [signal.SIGSEGV, signal.SIGKILL]).result(90) == 2
    assert client.submit(die, "b", [signal.SIGSEGV] * 2, retries=1).result(90) == 2


def test_a_task_whose_import_crashes_is_found(system, own_module):
    model = own_module("import os\nif 'DRMAA_JOB_ID' in os.environ: os.abort()\ndef f(): pass")
    _, client = system.running(1, cores=2)
    good, bad = client.map(time.sleep, [1, 0.5, 0.2]), client.submit(model.f)
    with pytest.raises(KilledWorker, match="SIGABRT"):
        bad.result(90)
    assert client.gather(good) == [None] * 3


def test_jobs_that_are_killed_from_outside_are_not_the_tasks_fault(system):
    cluster, client = system.running(1)
    task, starts, finish = gated("gate")
    future = client.submit(task, 1)
    for count in (1, 2):
        wait_until(lambda count=count: len(starts()) == count, 90)
        with stopped(processes := job_processes(client, *cluster.scheduler.workers)):
            for process in processes:
                process.kill()
    finish()
    assert future.result(90) == 1


def test_a_task_that_waits_for_its_own_tasks_can_run_alone(system):
    _, client = system.running(1, cores=2)
    once = Path("once").absolute()

    def parent():
        if not once.exists():
            once.touch()
            os.abort()
        with distributed.worker_client() as inner:
            return inner.submit(abs, -1).result()

    assert client.submit(parent).result(90) == 1


def test_a_suspects_second_crash_costs_no_result_however_cheap(system):
    _, client = system.running(1)
    run_counted, runs = counted(".")
    quick = [client.submit(run_counted, number, abs, -1) for number in range(10)]
    distributed.wait([*quick, client.submit(lambda *_: os.abort(), quick)], 90)
    assert client.gather(quick) == [1] * 10
    assert max(runs().values()) <= 2


def test_scatter_tries_again_if_its_worker_dies_before_the_data_is_stored(system, own_module):
    model = own_module(
        """
        import os
        class Data:
            def __reduce__(self):
                if "DRMAA_JOB_ID" in os.environ and not os.path.exists("once"):
                    os.mkdir("once")
                    os._exit(1)
                return Data, ()
        """
    )
    _, client = system.running(1)
    data = client.scatter(model.Data(), hash=False)
    assert isinstance(data.result(60), model.Data)
    assert Path("once").exists()
