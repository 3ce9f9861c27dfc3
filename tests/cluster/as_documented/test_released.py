"""What programs and stored files rely on. Add to these lists, and never take from them.

This file uses only the public API, so it also passes on every earlier release.
"""

import json
import os
from pathlib import Path

import dask.config
import distributed
import pytest
import yaml
from helpers import FIXTURES

import dask_drmaa

pytestmark = pytest.mark.core

TEMPLATE = {
    **dict.fromkeys(["jobName", "nativeSpecification", "workingDirectory", "outputPath"]),
    **dict.fromkeys(["errorPath", "joinFiles", "jobSubmissionState", "jobEnvironment", "args"]),
    **dict.fromkeys(["remoteCommand", "blockEmail", "deadlineTime", "email", "inputPath"]),
    **dict.fromkeys(["jobCategory", "startTime", "transferFiles"]),
}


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
