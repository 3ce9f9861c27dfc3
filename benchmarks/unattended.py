"""Run a sweep with nobody attached, on a scheduler whose job ends every two minutes.

It fails on a wrong result, a run that stops, or a job that is left.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent / "tests"))

from cells import GridEngine, Slurm, wait_until
from helpers import ON_LOOPBACK, counted

from dask_drmaa import DRMAACluster
from dask_drmaa.detached import records, saved

SYSTEMS = {"gridengine": (GridEngine, "drmaa"), "slurm": (Slurm, "slurm")}
JOBS, TASK_SECONDS = 4, 5


def submit(backend, count):
    run_counted, runs = counted(".")
    keywords = {"backend": backend, "scheduler_options": ON_LOOPBACK}
    cluster = DRMAACluster.detached("run", {"walltime": "2m"}, **keywords)
    with cluster, cluster.get_client() as client:
        cluster.adapt(maximum=JOBS)
        square = lambda n: time.sleep(TASK_SECONDS) or n * n  # noqa: E731
        client.publish_dataset(
            squares=[client.submit(run_counted, n, square, n) for n in range(count)]
        )
    return runs


def seconds_without_scheduler():
    """Return, for each hand-over, the time from the old scheduler's last line to the new one's."""
    text = "".join(path.read_text() for path in Path().glob("dask-logs/*/scheduler.*.err"))
    ends, starts = (
        sorted(datetime.fromisoformat(it) for it in re.findall(rf"(?m)^(.{{19}}),.*{words}", text))
        for words in ("hands over to", "runs in job")
    )
    return [(start - end).total_seconds() for end, start in zip(ends, starts[1:], strict=False)]


def run(cell, backend, minutes):
    count = minutes * 60 * JOBS // TASK_SECONDS
    runs, began = submit(backend, count), time.monotonic()
    while (report := saved.report(record := records.read("run")))["tasks"]["done"] < count:
        assert not record.ending, record.ending
        time.sleep(5)
    elapsed, gaps = time.monotonic() - began, seconds_without_scheduler()
    wait_until(lambda: not cell.queue(), 180)

    with DRMAACluster.from_name("run") as cluster, cluster.get_client() as client:
        assert client.gather(client.get_dataset("squares")) == [n * n for n in range(count)]
        assert not cluster.workers
        usage = cluster.usage()
    size = saved.journal_path(record).stat().st_size
    cluster.shutdown()
    wait_until(lambda: not cell.queue())
    print(f"{count:,} tasks of {TASK_SECONDS} s on {JOBS} jobs, in {elapsed / 60:.1f} min")
    print(f"Schedulers' jobs: {len(gaps) + 1}. Workers' jobs: {usage.jobs}")
    print(
        f"Without a scheduler at a hand-over: {sum(gaps) / len(gaps):.1f} s, at most {max(gaps):g}"
    )
    print(f"Failed: {report['tasks']['failed']}. Repeated: {sum(runs().values()) - count}")
    print(f"Busy: {usage.busy:.0%} of {usage.core_hours:.2f} core-hours. Journal: {size:,} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--minutes", type=int, default=30, help="the length without hand-overs")
    arguments = parser.parse_args()
    kind, backend = SYSTEMS[arguments.system]
    with kind() as cell, tempfile.TemporaryDirectory() as directory:
        os.environ.update(cell.env, HOME=directory, XDG_STATE_HOME=directory)
        os.chdir(directory)
        run(cell, backend, arguments.minutes)


if __name__ == "__main__":
    main()
