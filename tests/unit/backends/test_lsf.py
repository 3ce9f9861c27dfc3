"""The LSF session on answers written from IBM's manuals. No LSF has run these."""

import json
import math
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from cells import wait_until
from helpers import ON_LOOPBACK, states
from usage_meter import meter_sees_lack_of_memory

from dask_drmaa import DRMAACluster, SubmissionError, UnreachableError
from dask_drmaa.backends.lsf.session import LSFSession, memory_unit
from dask_drmaa.backends.options import read_clock
from dask_drmaa.backends.requests import ClusterTag
from dask_drmaa.jobqueue import LSFCluster

TAG = ClusterTag("dask-ab-", Path("/logs/private"))


def listed(*records):
    records = [
        job if "ERROR" in job else {"JOBID": "34", "JOBINDEX": "1", **job} for job in records
    ]
    answer = {"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}
    Path("listing").write_text(json.dumps(answer))


@pytest.fixture(autouse=True)
def lsf(commands, tmp_path, monkeypatch):
    """bjobs shows the file ``listing``. The others note their arguments."""
    monkeypatch.setenv("LSF_ENVDIR", str(tmp_path))
    listed()
    commands("bjobs", f"cat {tmp_path}/listing")
    commands("bsub", 'printf "%q " "$@" > bsub; echo "Job <34> is submitted to queue <normal>."')
    commands("bkill", 'echo "$@" >> bkill; echo "No job found" > listing')


def submitted():
    return shlex.split(Path("bsub").read_text())


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"STAT": "PEND", "PEND_REASON": "Job slot\n limit;"}, {"detail": "Job slot limit;"}),
        ({"STAT": "PSUSP"}, {"state": "held", "suspended": False}),
        ({"STAT": "SSUSP", "EXEC_HOST": "n1:n1"}, {"suspended": True, "host": "n1"}),
        ({"STAT": "RUN", "EXEC_HOST": "4*n1", "RUNTIMELIMIT": "48:10:00"}, {"walltime": 173400}),
        ({"STAT": "RUN", "EXEC_HOST": "4*n1"}, {"host": "n1", "walltime": math.inf}),
        ({"STAT": "UNKWN"}, {"alive": True}),
        ({"STAT": "NEWER"}, {"state": "held", "detail": "in the unknown state NEWER"}),
        ({"STAT": "ZOMBI"}, {"alive": False}),
        ({"STAT": "DONE", "EXIT_CODE": ""}, {"state": "ended", "exit_status": 0}),
        ({"STAT": "EXIT", "EXIT_CODE": "127"}, {"exit_status": 127, "reason": None}),
        ({"STAT": "EXIT", "EXIT_REASON": "TERM_OWNER: killed"}, {"reason": "killed from outside"}),
        ({"STAT": "EXIT", "EXIT_REASON": "TERM_RUNLIMIT: killed"}, {"reason": "walltime"}),
    ],
)
def test_states(record, expected):
    listed(record, {"JOBID": "35", "ERROR": "Job <35> is not found"})
    report = LSFSession().poll(["34[1]"], TAG).reports["34[1]"]
    assert {name: getattr(report, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("reason", "is_memory"),
    [
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit", True),
        ("TERM_RUNLIMIT: job killed after reaching LSF run time limit", False),
    ],
)
def test_the_memory_limit_is_taken_for_lack_of_memory(reason, is_memory):
    listed({"STAT": "EXIT", "EXIT_CODE": "130", "EXIT_REASON": reason})
    report = LSFSession().poll(["34[1]"], TAG).reports["34[1]"]
    assert meter_sees_lack_of_memory(report) == is_memory


def test_lost_jobs_are_found_by_tag_or_script_and_others_are_not():
    listed(
        {"STAT": "PEND", "JOB_DESCRIPTION": "dask-ab-7"},
        {"STAT": "PEND", "JOBID": "35", "JOBINDEX": "0", "COMMAND": "/bin/bash /logs/private/j.sh"},
        {"STAT": "PEND", "JOBID": "36", "JOB_DESCRIPTION": "dask-cd-1"},
    )
    reports, marks = LSFSession().poll([], TAG)
    assert (set(reports), marks) == (
        {"34[1]", "35"},
        {"34": "dask-ab-7", "35": "/logs/private/j.sh"},
    )


@pytest.mark.parametrize(
    "script",
    [
        "echo 'LSF is down. Please wait ...' >&2; exit 255",
        "echo 'bjobs: illegal option -- json' >&2; exit 255",
        "echo '{\"RECORDS\": [{'",
    ],
)
def test_no_readable_answer_is_no_empty_queue(commands, script):
    session = LSFSession()
    commands("bjobs", script)
    with pytest.raises(UnreachableError, match="bjobs"):
        session.poll(["34[1]"], TAG)


@pytest.mark.parametrize(
    ("conf", "unit"),
    [
        ("", None),
        ("# LSF_UNIT_FOR_LIMITS=GB", None),
        ('LSF_UNIT_FOR_LIMITS=KB\r\n  LSF_UNIT_FOR_LIMITS = "gb"  # since May\r\n', 2**30),
    ],
)
def test_the_sites_memory_unit(conf, unit):
    Path("lsf.conf").write_text(conf)
    assert memory_unit() == unit


@pytest.mark.parametrize(("unit", "size"), [("", "8192MB"), ("KB", "8388608"), ("GB", "8")])
def test_a_cluster_submits_one_array_and_cancels_with_one_command(monkeypatch, unit, size):
    Path("lsf.conf").write_text(f"LSF_UNIT_FOR_LIMITS={unit}")
    monkeypatch.setenv("DRMAA_LIBRARY_PATH", "/none")
    monkeypatch.setattr("dask_drmaa.backends.keeper.client._installed", lambda: ["drmaa", "lsf"])
    keywords = {"cores": 4, "memory": "8GiB", "walltime": "2h", "job_name": "a"}
    with DRMAACluster(scheduler_options=ON_LOOPBACK, **keywords) as cluster:
        assert cluster.start_workers(5) == [f"34[{index}]" for index in range(1, 6)]
        words = submitted()
        assert {flag: words[words.index(flag) + 1] for flag in ("-J", "-n", "-W", "-M", "-R")} == {
            "-J": "a[1-5]",
            "-n": "4",
            "-W": "2:00",
            "-M": size,
            "-R": f"span[hosts=1] rusage[mem={size}/host]",
        }
        assert f"#BSUB -M {size}\n" in cluster.job_script()
        listed(*({"STAT": "PSUSP", "JOBINDEX": str(index)} for index in range(1, 6)))
        wait_until(lambda: states(cluster) == ["held"] * 5)
        cluster.stop_workers(["34[1]", "34[3]", "34[4]"], sync=True)
    assert Path("bkill").read_text().splitlines()[:2] == ["34[1-1,3-4]", "34"]


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("echo 'Pending job threshold reached. Retrying in 60 seconds...'; sleep 600", "at_limit"),
        ("echo 'nowhere: No such queue. Job not submitted.'", None),
    ],
)
def test_a_refusal_is_raised_and_bsub_is_not_left_to_retry(commands, words, flag):
    commands("bsub", f"exec >&2; {words}; exit 255")
    with DRMAACluster(backend="lsf", scheduler_options=ON_LOOPBACK) as cluster:
        with pytest.raises(SubmissionError, match=r"threshold|No such queue") as raised:
            cluster.start_workers(2)
        assert raised.value.at_limit == raised.value.retryable == bool(flag)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"walltime": "2:30", "ncpus": 6, "mem": 5 * 10**9, "queue": "long", "project": "p"},
        {"lsf_units": "mb", "walltime": 90, "job_extra_directives": ['-R "rusage[mem=100]"']},
        {"job_directives_skip": ["-M", "span"], "job_name": "x"},
    ],
)
def test_lsfcluster_asks_what_dask_jobqueue_writes(tmp_path, keywords):
    Path("lsf.conf").write_text("LSF_UNIT_FOR_LIMITS=MB")
    keywords = {"cores": 4, "memory": "8GB", **keywords}
    code = f"from dask_jobqueue.lsf import *; print(LSFJob(name='w', **{keywords}).job_header)"
    theirs = subprocess.check_output([sys.executable, "-c", code], text=True)
    with LSFCluster(job_arrays=False, scheduler_options=ON_LOOPBACK, **keywords) as cluster:
        ours = cluster.job_header

    def asked(header):
        options = {tuple(shlex.split(line)[1:]) for line in header.strip().splitlines()}
        options = {option for option in options if option[0] not in ("-cwd", "-o", "-e", "-rn")}
        return {
            ("-W", read_clock(option[1])) if option[0] == "-W" else option for option in options
        }

    assert asked(ours) == asked(theirs)


