"""A handle never hangs or loses an error, whatever happens to its service or to a reply."""

import asyncio
import contextlib
import threading
import time

import pytest
from cells import wait_until
from helpers import service_of, stopped

from dask_drmaa import DRMAACluster
from dask_drmaa.detached import connection

pytestmark = pytest.mark.on("local+process")


@contextlib.contextmanager
def within(seconds):
    """Check that a block returns or raises in time."""
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds


def default_pool(cluster):
    return cluster.controller.snapshot().pools["default"]


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def test_a_stalled_service_does_not_block_the_loop_of_an_asynchronous_handle(system):
    async def main():
        async with system.unopened(name="night", n_workers=1, asynchronous=True) as cluster:
            await cluster.wait_for_workers(1, timeout=90)
            [job_id], observed = cluster.workers, cluster.observed
            await until(lambda: cluster.usage().to_dict()["jobs"])  # the handle keeps the last one
            with stopped([service_of("night")]):
                with within(3):
                    await cluster.scale(3)
                with within(5):
                    cluster.adapt(maximum=2).stop()
                    cluster.max_core_hours = 7
                    assert cluster.observed == observed == {job_id}
                    assert cluster.usage().to_dict()["jobs"] == 1
                for call in (
                    lambda: cluster.add_pool("big", cores=2),
                    lambda: cluster.stop_workers(job_id),
                    lambda: cluster.script,
                    cluster.job_script,
                ):
                    with within(1), pytest.raises(ConnectionError, match="may yet take effect"):
                        call()
                await cluster.scale(0)
                cluster.max_core_hours = 8
            await until(lambda: cluster.max_core_hours == 8)
            assert (default_pool(cluster).wanted, default_pool(cluster).adapts) == (0, False)
            assert "big" in cluster.pools

    asyncio.run(main())


def test_close_delivers_deferred_changes_and_their_errors(system, warned):
    async def main():
        cluster = await system.unopened(name="night", max_jobs=2, asynchronous=True)
        with stopped([service_of("night")]):
            await cluster.scale(3)
            cluster.adapt(maximum=1).stop()
            cluster.max_core_hours = 7
            closing = asyncio.ensure_future(cluster.close())
            assert not (await asyncio.wait([closing], timeout=1))[0]
        await closing

    asyncio.run(main())
    [warning] = warned("An earlier call to the cluster 'night' has failed")
    assert "max_jobs is 2" in warning
    assert not warned("may be lost")
    with DRMAACluster.from_name("night") as cluster:
        assert cluster.max_core_hours == 7
        assert not default_pool(cluster).adapts


def test_closing_before_a_change_is_confirmed_gives_a_warning(system, warned, monkeypatch):
    async def main():
        cluster = await system.unopened(name="night", asynchronous=True)
        monkeypatch.setattr(connection, "_GIVE_UP_SECONDS", 2)
        with stopped([service_of("night")]):
            await cluster.scale(0)
            await cluster.close()

    asyncio.run(main())
    assert len(warned("its last changes may be lost")) == 1


def test_a_synchronous_handle_waits_even_inside_an_event_loop(system):
    async def notebook_cell():
        cluster, service = system.cluster(name="night"), service_of("night")
        service.suspend()
        threading.Timer(2.5, service.resume).start()
        assert cluster.add_pool("big", cores=2).name == "big"

    asyncio.run(notebook_cell())


@pytest.mark.timeout(60)
def test_a_reply_that_does_not_survive_pickling_raises(system):
    def answer_with(kind):
        import sys
        import threading
        import types

        from dask_drmaa.control.controller import Controller

        module = sys.modules["only_in_the_service"] = types.ModuleType("only_in_the_service")
        module.Foreign = type("Foreign", (Exception,), {"__module__": module.__name__})

        def job_script(_):
            if kind == "result":
                return threading.Lock()
            if kind == "error":
                raise ValueError("no luck", threading.Lock())
            raise module.Foreign("no luck")

        Controller.job_script = job_script

    cluster = system.cluster()
    client = system.client(cluster)
    for kind, message in {
        "result": "lock.*cannot pickle",
        "error": "ValueError.*no luck.*cannot pickle",
        "foreign error": "Foreign.*no luck.*No module named",
    }.items():
        client.run_on_scheduler(answer_with, kind)
        with pytest.raises(RuntimeError, match=message):
            cluster.job_script()
    assert cluster.add_pool("big", cores=2).name == "big"


@pytest.mark.timeout(60)
def test_an_update_that_cannot_be_pickled_closes_the_handle_with_the_reason(system, warned):
    def spoil_snapshots():
        from dask_drmaa.control.controller import Controller

        snapshot = Controller.snapshot
        Controller.snapshot = lambda self: snapshot(self)._replace(over_budget=lambda: None)

    cluster = system.cluster()
    with cluster.get_client() as client:
        client.run_on_scheduler(spoil_snapshots)
    with pytest.raises(RuntimeError, match=r"has ended.*Update.*pickle"):
        cluster.scale(0)
    wait_until(lambda: warned("cannot be passed to this process"))


def test_a_template_that_cannot_be_pickled_raises_at_the_next_call(system):
    cluster = system.cluster()
    cluster.template["args"] = [threading.Lock()]
    with pytest.raises(TypeError, match="cannot pickle"):
        cluster.scale(0)
    cluster.template["args"] = ["--no-dashboard"]
    assert "--no-dashboard" in cluster.job_script()


@pytest.mark.on("local+process")
def test_a_wait_keeps_its_timeout_while_a_detached_cluster_is_suspended(system):
    cluster = system.cluster()
    with stopped([service_of(cluster.name)]), pytest.raises(Exception, match="0/1 workers"):
        cluster.wait_for_workers(1, timeout=1)
