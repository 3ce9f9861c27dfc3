"""The names, signatures and flags that programs rely on.

Take one away only with an upgrade step in the changelog.
"""

import inspect
import re
import subprocess
import sys

import distributed
import pytest

import dask_drmaa

pytestmark = pytest.mark.core

ERRORS = "LibraryLoadError LibraryNotFoundError SubmissionError UnreachableError WorkerStartError"
EXPORTS = f"Adaptive BatchSystemError DRMAACluster SGECluster connect {ERRORS}"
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
}
FLAGS = """
    --help --version --cores --processes --memory --walltime --gpus --queue --account --project
    --job-name --parallel-environment --memory-resource --gpu-resource --python --script --interface
    --local-directory --death-timeout --start-timeout --backend --dialect --log-directory --name
    --max-jobs --job-extra-directives --job-directives-skip --job-script-prologue
    --job-script-epilogue --worker-extra-args --env --resources --no-nanny --host --port
    --contact-address --dashboard-address --no-tls
"""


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
    parameters = inspect.signature(getattr(dask_drmaa.DRMAACluster, method)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters][1:])
    assert str(bare) == f"({SIGNATURES[method]})"


@pytest.mark.parametrize(
    ("command", "own"),
    [
        ([], "--minimum --maximum --idle-timeout --connection-file"),
        (["demo"], "--timeout"),
        (["doctor"], "--timeout"),
    ],
)
def test_flags(command, own):
    shown = subprocess.check_output([sys.executable, "-m", "dask_drmaa", *command, "-h"], text=True)
    listed = re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", shown)
    assert {*FLAGS.split(), *own.split()} <= set(listed)
