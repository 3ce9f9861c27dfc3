"""Run tasks, shuffles and scattered data under random scaling and faults, on a real batch system.

It fails on a wrong result, a hang, a job that is left, or lost data that had an intact record. The
seed decides the order and the length of the faults. Every fault occurs once, however short the run.
"""

import argparse
import contextlib
import importlib
import itertools
import logging
import os
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).absolute().parent.parent / "tests"))

import dask.array
import numpy
import psutil
from cells import GridEngine, Slurm, wait_until
from faults import COMMAND_FAULTS, HANG_SECONDS, MODEL, MODEL_CODE, PROLOGUE, Faults, Wrappers
from helpers import ON_LOOPBACK, keeper_of

from dask_drmaa import DRMAACluster
from dask_drmaa.display.jobs import note
from dask_drmaa.state.events import JobEvent

#: Each with the warning before a kill that is usual at real sites.
SYSTEMS = {
    "gridengine": (GridEngine, {"backend": "drmaa", "job_extra_directives": "-notify"}),
    "slurm": (lambda: Slurm(KillWait=30), {"backend": "slurm"}),
}
ITEMS_KEPT = 16
#: Dask's profiles and logs of recent messages take tens of MB to fill, which would hide a leak.
QUIET_DASK = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.low-level-log-length": 10,
}


def slowly(block):
    time.sleep(0.1)
    return block


class Workload:
    """Each round scatters an item, and has two tasks in a row read each item that is kept.

    Meanwhile an array is rechunked by a peer-to-peer shuffle.
    """

    def __init__(self, client, random, excuses, counts):
        self._client, self._random, self._excuses = client, random, excuses
        self._counts, self._model = counts, importlib.import_module(MODEL.stem)
        #: Each item's future, and its checksum.
        self._items = {}

    @contextlib.contextmanager
    def running(self):
        """Its error comes last, because a fault that waits for data fails once it has stopped."""
        stop = threading.Event()
        working = ThreadPoolExecutor().submit(self._run, stop)
        try:
            yield working
        finally:
            stop.set()
            working.result()

    def _run(self, stop):
        while not stop.is_set():
            self._scatter()
            with self._shuffling():
                self.check()

    @contextlib.contextmanager
    def _shuffling(self):
        start = self._random.randrange(10**9)
        rows = dask.array.arange(start, start + 360_000, chunks=60_000).reshape(600, 600)
        columns = rows.map_blocks(slowly, meta=rows).rechunk((-1, 100), method="p2p")
        result = self._client.compute(columns.map_blocks(slowly, meta=rows))
        yield
        expected = numpy.arange(start, start + 360_000)
        assert (result.result(HANG_SECONDS).ravel() == expected).all(), "A wrong shuffle"
        self._counts["shuffles checked"] += 1

    def _scatter(self):
        data = self._random.randbytes(100_000)
        try:
            self._items[self._client.scatter(data, timeout=HANG_SECONDS)] = zlib.crc32(data)
        except (OSError, KeyError):  # its worker went meanwhile, and the caller still has the data
            self._counts["scatters that raised"] += 1
        else:
            self._counts["items scattered"] += 1
        if len(self._items) > ITEMS_KEPT:
            del self._items[next(iter(self._items))]

    def check(self):
        results = {}
        for item in self._items:
            first = self._client.submit(self._model.checksum, item, self._random.expovariate(5))
            results[item] = self._client.submit(hex, first)
        for item, result in results.items():
            try:
                assert result.result(HANG_SECONDS) == hex(self._items[item]), "A wrong result"
                self._counts["tasks checked"] += 2
            except CancelledError:
                assert item.key in self._excuses, f"{item.key} was lost"
                self._counts[f"items lost: {self._excuses[item.key]}"] += 1
                del self._items[item]


def log_event(event):
    if isinstance(event, JobEvent):
        ids, status = " ".join(event.job_ids[:4]), event.status
        logging.info("   %s %s: %s; %s", ids, event.change.value, status.state, note(status))


def usage():
    processes = {"driver": psutil.Process(), "keeper": keeper_of()}
    return {
        **{f"{name}, MB": round(it.memory_info().rss / 1e6, 1) for name, it in processes.items()},
        **{f"{name}, descriptors": it.num_fds() for name, it in processes.items()},
    }


def soak(cell, cluster, client, wrappers, seed, minutes):
    """The counts, and the usage with one idle job after the first pass and after the last."""
    random, counts, usages = Random(seed), Counter(), []
    faults, end = Faults(cell, cluster, client, random), time.monotonic() + 60 * minutes
    workload = Workload(client, Random(seed), faults.excuses, counts)
    command_faults = itertools.cycle(random.sample(list(COMMAND_FAULTS), len(COMMAND_FAULTS)))

    def is_settled():
        return len(cluster.workers) == 1 and cell.queue().keys() == cluster.workers.keys()

    while not usages or time.monotonic() < end:
        with workload.running() as working:
            for fault in random.sample(faults.all(), len(faults.all())):
                wrappers.choose(commands := next(command_faults))
                logging.info("== %s, with %s", fault.__name__.replace("_", " "), commands)
                faults.rescale(2)
                fault()
                counts["faults"] += 1
                if working.done() or (usages and time.monotonic() > end):
                    break
        cluster.scale(1)
        wait_until(is_settled, HANG_SECONDS)
        workload.check()
        usages.append(usage())
    faults.rescale()
    return counts, usages[0], usages[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=Random().randrange(10**6))
    parser.add_argument("--verbose", action="store_true", help="log each change of a job")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.getLogger("distributed.shuffle").setLevel(logging.ERROR)  # or two lines for each
    logging.info("%s, seed %d", arguments.system, arguments.seed)

    make_cell, keywords = SYSTEMS[arguments.system]
    began = time.monotonic()
    with make_cell() as cell, tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        MODEL.write_text(MODEL_CODE)
        sys.path.append(directory)
        wrappers = Wrappers(Path(directory, "bin"))
        os.environ.update(
            cell.env, HOME=directory, PATH=f"{wrappers.directory}:{os.environ['PATH']}"
        )
        dask.config.set(QUIET_DASK)
        options = {"job_script_prologue": PROLOGUE, "scheduler_options": ON_LOOPBACK, **keywords}
        options.update(memory="500MiB", max_memory="1GiB", task_timeout=HANG_SECONDS)
        options["store_directory"] = "store"  # apart from the logs, which one fault deletes
        with DRMAACluster(n_workers=1, **options) as cluster, cluster.get_client() as client:
            if arguments.verbose:
                cluster.controller.subscribe(log_event)
            cluster.wait_for_workers(1, HANG_SECONDS)
            counts, first, last = soak(
                cell, cluster, client, wrappers, arguments.seed, arguments.minutes
            )
        assert not (left := cell.queue()), f"Jobs were left: {left}"

    print(f"\nPassed on {arguments.system} in {(time.monotonic() - began) / 60:.1f} minutes")
    for name, count in sorted(counts.items()):
        print(f"{name:32}{count:8}")
    print(f"{'After the pass that was':32}{'first':>8}{'last':>8}")
    for name in first:
        print(f"{name:32}{first[name]:8}{last[name]:8}")


if __name__ == "__main__":
    main()
