"""What is published or given to fire_and_forget survives its scheduler."""

import errno
import json
import random
import shutil
import signal
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from cells import wait_until
from distributed import WorkerPlugin, fire_and_forget
from helpers import (
    counted,
    gated,
    is_alive,
    key_files,
    kill_scheduler,
    kill_with_its_keeper,
    output,
    run,
    service_of,
    status_of,
    stays,
    store_files,
    wait_for_tasks,
)

from dask_drmaa import BatchSystemError, DRMAACluster
from dask_drmaa.detached import records, saved, stopping
from dask_drmaa.store import journal

pytestmark = [pytest.mark.on("gridengine+process"), pytest.mark.usefixtures("strict_schedulers")]


def attach(system):
    cluster = system.stack.enter_context(DRMAACluster.from_name("night"))
    return cluster, system.client(cluster)


def leave_results(system, **keywords):
    """Publish three squares, and leave once they are in the journal."""
    with system.unopened(name="night", n_workers=1, **keywords) as cluster:
        with cluster.get_client() as client:
            client.publish_dataset(squares=client.map(lambda n: n * n, range(3)))
        wait_until(lambda: len(tables()["results"]) == 3)


def tables():
    return saved.read(records.read("night")).tables


@pytest.mark.core
@pytest.mark.on("gridengine+process", "slurm+job")
@pytest.mark.parametrize("seed", [1])
def test_a_sweep_survives_kills_at_random_moments(system, seed, warned):
    run_counted, runs = counted(".")
    moments, names = sorted(random.Random(seed).sample(range(1, 30), 2)), list(map(str, range(40)))
    with system.unopened(name="night", cores=2) as cluster, cluster.get_client() as client:
        cluster.adapt(maximum=1)
        square = lambda name: time.sleep(0.25) or int(name) ** 2  # noqa: E731
        futures = client.map(run_counted, names, [square] * 40, names, key=names)
        client.publish_dataset(squares=futures[::2])
        fire_and_forget(futures[1::2])

    def finished():
        journal = tables()
        return {*journal["results"], *(names - journal["tasks"].keys())}

    runs_when_finished = {}
    for moment in moments:
        wait_until(lambda moment=moment: len(finished()) >= moment)
        kill_scheduler("night")
        wait_until(lambda: not system.cell.queue(), 30)
        runs_when_finished = {name: runs()[name] for name in finished()} | runs_when_finished
        assert status_of("night")["state"] == "saved"
        assert not system.cell.queue()
        DRMAACluster.from_name("night").close()
    assert len(warned("'night' is resumed, with")) == len(moments)

    cluster, client = attach(system)
    assert client.gather(client.get_dataset("squares")) == [n * n for n in range(0, 40, 2)]
    wait_for_tasks(cluster, done=40, running=0, pending=0)
    assert len(runs()) == 40
    assert runs_when_finished.items() <= runs().items()
    assert cluster.usage().jobs == 1 + len(moments)


@pytest.mark.core
@pytest.mark.on("gridengine+process", "slurm+process")
@pytest.mark.parametrize("seed", [1])
def test_a_graph_with_scattered_data_and_a_shuffle_survives_kills(system, seed):
    run_counted, runs = counted(".")

    def step(block, stage, block_id=None):
        return run_counted(f"{stage}{block_id[0]}{block_id[1]}", time.sleep, 0.2) or block + 1

    values = np.arange(64.0).reshape(8, 8)
    cluster, client = system.running(1, name="night", cores=2)
    source = da.from_delayed(dask.delayed(client.scatter(values)), values.shape, values.dtype)
    rows = source.rechunk((1, 8), method="tasks").map_blocks(step, "row", meta=values)
    columns = rows.rechunk((8, 1), method="p2p").map_blocks(step, "column", meta=values)
    client.publish_dataset(columns=client.persist(columns))
    client.close()
    cluster.close()
    chance = random.Random(seed)
    before_shuffle, after_shuffle = chance.randrange(1, 8), chance.randrange(1, 5)

    def stored_columns():
        return [f"column0{key[2]}" for key in tables()["results"] if key[0] == columns.name]

    wait_until(lambda: len(runs()) >= before_shuffle)
    kill_scheduler("night")
    DRMAACluster.from_name("night").close()
    wait_until(lambda: len(stored_columns()) >= after_shuffle)
    kill_scheduler("night")
    finished = stored_columns()
    _, client = attach(system)
    assert (client.get_dataset("columns").compute() == values + 2).all()
    assert {runs()[name] for name in finished} == {1}


