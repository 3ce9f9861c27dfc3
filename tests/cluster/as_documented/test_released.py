"""What programs and stored files rely on. Add to these lists, and never take from them.

This file uses only the public API, so it also passes on release 1.0.0.
"""

import json
import os
import shutil
from pathlib import Path

import dask.config
import distributed
import pytest
import yaml
from helpers import FIXTURES, run

import dask_drmaa
from dask_drmaa import jobqueue

pytestmark = pytest.mark.core

TEMPLATE = {
    **dict.fromkeys(["jobName", "nativeSpecification", "workingDirectory", "outputPath"]),
    **dict.fromkeys(["errorPath", "joinFiles", "jobSubmissionState", "jobEnvironment", "args"]),
    **dict.fromkeys(["remoteCommand", "blockEmail", "deadlineTime", "email", "inputPath"]),
    **dict.fromkeys(["jobCategory", "startTime", "transferFiles"]),
}
USAGE_FIELDS = [
    "core_hours",
    "gpu_hours",
    "busy",
    "peak_memory",
    "memory",
    "mean_queue_wait",
    "longest_queue_wait",
    "jobs",
    "endings",
    "advice",
]
LIST_KEYS = [
    "name",
    "state",
    "workers",
    "jobs",
    "started",
    "scheduler",
    "host",
    "pid",
    "job_id",
    "address",
    "log",
]
STATUS_KEYS = [*LIST_KEYS, "dashboard", "pools", "usage", "max_core_hours", "warnings"]
JOB_KEYS = ["job_id", "pool", "state", "host", "exit_status", "reason", "detail", "stderr"]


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


def output(*arguments):
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.on("local")
def test_a_detached_cluster_from_python_and_from_a_shell(system):
    keywords = {"cores": 2, "unused_timeout": "1h", "max_core_hours": 5, "scheduler_job": False}
    with dask_drmaa.DRMAACluster.detached("night", **keywords) as first:
        [job_id] = first.start_workers()
        first.add_pool("large", resources={"LARGE": 1}).adapt(minimum=0, maximum=2)
        with first.get_client() as client:
            client.publish_dataset(total=client.submit(sum, range(1000)))
            assert client.get_dataset("total").result(90) == 499500
        address = first.scheduler_address
    with dask_drmaa.DRMAACluster.detached("night", **keywords) as again:
        assert again.scheduler_address == address
    with pytest.raises(ValueError, match="cores"):
        dask_drmaa.DRMAACluster.detached("night", **{**keywords, "cores": 1})

    [listed] = json.loads(output("list", "--json"))
    assert listed.keys() >= set(LIST_KEYS)
    assert (listed["name"], listed["state"], listed["job_id"]) == ("night", "running", None)
    output("scale", "night", "--max-core-hours", "8")
    status = json.loads(output("status", "night", "--json"))
    assert status.keys() >= set(STATUS_KEYS)
    assert (status["workers"], status["max_core_hours"]) == (1, 8)
    assert status["usage"].keys() >= {*USAGE_FIELDS, "pools"}
    [job] = status["jobs"]
    assert job.keys() >= set(JOB_KEYS)
    assert (job["job_id"], job["pool"], job["state"]) == (job_id, "default", "running")
    size = {"wanted": 0, "adapts": True, "idle": False, "minimum": 0, "maximum": 2}
    assert status["pools"]["large"].items() >= size.items()
    assert isinstance(status["pools"]["large"]["description"], str)
    assert job_id in output("logs", "night")

    cluster = dask_drmaa.DRMAACluster.from_name("night")
    with cluster.get_client() as client:
        assert client.get_dataset("total").result(90) == 499500
    assert (list(cluster.workers), list(cluster.pools)) == ([job_id], ["default", "large"])
    assert (cluster.max_core_hours, hasattr(cluster, "scheduler")) == (8, False)
    cluster.shutdown()
    assert json.loads(output("list", "--json")) == []


@pytest.mark.on("local")
def test_usage_has_its_fields_and_is_saved_like_the_stored_file(system):
    cluster, client = system.running(1, cores=2, memory="4GiB")
    assert client.submit(abs, -1).result() == 1
    client.close()
    cluster.close()
    usage = cluster.usage()
    data = json.loads(json.dumps(usage.to_dict()))
    for figures, plain in [(usage, data), (usage.pools["default"], data["pools"]["default"])]:
        assert [getattr(figures, name) for name in USAGE_FIELDS] == [
            plain[name] for name in USAGE_FIELDS
        ]
    assert (usage.jobs, usage.endings, usage.memory) == (1, {"stopped by us": 1}, 4 * 2**30)
    assert usage.core_hours > usage.gpu_hours == 0

    [path] = Path("dask-logs").glob("*/usage.json")
    saved, stored = (json.loads(file.read_text()) for file in (path, FIXTURES / "usage-1.json"))
    assert saved == {"format": 1, **data}
    assert saved.keys() >= stored.keys()
    assert saved["pools"]["default"].keys() >= stored["pools"]["default"].keys()


