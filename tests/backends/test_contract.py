"""What holds on every backend, and through the handle of a detached cluster."""

import asyncio
import os
import sys
from pathlib import Path

import distributed
import psutil
import pytest
from cells import wait_until
from distributed import Client
from helpers import address_of, arrays, is_alive, keeper_of, names, service_of, states

pytestmark = [pytest.mark.on("all", "toy", "detached"), pytest.mark.core]

AWKWARD = "a b'c\"d$HOME `id` $(id);&|*?[x]\\n=:,%A#é\n\tend "


def test_workers_are_named_after_the_jobs_that_the_batch_system_shows(system):
    cluster, client = system.running(2)
    assert client.submit(sum, [1, 2, 3]).result() == 6
    assert names(cluster) == set(cluster.workers) == set(system.queue())
    assert len(cluster.workers) == 2
    assert states(cluster) == ["running", "running"]
    if system.name != "local":
        assert len(arrays(cluster.workers)) == 1 + (system.name == "pbs-drmaa")  # it has none
        assert f"dask-{cluster.name}" in system.cell.describe(min(cluster.workers))

    client.run(lambda dask_worker: print("out of", dask_worker.name))
    for job_id, job in cluster.workers.items():
        [directory] = Path("dask-logs").absolute().glob(f"{cluster.name}*")
        assert job.stdout == str(directory / f"worker.{job_id}.out")
        assert job.stderr == str(directory / f"worker.{job_id}.err")
        wait_until(lambda job=job: Path(job.stdout).read_text() == f"out of {job.job_id}\n")
        assert f"Starting worker {job_id}\n" in Path(job.stderr).read_text()


def test_scale_down_takes_names_and_addresses_and_spares_siblings(system):
    cluster, client = system.running(3)
    first, second, third = sorted(cluster.workers)
    data = client.scatter(list(range(9)))

    assert cluster.scale_down([first, first, address_of(cluster, second), "0.0"]) is None
    wait_until(lambda: set(cluster.workers) == {third})
    cluster.scale_down([first])

    wait_until(lambda: set(system.queue()) == {third})
    assert names(cluster) == {third}
    assert client.gather(data) == list(range(9))
    for job in (cluster.jobs[first], cluster.jobs[second]):
        assert (job.state, job.reason, job.exit_status) == ("ended", "stopped by us", 0)
    assert f"Starting worker {first}" in cluster.get_logs()[first]


def test_overrides_reach_only_their_own_call(system):
    cluster = system.cluster(env={"COLOUR": "plain"}, template={"args": ["--resources", "A=1"]})
    stored = repr(cluster.template)
    [red] = cluster.start_workers(1, env={"COLOUR": "red"}, args=["--memory-limit", "777MB"])
    [plain] = cluster.start_workers()
    assert repr(cluster.template) == stored
    cluster.template["jobEnvironment"]["COLOUR"] = "blue"
    [blue] = cluster.start_workers()

    cluster.wait_for_workers(3, timeout=90)
    seen = system.client(cluster).run(
        lambda dask_worker: (
            dask_worker.name,
            os.environ["COLOUR"],
            dask_worker.memory_manager.memory_limit == 777_000_000,
            dask_worker.state.total_resources,
        )
    )
    assert {name: rest for name, *rest in seen.values()} == {
        red: ["red", True, {"A": 1}],
        plain: ["plain", False, {"A": 1}],
        blue: ["blue", False, {"A": 1}],
    }

    cluster.stop_workers(red, sync=True)
    assert set(cluster.workers) == {plain, blue}
    cluster.stop_workers(cluster.workers, sync=True)
    assert not cluster.workers
    wait_until(lambda: not system.queue())


def test_a_job_of_several_processes_lives_and_leaves_whole(system):
    cluster, client = system.running(3, cores=2, processes=2, memory="2GiB")
    cluster.wait_for_workers(4, timeout=90)
    assert names(cluster) == {f"{job}-{index}" for job in system.queue() for index in (0, 1)}
    assert [w["memory_limit"] for w in cluster.scheduler_info["workers"].values()] == [2**30] * 4
    slow_import = client.run(lambda: "pandas" in sys.modules, nanny=True)
    assert list(slow_import.values()) == [False] * 4

    leaving, staying = cluster.workers
    cluster.scale_down(f"{leaving}-1")
    wait_until(lambda: set(system.queue()) == set(cluster.workers) == {staying})
    assert set(client.nthreads().values()) == {1}


def test_a_job_ends_with_its_retired_worker_and_is_not_replaced(system):
    cluster, client = system.running(1)
    [job] = cluster.workers.values()
    client.retire_workers([address_of(cluster, job.job_id)])
    wait_until(lambda: job.state == "ended")
    assert job.exit_status == 0
    assert not cluster.workers
    assert not cluster.plan