@pytest.mark.on("slurm+process")
def test_pools_bounds_limits_code_and_the_bill_carry_over(system, own_module):
    module = own_module("def answer(): return 'old'")
    task, starts, open_gate = gated("gate")

    class Marker(WorkerPlugin):
        def setup(self, worker):
            worker.marked = True

    with system.unopened(name="night", connection_file="key.json") as cluster:
        cluster.template["jobEnvironment"]["COLOUR"] = "blue"
        cluster.max_core_hours = 77
        cluster.add_pool("big", resources={"big": 1}).adapt(maximum=3)
        cluster.adapt(maximum=0)
        with cluster.get_client() as client:
            client.register_plugin(Marker())
            first = client.submit(task, 1, resources={"big": 1})
            then = client.submit(lambda _: module.answer(), first, resources={"big": 1})
            client.publish_dataset(answer=then, plain={"a": 1})
        wait_until(starts)
        wait_until(lambda: tables()["cluster"]["usage"]["report"]["core_hours"])
    kill_with_its_keeper(service_of("night"))
    Path(module.__file__).write_text("def answer(): return 'edited'")
    spent = status_of("night")["usage"]["core_hours"]
    assert not key_files()
    open_gate()

    with pytest.raises(ValueError, match=r"has saved work, and has other keywords:\s+cores"):
        system.unopened(name="night", connection_file="key.json", cores=2)
    cluster = system.cluster(name="night", connection_file="key.json")
    client = system.client(cluster)
    assert client.get_dataset("answer").result() == "old"
    assert client.get_dataset("plain") == {"a": 1}
    assert set(client.run(lambda dask_worker: dask_worker.marked).values()) == {True}
    assert (cluster.max_core_hours, cluster.template["jobEnvironment"]) == (77, {"COLOUR": "blue"})
    assert [pool["maximum"] for pool in status_of("night")["pools"].values()] == [0, 3]
    assert cluster.usage().core_hours > spent > 0
    assert cluster.usage().pools["big"].jobs == 2


def test_finished_work_ends_its_jobs_and_its_results_wait_on_disk(system, warned):
    leave_results(system, unused_timeout=25, store_directory="scratch")
    wait_until(lambda: not system.cell.queue())
    assert not records.read("night").ending
    wait_until(lambda: records.read("night").cleaned_up)
    [listed] = json.loads(run("list", "--json").stdout)
    assert (listed["state"], listed["size"] > 0) == ("saved", True)
    assert "dask-drmaa resume night" in run("scale", "night", "1").stderr

    cluster, client = attach(system)
    assert client.gather(client.get_dataset("squares")) == [0, 1, 4]
    stays(lambda: not system.cell.queue(), 2)
    assert client.submit(sum, client.get_dataset("squares")).result() == 5
    client.close()
    cluster.shutdown()
    assert warned("has dropped 3 published results and 0 unfinished tasks")
    assert not store_files("scratch")
    assert not list(Path().glob("dask-logs/*/saved"))


def test_of_several_resumes_one_wins(system):
    leave_results(system)
    service_of("night").send_signal(signal.SIGTERM)
    wait_until(lambda: records.read("night").cleaned_up)
    drivers = system.drivers_at_once(3, "print(DRMAACluster.from_name('night').scheduler_address)")
    addresses, errors = zip(*(driver.communicate(timeout=90) for driver in drivers), strict=True)
    assert set(addresses) == {f"{records.read('night').local_address}\n"}
    assert "".join(errors).count("is resumed") == 1
    assert output("logs", "night").count("runs in process") == 2


@pytest.mark.on("slurm+job")
def test_a_resume_that_fails_loses_nothing(system, commands):
    commands("sbatch", '[ ! -e refuse ] || { echo "sbatch: Invalid qos" >&2; exit 1; }; $real "$@"')
    leave_results(system, job_script_prologue="test ! -e broken")
    system.cell.cancel(records.read("night").job_id)
    wait_until(lambda: not system.cell.queue(), 30)
    for trouble, words in {"refuse": "Invalid qos", "broken": "test ! -e broken"}.items():
        Path(trouble).touch()
        assert words in run("resume", "night").stderr
        Path(trouble).unlink()
    assert run("resume", "night").stdout.startswith("Tasks: 3 done, 0 failed")
    _, client = attach(system)
    assert client.gather(client.get_dataset("squares")) == [0, 1, 4]


