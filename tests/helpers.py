"""Small things that many tests need."""

import contextlib
import time
from pathlib import Path

import psutil


def names(cluster):
    return {worker.name for worker in list(cluster.scheduler.workers.values())}


def states(cluster):
    return sorted(str(job.state) for job in cluster.workers.values())


def arrays(job_ids):
    return {job_id.replace("_", ".").split(".")[0] for job_id in job_ids}


def address_of(cluster, name):
    return cluster.scheduler.aliases[name]


def keeper_of(process=None):
    """The one keeper among a process's children."""
    [keeper] = [
        child
        for child in (process or psutil.Process()).children()
        if is_alive(child) and "sessions.keeper" in " ".join(child.cmdline())
    ]
    return keeper


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stays(condition, seconds):
    """Check that something does not change, for which there is no event to wait for."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.1)


def gated(folder):
    """A task that notes each of its starts in ``folder``, and runs until that holds ``open``."""
    folder = Path(folder).absolute()
    folder.mkdir(exist_ok=True)

    def task(number):
        with open(folder / "starts", "a") as starts:
            starts.write(f"{number}\n")
        while not (folder / "open").exists():
            time.sleep(0.05)
        return number

    def starts():
        path = folder / "starts"
        return sorted(map(int, path.read_text().split())) if path.exists() else []

    return task, starts, (folder / "open").touch