def test_text_reaches_the_worker_byte_for_byte(system, tmp_path):
    place = tmp_path / AWKWARD.replace("$HOME", "$NOT_SET_ANYWHERE")
    place.mkdir()
    preload = tmp_path / "noting.py"
    preload.write_text(
        "import click\n"
        "@click.command()\n"
        "@click.option('--note')\n"
        "def dask_setup(worker, note): worker.note = note\n"
    )
    value = AWKWARD + os.fsdecode(b"\xff")
    cluster, client = system.running(
        1,
        env={"VALUE": value, "EMPTY": ""},
        log_directory=place,
        local_directory=place,
        worker_extra_args=["--preload", preload, "--note", AWKWARD],
        template={"workingDirectory": place},
    )
    [seen] = client.run(
        lambda dask_worker: (
            os.environb[b"VALUE"],
            os.environ["EMPTY"],
            os.getcwd(),
            dask_worker.note,
            Path(dask_worker.local_directory).is_relative_to(place),
        )
    ).values()
    assert seen == (os.fsencode(value), "", str(place), AWKWARD, True)
    [job] = cluster.workers.values()
    assert Path(job.stderr).is_relative_to(place)
    assert "Starting worker" in Path(job.stderr).read_text()


def test_close_leaves_nothing_and_touches_no_other_cluster(system):
    one, client = system.running(1, job_name="same")
    keeper = keeper_of(service_of(one.name) if system.detached else None)
    script = Path(one.script)
    [(pid, scratch)] = client.run(
        lambda dask_worker: (os.getpid(), dask_worker.local_directory)
    ).values()
    worker = psutil.Process(pid)
    processes = [keeper, worker, worker.parent(), worker.parent().parent()]
    other, other_client = system.running(1, job_name="same")
    assert script.exists()
    one.scale(3)
    wait_until(lambda: len(one.workers) == 3)

    end = one.shutdown if system.detached else one.close
    end()
    assert set(system.queue()) == set(other.workers)
    assert not script.parent.exists()
    assert not Path(scratch).parent.parent.exists()
    assert not any(map(is_alive, processes))
    assert other_client.submit(abs, -1).result() == 1
    end()
    with pytest.raises(RuntimeError, match=r"closed|shut down"):
        one.scale(1)


@pytest.mark.on("all", "toy")
@pytest.mark.parametrize("asynchronous", [False, True])
def test_interpreter_exit_cleans_up_and_prints_nothing(system, asynchronous):
    driver = system.driver(
        """
        import asyncio
        async def main():
            cluster = await DRMAACluster(asynchronous=True)
            await cluster.start_workers(2)
        asyncio.run(main())
        """
        if asynchronous
        else """
        cluster = DRMAACluster(n_workers=1)
        data = cluster.get_client().submit(abs, -1)
        assert data.result() == 1
        cluster.start_workers(1)
        """
    )
    assert driver.communicate(timeout=120) == ("", "")
    assert driver.returncode == 0
    assert not list(Path().glob("dask-logs/*/private"))
    if not asynchronous:
        assert not system.queue()


def test_asynchronous_use(system):
    async def main():
        async with (
            system.unopened(asynchronous=True) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            first, second = await asyncio.gather(cluster.start_workers(), cluster.start_workers())
            await client.wait_for_workers(2)
            assert names(cluster) == {*first, *second}
            await cluster.stop_workers(first, sync=True)
            await cluster.scale(1)
            assert cluster.scale_up(1) is None
            assert await client.submit(abs, -2) == 2
            assert list(cluster.workers) == second
            assert "Scheduler" in await cluster.get_logs()
            if system.detached:
                await client.shutdown()

    asyncio.run(main())
    assert not system.queue()


def test_dasks_own_adaptive_grows_shrinks_and_keeps_data(system):
    cluster = system.cluster()
    client = system.client(cluster)
    adaptive = distributed.Adaptive(cluster, minimum=2, maximum=2, interval="100ms")
    cluster.wait_for_workers(2, timeout=90)
    data = client.scatter(list(range(4)))

    adaptive.minimum = adaptive.maximum = 0
    if system.name == "htcondor":  # it has no store, so the jobs stay for their data
        wait_until(lambda: sum(entry["status"] == "down" for _, entry in list(adaptive.log)) >= 3)
    else:
        wait_until(lambda: not cluster.workers)
    assert client.gather(data) == list(range(4))
    client.cancel(data)
    wait_until(lambda: not cluster.workers and not system.queue())
    assert {job.exit_status for job in cluster.jobs.values()} == {0}
    assert len(cluster.jobs) == 2


def test_a_wrapper_that_clears_the_environment_loses_nothing(system):
    cluster, client = system.running(1, python=f"env -i {sys.executable}", env={"KEPT": "yes"})
    assert names(cluster) == set(system.queue())
    assert client.submit(lambda: (os.getenv("KEPT"), os.getenv("OMP_NUM_THREADS"))).result() == (
        "yes",
        "1",
    )


def test_a_users_own_script_gets_the_address_and_connects_with_tls(system, tmp_path):
    script = tmp_path / "mine.sh"
    script.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\nexec dask-worker "$@"\n')
    cluster, client = system.running(1, script=script, template={"args": ["--nthreads", "3"]})
    assert (tmp_path / "arguments").read_text() == f"{cluster.scheduler_address} --nthreads 3\n"
    assert cluster.scheduler_address.startswith("drmaa://")
    assert list(client.nthreads().values()) == [3]
    assert states(cluster) == ["running"]
    cluster.stop_workers(cluster.workers, sync=True)
    assert [job.exit_status for job in cluster.jobs.values()] == [0]