@pytest.mark.on("local")
def test_a_stored_usage_file_opens(system):
    stored = json.loads((FIXTURES / "usage-1.json").read_text())
    cluster = dask_drmaa.DRMAACluster.detached("night")
    cluster.close()
    [log_directory] = Path("dask-logs").iterdir()
    shutil.copy(FIXTURES / "usage-1.json", log_directory / "usage.json")
    assert {"format": 1, **cluster.usage().to_dict()}.items() >= stored.items()
    assert "1 stopped by us" in output("stop", "night")


#: Every keyword that dask-jobqueue 0.9 has for all batch systems, except the deprecated ones.
JOBQUEUE_KEYWORDS = {
    "cores": 2,
    "memory": "2GB",
    "processes": 1,
    "interface": "lo",
    "nanny": True,
    "death_timeout": 90,
    "local_directory": "spill",
    "log_directory": "logs",
    "name": "mine",
    "shared_temp_directory": "shared",
    "shebang": "#!/bin/bash",
    "job_name": "released",
    "python": None,
    "worker_command": "distributed.cli.dask_worker",
    "n_workers": 0,
    "worker_extra_args": [],
    "job_extra_directives": [],
    "job_directives_skip": [],
    "job_script_prologue": [],
    "job_script_epilogue": [],
    "config_name": None,
    "silence_logs": "error",
    "security": None,
    "protocol": None,
    "dashboard_address": None,
    "scheduler_cls": distributed.Scheduler,
    "scheduler_options": {"host": "127.0.0.1"},
}


@pytest.mark.on("local")
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("SLURMCluster", {"queue": "q", "account": "a", "job_cpu": 4, "job_mem": "3G"}),
        ("SLURMCluster", {"project": "p", "walltime": "1-02"}),
        ("PBSCluster", {"queue": "q", "account": "a", "project": "p", "walltime": "1:00:00"}),
        ("PBSCluster", {"resource_spec": "select=1:ncpus=2"}),
        ("SGECluster", {"queue": "q", "project": "p", "walltime": 60, "resource_spec": "a=1"}),
        ("LSFCluster", {"queue": "q", "project": "p", "walltime": "1:30", "ncpus": 4}),
        ("LSFCluster", {"mem": 10**9, "lsf_units": "mb", "use_stdin": True}),
        (
            "HTCondorCluster",
            {"disk": "1GB", "submit_command_extra": [], "cancel_command_extra": []},
        ),
    ],
)
def test_jobqueue_clusters_take_the_keywords_of_dask_jobqueue(system, name, own):
    cluster = system.cluster(getattr(jobqueue, name), backend="local", **JOBQUEUE_KEYWORDS, **own)
    assert (cluster.name, cluster.job_name) == ("mine", "released")
    assert "--nthreads=2" in cluster.job_script()
    assert isinstance(cluster.job_header, str)
    assert cluster.adapt(maximum_jobs=3, worker_key=str).maximum == 3


@pytest.mark.on("slurm")
@pytest.mark.parametrize("form", ["keywords", "configuration", "start_workers", "add_pool"])
def test_jobqueue_clusters_take_the_deprecated_spellings(system, form):
    deprecated = {
        "env_extra": ["export STAGE=2"],
        "extra": ["--resources", "LICENCE=1"],
        "job_extra": ["--nice=7"],
        "header_skip": ["--mem"],
    }
    section = {name.replace("_", "-"): value for name, value in deprecated.items()}
    with dask.config.set({"jobqueue.slurm": section} if form == "configuration" else {}):
        keywords = deprecated if form == "keywords" else {}
        cluster = system.cluster(jobqueue.SLURMCluster, cores=1, memory="3GiB", **keywords)
    if form == "add_pool":
        cluster.add_pool("other", **deprecated).scale(1)
    else:
        cluster.start_workers(**deprecated if form == "start_workers" else {})
    future = system.client(cluster).submit(os.getenv, "STAGE", resources={"LICENCE": 1})
    assert future.result(90) == "2"
    booked = system.cell.describe(*cluster.workers)
    assert ("Nice=7" in booked, "Node=3G" in booked) == (True, False)
