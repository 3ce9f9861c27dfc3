"""What jobs cost, and the limits on that."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from cells import wait_until
from cells.base import SLOTS
from distributed import wait
from helpers import COMMAND, address_of, gated, names, run, states, stays

from dask_drmaa import BatchSystemError

MIB = 2**20
ITEMS = list(range(8))


def accounted(system, job_ids):
    """Core-seconds, by the batch system's own records."""
    if system.name == "slurm":
        rows = system.cell.run("squeue", "-hr", "-tall", "-o%i %C %M").splitlines()
        rows = [re.split("[ :]", row) for row in rows]
        return sum(int(n) * (60 * int(m) + int(s)) for id, n, m, s in rows if id in job_ids)
    path = system.cell.root / "default/common/accounting"

    def rows():
        found = [line.split(":") for line in path.read_text().splitlines() if line[0] != "#"]
        return [row for row in found if f"{row[5]}.{row[35]}" in job_ids]

    wait_until(lambda: path.exists() and len(rows()) == len(job_ids))
    return sum(float(row[13]) * int(row[34]) for row in rows())


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm")
def test_usage_agrees_with_the_accounting_and_stays_after_the_close(system):
    # The batch system grants more than the keywords say.
    native = "--cpus-per-task=4 --gres=gpu:2" if system.name == "slurm" else "-pe smp 4"
    cluster, client = system.running(2, cores=2, memory="8GiB", job_extra_directives=native)
    cluster.add_pool("unused")
    first, second = cluster.workers
    client.gather(client.map(lambda _: time.sleep(5), range(4)))
    cluster.stop_workers(first, sync=True)
    during = cluster.usage()
    assert (during.jobs, during.endings) == (2, {"stopped by us": 1})
    cluster.close()

    usage = cluster.usage()
    seconds = usage.core_hours * 3600
    assert seconds == pytest.approx(accounted(system, [first, second]), rel=0.1)
    assert usage.gpu_hours == usage.core_hours / 2 * (system.name == "slurm")
    assert usage.busy * seconds == pytest.approx(20, abs=1)
    assert (usage.endings, usage.memory) == ({"stopped by us": 2}, 8192 * MIB)
    assert 0 <= usage.mean_queue_wait <= usage.longest_queue_wait < 60
    assert (usage.pools["default"].core_hours, usage.pools["unused"].jobs) == (usage.core_hours, 0)
    assert repr(usage).endswith('Next time for the pool "default": memory="512MiB"')
    [saved] = Path().glob("dask-logs/*/usage.json")
    assert json.loads(saved.read_text()) == {"format": 1, **dict(usage)}


@pytest.mark.on("slurm")
def test_an_exclusive_job_costs_its_whole_node(system):
    cluster, client = system.running(1, job_extra_directives="--exclusive", nanny=False)
    job_ids = list(cluster.workers)
    client.submit(time.sleep, 3).result()
    cluster.close()
    seconds = cluster.usage().core_hours * 3600
    assert seconds == pytest.approx(accounted(system, job_ids), rel=0.1)
    assert seconds >= 3 * SLOTS


def test_the_peak_counts_subprocesses_whether_short_or_many(system):
    def hold(megabytes, seconds, count):
        code = f"import time; data = b'x' * {megabytes} * 2**20; time.sleep({seconds})"
        return [it.wait() for it in [subprocess.Popen([sys.executable, "-c", code]) for _ in count]]

    cluster, client = system.running(1, cores=4, memory="1GiB")
    client.submit(hold, 1, 0, "1").result()
    base = cluster.usage().peak_memory
    client.submit(hold, 300, 0, "1").result()
    assert cluster.usage().peak_memory == pytest.approx(base + 300 * MIB, abs=60 * MIB)
    client.submit(hold, 300, 4, "123").result()
    assert cluster.usage().peak_memory == pytest.approx(base + 900 * MIB, abs=90 * MIB)
    assert cluster.usage().advice == {"memory": "2GiB"}  # and three of the four cores were used


def test_a_worker_that_runs_out_of_memory_at_once_still_gives_a_peak_and_advice(system):
    cluster, client = system.running(1, memory="300MiB")
    cluster.scheduler.allowed_failures = 0
    assert "out of memory" in str(client.submit(lambda: (b"a" * 10**9, time.sleep(60))).exception())
    assert cluster.usage().peak_memory >= 300 * MIB
    assert cluster.usage().advice == {"memory": "1GiB"}