@pytest.mark.on("local+process")
def test_damage_to_the_journal_is_accounted_for_and_spares_the_rest(system, warned):
    with system.unopened(name="night") as cluster, cluster.get_client() as client:
        for name in ("first", "second", "third"):
            client.publish_dataset(client.submit(str.upper, name * 2, key=name), name=name)
    kill_scheduler("night")
    path = saved.journal_path(records.read("night"))
    path.write_bytes(path.read_bytes().replace(b"second" * 2, bytes(12)) + b"half an entry")
    assert "has lost 1 of its tasks" in output("status", "night")

    cluster, client = attach(system)
    cluster.scale(1)
    assert warned("has lost 1 of its tasks")
    assert warned("The last 13 bytes")
    assert client.get_dataset("third").result() == "THIRDTHIRD"
    with pytest.raises(BatchSystemError, match="'second' could not be read from the journal"):
        client.get_dataset("second").result()
    assert not journal.read(path).damage


@pytest.mark.on("local+process")
def test_publishing_fails_while_the_journal_cannot_be_written(system, warned):
    cluster = system.cluster(name="night")
    client = system.client(cluster)

    def limit_files(size):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    client.run_on_scheduler(limit_files, 100_000)
    with pytest.raises(BatchSystemError, match=r"not on disk.*File too large"):
        client.publish_dataset(size=client.submit(len, bytes(200_000)))
    wait_until(lambda: warned("cannot be written"))
    client.run_on_scheduler(limit_files, -1)
    client.publish_dataset(other=1)
    client.close()
    kill_scheduler("night")
    cluster, client = attach(system)
    cluster.scale(1)
    assert client.get_dataset("size").result() == 200_000


@pytest.mark.on("local+process")
def test_a_result_that_was_released_is_not_taken_for_a_later_tasks(system):
    cluster, client = system.running(1, name="night")
    client.publish_dataset(x=client.submit(abs, -1, key="x"))
    wait_until(lambda: tables()["results"])
    client.unpublish_dataset("x")
    wait_until(lambda: not tables()["tasks"])
    cluster.scale(0)
    wait_until(lambda: not cluster.workers)
    client.publish_dataset(x=client.submit(abs, -2, key="x"))
    client.close()
    kill_scheduler("night")
    cluster, client = attach(system)
    cluster.scale(1)
    assert client.get_dataset("x").result() == 2


@pytest.mark.on("local+process")
def test_a_cluster_whose_name_is_taken_over_ends(system):
    system.cluster(name="night", n_workers=1).close()
    old = service_of("night")
    old.suspend()
    records.clear("night")
    address = system.cluster(name="night").scheduler_address
    old.resume()
    wait_until(lambda: not is_alive(old))
    assert records.read("night").local_address == address


@pytest.mark.on("slurm+process")
@pytest.mark.parametrize(
    ("command", "is_deleted"), [("resume", False), ("resume", True), ("stop", False)]
)
def test_a_damaged_record_loses_no_work_and_leaves_no_key(system, command, is_deleted):
    leave_results(system, log_directory="elsewhere")
    kill_with_its_keeper(service_of("night"))
    for path in Path(".local").rglob("*.json"):
        path.write_text("")
    if is_deleted:
        shutil.rmtree(".local")
    assert run(command, "night").returncode == 0
    if command == "resume":
        _, client = attach(system)
        assert client.gather(client.get_dataset("squares")) == [0, 1, 4]
    else:
        assert (key_files(), store_files("elsewhere"), system.cell.queue()) == ([], [], {})


@pytest.mark.on("local+process")
def test_stop_needs_no_space_for_records(system, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    leave_results(system)
    kill_scheduler("night")
    monkeypatch.setattr("tempfile.mkstemp", fail)
    monkeypatch.setattr("os.mkdir", fail)
    stopping.stop(records.read("night"))
    assert (records.names(), store_files()) == ([], [])


@pytest.mark.on("local+process")
def test_a_resumed_scheduler_stores_intermediate_results_too(system):
    task, *_ = gated("gate")
    with system.unopened(name="night") as cluster, cluster.get_client() as client:
        client.publish_dataset(x=client.submit(task, client.submit(time.sleep, 0.3, key="input")))
        client.publish_dataset(gone=1)
        client.unpublish_dataset("gone")
    kill_scheduler("night")
    cluster, client = attach(system)
    assert client.list_datasets() == ("x",)
    cluster.scale(1)
    wait_until(lambda: "input" in tables()["results"])
