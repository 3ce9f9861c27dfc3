"""Small things that many tests need."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import psutil
from cells import wait_until

from dask_drmaa.backends.keeper import server
from dask_drmaa.config.options import JobOptions
from dask_drmaa.control.history import History
from dask_drmaa.detached import records
from dask_drmaa.state.cluster import ClusterState

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
STATE = Path(".local/state/dask-drmaa")
FORMAT_1 = FIXTURES / "record-1.json"
#: In a keeper's command line.
KEEPER = server.__name__
ON_LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
COMMAND = str(Path(sys.executable).with_name("dask-drmaa"))


def run(*arguments):
    """Our command."""
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=200)


def output(*arguments):
    """Run a command that must succeed, and return what it prints."""
    done = run(*arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def names(cluster):
    return {worker["name"] for worker in cluster.controller.workers().values()}


def states(cluster):
    return sorted(str(job.state) for job in cluster.workers.values())


def arrays(job_ids):
    return {re.match(r"\d+", job_id)[0] for job_id in job_ids}


def address_of(cluster, name):
    return {it["name"]: address for address, it in cluster.controller.workers().items()}[name]


def stored_record(**changes):
    """Save a detached cluster's record of format 1, and return its path."""
    path = STATE / "night/0123abcd/record.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({**json.loads(FORMAT_1.read_text()), **changes}))
    return path


def service_of(name):
    """The process that runs a detached cluster."""
    return psutil.Process(records.read(name).pid)


def keepers(process=None):
    children = (process or psutil.Process()).children()
    return [child for child in children if KEEPER in command_line(child)]


def command_line(process):
    """Empty only if it has ended. Linux shows none while a keeper replaces its program."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while is_alive(process):
            if words := process.cmdline():
                return " ".join(words)
    return ""


def keeper_of(process=None):
    """The one keeper among a process's children. A scheduler in a job briefly has a second."""
    [keeper] = wait_until(lambda: len(found := keepers(process)) == 1 and found)
    return keeper


def bare_job_set():
    """A set of jobs with no controller, and what users would see of it."""
    state, history = ClusterState({}, max_jobs=10_000), History()
    state.events.subscribe(history.record)
    state.add_pool("default", JobOptions())
    return state.pools["default"].base, history


def write_module(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))


def no_load(job):
    return 0, 0, 0


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def job_processes(client, address):
    """Of the job with this worker, its shell first."""
    worker = psutil.Process(client.run(os.getpid, workers=[address])[address])
    shell = [each for each in worker.parents() if re.match(r"bash|slurm_script|.*job", each.name())]
    ours = [each for each in shell if re.search(r"job\.sh|slurm_script", str(each.cmdline()))]
    return [ours[-1], *ours[-1].children(recursive=True)]


def node_processes(pid):
    """Of the node that has the worker with this process id, from its script's shell down."""
    shells = [each for each in psutil.Process(pid).parents() if "node.sh" in str(each.cmdline())]
    top = next(each for each in reversed(shells) if each.cmdline()[0] == "/bin/bash")
    return [top, *top.children(recursive=True)]


@contextlib.contextmanager
def stopped(processes):
    for each in processes:
        each.suspend()
    try:
        yield
    finally:
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()


def stays(condition, seconds):
    """Check that something does not change, for which there is no event to wait for."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.1)


def gated(directory):
    """A task that notes each of its starts in ``directory``, and runs until that holds ``open``."""
    directory = Path(directory).absolute()
    directory.mkdir(exist_ok=True)

    def task(number):
        with open(directory / "starts", "a") as starts:
            starts.write(f"{number}\n")
        while not (directory / "open").exists():
            time.sleep(0.05)
        return number

    def starts():
        path = directory / "starts"
        return sorted(map(int, path.read_text().split())) if path.exists() else []

    return task, starts, (directory / "open").touch


def counted(directory):
    """Wrap functions so that their finished runs are noted in ``directory``, and count those."""
    path = Path(directory).absolute() / "runs"
    path.touch()

    def run_counted(name, function, *arguments):
        value = function(*arguments)
        with open(path, "a") as runs:
            runs.write(f"{name}\n")
        return value

    return run_counted, lambda: dict(Counter(path.read_text().split()))


def store_files(directory="dask-logs"):
    return sorted(Path(directory).glob("**/*.records"))


def wait_until_stored(cluster, results):
    wait_until(lambda: cluster.usage().stored_results == results)


def end_all_jobs(system, cluster):
    cluster.scale(0)
    wait_until(lambda: not cluster.workers and not system.queue())


def kill_with_its_keeper(service):
    both = [*keepers(service), service]
    with stopped(both):
        for process in both:
            process.kill()
    wait_until(lambda: not any(map(is_alive, both)))


def key_files():
    """Return the files under the working directory that hold a private key."""
    files = filter(Path.is_file, Path().rglob("*"))
    return [path for path in files if re.search(rb"BEGIN [A-Z ]*PRIVATE", path.read_bytes())]


def kill_scheduler(name):
    """Kill a detached cluster's scheduler, and wait until it has gone."""
    service = service_of(name)
    service.kill()
    wait_until(lambda: not is_alive(service))


def status_of(name):
    return json.loads(output("status", name, "--json"))


def wait_for_tasks(cluster, **counts):
    """Wait until the cluster has these numbers of tasks, as in ``done=3``."""
    wait_until(lambda: counts.items() <= cluster.controller.snapshot().tasks._asdict().items(), 120)


def http_get(host, port, path, wrapper=(), headers=""):
    """Return the answer that a command gets behind ``wrapper``, which may change its user."""
    request = f"GET {path} HTTP/1.0\r\nHost: {host}:{port}\r\n{headers}\r\n"
    script = f'exec 3<>/dev/tcp/{host}/{port} && printf %s "$0" >&3 && cat <&3'
    command = [*wrapper, "bash", "-c", script, request]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def http_status(*arguments):
    return int(http_get(*arguments).split()[1])
