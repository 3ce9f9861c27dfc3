"""One list names the members of Dask that we rely on, and a Dask that lacks one is refused."""

import ast
import re
import subprocess
import sys

import distributed
import pytest
from helpers import ON_LOOPBACK, ROOT

from dask_drmaa import DRMAACluster
from dask_drmaa.dask_ext import (
    client_overrides,
    cluster,
    comm,
    following_client,
    internals,
    nanny,
    owed,
    owed_client,
    placement,
    removal,
    scheduler,
    shuffles,
    store_scheduler,
    task_worker,
    worker,
)

pytestmark = pytest.mark.core

VERSIONS = f"The versions that work are {internals.OLDEST} to {internals.NEWEST}"
#: Private members of Python's standard library and of Bokeh. The dashboard does without the latter.
NOT_DASKS = {
    "_current_frames",
    "_getframe",
    "_exit",
    "_register_atexit",
    "_run_exitfuncs",
    "_applications",
    "_func",
}


def listed(owner=None):
    tables = [*internals.MEMBERS.items(), *internals.ATTRIBUTES.items()]
    paths = [f"{key}.{name}" for key, names in tables for name in names.split()]
    return {part for path in paths if path.startswith(owner or "") for part in path.split(".")}


def test_every_private_member_that_we_use_is_listed():
    used, ours = set(), set()
    for path in (ROOT / "dask_drmaa/dask_ext").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                is_set_by_us = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
                (ours if is_set_by_us else used).add(node.attr)
    assert "_reschedule" in used
    assert used - ours - NOT_DASKS - listed() == set()


@pytest.mark.parametrize(
    ("owner", "ours"),
    [
        ("Scheduler", scheduler.Scheduler),
        ("Scheduler", store_scheduler.StoreScheduler),
        ("shuffle.ShuffleSchedulerPlugin", shuffles.ShufflePlugin),
        ("Worker", worker.JobWorker),
        ("Nanny", nanny.JobNanny),
        ("comm.tcp.TLS", comm.Comm),
        ("Client", client_overrides.Client),
        ("Client", following_client.FollowingClient),
        ("Client", owed_client.ConfirmingClient),
        ("Scheduler", owed.OwingScheduler),
        ("Scheduler", placement.PlacingScheduler),
        ("Scheduler", removal.RemovingScheduler),
        ("worker_state_machine.WorkerState", task_worker._State),
        ("Worker", task_worker.TaskWorker),
        ("deploy.Cluster", cluster.BaseCluster),
        ("deploy.Cluster", DRMAACluster),
    ],
)
def test_every_override_is_listed(owner, ours):
    [dasks, *_] = [base for base in ours.__mro__ if base.__module__.startswith("distributed.")]
    overrides = {name for name in vars(ours) if hasattr(dasks, name) and name[:2] != "__"}
    overrides.discard("_abc_impl")  # Python adds it to each subclass of an abstract class
    if owner == "deploy.Cluster":  # its public methods are there to be overridden
        overrides = {name for name in overrides if name.startswith("_")}
    assert overrides
    assert overrides - listed(f"{owner}.") == set()


def test_the_oldest_version_is_the_one_that_is_required():
    assert f'"distributed>={internals.OLDEST}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("package", ["dask_drmaa", "dask_drmaa.jobqueue"])
def test_an_import_names_the_versions_that_work(package):
    program = (
        "import distributed; del distributed.Client._handle_cancelled_keys\n"
        f"from {package} import SGECluster"
    )
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert re.search(f"ImportError: .* lacks Client._handle_cancelled_keys.* {VERSIONS}", errors)


@pytest.mark.parametrize(
    ("owner", "name"),
    [("Scheduler", "_reschedule"), ("Nanny", "_on_worker_exit_sync"), ("Worker", "execute")],
)
def test_a_renamed_method_is_an_error_at_the_start(monkeypatch, owner, name):
    for base in getattr(distributed, owner).__mro__:
        if name in vars(base):
            monkeypatch.delattr(base, name)
    with pytest.raises(ImportError, match=f"lacks {owner}.{name},.* {VERSIONS}"):
        DRMAACluster(backend="local", scheduler_options=ON_LOOPBACK)


def test_a_renamed_attribute_is_an_error_at_the_start(monkeypatch):
    construct = distributed.Scheduler.__init__

    def construct_and_rename(self, **keywords):
        construct(self, **keywords)
        self._replicas_lock = vars(self).pop("_replica_lock")

    monkeypatch.setattr(distributed.Scheduler, "__init__", construct_and_rename)
    with pytest.raises(ImportError, match=f"lacks Scheduler._replica_lock,.* {VERSIONS}"):
        DRMAACluster(backend="local")


def test_a_public_name_that_has_gone_from_dask_names_the_versions_too():
    program = (
        "import distributed.utils; del distributed.utils.NoOpAwaitable\n"
        "from dask_drmaa import DRMAACluster"
    )
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert re.search(f"ImportError: .*NoOpAwaitable.* {VERSIONS}", errors)