@pytest.mark.on("gridengine", "slurm+job")
def test_idle_jobs_are_given_back_and_each_use_brings_them_back(system, warned):
    cluster, client = system.running(2, max_idle="3s", nanny=False)
    task, _, finish = gated("gate")
    running = client.submit(task, 0)
    stays(lambda: len(system.queue()) == 2, 5)
    finish()
    wait_until(lambda: not system.queue())
    assert running.result() == 0
    for use in [
        lambda: client.submit(abs, -1).result(),
        lambda: client.gather(client.scatter(ITEMS)),
        lambda: client.wait_for_workers(2),
        lambda: client.gather(client.scatter(ITEMS, direct=True)),
        lambda: cluster.scale(2),
    ][:: 4 if system.detached else 1]:
        wait_until(lambda: not system.queue() and not cluster.workers)
        jobs = cluster.usage().jobs
        use()
        wait_until(lambda jobs=jobs: cluster.usage().jobs == jobs + 2)
    assert warned() == []


def test_an_idle_pool_keeps_its_actor_and_leaves_other_pools_asleep(system):
    class Counter:
        count = 3

    cluster = system.cluster(max_idle="2s", nanny=False)
    client, special = system.client(cluster), cluster.add_pool("special", resources={"A": 1})
    cluster.adapt(minimum=2)
    special.scale(1)
    cluster.wait_for_workers(3)
    actor = client.submit(Counter, actor=True, workers=[min(cluster.default_pool.workers)]).result()
    wait_until(lambda: len(system.queue()) == len(cluster.workers) == 1)
    assert "Idle until its next task" in cluster._repr_html_()
    assert (actor.count, client.submit(abs, -1).result()) == (3, 1)
    wait_until(lambda: len(cluster.default_pool.workers) == 2)
    assert not special.workers
    assert client.submit(abs, -2, resources={"A": 1}).result() == 2


def test_plain_work_starts_an_adapting_pools_job_and_leaves_a_special_pool_asleep(system):
    cluster = system.cluster(nanny=False)
    client = system.client(cluster)
    cluster.add_pool("special", resources={"A": 1}, max_idle="1s").scale(1)
    wait_until(lambda: cluster.usage().endings)
    cluster.adapt(maximum=1, idle_timeout="1s")
    assert client.scatter(7, direct=True, timeout=90).result() == 7
    assert client.submit(abs, -1).result() == 1
    assert [each.jobs for each in cluster.usage().pools.values()] == [1, 1]


def test_an_idle_job_whose_results_cannot_move_stays_whole_and_serves_the_next_task(system):
    # With a store, both jobs could try to leave and be taken back before any look at them.
    cluster, client = system.running(4, cores=2, processes=2, max_idle="2s", max_store=0)
    jobs = list(cluster.workers.values())
    assert list(client.run(time.sleep, 4).values()) == [None] * 4  # which no idleness cuts off
    cluster.scale(4)
    locks = [client.submit(threading.Lock, workers=f"{it.job_id}-0", pure=False) for it in jobs]
    wait_until(lambda: "draining" in states(cluster))
    stays(lambda: len(cluster.observed) == 4, 1)
    assert client.gather(client.map(lambda lock: lock.locked(), locks)) == [False, False]
    assert {job.state for job in jobs} <= {"running", "draining"}


def test_results_of_special_workers_stay_in_their_pool(system):
    cluster, client = system.running(1, max_idle="inf", nanny=False, max_store=0)
    special = cluster.add_pool("special", resources={"A": 1}, max_idle="2s")
    special.scale(2)
    cluster.wait_for_workers(3)
    results = [client.submit(bytes, 10**7 + n, workers=id) for n, id in enumerate(special.workers)]
    wait_until(lambda: len(special.workers) == 1)
    stays(lambda: len(special.workers) == 1, 1)
    holders = {each for found in client.who_has(results).values() for each in found}
    assert holders == {address_of(cluster, *special.workers)}


def test_queued_jobs_keep_their_place_however_long_nothing_runs(system):
    with system.cell.full():
        cluster = system.cluster(max_idle="1s", n_workers=2)
        queued = wait_until(system.queue)
        stays(lambda: system.queue() == queued and len(cluster.jobs) == 2, 4)


