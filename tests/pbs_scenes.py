"""Scenes for the PBS session, played on a real OpenPBS and on the answers that one has given."""

import re
from pathlib import Path

import pytest
from cells import wait_until
from helpers import FIXTURES

from dask_drmaa import SubmissionError, UnreachableError
from dask_drmaa.backends import commands
from dask_drmaa.backends import session as base
from dask_drmaa.backends.jobs import FORGOTTEN
from dask_drmaa.backends.pbs import session as pbs
from dask_drmaa.backends.requests import NATIVE_ARGUMENTS, ClusterTag, Submission

ANSWERS = FIXTURES / "openpbs"
#: The namespace of the PBS tests has this directory to itself.
SCRIPT = Path("/run/job.sh")
TAG = ClusterTag("dask-ab-", SCRIPT.parent, {"dask"})
HELD = {"jobSubmissionState": "drmaa_hold"}


def submit(session, count, native="", is_array=True, tag="dask-ab-1", **attributes):
    template = {"jobName": "dask", "args": [str(SCRIPT)], NATIVE_ARGUMENTS: native.split()}
    template |= {"outputPath": ":/dev/null", "errorPath": ":/dev/null", **attributes}
    return session.submit(Submission(template, count, tag, is_array=is_array))


def poll(session, job_ids):
    reports = session.poll(job_ids, TAG).reports
    return [reports.get(job_id) for job_id in job_ids]


# Each scene gets the session, and ``stage``, which calls a function with the cell if there is one.


def jobs_run_wait_and_end(session, stage, history=False):
    first, second, third, fourth = ids = submit(session, 4, "-l select=1:ncpus=16,walltime=600")
    stage(lambda cell: wait_until(lambda: list(cell.queue().values())[:2] == ["running"] * 2))
    stage(lambda cell: wait_until(lambda: first not in cell.queue() and Path("/run/3").exists()))
    ended, running, _, waiting = poll(session, ids)
    assert (ended.exit_status, ended.forgotten) == ((3, False) if history else (None, True))
    assert (running.state, running.walltime, bool(running.host)) == ("running", 600, True)
    assert (waiting.state, waiting.detail) == ("queued", "")

    session.terminate([first, fourth], ())
    stage(lambda cell: cell.run("qsig", "-s", "suspend", third))
    cancelled, suspended, running = poll(session, [fourth, third, second])
    assert (cancelled, suspended.suspended, running.alive) == (FORGOTTEN, True, True)

    stage(lambda cell: cell.run("qsig", "-s", "resume", third))
    session.terminate([second, third], {session.id_format.parse(first).array})
    stage(lambda cell: wait_until(lambda: not cell.run("qstat")))
    assert poll(session, [second, third]) == [FORGOTTEN] * 2
    session.terminate([second], ())


def jobs_run_wait_and_end_with_history(session, stage):
    stage(lambda cell: cell.manage("set server job_history_enable=true"))
    session = pbs.PBSSession()
    jobs_run_wait_and_end(session, stage, history=True)

    [late] = submit(session, 1, "-l walltime=1", is_array=False)
    stage(lambda cell: wait_until(lambda: not cell.queue()))
    assert poll(session, [late])[0].reason == "walltime"
    stage(lambda cell: cell.manage("set server job_history_enable=false"))
    [held] = submit(session, 1, **HELD)
    assert poll(session, [held])[0].state == "held"
    session.terminate([held], ())


def a_lost_submission_is_found_and_others_are_not(session, stage):
    ours, theirs = submit(session, 2, **HELD), submit(session, 1, tag="dask-cd-1", **HELD)
    reports, tags = session.poll([], TAG)
    assert {id: str(report.state) for id, report in reports.items()} == dict.fromkeys(ours, "held")
    assert tags == {session.id_format.parse(ours[0]).array: "dask-ab-1"}
    session.terminate([*ours, *theirs], ())


def a_job_that_can_never_run_is_told_from_one_that_waits(session, stage):
    never = submit(session, 2, "-l select=1:ncpus=128")
    array = session.id_format.parse(never[0]).array
    stage(lambda cell: wait_until(lambda: "Can Never" in cell.describe(array)))
    [report, _] = poll(session, never)
    assert report.unschedulable
    assert re.search(r"(?s)ncpus \(R: 128 A: 32 T: 32\).*workq: ncpus=32", report.detail)
    session.terminate(never, ())


def refusals_are_told_apart(session, stage):
    def refusal(*arguments):
        with pytest.raises(SubmissionError) as raised:
            submit(session, *arguments, **HELD)
        return raised.value

    unknown = refusal(1, "-q nowhere")
    assert re.search("(?s)Unknown queue.*other: ncpus=32", str(unknown))
    assert (unknown.retryable, unknown.may_have_arrived) == (False, False)
    assert refusal(10_001).array_limit == 10_000
    assert refusal(2, "-r n").blames_arrays
    stage(lambda cell: cell.manage("set queue other max_queued='[u:PBS_GENERIC=1]'"))
    assert refusal(2, "-q other").at_limit
    stage(lambda cell: cell.manage("unset queue other max_queued", "set queue other enabled=f"))
    assert refusal(1, "-q other").retryable
    stage(lambda cell: cell.manage("set queue other enabled=t"))


def a_stopped_server_is_no_empty_queue(session, stage):
    ids = submit(session, 2, **HELD)
    stage(lambda cell: cell.stop_controller())
    for call in (lambda: poll(session, ids), lambda: session.terminate(ids, ())):
        with pytest.raises(UnreachableError, match="Connection refused"):
            call()
    with pytest.raises(UnreachableError, match="Connection refused"):
        submit(session, 1)
    stage(lambda cell: cell.start_controller())
    assert [report.state for report in poll(session, ids)] == ["held"] * 2
    session.terminate(ids, ())


scenes = pytest.mark.parametrize(
    "scene",
    [
        jobs_run_wait_and_end,
        jobs_run_wait_and_end_with_history,
        a_lost_submission_is_found_and_others_are_not,
        a_job_that_can_never_run_is_told_from_one_that_waits,
        refusals_are_told_apart,
        a_stopped_server_is_no_empty_queue,
    ],
)


def route(monkeypatch, run):
    for module in (commands, base, pbs):
        monkeypatch.setattr(module, "run", run)
