"""Our subclasses work together with the user's own, and other clusters are left as they are."""

import asyncio
import errno
import functools
import logging
import os
import pickle
import sys
from pathlib import Path

import distributed
import pytest
from helpers import write_module

from dask_drmaa import DRMAACluster, WorkerStartError
from dask_drmaa.dask_ext import internals
from dask_drmaa.jobqueue import SLURMCluster

pytestmark = pytest.mark.core

OTHER = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def log(text):
    logging.getLogger("distributed.scheduler").warning(text)


@pytest.fixture
def dask_log(monkeypatch):
    """The lines that get past the filters of Dask's own handler."""
    lines = []
    handler = logging.getLogger("distributed").handlers[0]  # the others are pytest's
    monkeypatch.setattr(handler, "emit", lambda record: lines.append(record.getMessage()))
    return lines


def test_a_cluster_patches_only_the_connecting_of_clients(system):
    driver = system.spawn(
        sys.executable,
        "-c",
        """if True:
        import distributed, inspect, ssl, sys
        def members():
            modules = [it for name, it in sys.modules.items() if name.startswith("distributed")]
            classes = [it for each in modules for it in vars(each).values() if inspect.isclass(it)]
            owners = [*modules, *classes, ssl.SSLContext]
            return {(o.__name__, n): v for o in owners for n, v in vars(o).items() if callable(v)}
        before = members()
        import dask_drmaa
        with dask_drmaa.DRMAACluster() as cluster, distributed.Client(cluster) as client:
            cluster.adapt(distributed.Adaptive, maximum=1)
            client.submit(abs, -1).result()
            after = members()
            print(*sorted(".".join(key) for key in before if before[key] is not after.get(key)))
            print([name for name in vars(cluster.scheduler) if callable(
                getattr(distributed.Scheduler, name, None))])
        """,
    )
    output, errors = driver.communicate(timeout=120)
    assert output.split() == ["Client._update_scheduler_info", "[]"], errors


@pytest.mark.on("slurm")
def test_the_users_scheduler_class_keeps_its_overrides_and_gets_ours(system):
    class Counting(distributed.Scheduler):
        removed = 0

        def __init__(self, hooks, **keywords):
            super().__init__(**keywords)
            self.hooks = hooks

        async def get_worker_logs(self, **request):
            return {"mine": [], **await super().get_worker_logs(**request)}

        async def remove_worker(self, *arguments, **keywords):
            self.removed += 1
            return await super().remove_worker(*arguments, **keywords)

    options = {"host": "127.0.0.1", "dashboard": False, "allowed_failures": 0}
    cluster = system.cluster(
        SLURMCluster,
        cores=1,
        memory="1GB",
        scheduler_cls=functools.partial(Counting, hooks=[1]),
        scheduler_options=options,
    )
    cluster.scale(1)
    with pytest.raises(distributed.KilledWorker, match="SIGABRT"):
        system.client(cluster).submit(os.abort).result(90)
    assert isinstance(cluster.scheduler, Counting)
    assert cluster.scheduler.removed >= 1
    assert cluster.scheduler.hooks == [1]
    assert "mine" in cluster.get_logs()
    with pytest.raises(ValueError, match=r"Bad scheduler_cls=.*give a subclass"):
        SLURMCluster(cores=1, memory="1GB", scheduler_cls=lambda **keywords: Counting(**keywords))


@pytest.mark.parametrize("nanny", [True, False])
def test_the_users_worker_class_keeps_its_overrides_and_gets_ours(system, own_module, nanny):
    module = own_module(
        """
        import distributed
        class Counting(distributed.Worker):
            executed = 0
            async def execute(self, key, *, stimulus_id):
                self.executed += 1
                return await super().execute(key, stimulus_id=stimulus_id)
        """
    )
    arguments = ["--worker-class", f"{module.__name__}.Counting"]
    _, client = system.running(1, nanny=nanny, worker_extra_args=arguments)
    assert client.submit(lambda: distributed.get_worker().executed).result() == 1

    unseen = own_module("def answer(): return 42")  # its directory is new to sys.path
    with pytest.raises(distributed.KilledWorker, match="cannot be unpickled"):
        client.submit(unseen.answer).result(60)


