"""Warnings reach whoever waits, and a normal hand-over is quiet."""

import asyncio
import os

import distributed
import nbclient
import nbformat
import pytest
from cells import wait_until
from distributed import Client, LocalCluster
from distributed.versions import get_versions
from helpers import ON_LOOPBACK, stays

from dask_drmaa import SubmissionError, connect

ATTACHED = """
    import distributed
    client = {}
    future = client.submit(abs, -1, pure=False)
    print(future.result())
"""


@pytest.mark.core
def test_each_attached_script_gets_a_warning_once_with_advice_for_it(system, warned):
    cluster = system.cluster(connection_file="key.json")
    system.client(cluster)
    scripts = []
    # The second comes after the warning.
    for client in ("connect('key.json')", f"distributed.Client({cluster.scheduler_address!r})"):
        scripts.append(system.driver(ATTACHED.format(client)))
        assert "no job that could run them has been asked for" in scripts[-1].stderr.readline()
        advice = scripts[-1].stderr.readline()
        assert f"runs in process {os.getpid()}" in advice
        assert "Call scale(n)" in advice
    stays(lambda: len(warned("Call scale(n)")) == 1, 2)
    cluster.scale(1)
    for each in scripts:
        assert (each.stdout.read(), each.stderr.read()) == ("1\n", "")


@pytest.mark.core
@pytest.mark.on("local")
def test_a_closed_client_leaves_no_timer_to_go_off_as_its_loop_stops(system):
    system.cluster(connection_file="key.json")
    with connect("key.json") as client:
        sender = client.scheduler_comm
    assert sender.stopped.is_set()


@pytest.mark.on("local")
def test_a_client_gets_no_warning_until_it_has_connected(system, warned):
    """Dask's client fails if another message comes in one batch with the scheduler's greeting."""
    cluster = system.cluster(n_workers=1, job_script_prologue=["false"])
    wait_until(lambda: warned("no more will be submitted"))

    async def main():
        comm = await distributed.comm.connect(cluster.scheduler_address)
        await comm.write({"op": "register-client", "client": "slow", "versions": get_versions()})
        assert [message["op"] for message in await comm.read()] == ["stream-start"]
        await asyncio.sleep(1.5)
        assert cluster.scheduler.client_comms["slow"].message_count == 1
        await comm.write({"op": "subscribe-topic", "topic": "warn", "client": "slow"})
        while "event" not in [message["op"] for message in await comm.read()]:
            pass
        comm.abort()

    asyncio.run(main())


def test_a_plain_client_that_comes_late_hears_of_a_pause(system, warned, recwarn):
    cluster = system.cluster(n_workers=1, security=False, job_script_prologue=["false"])
    system.client(cluster)
    wait_until(lambda: warned("no more will be submitted"))
    script = system.driver(
        f"import distributed; distributed.Client({cluster.scheduler_address!r}).wait_for_workers(1)"
    )
    # A client that is quick also gets the warning about the last job.
    assert any("no more will be submitted" in line for line in script.stderr)
    assert not [each for each in recwarn if "submitted" in str(each.message)]


@pytest.mark.core
def test_a_client_that_has_only_the_address_does_not_wait_for_refused_jobs(system):
    cluster = system.cluster(queue="nowhere", connection_file="key.json")
    with Client(cluster.scheduler_address) as client:
        with pytest.raises(Exception, match="Only 0/1 workers arrived after 1"):
            client.wait_for_workers(1, timeout=1)
        cluster.scale(1)
        with pytest.raises(SubmissionError, match="nowhere"):
            client.wait_for_workers(1, timeout=60)
    script = system.driver("connect('key.json').wait_for_workers(1, timeout=60)")
    assert "SubmissionError: The batch system refused" in script.stderr.read()

    other = LocalCluster(n_workers=0, dashboard_address="127.0.0.1:0", host=ON_LOOPBACK["host"])
    with other, Client(other.scheduler_address) as client, pytest.raises(Exception, match="0/1"):
        client.wait_for_workers(1, timeout=1)


@pytest.mark.parametrize("client", ["cluster.get_client()", "connect('key.json')"])
def test_in_a_notebook_a_warning_is_under_the_cell_that_waits(system, client):
    own = "cluster = DRMAACluster()\n" if "cluster" in client else ""
    if not own:
        system.cluster(connection_file="key.json")
    cells = [
        f"from dask_drmaa import *\n{own}client = {client}",
        "import distributed, time; future = client.submit(abs, -1)\ntime.sleep(8)",
        "client.close()",
    ]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(book)
    told = [any("Tasks are waiting" in it.get("text", "") for it in c.outputs) for c in book.cells]
    assert told == [False, True, False]


@pytest.mark.core
def test_a_worker_that_goes_at_the_wrong_moment_raises_nothing(system):
    cluster, client = system.running(2)
    scheduler, leaving = cluster.scheduler, next(iter(cluster.scheduler.workers))
    data = client.scatter(1, broadcast=True)
    # As a worker does that has begun to close, while the scheduler still lists it.
    client.run(lambda dask_worker: dask_worker.handlers.update(get_logs=None), workers=[leaving])
    assert set(scheduler.workers) - set(cluster.get_logs()) == {leaving}

    client.retire_workers([leaving])
    request = {"keys": [data.key], "worker": leaving, "stimulus_id": "late"}
    assert scheduler.stream_handlers["request-refresh-who-has"](**request) is None


@pytest.mark.on("gridengine", "slurm")
def test_tasks_that_wait_with_no_job_bring_a_warning_on_each_occasion(system, warned):
    cluster = system.cluster()
    client = system.client(cluster)
    for occasion in (1, 2):
        future = client.submit(abs, -occasion)
        wait_until(lambda count=occasion: len(warned("no job that could run them")) == count)
        stays(lambda count=occasion: len(warned("no job that could run them")) == count, 2)
        cluster.scale(1)
        assert future.result(90) == occasion
        del future
        cluster.scale(0)
        wait_until(lambda: not cluster.workers)
