"""Answers that the test cells cannot be made to give, as text."""

import time
from pathlib import Path

import pytest

from dask_drmaa.backends.requests import ClusterTag
from dask_drmaa.backends.slurm.session import SlurmSession


@pytest.fixture
def listed(commands):
    """Slurm's report on a job, for a line of squeue with these fields."""

    def report(state, reason="None", partition="main", limit="UNLIMITED", preempted="N/A", nodes=1):
        end = int(time.time()) + 100
        line = f"7_1|{state}|0|node|node|0:05|cpu=1,node={nodes}|N/A|{partition}|{limit}|{end}|"
        line += f"{preempted}|{reason}|job.sh|a|b|"
        for name, text in {
            "scontrol": "MaxNodes=UNLIMITED TotalNodes=2",
            "sinfo": "main|64+|1000|5:00|gpu:2|",
            "squeue": line,
        }.items():
            commands(name, f"echo '{text}'")
        return SlurmSession().poll(["7_1"], ClusterTag("dask-a-", Path("/a"))).reports["7_1"]

    return report


@pytest.mark.parametrize(
    ("state", "ours", "alive"),
    [
        ("COMPLETING", "running", False),
        ("STAGE_OUT", "running", False),
        ("REVOKED", "ended", False),
        ("REQUEUE_FED", "queued", True),
        ("SUSPENDED", "held", True),
        ("RESIZING", "running", True),
        ("POWER_UP_NODE", "queued", True),
        ("NEWER", "held", True),
    ],
)
def test_slurms_rarer_states(listed, state, ours, alive):
    assert (listed(state).state, listed(state).alive) == (ours, alive)


@pytest.mark.parametrize("state", ["RUNNING", "COMPLETING", "COMPLETED", "CANCELLED"])
def test_preemption_shows_through_any_state(listed, state):
    assert listed(state, preempted="1700000000").detail == "PREEMPTED"


def test_a_time_limit_of_days_is_read(listed):
    report = listed("RUNNING", limit="2-01:00:00")
    assert (report.walltime, 0 < report.time_left <= 100) == (49 * 3600, True)


@pytest.mark.parametrize(
    ("reason", "never"),
    [
        *[
            (word, True)
            for word in ("QOSMaxWallDurationPerJobLimit", "AssocMaxGRESPerJob", "QOSMinGRES")
        ],
        *[(word, False) for word in ("QOSMaxCpuPerUserLimit", "AssocGrpCpuLimit", "Reservation")],
        *[(word, False) for word in ("PartitionDown", "PartitionNodeLimit", "InvalidAccount")],
    ],
)
def test_only_a_limit_on_one_job_is_unschedulable(listed, reason, never):
    report = listed("PENDING", reason)
    assert report.unschedulable == never == ("main: 64 cores, 1000 MiB, gpu:2" in report.detail)
    assert not listed("PENDING", reason, partition="main,long").unschedulable


def test_a_limit_on_nodes_is_unschedulable_only_if_the_partition_has_too_few(listed):
    verdicts = [listed("PENDING", "PartitionNodeLimit", nodes=n).unschedulable for n in (2, 3)]
    assert verdicts == [False, True]
