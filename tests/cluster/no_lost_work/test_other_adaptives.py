"""Dask's own Adaptive and its subclasses drive a cluster, and are never taken for the user."""

import asyncio
import weakref

import dask
import distributed
import pytest
from cells import wait_until
from helpers import stays

import dask_drmaa
from dask_drmaa import DRMAACluster, WorkerStartError

pytestmark = [pytest.mark.core, pytest.mark.on("local")]


class Blunt(distributed.Adaptive):
    """Has an adapt() of its own, which asks for its minimum again and again."""

    rounds = 0

    async def adapt(self):
        self.rounds += 1
        self.cluster.scale(self.minimum)


class Choosy(distributed.Adaptive):
    """Has Dask's adapt(), but never asks the scheduler for anything."""

    async def target(self):
        return 0

    async def workers_to_close(self, target):
        return list(self.observed)[target:]

    async def scale_down(self, workers):
        self.cluster.scale_down(workers)


@pytest.fixture
def no_store(system, monkeypatch):
    """Only without a store does it matter who shrinks a cluster: a user's call may lose data."""
    monkeypatch.setattr("dask_drmaa.control.drain.PATIENCE_SECONDS", 3)
    with dask.config.set({"drmaa.max-store": 0}):
        yield


def start(cluster, way, kind, **keywords):
    keywords["interval"] = "100ms"
    return cluster.adapt(kind, **keywords) if way == "adapt()" else kind(cluster, **keywords)


def pass_rounds(adaptive, count):
    goal = adaptive.rounds + count
    wait_until(lambda: adaptive.rounds > goal)


@pytest.mark.on("local", "gridengine")
@pytest.mark.parametrize("way", ["adapt()", "by hand"])
def test_a_subclass_with_its_own_adapt_adapts_and_keeps_data(system, way):
    cluster = system.cluster()
    client = system.client(cluster)
    adaptive = start(cluster, way, Blunt, minimum=1)
    cluster.wait_for_workers(1, timeout=90)
    adaptive.minimum = 2
    cluster.wait_for_workers(2, timeout=90)
    data = client.scatter(list(range(4)))

    adaptive.minimum = 0
    pass_rounds(adaptive, 20)
    assert client.gather(data) == list(range(4))
    client.cancel(data)
    wait_until(lambda: not cluster.workers and not system.queue())
    assert (adaptive.state, adaptive.cluster) == ("running", cluster)


@pytest.mark.parametrize("way", ["adapt()", "by hand"])
def test_an_adaptive_does_not_end_a_pause(system, way):
    cluster = system.cluster(job_script_prologue="exit 3")
    adaptive = start(cluster, way, Blunt, minimum=1)
    with pytest.raises(WorkerStartError, match="exit status 3"):
        system.client(cluster).submit(abs, -1).result(90)
    pass_rounds(adaptive, 10)
    assert len(cluster.jobs) == 3


@pytest.mark.parametrize("way", ["adapt()", "by hand"])
@pytest.mark.parametrize("kind", [distributed.Adaptive, Blunt, Choosy])
@pytest.mark.usefixtures("no_store")
def test_on_an_asynchronous_cluster_an_adaptive_keeps_data_and_a_user_does_not(system, way, kind):
    async def main():
        async with (
            DRMAACluster(asynchronous=True) as cluster,
            distributed.Client(cluster, asynchronous=True) as client,
        ):
            adaptive = start(cluster, way, kind, minimum=1, maximum=1, wait_count=1)
            await cluster.wait_for_workers(1, timeout=90)
            data = await client.scatter(7)
            adaptive.minimum = adaptive.maximum = 0
            while getattr(adaptive, "rounds", len(adaptive.log)) < 5:
                await asyncio.sleep(0.1)
            await asyncio.sleep(2)
            assert await data == 7

            # Neither looking at what a policy looks at nor running its round makes one.
            await adaptive.target()
            await adaptive.adapt()
            assert adaptive.state == "running"
            assert len(cluster.plan | cluster.requested | cluster.observed) == 1
            await cluster.scale(0)
            assert adaptive.state == ("stopped" if way == "adapt()" else "running")
            while cluster.workers:
                await asyncio.sleep(0.1)

    asyncio.run(main())


@pytest.mark.on("local", "gridengine", "slurm")
@pytest.mark.parametrize("call", ["scale", "scale_down"])
def test_an_adaptive_that_agrees_with_a_user_does_not_undo_the_choice(system, call, no_store):
    class Echo(distributed.Adaptive):
        async def adapt(self):
            getattr(cluster, call)(0 if call == "scale" else list(cluster.observed))

    async def one_after_the_other():
        adaptive = Echo(cluster, interval="1h")
        cluster.scale(0)
        await adaptive.adapt()

    cluster, client = system.running(1)
    data = client.scatter(7)
    cluster.sync(one_after_the_other)
    wait_until(lambda: not cluster.workers and data.status != "finished", 30)


def test_a_scale_from_a_callback_ends_adaptation(system):
    cluster = system.cluster()
    adaptive = cluster.adapt()
    cluster.loop.add_callback(cluster.scale, 0)
    wait_until(lambda: adaptive.state == "stopped")


def test_a_scale_from_a_callback_is_the_users(system, warned, no_store):
    cluster, client = system.running(1)
    data = client.scatter(7)
    cluster.loop.add_callback(cluster.scale, 0)
    wait_until(lambda: not cluster.workers and data.status != "finished")
    assert warned("1 result will be lost")


def test_an_adaptive_that_was_made_by_hand_ends_when_it_is_dropped(system):
    adaptive = Blunt(system.cluster(), interval="100ms")
    pass_rounds(adaptive, 1)
    dropped = weakref.ref(adaptive)
    del adaptive
    wait_until(lambda: dropped() is None, 5)


def test_a_subclass_of_ours_decides_when_the_policy_runs(system):
    class OfficeHours(dask_drmaa.Adaptive):
        is_open = False

        async def adapt(self):
            if self.is_open:
                await super().adapt()

    cluster = system.cluster()
    adaptive = cluster.adapt(OfficeHours, minimum=1, interval="100ms")
    stays(lambda: not cluster.jobs, 1)
    adaptive.is_open = True
    cluster.wait_for_workers(1, timeout=90)
    assert list(adaptive.log) == cluster.decisions != []


@pytest.mark.parametrize("kind", [dask_drmaa.Adaptive, distributed.Adaptive])
def test_tasks_go_to_another_pool_when_one_stops_adapting(system, kind):
    cluster = system.cluster()
    cluster.adapt(kind).stop()
    other = cluster.add_pool("other")
    other.adapt(maximum=1)
    assert system.client(cluster).submit(abs, -1).result(90) == 1
    assert list(cluster.jobs) == list(other.workers)