@pytest.mark.on("local")
def test_the_class_of_a_default_worker_can_be_pickled(system):
    _, client = system.running(1)
    pickled = client.submit(lambda: pickle.dumps(type(distributed.get_worker()))).result()
    assert issubclass(pickle.loads(pickled), distributed.Worker)


@pytest.mark.parametrize("own_script", [False, True])
def test_a_job_whose_dask_lacks_a_member_names_the_versions_that_work(system, own_script):
    write_module(
        "new/sitecustomize.py", "import distributed\ndel distributed.Scheduler._reschedule"
    )
    Path("mine.sh").write_text('#!/bin/sh\nexec dask worker "$@"\n')
    env = {"PYTHONPATH": str(Path("new").absolute())}
    cluster = system.cluster(n_workers=1, env=env, script="mine.sh" if own_script else None)
    with pytest.raises(WorkerStartError):
        cluster.wait_for_workers(1, timeout=120)
    detail = next(iter(cluster.jobs.values())).detail
    assert "lacks Scheduler._reschedule" in detail
    assert f"{internals.OLDEST} to {internals.NEWEST}" in detail


@pytest.mark.on("local")
@pytest.mark.parametrize("same_loop", [False, True])
def test_another_cluster_keeps_its_log_while_ours_runs_and_closes(system, dask_log, same_loop):
    async def main():
        other = await distributed.LocalCluster(asynchronous=True, silence_logs=False, **OTHER)
        client = await distributed.Client(other, asynchronous=True)

        class LogInBoth(distributed.SchedulerPlugin):
            async def before_close(self):
                log("ours, closing")
                asking = client.run_on_scheduler(log, "theirs, closing", asynchronous=True)
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asking, loop))

        loop, keywords = asyncio.get_running_loop(), {"silence_logs": "error"}
        if same_loop:
            ours = await DRMAACluster(asynchronous=True, **keywords)
        else:
            ours = await asyncio.to_thread(DRMAACluster, **keywords)
        ours.scheduler.add_plugin(LogInBoth())
        await client.run_on_scheduler(log, "theirs, running")
        await (ours.close() if same_loop else asyncio.to_thread(ours.close))
        await client.close()
        await other.close()

    asyncio.run(main())
    assert [line for line in dask_log if line.startswith(("ours", "theirs"))] == [
        "theirs, running",
        "theirs, closing",
    ]


@pytest.mark.on("local")
def test_a_lack_of_files_elsewhere_in_the_process_is_still_logged(system, caplog, warned):
    system.cluster()
    error = OSError(errno.EMFILE, "Too many open files")
    for name in ("asyncio", "tornado.application"):
        logging.getLogger(name).error("in another server", exc_info=error)
    assert caplog.messages.count("in another server") == 2
    assert not warned()


@pytest.mark.on("local")
def test_silence_logs_covers_the_adaptives_of_our_cluster_alone(system, dask_log):
    with distributed.LocalCluster(silence_logs=False, **OTHER) as other:
        for maximum, cluster in enumerate([system.cluster(), other], start=1):
            distributed.Adaptive(cluster, maximum=maximum).stop()
    stops = [line for line in dask_log if line.startswith("Adaptive scaling stopped")]
    assert ["maximum=2" in line for line in stops] == [True]


@pytest.mark.on("gridengine+process")
def test_a_detached_cluster_can_be_stopped_from_a_dask_that_lacks_a_member(system):
    cluster, _ = system.running(1)
    cluster.close()
    program = (
        "import distributed, sys; del distributed.Scheduler._reschedule\n"
        f"from dask_drmaa.cli import main; sys.exit(main(['stop', {cluster.name!r}]))"
    )
    assert system.spawn(sys.executable, "-c", program).wait(90) == 0
    assert not system.cell.queue()
