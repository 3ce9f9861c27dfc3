"""What programs and stored files rely on. Add to these lists, and never take from them.

This file uses only the public API, so it also passes on every earlier release.
"""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import dask.config
import distributed
import pytest
import yaml

import dask_drmaa

pytestmark = pytest.mark.core

FIXTURES = Path(__file__).with_name("fixtures")
ERRORS = "LibraryLoadError LibraryNotFoundError SubmissionError UnreachableError WorkerStartError"
EXPORTS = f"Adaptive BatchSystemError DRMAACluster SGECluster connect get_session {ERRORS}"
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
TEMPLATE = {
    **dict.fromkeys(["jobName", "nativeSpecification", "workingDirectory", "outputPath"]),
    **dict.fromkeys(["errorPath", "joinFiles", "jobSubmissionState", "jobEnvironment", "args"]),
    **dict.fromkeys(["remoteCommand", "blockEmail", "deadlineTime", "email", "inputPath"]),
    **dict.fromkeys(["jobCategory", "startTime", "transferFiles"]),
}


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


@pytest.mark.parametrize("form", ["configuration", "keywords"])
def test_every_key_and_keyword_still_has_its_effect(system, form):
    stored = yaml.safe_load((FIXTURES / "drmaa.yaml").read_text())
    keywords = {key.replace("-", "_"): value for key, value in stored["drmaa"].items()}
    keywords["scheduler_options"] = {"host": "127.0.0.1"}
    with dask.config.set(stored if form == "configuration" else {}):
        cluster = system.cluster(**keywords if form == "keywords" else {})
    with dask_drmaa.connect("released.json") as client:
        assert client.submit(os.getenv, "STAGE", resources={"LICENCE": 1}).result(90) == "2"
    cluster.wait_for_workers(2, timeout=90)
    workers = cluster.scheduler.workers.values()
    assert [(each.nthreads, each.memory_limit) for each in workers] == [(1, 2**30)] * 2
    [job] = cluster.workers.values()
    assert job.stdout == job.stderr
    assert Path(job.stderr).is_relative_to(Path("logs").absolute())
    booked = " ".join(system.cell.describe(job.job_id).split())
    asked = ["h_rt=36000", "h_cpu=900", "mem_free=3072M", "smp range: 4", "account: 0123"]
    assert [text for text in [*asked, "job_name: released", "all.q"] if text not in booked] == []


def test_members(system):
    cluster = system.cluster(template=TEMPLATE)
    cluster.template = {"jobName": "assigned", "jobSubmissionState": "drmaa_hold"}
    [job_id] = cluster.start_workers()
    assert "assigned" in system.cell.describe(job_id)
    assert cluster.job_script().startswith("#!/bin/bash\n")
    assert Path(cluster.script).exists()
    assert isinstance(cluster.scheduler, distributed.Scheduler)
    assert cluster.dashboard_link.endswith("/status")

    job = cluster.workers[job_id]
    assert job is cluster.jobs[job_id]
    assert (job.job_id, job.pool, job.host, job.reason) == (job_id, "default", None, None)
    assert (job.stdout[-4:], job.stderr[-4:]) == (".out", ".err")
    cluster.stop_workers(job, sync=True)
    assert (job.state, job.reason, job.exit_status) == ("ended", "stopped by us", None)
    assert isinstance(job.detail, str)

    pool = cluster.add_pool("other")
    assert (pool.name, pool.workers, pool.scale(0), cluster.decisions) == ("other", {}, None, [])
    bounds = {"minimum": 0, "maximum": 3, "interval": 7, "wait_count": 2, "target_duration": 9}
    adaptive = pool.adapt(idle_timeout="5m", **bounds)
    assert {name: getattr(adaptive, name) for name in bounds} == bounds


@pytest.mark.parametrize("name", ["connection-format-1.json", "connection-format-1-no-tls.json"])
def test_a_stored_connection_file_opens_and_is_written_alike(system, name):
    """The fixture's key protects nothing: it is only ever used here, on loopback."""
    stored = json.loads((FIXTURES / name).read_text())
    security = False
    if tls := stored["tls"]:
        roles = ("client", "scheduler", "worker")
        pairs = {f"tls_{role}_{part}": tls[part] for role in roles for part in ("cert", "key")}
        security = distributed.Security(tls_ca_file=tls["ca_file"], **pairs)
    port = int(stored["address"].rpartition(":")[2])
    system.running(1, security=security, scheduler_options={"port": port}, connection_file="new")
    with dask_drmaa.connect(FIXTURES / name) as client:
        assert client.submit(abs, -1).result() == 1
    assert json.loads(Path("new").read_text()) == stored
