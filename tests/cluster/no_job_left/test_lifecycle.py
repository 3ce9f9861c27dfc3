"""Starts and closes that race, are cancelled, or come from the wrong place."""

import asyncio
import contextlib
import logging
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cells import wait_until
from helpers import keepers

import dask_drmaa
from dask_drmaa import DRMAACluster

pytestmark = [pytest.mark.core, pytest.mark.on("gridengine", "slurm")]

HOLD = {"jobSubmissionState": "drmaa_hold"}


def assert_nothing_is_left(system, cluster):
    assert cluster.status.name == "closed"
    assert (system.queue(), keepers(), cluster.workers) == ({}, [], {})
    assert not [*Path().glob("dask-logs/*/private"), *Path().glob("*.json")]
    assert not any(handler.filters for handler in logging.getLogger("distributed").handlers)


@pytest.mark.parametrize("delay", [0, 0.002, 0.01, 0.05])
def test_calls_that_race_close_say_so_and_leave_no_job(system, delay):
    cluster = system.cluster(template=HOLD)

    def repeat(call, *arguments):
        with pytest.raises(RuntimeError, match="The cluster is closed"):
            while True:
                call(*arguments)

    calls = [[cluster.start_workers]] * 3 + [[cluster.scale_up, 2], [cluster.wait_for_workers, 1]]
    with ThreadPoolExecutor(len(calls) + 1) as threads:
        running = [threads.submit(repeat, *call) for call in calls]
        wait_until(lambda: cluster.workers)
        cluster.sync(asyncio.sleep, delay)
        running.append(threads.submit(cluster.close))
        cluster.close()
        assert [each.result(60) for each in running] == [None] * 6
    assert_nothing_is_left(system, cluster)


@pytest.mark.parametrize("turns", [0, 1, 5])
def test_start_workers_gathered_with_close_says_so_and_leaves_no_job(system, turns):
    async def main():
        cluster = await DRMAACluster(HOLD, asynchronous=True)
        starting = asyncio.ensure_future(cluster.start_workers(2))
        for _ in range(turns):
            await asyncio.sleep(0)
        await cluster.close()
        with pytest.raises(RuntimeError, match="The cluster is closed"):
            await starting
        assert_nothing_is_left(system, cluster)

    asyncio.run(main())


@pytest.mark.on("gridengine")
def test_a_forked_child_gets_an_error_at_once_and_harms_nothing(system):
    driver = system.driver(
        f"""
        import os, distributed, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of fork() in a process with threads
        cluster = DRMAACluster({HOLD})
        pool = cluster.add_pool("other")
        [job_id] = cluster.start_workers()
        cluster.adapt(minimum=1)
        calls = [
            lambda: cluster.scale(0), cluster.close, lambda: cluster.wait_for_workers(1, timeout=2),
            cluster.start_workers, lambda: cluster.stop_workers(job_id), cluster.adapt,
            lambda: cluster.scale_down(job_id), lambda: cluster.add_pool("more"), cluster.get_logs,
            lambda: pool.scale(1), lambda: distributed.Client(cluster),
        ]
        if not os.fork():
            for call in calls:
                try:
                    call()
                except RuntimeError as error:
                    print("forked" in str(error))
            os._exit(0)
        os.wait()
        print(list(cluster.workers) == [job_id], bool(cluster.start_workers()))
        """
    )
    output, errors = driver.communicate(timeout=120)
    assert (output.split(), errors) == (["True"] * 13, "")


@pytest.mark.parametrize("way", ["plain call", "await", "nothing"])
def test_an_asynchronous_cluster_is_cleaned_up_when_its_loop_has_ended(system, way):
    async def start():
        cluster = await DRMAACluster(HOLD, asynchronous=True, connection_file="key.json")
        await cluster.start_workers(2)
        return cluster, cluster.scheduler.port

    async def close():
        await cluster.close()

    cluster, port = asyncio.run(start())
    {"plain call": cluster.close, "await": lambda: asyncio.run(close())}.get(way, list)()
    wait_until(lambda: not system.queue())
    assert_nothing_is_left(system, cluster)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    with pytest.raises(RuntimeError, match="The cluster is closed"):
        cluster.scale(1)


