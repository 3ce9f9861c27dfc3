"""Fixtures that give a test a real batch system, and check that it is left clean."""

import contextlib
import importlib
import logging
import os
import re
import shutil
import subprocess
import sys
import textwrap
import traceback
import uuid
import zlib

import dask.config
import psutil
import pytest
from cells import (
    PBS,
    GridEngine,
    HTCondor,
    Local,
    Slurm,
    Toy,
    TwoHostGridEngine,
    TwoHostPBS,
    network,
    pbs,
    wait_until,
)
from cells.gridengine import PROGRAMS
from helpers import KEEPER, ON_LOOPBACK, keepers, write_module

import dask_drmaa
from dask_drmaa.detached import records, stopping

#: The variables that name libraries built by hand.
LIBRARIES = {"slurm-drmaa": "TEST_SLURM_DRMAA", "pbs-drmaa": "TEST_PBS_DRMAA"}
#: For each system: its cell, and the backend that reaches it.
SYSTEMS = {
    "gridengine": (GridEngine, "drmaa"),
    "slurm": (Slurm, "slurm"),
    "slurm-drmaa": (Slurm, "drmaa"),
    "htcondor": (HTCondor, "htcondor"),
    "pbs": (PBS, "pbs"),
    "pbs-history": (PBS, "pbs"),
    "pbs-drmaa": (PBS, "drmaa"),
    "local": (Local, "local"),
    "toy": (Toy, "toy"),
}
#: Each must be chosen alone, and runs only the tests that name it.
TWO_HOSTS = {"two-gridengine": (TwoHostGridEngine, "drmaa"), "two-pbs": (TwoHostPBS, "pbs")}
#: After a system's name and a plus sign: where the scheduler of a detached cluster runs.
SCHEDULER_JOBS = {"process": None, "job": {}}
GROUPS = {
    # The toy plug-in runs only the tests that name it, which are those of the contract.
    "all": [name for name in SYSTEMS if name != "toy"],
    "batch": [name for name in SYSTEMS if name not in ("local", "toy")],
    "pbs-commands": ["pbs", "pbs-history"],
    "pbses": ["pbs", "pbs-history", "pbs-drmaa"],
    "slurms": ["slurm", "slurm-drmaa"],
    "wide": ["slurm", *TWO_HOSTS],
    "scheduler-jobs": ["gridengine+job", "slurm+job", "htcondor+job", "pbs+job"],
    "detached": ["gridengine+process", "slurm+job", "htcondor+job", "pbs+job"],
}
COMMANDS = ["qstat", "qdel", "qalter", "sbatch", "squeue", "scancel", "condor_q", "condor_rm"]
#: Dask's watch on itself takes more than half of an idle cluster's CPU time.
THRIFTY = {
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}

#: The first lines of each driver that a test runs in a process of its own.
#: A client of any scheduler in another process logs this timeout at about one exit in
#: a hundred, with plain Dask too: its loop stops just as the timer of its last batch runs out.
PREAMBLE = (
    "import logging, sys, time; from dask_drmaa import *; logging.getLogger('asyncio').addFilter("
    """lambda record: "exception=TimeoutError('Timeout')" not in record.getMessage())\n"""
)


def pytest_addoption(parser):
    built = [name for name, variable in LIBRARIES.items() if variable in os.environ]
    if "TEST_OPENPBS" in os.environ:
        built += ["pbs", "pbs-history"]
    usual = ",".join(["gridengine", "slurm", "local", "toy", *built])
    known = ", ".join(SYSTEMS | TWO_HOSTS)
    parser.addoption("--systems", default=usual, help=f"of {known}; default: {usual}")
    parser.addoption("--gpu", action="store_true", help="run the tests that need a real GPU too")
    parser.addoption("--browser", action="store_true", help="run the tests in Chromium too")


def pytest_configure(config):
    os.environ.update(THRIFTY)
    dask.config.refresh()
    chosen = config.getoption("systems")
    if "two-" in chosen or ("pbs" in chosen and not PBS.missing()):
        network.leave()


