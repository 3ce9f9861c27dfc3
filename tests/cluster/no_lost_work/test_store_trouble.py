"""A store that is full, slow, hung, damaged or gone brings one warning, and fails no task."""

import operator
import os
import resource
import shutil
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path

import dask
import numpy
import pytest
from cells import wait_until
from distributed import wait
from helpers import counted, end_all_jobs, names, stays, store_files, wait_until_stored

from dask_drmaa import BatchSystemError, DRMAACluster
from dask_drmaa.dask_ext.removal import clients_accept_cause
from dask_drmaa.store import watchdog

MIB = 2**20


def store_size():
    size = 0
    for file in store_files():
        try:
            size += file.stat().st_size
        except FileNotFoundError:
            return store_size()
    return size


def damage(text):
    """Change one byte of the stored value that holds ``text``."""
    [file] = [file for file in store_files() if text in file.read_bytes()]
    with open(file, "r+b") as opened:
        opened.seek(opened.read().index(text))
        opened.write(b"X")


@pytest.mark.core
def test_tasks_that_need_damaged_scattered_data_are_cancelled_and_others_go_on(system):
    with dask.config.set({"distributed.scheduler.validate": True}):
        cluster, client = system.running(1)
    damaged, intact = client.scatter(["DAMAGED", "INTACT"])
    end_all_jobs(system, cluster)
    damage(b"DAMAGED")
    doomed = client.map(operator.mul, [damaged] * 20, range(20), priority=1)  # the others queue
    others = client.map(operator.mul, [intact] * 20, range(20))

    cluster.scale(1)
    assert [future.result(60) for future in others] == ["INTACT" * n for n in range(20)]
    for future in (damaged, *doomed):
        cause = "The store had the only copy .* damaged" if clients_accept_cause() else future.key
        with pytest.raises(CancelledError, match=cause):
            future.result(60)


@pytest.mark.core
def test_a_damaged_record_is_computed_again_and_its_neighbours_are_not(system, warned):
    run, runs = counted(".")
    cluster, client = system.running(1)
    words = ["gathered", "needed", "intact"]
    gathered, needed, intact = futures = [client.submit(run, it, str.upper, it) for it in words]
    scattered = client.scatter("SCATTERED")
    wait(futures)
    end_all_jobs(system, cluster)
    for text in (b"GATHERED", b"NEEDED", b"SCATTERED"):
        damage(text)

    cluster.scale(1)
    assert client.submit(lambda *it: it, needed, intact).result(60) == ("NEEDED", "INTACT")
    assert gathered.result(60) == "GATHERED"
    with pytest.raises(BaseException, match=scattered.key):
        scattered.result(60)
    assert runs() == {"gathered": 2, "needed": 2, "intact": 1}
    assert len(warned()) == len(warned("is damaged near byte")) == 1


@pytest.mark.parametrize("how", ["deleted", "cut short"])
def test_a_job_does_not_leave_its_results_to_a_store_that_has_gone(system, warned, how):
    cluster, client = system.running(1)
    data = client.scatter([1, 2])
    wait_until_stored(cluster, 2)
    [file] = store_files()
    shutil.rmtree("dask-logs") if how == "deleted" else os.truncate(file, 30)
    end_all_jobs(system, cluster)
    assert client.gather(data) == [1, 2]
    assert len(warned()) == len(warned("has been deleted or cut short")) == 1


@pytest.mark.parametrize("text", ["File too large", "no answer in"])
def test_results_that_cannot_be_written_wait_in_memory_for_a_successor(system, warned, text):
    def fail_writes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))

    def hang_writes():
        watchdog.STALL_SECONDS = 2
        os.fsync = lambda _: time.sleep(600)

    cluster, client = system.running(1)
    [first] = cluster.workers
    client.run(fail_writes if text == "File too large" else hang_writes)
    data = client.scatter(bytes(2 * MIB))
    wait_until(warned)
    assert client.submit(len, data).result(60) == 2 * MIB

    with system.cell.full():
        [second] = cluster.start_workers()
        cluster.stop_workers(first)
        stays(lambda: first in names(cluster), 2)
    wait_until(lambda: set(system.queue()) == {second})
    assert len(data.result(60)) == 2 * MIB
    assert len(warned()) == len(warned(text)) == 1
    wait_until_stored(cluster, 1)


def test_a_file_that_hangs_is_computed_again_and_does_not_hold_up_the_close(
    system, warned, monkeypatch
):
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 2)
    cluster, client = system.running(1)
    wait(result := client.submit(abs, -1))
    end_all_jobs(system, cluster)
    [file] = store_files()
    os.mkfifo("pipe")  # opening it blocks, as a file on a hung server does
    os.replace("pipe", file)
    cluster.scale(1)
    assert result.result(60) == 1
    assert len(warned()) == len(warned("cannot be read (no answer in")) == 1
    cluster.close()
    assert not store_files()


@pytest.mark.core
def test_the_store_keeps_to_its_limit_and_uses_the_space_of_released_results(system, warned):
    def make(seed):
        class Opaque:  # Dask takes it for a few bytes
            data = None

        value = Opaque()
        value.data = numpy.random.default_rng(seed).bytes(100_000)
        return value

    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.01):
            sizes.append(store_size())

    cluster, client = system.running(1, max_store="16MiB")
    threading.Thread(target=watch, daemon=True).start()
    wait(futures := client.map(make, range(200)))
    cluster.adapt(minimum=0, idle_timeout="1s")
    wait_until(lambda: warned("do not fit in the store, whose max_store is 16 MiB"))
    stays(lambda: len(system.queue()) == 1, 2)

    futures = futures[::2]
    wait_until(lambda: not system.queue() and not cluster.workers)
    wait_until(lambda: store_size() < 100 * 100_000 * 4 / 3)
    done.set()
    assert 12 * MIB < max(sizes) <= 16 * MIB
    values = [value.data for value in client.gather(futures)]
    assert values == [make(seed).data for seed in range(0, 200, 2)]
    assert (len(warned()), cluster.usage().jobs) == (1, 1)


def test_a_result_that_cannot_be_pickled_keeps_its_job_and_the_others_are_stored(system, warned):
    cluster, client = system.running(1)
    lock, number = client.submit(threading.Lock), client.submit(abs, -1)
    wait([lock, number])
    cluster.adapt(minimum=0, idle_timeout="1s")
    wait_until_stored(cluster, 1)
    stays(lambda: len(system.queue()) == 1, 3)
    assert client.submit(lambda it: it.locked(), lock).result(60) is False
    del lock
    wait_until(lambda: not system.queue())
    assert (number.result(10), warned(), cluster.usage().jobs) == (1, [], 1)


@pytest.mark.core
def test_a_result_that_cannot_be_unpickled_is_computed_again_where_it_is_needed(system):
    def make():
        class OneWay:
            number = 3

            def __reduce__(self):
                return int, ("no number",)

        return OneWay()

    cluster, client = system.running(1)
    wait(result := client.submit(make))
    end_all_jobs(system, cluster)
    cluster.scale(1)
    assert client.submit(lambda it: it.number, result).result(60) == 3

    [other] = cluster.start_workers()
    cluster.wait_for_workers(2)
    with pytest.raises(BatchSystemError, match=f"{result.key}', which cannot be sent .*no number"):
        client.submit(id, result, workers=[other]).result(60)


@pytest.mark.on("local")
def test_a_bad_store_directory_is_refused_at_once(system):
    Path("file").touch()
    with pytest.raises(ValueError, match=r"Bad store_directory: cannot create .*Not a directory"):
        DRMAACluster(store_directory="file/store")
    assert os.listdir() == ["file"]
