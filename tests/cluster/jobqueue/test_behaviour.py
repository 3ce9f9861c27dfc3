"""One program does the same under dask-jobqueue and under ``dask_drmaa.jobqueue``."""

import json
import sys

import dask.config
import pytest

from dask_drmaa.jobqueue import SLURMCluster

PROGRAM = """
import importlib, json, os, subprocess, sys, time, warnings
from distributed import Client, get_worker

warnings.simplefilter("ignore")
library, seen = importlib.import_module(sys.argv[1]), {}
os.mkdir(name := sys.argv[1])
os.chdir(name)

def until(condition):
    while not condition():
        time.sleep(0.1)

def queue(column):
    return subprocess.check_output(["squeue", "-hr", "-n", name, "-o", column], text=True).split()

def facts():
    worker = get_worker()
    return [worker.state.nthreads, round(worker.memory_manager.memory_limit / 1e8),
            worker.state.total_resources["A"], os.getenv("GREETING"),
            os.path.basename(os.getcwd()) == name]

on_loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
with library.SLURMCluster(
    cores=2, processes=1, memory="1GB", job_name=name, scheduler_options=on_loopback,
    job_script_prologue=["false", "export GREETING=hello"], worker_extra_args=["--resources A=2"],
) as cluster:
    cluster.job_cls.submit_command = "sbatch --nice=7"
    cluster.job_cls.cancel_command = "sh -c 'touch cancelled; scancel $0'"
    seen["bounds"] = [
        [policy.minimum, policy.maximum]
        for keywords in [
            {"maximum": 3, "maximum_memory": "9GB"},
            {"maximum": 9, "maximum_jobs": 4},
            {"minimum_jobs": 0},
            {"maximum": 1, "interval": "100ms", "wait_count": 30},
        ]
        for policy in [cluster.adapt(**keywords)]
    ]
    cluster.scale(0)  # adaptive scaling goes on
    with Client(cluster) as client:
        future = client.submit(facts)
        seen["worker"], seen["nice"] = future.result(90), queue("%y")
        del future
        idle_since = time.monotonic()
        until(lambda: not client.nthreads())
        seen["idle for its 3 s, and not for 20"] = 2.5 < time.monotonic() - idle_since < 19
        until(lambda: not queue("%i"))
    cluster.job_cls.submit_command = "sbatch --hold"
    cluster.adapt(minimum=1)
    until(lambda: queue("%r") == ["JobHeldUser"])
until(lambda: not queue("%i"))
seen["cancelled by the command"] = os.path.exists("cancelled")
print(json.dumps(seen))
"""


@pytest.mark.on("slurm")
def test_both_libraries_do_the_same(system):
    programs = [
        system.spawn(sys.executable, "-c", PROGRAM, module)
        for module in ("dask_jobqueue", "dask_drmaa.jobqueue")
    ]
    outputs = [program.communicate(timeout=180) for program in programs]
    assert [program.returncode for program in programs] == [0, 0], outputs
    theirs, ours = (json.loads(stdout) for stdout, _ in outputs)
    assert ours == theirs
    assert ours == {
        "bounds": [[0, 3], [0, 4], [0, float("inf")], [0, 1]],
        "worker": [2, 10, 2, "hello", True],
        "nice": ["7"],
        "idle for its 3 s, and not for 20": True,
        "cancelled by the command": True,
    }


@pytest.mark.on("local")
@pytest.mark.parametrize(
    ("calls", "configured", "seconds"),
    [
        ([{"wait_count": 120, "interval": "1s"}], {}, 120),
        ([{"wait_count": 120}], {}, 120),
        ([{"interval": "1m"}, {"wait_count": 2}], {}, 120),
        ([{}], {"distributed.adaptive.wait-count": 120}, 120),
        ([{"idle_timeout": 5}, {"wait_count": 120}], {}, 5),
        ([{"maximum": 2}], {}, None),
    ],
)
def test_an_idle_job_is_kept_for_as_long_as_there(system, calls, configured, seconds):
    cluster = system.cluster(SLURMCluster, backend="local", cores=1, memory="1GB")
    with dask.config.set(configured):
        for keywords in calls:
            cluster.adapt(**keywords)
    assert cluster.controller.adaptive_settings("default").idle_timeout == seconds