PLEASE_WAIT = "echo 'LSF is processing your request. Please wait ...' >&2"


def test_commands_that_say_please_wait_are_waited_for(commands, tmp_path, warned):
    silent = "echo 'batch system daemon not responding ... still trying' >&2"
    commands("bjobs", f"{silent}; sleep 0.6; cat {tmp_path}/listing")
    commands("bsub", f"echo >> calls; {PLEASE_WAIT}; sleep 1; echo 'Job <34> is submitted.'")
    with DRMAACluster(backend="lsf", scheduler_options=ON_LOOPBACK) as cluster:
        assert cluster.start_workers() == ["34[1]"]
    assert (Path("calls").read_text(), warned()) == ("\n", [])


def test_a_submission_that_we_have_killed_is_tried_again_for_long(commands, warned):
    commands("bsub", f"{PLEASE_WAIT}; exec sleep 600")
    with DRMAACluster(backend="lsf", batch_timeout=1, scheduler_options=ON_LOOPBACK) as cluster:
        cluster.scale(1)
        [warning] = wait_until(warned)
        assert "bsub said: LSF is processing your request" in warning
        assert "Trying again for up to 0:30:00" in warning
        commands("bsub", "echo 'Job <34> is submitted.'")
        wait_until(lambda: list(cluster.workers) == ["34[1]"])


def test_a_job_in_an_unknown_state_is_shown_so_and_replaced_in_time():
    listed({"STAT": "NEWER"})
    with DRMAACluster(backend="lsf", start_timeout=2, scheduler_options=ON_LOOPBACK) as cluster:
        cluster.start_workers()
        [job] = cluster.jobs.values()
        wait_until(lambda: "unknown state NEWER" in job.detail)
        assert job.state == "held"
        wait_until(Path("bkill").exists)
        assert job.reason == "never connected"


def test_a_submit_command_of_the_users_gets_the_script_on_its_input(commands):
    commands("my-bsub", "cat > script; echo 'Job <34> is submitted.'")
    template = {"submitCommand": "my-bsub"}
    with DRMAACluster(template, backend="lsf", cores=2, scheduler_options=ON_LOOPBACK) as cluster:
        assert cluster.start_workers(2) == ["34[1]", "34[2]"]
    assert "\n#BSUB -n 2\n" in Path("script").read_text()