def pytest_generate_tests(metafunc):
    """A test runs on Grid Engine, or on the systems that its ``on`` mark names."""
    if "system" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("on")
        names = mark.args if mark else ["gridengine"]
        systems = [system for name in names for system in GROUPS.get(name, [name])]
        metafunc.parametrize("system", systems, indirect=True)


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("systems").split(",")
    if unknown := set(chosen) - set(SYSTEMS | TWO_HOSTS):
        raise pytest.UsageError(f"--systems has no {unknown}")

    def is_chosen(item):
        if any(
            item.get_closest_marker(it) and not config.getoption(it) for it in ("gpu", "browser")
        ):
            return False
        if "system" not in item.fixturenames:
            return chosen[0] not in TWO_HOSTS
        return item.callspec.params["system"].partition("+")[0] in chosen

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)
    if hasattr(config, "workerinput"):  # in parallel, mix tests that wait with those that compute
        items.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("PATH", str(PROGRAMS), prepend=":")


@pytest.fixture(autouse=True)
def own_log_filters(monkeypatch):
    """Restore our log filters, or a command run in this process would hide later warnings."""
    monkeypatch.setattr(logging.getLogger("dask_drmaa"), "filters", [])


@pytest.fixture(autouse=True)
def no_plugin_fails(monkeypatch):
    """Fail a test in which a scheduler's plug-in raises. Dask logs that only as information."""
    errors = []

    def note(record):
        if record.msg == "Plugin failed with exception":
            errors.append("".join(traceback.format_exception(record.exc_info[1])))
        return True

    logger = logging.getLogger("distributed.scheduler")
    monkeypatch.setattr(logger, "filters", [note, *logger.filters])
    yield
    assert not errors, errors[0]


@pytest.fixture
def strict_schedulers(tmp_path):
    """Have detached schedulers check their own state, and fail a test if one logs an error."""
    with dask.config.set({"distributed.scheduler.validate": True}):
        yield
    for log in tmp_path.glob("dask-logs/*/scheduler.*"):
        text = log.read_text()
        assert not re.search(r"AssertionError|Plugin failed|background step failed", text), text


@pytest.fixture(scope="session")
def cells():
    with contextlib.ExitStack() as stack:
        started = {}

        def get(kind):
            if missing := kind.missing():
                pytest.fail(f"{kind.__name__} is not installed ({missing[0]}). Run scripts/test.")
            if kind not in started:
                started[kind] = stack.enter_context(kind())
            return started[kind]

        yield get


class System:
    """A cell, and ways to start clusters on it."""

    def __init__(self, name, cell, stack):
        self.name, _, self.detached = name.partition("+")
        self.cell, self.stack = cell, stack
        stack.callback(self.stop_detached)

    def cluster(self, kind=None, **keywords):
        return self.stack.enter_context(self.unopened(kind, **keywords))

    def unopened(self, kind=None, **keywords):
        kind = kind or dask_drmaa.DRMAACluster
        if not self.detached:
            return kind(**keywords)
        keywords.setdefault("scheduler_job", SCHEDULER_JOBS[self.detached])
        return kind.detached(keywords.pop("name", f"c{uuid.uuid4().hex[:6]}"), **keywords)

    def stop_detached(self):
        for name in records.names():
            stopping.stop(records.read(name))

    def running(self, n, **keywords):
        """Start a cluster with ``n`` workers, and return it with its client."""
        cluster = self.cluster(**keywords)
        cluster.scale(n)
        client = self.client(cluster)
        cluster.wait_for_workers(n, timeout=90)
        return cluster, client

    def client(self, cluster):
        return self.stack.enter_context(cluster.get_client())

    def spawn(self, *command, **keywords):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = psutil.Popen(command, text=True, start_new_session=True, **pipes, **keywords)
        self.stack.enter_context(process)
        self.stack.callback(lambda: process.poll() is None and process.kill())
        return process

    def driver(self, code):
        """Run ``code`` in a Python of its own."""
        return self.spawn(sys.executable, "-u", "-c", PREAMBLE + textwrap.dedent(code))

    def drivers_at_once(self, count, code):
        """Start drivers, and let them run ``code`` together when all have imported Dask."""
        drivers = [self.driver(f"DRMAACluster; print(); input(); {code}") for _ in range(count)]
        for driver in drivers:
            driver.stdout.readline()
        for driver in drivers:
            print(file=driver.stdin, flush=True)
        return drivers

    def queue(self):
        """Return the batch system's jobs, without those of detached schedulers."""
        schedulers = [records.read(name).job_id for name in records.names()]
        return {id: state for id, state in self.cell.queue().items() if id not in schedulers}


