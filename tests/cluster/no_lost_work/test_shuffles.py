"""A peer-to-peer shuffle starts again only when one of its workers goes, and then ends or fails."""

import signal
import time

import dask
import dask.array
import pytest
from cells import wait_until
from distributed import wait
from helpers import address_of, gated, job_processes, names, stays

from dask_drmaa import BatchSystemError

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def small_chunks_stay_apart():
    with dask.config.set({"array.chunk-size": "64B", "distributed.scheduler.validate": True}):
        yield


def rechunked(task=None, gate_output=False):
    """A rechunk that calls ``task`` for its last input, or for each of its outputs."""

    def load(block, block_id):
        return block * task(1) if task and (gate_output or block_id == (0, 0)) else block

    def gate(array):
        return array.map_blocks(load, meta=dask.array.ones((1, 1)))

    ones = dask.array.ones((8, 8), chunks=(1, 8))
    if gate_output:
        return gate(ones.rechunk((8, 1), method="p2p"))
    return gate(ones).rechunk((8, 1), method="p2p")


def run_of(cluster):
    """Wait for a shuffle to be under way, and return it."""
    active = cluster.scheduler.extensions["shuffle"].active_shuffles
    return wait_until(lambda: next(iter(active.copy().values()), None))


def test_a_leaving_worker_stays_until_its_shuffle_is_done(system):
    cluster, client = system.running(2, cores=2)
    task, starts, finish = gated("gate")
    future = client.compute(rechunked(task).sum())
    wait_until(starts), run_of(cluster)
    cluster.scale(1)
    stays(lambda: len(cluster.scheduler.running) == 2, 2)
    finish()
    assert (future.result(60), starts()) == (64, [1])
    wait_until(lambda: len(system.queue()) == 1)


def test_a_shuffle_that_begins_during_a_drain_does_not_use_the_leaving_job(system, warned):
    cluster, client = system.running(2, cores=2)
    leaving, staying = cluster.workers
    hold, is_holding, let_go = gated("hold")
    holding = client.submit(hold, 0, workers=[leaving])
    wait_until(is_holding)
    cluster.stop_workers(leaving)
    wait_until(lambda: len(cluster.scheduler.running) == 1)

    task, starts, finish = gated("gate")
    future = client.compute(rechunked(task).sum())
    run = run_of(cluster)
    assert run.participating_workers == {address_of(cluster, staying)}
    let_go()
    wait_until(lambda: names(cluster) == {staying})
    assert run_of(cluster) is run
    finish()
    assert (future.result(60), holding.result(60), starts(), warned()) == (64, 0, [1], [])


def test_a_shuffle_that_was_interrupted_once_is_not_redone_when_other_jobs_go(system, warned):
    cluster, client = system.running(2, cores=2)
    task, starts, finish = gated("gate")
    array = rechunked(task).persist()
    wait_until(starts), run_of(cluster)
    first = next(iter(cluster.workers.values()))
    job_processes(client, *first.status.addresses)[0].send_signal(signal.SIGUSR1)
    wait_until(lambda: first.state == "ended")
    finish()
    wait(array, 60)
    assert len(warned(f"job {first.job_id} has interrupted a shuffle. It starts again")) == 1

    runs = starts()
    for job_id in list(cluster.workers):
        cluster.stop_workers(job_id, sync=True)
    cluster.scale(1)
    assert (array.sum().compute(), starts()) == (64, runs)


def test_a_costly_transfer_is_run_again_for_a_restarted_shuffle(system):
    """Its result is only a receipt from workers that have gone, so the store must not serve it."""
    task, starts, finish = gated("gate")

    def load(block, block_id):
        time.sleep(1.1 if block_id == (1, 0) else 0)
        return block * task(1) if block_id == (0, 0) else block

    cluster, client = system.running(1, cores=2)
    rows = dask.array.ones((2, 8), chunks=(1, 8)).map_blocks(load, meta=dask.array.ones((1, 1)))
    future = client.compute(rows.rechunk((2, 4), method="p2p").sum())
    wait_until(starts), run_of(cluster)
    wait_until(lambda: [len(keys) for keys in client.processing().values()] == [1])
    job_processes(client, *client.nthreads())[0].kill()
    wait_until(lambda: len(starts()) == 2)
    finish()
    assert future.result(60) == 16


def test_a_fused_transfer_that_had_just_ended_does_not_spoil_a_restarted_shuffle(system, caplog):
    task, starts, finish = gated("gate")
    cluster, client = system.running(2, cores=2)
    future = client.compute(rechunked(task).sum())
    wait_until(starts), run_of(cluster)
    tasks = cluster.scheduler.tasks
    wait_until(lambda: sum(it.state == "processing" for it in list(tasks.values())) == 1)
    [fused] = [it for it in list(tasks.values()) if it.state == "processing"]
    [alias], [other] = fused.dependents, set(client.nthreads()) - {fused.processing_on.address}

    alias.worker_restrictions = {"nowhere"}
    finish()
    wait_until(lambda: alias.state == "no-worker")
    alias.worker_restrictions = None
    job_processes(client, other)[0].kill()
    assert (future.result(60), starts()) == (64, [1, 1])
    assert caplog.text.count("restarted due to") == 1


def test_a_shuffle_that_keeps_losing_workers_fails_without_advice_on_walltime(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.interruptions.SHUFFLE_TRIES", 2)
    monkeypatch.setattr("dask_drmaa.control.interruptions.TOGETHER_SECONDS", 0)
    cluster, client = system.running(1, cores=2)
    task, _, _ = gated("gate")
    future = client.compute(rechunked(task).sum())
    for _ in range(2):
        run = run_of(cluster)
        client.restart_workers(list(cluster.scheduler.workers))
        wait_until(lambda run=run: run.archived)
    with pytest.raises(BatchSystemError, match=r"a shuffle\. That makes 2 times") as raised:
        future.result(60)
    assert "walltime" not in str(raised.value)
    assert client.submit(abs, -1).result(60) == 1


def test_a_shuffle_can_also_fail_while_its_outputs_are_read(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.interruptions.TRIES", 1)
    _, client = system.running(1, walltime="30s")
    task, starts, _ = gated("gate")
    future = client.compute(rechunked(task, gate_output=True).sum())
    wait_until(starts)
    with pytest.raises(BatchSystemError, match=r"interrupted a shuffle.*Raise walltime="):
        future.result(90)
    assert client.submit(abs, -1).result(60) == 1
