"""The HTCondor session on answers that a test pool cannot be made to give, or not quickly."""

import json
from pathlib import Path

import pytest
from usage_meter import meter_sees_lack_of_memory

from dask_drmaa.backends.htcondor import session as htcondor
from dask_drmaa.backends.jobs import VANISHED, Report, State, unknown_state
from dask_drmaa.backends.requests import ClusterTag

TAG = ClusterTag("dask-ab-", Path())
EXITED = "005 ({}.000) 2026-01-02 03:04:05 Job terminated.\n\t(1) Normal termination (return value 3)\n...\n"  # noqa: E501
OTHERS = """\
005 (034.001.000) 2026-01-02 03:04:05 Job terminated.
\t(0) Abnormal termination (signal 9)
\t(0) No core file
...
009 (034.002.000) 2026-01-02 03:04:05 Job was aborted.
\tvia condor_rm (by user a)
...
004 (034.003.000) 2026-01-02 03:04:05 Job was evicted.
\t(0) Job terminated and was requeued
\t(1) Normal termination (return value 1)
...
"""


@pytest.fixture
def session(commands):
    """A session whose condor_q and condor_history show the files ``queue`` and ``history``."""
    Path("queue").touch()
    commands("condor_q", "cat queue")
    commands("condor_history", "cat history")
    commands("condor_version", "echo 'CondorVersion: 23.9.6'")
    return htcondor.HTCondorSession()


def append(text):
    with open("events", "a") as log:
        log.write(text)


def statuses(session, *job_ids):
    return {id: report.exit_status for id, report in session.poll(job_ids, TAG).reports.items()}


@pytest.mark.parametrize(
    ("code", "subcode", "words", "is_memory"),
    [
        (34, 0, "Error from slot1@n1: Job has gone over cgroup memory limit of 9 megabytes.", True),
        (34, 0, "Job has encountered an out-of-memory event.", True),
        (34, 102, "", True),
        (21, 102, "", True),
        (26, 0, "memory usage exceeded request_memory", True),
        (26, 0, "Job exceeded its requested memory", True),
        (34, 104, "Job has exceeded request_disk", False),
        (21, 0, "Error from slot1@bigmemory: policy", False),
        (1, 0, "via condor_hold: memory limit exceeded elsewhere", False),
    ],
)
def test_a_hold_for_memory_is_taken_for_lack_of_memory(session, code, subcode, words, is_memory):
    hold = {"JobStatus": 5, "HoldReasonCode": code, "HoldReasonSubCode": subcode}
    ad = {"ClusterId": 34, "ProcId": 0, "DaskTag": "dask-ab-1", "HoldReason": words, **hold}
    Path("queue").write_text(json.dumps([ad]))
    assert meter_sees_lack_of_memory(session.poll(["34.0"], TAG).reports["34.0"]) == is_memory


def test_endings_are_read_from_the_event_log(session):
    assert statuses(session, "34.0") == {}
    append(EXITED.format("034.000") + OTHERS)
    assert session.poll([f"34.{index}" for index in range(4)], TAG).reports == {
        "34.0": Report(State.ENDED, exit_status=3),
        "34.1": Report(State.ENDED, exit_status=137),
        "34.2": VANISHED,
    }


def test_each_event_is_read_once_and_only_when_it_is_complete(session):
    old, new = EXITED.format("034.000"), EXITED.format("035.1000")
    append(old + new[:70])
    assert statuses(session, "35.1000") == {}
    Path("events").write_text(old.replace("value 3", "value 4") + new)
    assert statuses(session, "34.0", "35.1000") == {"34.0": 3, "35.1000": 3}


def test_an_event_log_that_was_deleted_is_read_from_its_new_start(session):
    append(EXITED.format("034.000"))
    assert statuses(session, "34.0") == {"34.0": 3}
    Path("events").write_text(EXITED.format("035.000") + EXITED.format("035.001"))
    assert statuses(session, "35.0") == {"35.0": 3}


def test_only_the_newest_endings_that_nobody_asks_about_are_kept(session, monkeypatch):
    monkeypatch.setattr(htcondor, "_SPARE_ENDINGS", 2)
    job_ids = [f"34.{index}" for index in range(9)]
    append("".join(map(EXITED.format, job_ids)))
    assert list(statuses(session, "34.0")) == ["34.0"]
    assert set(statuses(session, *job_ids)) == {"34.0", "34.7", "34.8"}


def test_an_event_log_in_another_format_is_left_to_condor_history(session):
    append('{"MyType": "SubmitEvent"}\n')
    ads = [{"ProcId": 0, "JobStatus": 4, "ExitCode": 3}, {"ProcId": 1, "JobStatus": 2}]
    Path("history").write_text(json.dumps([{"ClusterId": 34, **ad} for ad in ads]))
    assert statuses(session, "34.0", "34.1") == {"34.0": 3}


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"JobStatus": 9}, Report(State.QUEUED, detail="blocked")),
        ({"JobStatus": 10}, Report(State.QUEUED, detail="preparing")),
        ({"JobStatus": 11}, unknown_state("JobStatus 11")),
        ({"MaxRuntime": 60, "AllowedExecuteDuration": 90}, Report(State.RUNNING, walltime=60)),
        (
            {"MaxRuntime": "/Expr(X)/", "JobFlavour": "espresso"},
            Report(State.RUNNING, walltime=1200),
        ),
    ],
)
def test_states_and_time_limits_of_other_pools(session, facts, expected):
    ad = {"ClusterId": 34, "ProcId": 0, "DaskTag": "dask-ab-1", "JobStatus": 2, **facts}
    Path("queue").write_text(json.dumps([ad]))
    assert session.poll(["34.0"], TAG).reports["34.0"] == expected