def test_an_idle_pool_is_renewed_only_for_results_that_cannot_be_stored(system, warned):
    cluster = system.cluster(walltime="60s", nanny=False)
    client = system.client(cluster)
    cluster.scale(1)
    cluster.add_pool("locks", resources={"A": 1}).scale(1)
    cluster.wait_for_workers(2, timeout=90)
    first = list(cluster.workers.values())
    data = client.scatter(ITEMS, workers=list(cluster.default_pool.workers))
    lock = client.submit(threading.Lock, resources={"A": 1})
    wait_until(lambda: warned("renewed only to hold results"), 90)
    wait_until(lambda: not cluster.default_pool.workers)
    jobs = {name: each.jobs for name, each in cluster.usage().pools.items()}
    assert jobs == {"default": 1, "locks": 2}
    del lock
    wait_until(lambda: all(job.state == "ended" for job in first))
    assert {job.reason for job in first} == {"walltime"}
    assert (client.gather(data), len(warned("renewed only to hold results"))) == (ITEMS, 1)
    assert client.submit(abs, -1).result() == 1
    wait_until(lambda: cluster.default_pool.workers)


def test_results_move_to_their_own_pool_although_another_is_emptier(system):
    cluster, client = system.running(2, memory="1GiB", nanny=False, max_store=0)
    leaving, staying = cluster.workers
    cluster.add_pool("empty", memory="4GiB", resources={"A": 1}).scale(1)
    cluster.wait_for_workers(3, timeout=90)
    data = client.scatter(ITEMS, workers=[leaving])
    cluster.stop_workers(leaving, sync=True)
    assert {each for found in client.who_has(data).values() for each in found} == {
        address_of(cluster, staying)
    }


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm+job")
def test_at_the_limit_jobs_end_and_tasks_fail_until_it_is_raised(system, warned):
    cluster, client = system.running(1, cores=8, max_core_hours=100)
    task, starts, finish = gated("gate")
    wait(finished := client.submit(abs, -5))
    futures = client.map(task, range(20))
    later = client.submit(sum, futures)
    wait_until(starts)
    limit = cluster.max_core_hours = cluster.usage().core_hours + 8 * 8 / 3600
    for blocked in [
        futures[0].result,
        later.result,
        lambda: client.submit(abs, -1).result(),
        lambda: wait_until(lambda: not cluster.observed) and client.scatter(1),
        lambda: client.scatter(1, direct=True),
        lambda: cluster.wait_for_workers(1),
        lambda: cluster.scale(2),
        cluster.start_workers,
    ]:
        with pytest.raises(BatchSystemError, match="used up its max_core_hours="):
            blocked()
    wait_until(lambda: not system.queue() and not cluster.workers)
    assert finished.result(10) == 5
    assert cluster.usage().core_hours < limit + 8 * 10 / 3600
    assert [len(warned(text)) for text in ("80% of its max_core_hours", "used up", "")] == [1, 1, 2]

    cluster.max_core_hours = None
    finish()
    later.retry()
    assert (later.result(), len(names(cluster))) == (190, 1)
    assert cluster.usage().repeated_tasks == len(starts()) - len(futures) == 8


@pytest.mark.on("local")
def test_the_command_prints_the_usage_at_the_end_and_stops_at_the_limit(system):
    process = system.spawn(COMMAND, "1")
    wait_until(lambda: "running" in process.stdout.readline())
    process.send_signal(signal.SIGINT)
    assert re.search(r"core-hours.*\ndefault .* 1 stopped by us", process.communicate()[0])
    done = run("1", "--max-core-hours", "0.001")
    assert (done.returncode, "core-hours" in done.stdout) == (1, True)
    assert done.stderr.endswith("dask-drmaa: The cluster has used up its max_core_hours=0.001.\n")


@pytest.mark.on("gridengine+process")
def test_a_detached_clusters_usage_is_in_its_status_and_outlasts_it(system):
    cluster, _ = system.running(1, name="night")
    assert run("scale", "night", "--max-core-hours", "7").returncode == 0
    assert re.search(r"core-hours.*\ndefault .* 1 live", run("status", "night").stdout)
    status = json.loads(run("status", "night", "--json").stdout)
    assert (status["usage"]["jobs"], status["max_core_hours"], cluster.max_core_hours) == (1, 7, 7)
    assert re.search(r"default .* 1 stopped by us", run("stop", "night").stdout)
    wait_until(lambda: cluster.status.name == "closed")
    assert cluster.usage().endings == {"stopped by us": 1}
