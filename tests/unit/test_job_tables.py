"""Tables, timelines and progress lines, for jobs of a simulated queue."""

import re

from helpers import bare_job_set, no_load

from dask_drmaa.backends.gridengine.dialect import GridEngine
from dask_drmaa.backends.jobs import Reason, Report, State
from dask_drmaa.control.history import JobRecord
from dask_drmaa.display.jobs import JobTable
from dask_drmaa.display.progress import Wait
from dask_drmaa.display.timeline import timeline
from dask_drmaa.state import workers
from dask_drmaa.state.evidence import apply_poll
from dask_drmaa.state.jobs import Departure, JobArray, JobStatus


def record(job_id, pool, *status, **more):
    return JobRecord(
        job_id, JobStatus(JobArray(pool=pool, id_format=GridEngine.id_format), *status, **more)
    )


def test_a_thousand_jobs_take_few_rows_and_failures_stay_in_view():
    jobs = [record(f"7.{n}", "cpu", State.RUNNING, started_at=1) for n in range(1, 501)]
    jobs += [record(f"7.{n}", "cpu", detail="Priority") for n in range(501, 1001)]
    jobs += [record("5.1", "gpu", State.ENDED, "node3", 127, Departure(Reason.NEVER_CONNECTED))]
    jobs += [
        record(f"6.{n}", "cpu", State.ENDED, departure=Departure(Reason.STOPPED), started_at=1)
        for n in range(99)
    ]
    rows = [
        " ".join(row.split()) for row in repr(JobTable({j.job_id: j for j in jobs})).splitlines()
    ]
    assert len(rows) == 21
    assert rows[1].startswith("7.501 to 7.1000 (500 jobs) cpu queued")
    assert rows[1].endswith("Priority")
    assert rows[10] == "492 more running"
    assert rows[11].endswith("never connected; exit status 127")


def test_a_range_names_only_jobs_that_are_in_its_row():
    def label(*indices):
        jobs = [record(f"7.{index}", "cpu") for index in indices]
        return repr(JobTable({job.job_id: job for job in jobs})).splitlines()[1].split("  ")[0]

    assert label(10, 8, 9) == "7.8 to 7.10 (3 jobs)"
    assert label(1, 2, 9) == "7.1 and 2 more"


def test_history_is_bounded_and_keeps_failures():
    job_set, history = bare_job_set()
    job_set.submitted(list(map(str, range(1000))), JobArray())
    apply_poll(job_set, [("0", Report(State.ENDED, exit_status=1))], 1)
    job_set.review(2, no_load)
    apply_poll(job_set, [(job_id, Report(State.ENDED)) for job_id in job_set.jobs], 3)
    assert len(history.jobs()) == 201
    assert history.jobs()["0"].exit_status == 1


def test_the_timeline_of_a_thousand_jobs_is_short_and_shows_how_each_went():
    jobs = [record(f"7.{n}", "", State.RUNNING, started_at=1, connected_at=2) for n in range(500)]
    jobs += [record(f"8.{n}", "") for n in range(499)]
    times = {"started_at": 1, "connected_at": 2, "draining_at": 3, "ended_at": 4}
    jobs += [record("5.1", "", State.ENDED, departure=Departure(Reason.KILLED), **times)]
    bars = timeline(jobs, 1000).split("<div title=")[1:]
    [failed] = [bar.partition("</div></div></div>")[0] for bar in bars if bar.startswith('"5.1')]
    assert (len(bars), len(set(re.findall(r"background: (#\w+)", failed)))) == (60, 5)
    assert "8.0 +498" in timeline(jobs[499:], 501)


def test_the_progress_line_does_not_call_a_killed_job_starting():
    job_set, history = bare_job_set()
    job_set.submitted(["1", "2"], JobArray())
    workers.connected(job_set, job_set.jobs["1"], "address", "node", 0, 1)
    workers.disconnected(job_set, job_set.jobs["1"], "address", 2)
    assert Wait(2, None, None, history).describe().split(", ")[1:] == ["1 queued"]
