"""Many workers, which are stand-ins, and many pools."""

import dask
import pytest
from cells import wait_until
from distributed import wait
from stand_ins import stand_ins

from dask_drmaa.control.scaler import Scaler
from dask_drmaa.state.adaptation import Round

pytestmark = pytest.mark.on("slurm")


@pytest.mark.parametrize("memory_manager", [True, False])
def test_sixty_workers_shrink_to_thirty_and_share_out_the_results(system, memory_manager):
    with dask.config.set({"distributed.scheduler.active-memory-manager.start": memory_manager}):
        cluster = system.cluster()
    client, scheduler = system.client(cluster), cluster.scheduler
    with system.cell.full(), stand_ins(cluster):
        cluster.scale(60)
        wait_until(lambda: len(scheduler.workers) == 60)
        wait(futures := client.map(abs, range(600)))
        cluster.scale(30)
        wait_until(lambda: len(scheduler.workers) == len(system.queue()) == 30)

        held = [len(keys) for keys in client.has_what().values()]
        assert scheduler.task_prefixes["abs"].state_counts["memory"] == len(futures)
        assert sum(held) == len(futures) and max(held) < 50
        cluster.close()


def test_the_scheduler_remembers_only_the_latest_workers_that_have_gone(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.dask_ext.removal._EVENT_LOGS_KEPT", 5)
    cluster = system.cluster()
    client, scheduler = system.client(cluster), cluster.scheduler
    with system.cell.full(), stand_ins(cluster):
        cluster.scale(30)
        wait_until(lambda: len(scheduler.workers) == 30)
        cluster.scale(0)
        wait_until(lambda: not scheduler.workers)
        wait_until(lambda: len(scheduler._ongoing_background_tasks) < 10)
        logs = [events for topic, events in client.get_events().items() if "://" in topic]
        assert [events[-1][1]["action"] for events in logs] == ["remove-worker"] * 5
        cluster.close()


def test_each_of_many_pools_gets_its_job_and_they_share_their_rounds(system, monkeypatch):
    rounds, turns, adapt = [], [], Scaler.adapt
    scaler = "dask_drmaa.control.scaler"
    monkeypatch.setattr(f"{scaler}.Round", lambda *it: rounds.append(1) or Round(*it))
    monkeypatch.setattr(Scaler, "adapt", lambda *it: turns.append(1) or adapt(*it))
    cluster = system.cluster()
    client, pools = system.client(cluster), [f"pool{number}" for number in range(20)]
    with system.cell.full():
        for name in pools:
            cluster.add_pool(name, resources={name: 1}).adapt(maximum=2)
        futures = [client.submit(abs, 1, resources={name: 1}, pure=False) for name in pools[::2]]
        wait_until(lambda: len(cluster.workers) == len(futures))
        assert {job.pool for job in cluster.workers.values()} == set(pools[::2])

        rounds.clear(), turns.clear()
        wait_until(lambda: len(turns) >= 100)
        assert 0 < len(rounds) < len(turns) / 4
        cluster.close()
