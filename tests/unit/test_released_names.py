"""The names, signatures and flags that programs rely on.

Take one away only with an upgrade step in the changelog.
"""

import importlib
import inspect
import re
import subprocess
import sys

import distributed
import pytest

import dask_drmaa

pytestmark = pytest.mark.core

ERRORS = "LibraryLoadError LibraryNotFoundError SubmissionError UnreachableError WorkerStartError"
CLASSES = f"Adaptive BatchSystemError DRMAACluster SGECluster TaskTimeoutError {ERRORS}"
EXPORTS = f"{CLASSES} connect time_left"
SIGNATURES = {
    "__init__": "template=None, *, asynchronous=False, loop=None, **keywords",
    "scale": "n=None, *, jobs=None, cores=None, memory=None",
    "scale_up": "n",
    "scale_down": "workers",
    "start_workers": "n=1, **overrides",
    "stop_workers": "ids, sync=False",
    "adapt": f"Adaptive={dask_drmaa.Adaptive!r}, **keywords",
    "add_pool": "name, **overrides",
    "wait_for_workers": "n_workers, timeout=None",
    "job_script": "",
    "get_logs": "cluster=True, scheduler=True, workers=True",
    "get_client": "",
    "close": "timeout=None",
    "close_others": "",
    "shutdown": "",
    "usage": "",
    "detached": "name, scheduler_job=None, *, asynchronous=False, loop=None, **keywords",
    "from_name": "name, *, asynchronous=False, loop=None",
}
#: The clusters of ``dask_drmaa.jobqueue``, by the module that also has each.
JOBQUEUE = {
    "htcondor": "HTCondorCluster",
    "lsf": "LSFCluster",
    "pbs": "PBSCluster",
    "sge": "SGECluster",
    "slurm": "SLURMCluster",
}
JOBQUEUE_SIGNATURES = {
    **SIGNATURES,
    "__init__": "n_workers=0, job_cls=None, loop=None, **keywords",
    "scale": "n=None, jobs=0, memory=None, cores=None",
}
FLAGS = """
    --help --version --cores --processes --memory --walltime --gpus --queue --account --project
    --job-name --parallel-environment --memory-resource --gpu-resource --python --script --interface
    --local-directory --death-timeout --start-timeout --backend --dialect --log-directory
    --max-jobs --job-extra-directives --job-directives-skip --job-script-prologue
    --job-script-epilogue --worker-extra-args --env --resources --no-nanny --host --port
    --contact-address --dashboard-address --nodes --retry-timeout --max-idle --max-core-hours
    --login-shell --no-job-arrays
"""
BOUNDS = "--minimum --maximum --idle-timeout"


def signature(kind, method):
    """Return the parameters of a method as text, without annotations and ``self`` or ``cls``."""
    function = getattr(kind, method)
    parameters = inspect.signature(getattr(function, "__func__", function)).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare[1:]))


def test_exports():
    from dask_drmaa.adaptive import Adaptive

    assert sorted(dask_drmaa.__all__) == sorted(EXPORTS.split())
    assert all(callable(getattr(dask_drmaa, name)) for name in EXPORTS.split())
    assert Adaptive is dask_drmaa.Adaptive
    assert issubclass(Adaptive, distributed.Adaptive)
    assert issubclass(dask_drmaa.SGECluster, dask_drmaa.DRMAACluster)
    for name in ERRORS.split():
        assert issubclass(getattr(dask_drmaa, name), dask_drmaa.BatchSystemError)


@pytest.mark.parametrize("method", SIGNATURES)
def test_signatures(method):
    assert signature(dask_drmaa.DRMAACluster, method) == f"({SIGNATURES[method]})"


@pytest.mark.parametrize(("module", "name"), JOBQUEUE.items())
def test_jobqueue_clusters(module, name):
    kind = getattr(importlib.import_module("dask_drmaa.jobqueue"), name)
    assert kind is getattr(importlib.import_module(f"dask_drmaa.jobqueue.{module}"), name)
    assert issubclass(kind, dask_drmaa.DRMAACluster)
    assert kind.config_name == module
    for method, parameters in JOBQUEUE_SIGNATURES.items():
        assert signature(kind, method) == f"({parameters})"


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("", f"{FLAGS} {BOUNDS} --name --no-tls --connection-file"),
        ("demo", f"{FLAGS} --name --no-tls --timeout"),
        ("doctor", f"{FLAGS} --name --no-tls --timeout"),
        ("start", f"{FLAGS} {BOUNDS} --scheduler-job --unused-timeout --connection-file"),
        ("list", "--help --json"),
        ("status", "--help --json"),
        ("scale", f"--help {BOUNDS} --pool --max-core-hours"),
        ("logs", "--help"),
        ("stop", "--help"),
    ],
    ids=lambda text: "flags" if "--" in text else text or "serve",
)
def test_flags(command, flags):
    line = [sys.executable, "-m", "dask_drmaa", *command.split(), "-h"]
    shown = subprocess.check_output(line, text=True)
    assert set(flags.split()) <= set(re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", shown))
