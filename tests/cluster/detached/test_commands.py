"""Detached clusters from a shell."""

import json
import re
import subprocess
import sys
from unittest.mock import ANY

import pytest
from cells import wait_until
from helpers import COMMAND, output, run

from dask_drmaa import DRMAACluster


@pytest.mark.core
@pytest.mark.on("gridengine")
def test_a_cluster_from_start_to_stop(system):
    started = output("start", "night", "1", "--cores=2", "--scheduler-job", "walltime=2h")
    assert re.search(r"ssh -N -L (\d+):127.0.0.1:\1 -J LOGIN_NODE \S+\n", started)
    program = started.splitlines()[-1].strip() + "; cluster.wait_for_workers(1)"
    subprocess.run([sys.executable, "-c", program], check=True)
    DRMAACluster.detached("night", {"walltime": "2h"}, cores=2).close()
    assert (
        "scheduler_job['walltime']: '2h', and here '3h'"
        in run("start", "night", "--cores=2", "--scheduler-job=walltime=3h").stderr
    )

    [job_id] = system.queue()
    assert re.search(rf"\n{job_id} +default +running", output("status", "night"))
    assert re.search(r"\nnight +running +1 +1 ", output("list"))
    assert output("scale", "night", "--maximum=3", "--minimum=2") == ""
    wait_until(lambda: len(system.queue()) == 2)
    status = json.loads(output("status", "night", "--json"))
    assert {job["job_id"] for job in status["jobs"]} == set(system.queue())
    size = {"wanted": 2, "adapts": True, "minimum": 2, "maximum": 3, "idle": False}
    assert status["pools"] == {"default": {**size, "description": ANY}}
    assert "Did you mean 'default'" in run("scale", "night", "1", "--pool=defualt").stderr
    assert re.search(rf"(?m)^20\d\d-\d\d-\d\d .* Job {job_id}  running", output("logs", "night"))

    assert "none of its jobs is left" in output("stop", "night")
    wait_until(lambda: not system.cell.queue(), 10)  # a cancelled job is listed while it ends
    assert output("list") == "No detached cluster is running.\n"


@pytest.mark.on("slurm")
@pytest.mark.parametrize("size", ["1", "--minimum=1"])
def test_the_size_applies_if_start_is_killed_while_the_schedulers_job_waits(system, size):
    with system.cell.full():
        start = system.spawn(COMMAND, "start", "night", size, "--scheduler-job=cores=1")
        wait_until(lambda: '"state": "queued"' in output("list", "--json"))
        start.kill()
    wait_until(lambda: list(system.queue().values()) == ["running"])


@pytest.mark.on("slurm")
def test_a_start_that_is_refused_says_so_and_leaves_no_cluster(system):
    done = run("start", "night", "1", "--queue=nope")
    assert done.returncode == 1
    assert done.stderr.count("refused the submission") == 1
    assert output("list", "--json") == "[]\n"


def test_the_command_that_loses_results_says_so(system):
    cluster = DRMAACluster.detached("night", n_workers=1, max_store=0)
    with cluster, cluster.get_client() as client:
        client.publish_dataset(data=client.scatter([1]))
    assert "will be lost" in run("scale", "night", "0").stderr