@pytest.fixture
def system(request, cells, monkeypatch):
    """Give a test a real batch system, and fail it if it leaves a job or a keeper behind."""
    name = request.param.partition("+")[0]
    kind, backend = (SYSTEMS | TWO_HOSTS)[name]
    cell = cells(kind)
    env = {**cell.env, "DASK_DRMAA__BACKEND": backend}
    listening = {**ON_LOOPBACK, "host": network.ADDRESS} if name in TWO_HOSTS else ON_LOOPBACK
    env["DASK_DRMAA__SCHEDULER_OPTIONS"] = repr(listening)
    if variable := LIBRARIES.get(name):
        env["DRMAA_LIBRARY_PATH"] = os.environ.get(variable) or pytest.fail(f"Set {variable}.")
    if issubclass(kind, PBS):
        cell.manage(f"set server job_history_enable={name == 'pbs-history'}")
        # Grid Engine has commands of the same names. Any of the test's own stay in front.
        monkeypatch.setenv("PATH", os.environ["PATH"].replace(str(PROGRAMS), str(pbs.PROGRAMS)))
    if kind is Toy:
        monkeypatch.setenv("PATH", str(Toy.bin), prepend=":")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    settings = {"drmaa": {"backend": backend, "scheduler_options": dict(listening)}}
    with dask.config.set(settings), contextlib.ExitStack() as stack:
        yield System(request.param, cell, stack)
    # What is left is removed, or every later test of this process would fail too.
    try:
        wait_until(lambda: not cell.queue(), 30)
    except AssertionError:
        left = cell.queue()
        cell.cancel(*left)
        pytest.fail(f"Jobs were left behind: {left}")
    try:
        wait_until(lambda: not keepers())
    except AssertionError:
        for keeper in keepers():
            keeper.kill()
        pytest.fail("A keeper was left behind.")


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Put a shell script in front of a command, which it has as ``$real``."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", str(directory), prepend=":")

    def replace(name, script):
        real = shutil.which(name, path=os.environ["PATH"].replace(f"{directory}:", ""))
        (directory / name).write_text(f"#!/bin/bash\nreal={real}\n{script}\n")
        (directory / name).chmod(0o755)

    return replace


@pytest.fixture
def calls(commands, tmp_path):
    """Give a function that lists the batch system's commands that keepers have run so far."""
    log = tmp_path / "calls"
    log.touch()
    record = f'grep -qaF {KEEPER} /proc/$PPID/cmdline && echo "${{0##*/}}" >> {log}'
    for name in COMMANDS:
        commands(name, f'{record}\nexec $real "$@"')
    return lambda: log.read_text().split()


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """Write a module in a new directory on ``sys.path``, and import it."""

    def make(text):
        name = f"model_{uuid.uuid4().hex}"
        write_module(tmp_path / f"{name} directory/{name}.py", text)
        monkeypatch.syspath_prepend(tmp_path / f"{name} directory")
        return importlib.import_module(name)

    return make


@pytest.fixture
def warned(caplog):
    """Give a function that lists our warnings so far that contain some text."""
    return lambda text="": [
        record.getMessage()
        for record in caplog.records
        if record.name == "dask_drmaa" and text in record.getMessage()
    ]
