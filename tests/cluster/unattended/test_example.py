"""The worked sweep in examples/ runs as the manual shows it."""

import csv
import shutil
import subprocess
import sys

import pytest
from cells import wait_until
from helpers import ROOT, output, run

from dask_drmaa.detached import records, saved


def python(script):
    return subprocess.check_output([sys.executable, script], text=True, timeout=200)


@pytest.mark.on("slurm")
def test_a_sweep_from_the_evening_to_the_morning_after(system):
    shutil.copytree(ROOT / "examples/sweep", ".", dirs_exist_ok=True)
    assert "Submitted" in python("submit.py")
    record = records.read("sweep")
    wait_until(lambda: saved.report(record)["tasks"]["done"] == 294, 180)
    wait_until(lambda: not system.queue())
    system.cell.cancel(records.read("sweep").job_id)
    wait_until(lambda: not system.cell.queue())

    assert output("status", "sweep").startswith("Tasks: 294 done, 6 failed, 0 running, 0 pending.")
    assert "mean_population(4.06) failed at" in output("failures", "sweep")
    assert python("collect.py").count("ValueError('the population is negative") == 6
    assert not system.queue()
    with open("results.csv") as file:
        means = {row["rate"]: float(row["mean"]) for row in csv.DictReader(file)}
    assert (len(means), means["2.0"], means["2.5"]) == (294, 0.5, pytest.approx(0.6, abs=1e-4))
    assert "dropped 295 published results and 0 unfinished tasks" in run("stop", "sweep").stdout