@pytest.mark.parametrize("closed", [False, True], ids=["stopped", "closed"])
def test_close_needs_no_running_loop(system, closed):
    driver = system.driver(
        f"""
        import asyncio
        async def start():
            cluster = await DRMAACluster({HOLD}, asynchronous=True)
            await cluster.start_workers(2)
            return cluster
        loop = asyncio.new_event_loop()
        cluster = loop.run_until_complete(start())
        if {closed}:
            loop.close()
        cluster.close()
        print(cluster.status.name); time.sleep(600)
        """
    )
    assert driver.stdout.readline() == "closed\n", driver.stderr.read()
    wait_until(lambda: not system.queue())
    assert not keepers(driver)


@pytest.mark.on("gridengine")
@pytest.mark.parametrize("loop_goes_on", [False, True])
def test_a_start_that_is_cancelled_twice_leaves_nothing(system, loop_goes_on):
    async def main(turns):
        """Cancel after that many turns of the loop, counted from when the session is open."""
        cluster = DRMAACluster(HOLD, asynchronous=True, n_workers=2, connection_file="key.json")
        task = asyncio.ensure_future(cluster)
        while turns and "outputPath" not in cluster.template:
            await asyncio.sleep(0)
        for _ in range(turns + 1):
            await asyncio.sleep(0)
        started = task.done()
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0)
        with contextlib.suppress(asyncio.CancelledError):
            await task
        # A start may finish despite its cancellation, and is then running for a moment.
        ends = ("closed",) if cluster._close_requested.is_set() else ("closed", "running")
        while loop_goes_on and cluster.status.name not in ends:
            await asyncio.sleep(0.01)
        return cluster, started

    for turns in (0, *(3**power for power in range(20))):
        cluster, started = asyncio.run(main(turns))
        wait_until(lambda: not system.queue())
        assert_nothing_is_left(system, cluster)
        if started:
            break
    assert turns > 1


@pytest.mark.on("local")
@pytest.mark.parametrize("at_once", [False, True])
def test_of_two_clusters_with_one_connection_file_the_second_is_refused(system, at_once):
    async def start(cluster):
        try:
            return await cluster
        except ValueError as error:
            return error

    async def main():
        both = [DRMAACluster(asynchronous=True, connection_file="key.json") for _ in range(2)]
        starts = map(start, both)
        found = await asyncio.gather(*starts) if at_once else [await each for each in starts]
        [owner] = [each for each in found if isinstance(each, DRMAACluster)]
        [refusal] = [each for each in found if each is not owner]
        assert "key.json exists" in str(refusal)
        async with dask_drmaa.connect("key.json", asynchronous=True) as client:
            assert client.scheduler.address == owner.scheduler_address
        await owner.close()
        assert [path.name for path in Path().rglob("*")] == [".cache", "dask-drmaa", "keys"]

    asyncio.run(main())


@pytest.mark.on("local")
def test_a_connection_file_that_another_cluster_has_since_written_is_spared(system):
    first = system.cluster(connection_file="key.json")
    Path("key.json").unlink()
    second = system.cluster(connection_file="key.json")
    first.close()
    assert second.scheduler_address.replace("drmaa", "tls") in Path("key.json").read_text()


@pytest.mark.on("gridengine")
def test_an_asynchronous_cluster_takes_orders_before_it_starts(system):
    async def main():
        cluster = DRMAACluster(HOLD, asynchronous=True)
        cluster.scale(1)
        cluster.add_pool("other").scale(2)
        assert "0 queued" in repr(cluster)
        async with cluster:
            while len(cluster.workers) < 3:
                await asyncio.sleep(0.05)
            assert set(system.queue()) == set(cluster.workers)

    asyncio.run(main())


def test_a_jobs_life_is_told_by_events_of_plain_data(system):
    cluster, events = system.cluster(), []
    cluster.controller.subscribe(lambda event: events.append(pickle.dumps(event)))
    [job_id] = cluster.start_workers(job_script_prologue="sleep 8")
    cluster.wait_for_workers(1, timeout=90)
    snapshot = cluster.controller.snapshot()
    assert pickle.loads(pickle.dumps(snapshot)) == snapshot
    cluster.stop_workers(job_id, sync=True)

    told = [event for event in map(pickle.loads, events) if event.change != "updated"]
    assert [(event.change, *event.job_ids, event.status.state) for event in told] == [
        ("submitted", job_id, "queued"),
        ("started", job_id, "starting"),
        ("connected", job_id, "running"),
        ("leaving", job_id, "draining"),
        ("ended", job_id, "ended"),
    ]
