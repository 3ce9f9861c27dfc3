"""Detached clusters from a shell."""

import json
import re
import subprocess
import sys

import pytest
from cells import wait_until
from helpers import run

from dask_drmaa import DRMAACluster
from dask_drmaa.cli import main


def output(*arguments):
    done = run(*arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.core
@pytest.mark.on("gridengine")
def test_a_cluster_from_start_to_stop(system):
    started = output("start", "night", "1", "--cores=2", "--scheduler-job", "walltime=2h")
    assert re.search(r"ssh -N -L (\d+):127.0.0.1:\1 -J LOGIN_NODE \S+\n", started)
    program = started.splitlines()[-1].strip() + "; cluster.wait_for_workers(1)"
    subprocess.run([sys.executable, "-c", program], check=True)
    DRMAACluster.detached("night", {"walltime": "2h"}, cores=2).close()
    assert "cores: '2', and here '3'" in run("start", "night", "--cores=3").stderr

    [job_id] = system.queue()
    assert re.search(rf"\n{job_id} +default +running", output("status", "night"))
    assert re.search(r"\nnight +running +1 +1 ", output("list"))
    assert output("scale", "night", "--maximum=3", "--minimum=2") == ""
    wait_until(lambda: len(system.queue()) == 2)
    status = json.loads(output("status", "night", "--json"))
    assert {job["job_id"] for job in status["jobs"]} == set(system.queue())
    assert status["pools"] == {"default": {"wanted": 2, "adapts": True, "minimum": 2, "maximum": 3}}
    assert "Did you mean 'default'" in run("scale", "night", "1", "--pool=defualt").stderr
    assert re.search(rf"(?m)^20\d\d-\d\d-\d\d .* Job {job_id}  running", output("logs", "night"))

    assert "none of its jobs is left" in output("stop", "night")
    assert not system.cell.queue()
    assert output("list") == "No detached cluster is running.\n"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("start", 2, "Missing argument 'NAME'"),
        ("start night 2 --maximum 3", 2, "either a number of workers, or"),
        ("start night --scheduler-job 2d", 2, "write NAME=VALUE"),
        ("start night --no-tls", 1, "only over TLS"),
        ("scale night", 2, "either a number of workers, or"),
        ("scale night many", 2, "'many' is not a number of workers"),
        ("stop night --cores 2", 2, "No such option"),
        ("--cores 2 list", 2, "put list before the options"),
        ("status night", 1, "no detached cluster named 'night'"),
        ("logs ../night", 1, "Bad name"),
    ],
)
def test_a_mistake_gets_one_line(line, status, message, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(line.split()) == status
    [error] = capsys.readouterr().err.splitlines()
    assert message in error
