"""Which jobs leave, and which stay, when several things happen to them at once."""

import pytest
from helpers import bare_job_set, no_load

from dask_drmaa.backends.jobs import Report, State, unschedulable
from dask_drmaa.state import evidence, workers
from dask_drmaa.state.jobs import JobArray


def submit(job_set, job_id, walltime=None, connects=True):
    """Add one job to the set and return it, by default with a connected worker."""
    job_set.submitted([job_id], JobArray(walltime=walltime))
    if connects:
        workers.connected(job_set, job_set.jobs[job_id], f"tls://{job_id}", "node", age=0, now=0)
    return job_set.jobs[job_id]


@pytest.mark.parametrize(
    "calls", [["old new"], ["new old"], ["old", "new"], ["new", "old"], ["old"], ["new"]], ids=str
)
def test_stopping_an_expiring_job_or_its_successor_lowers_wanted_by_one(calls):
    job_set, _ = bare_job_set()
    job_set.resize(2)
    submit(job_set, "old", walltime=1000)
    third = submit(job_set, "third")
    # Advance the clock until the old job asks for a successor.
    now = next(t for t in range(1000) if job_set.review(t, no_load) or job_set.missing())
    submit(job_set, "new", connects=False)

    for call in calls:
        job_set.stop([job_set.jobs[job_id] for job_id in call.split()], now)
        job_set.review(now, no_load)
    assert (job_set.wanted, job_set.active_jobs(), third.state) == (1, [third], "running")
    assert (job_set.to_drain(), job_set.to_terminate(now)) == ([job_set.jobs["old"]], ["new"])


@pytest.mark.parametrize("answered", ["before it connects", "afterwards"])
@pytest.mark.parametrize("restarting", [False, True])
def test_a_job_that_connects_while_it_is_terminated_is_replaced(answered, restarting):
    job_set, _ = bare_job_set()
    job_set.resize(1)
    job = submit(job_set, "1.1", connects=restarting)
    workers.disconnected(job_set, job, "tls://1.1", 0)
    evidence.apply_poll(job_set, [("1.1", Report(State.RUNNING))], 0)
    job_set.resize(0)
    job_set.review(1, no_load)
    assert job_set.to_terminate(40) == ["1.1"]

    if answered == "before it connects":
        job_set.terminated(["1.1"], 40)
    workers.connected(job_set, job, "tls://1.1", "node", age=1, now=41)
    job_set.resize(1)
    job_set.review(41, no_load)
    assert (job.state, job_set.active_jobs(), job_set.to_submit(41)) == ("draining", [], 1)


def test_a_job_that_is_taken_back_still_awaits_its_successor():
    job_set, _ = bare_job_set()
    job_set.resize(1)
    job_set.submitted(["1.1"], JobArray(workers=2))
    job = job_set.jobs["1.1"]
    workers.connected(job_set, job, "tls://the-other-is-lost", "node", age=0, now=0)
    workers.nanny_unreachable(job_set, job, 1)
    job_set.stop([job], 2, by_adaptive=True)
    job_set.cancel_departure(job)
    assert (job.state, job.reason, job_set.to_submit(3)) == ("running", None, 1)


@pytest.mark.parametrize(("users_size", "optional"), [(0, False), (1, True)])
def test_a_departure_is_optional_only_if_adaptive_scaling_lowered_the_size(users_size, optional):
    job_set, _ = bare_job_set()
    job_set.resize(1, by_adaptive=True)
    job = submit(job_set, "1.1")
    job_set.resize(users_size, by_adaptive=False)
    job_set.resize(0, by_adaptive=True)
    job_set.review(1, no_load)
    assert (job.state, job.departure.optional) == ("draining", optional)


@pytest.mark.parametrize(("detail", "reason"), [("SIGTERM", "killed from outside"), ("", "exited")])
def test_a_cancelled_job_that_exits_cleanly_counts_as_killed(detail, reason):
    job_set, _ = bare_job_set()
    job_set.resize(1)
    job = submit(job_set, "1.1")
    evidence.apply_poll(job_set, [("1.1", Report(State.RUNNING, detail=detail, ending=True))], 1)
    workers.disconnected(job_set, job, "tls://1.1", 2)
    evidence.apply_poll(job_set, [("1.1", Report(State.ENDED, exit_status=0))], 3)
    assert (job.state, job.reason) == ("ended", reason)


def test_a_poll_from_before_a_job_started_does_not_end_it():
    job_set, _ = bare_job_set()
    job_set.resize(1)
    job = submit(job_set, "1.1")
    evidence.apply_poll(job_set, [("1.1", unschedulable("PartitionTimeLimit"))], 1)
    assert (job.state, job_set.active_jobs()) == ("running", [job])


def test_a_job_that_survives_cancellation_is_cancelled_again_with_a_back_off():
    job_set, history = bare_job_set()
    submit(job_set, "1.1", connects=False)
    times = []
    for now in range(0, 3600, 11):
        job_set.review(now, no_load)
        if job_set.to_terminate(now):
            job_set.terminated(["1.1"], now)
            times.append(now)
        evidence.apply_poll(job_set, [("1.1", Report(State.QUEUED))], now)
    assert (times[:3], len(times) < 30, times[-1] > 3300) == ([0, 11, 22], True, True)
    assert len(history.warnings) == 1


def test_a_job_that_polls_keep_lacking_ends_though_no_cancellation_succeeds():
    job_set, _ = bare_job_set()
    job = submit(job_set, "1.1", connects=False)
    job_set.review(0, no_load)
    for now, state in [(1, "queued"), (50, "queued"), (100, "queued"), (150, "ended")]:
        evidence.apply_poll(job_set, [("1.1", None)], now)
        assert job.state == state


def test_a_failed_job_that_an_old_poll_brings_back_keeps_its_record():
    job_set, history = bare_job_set()
    submit(job_set, "1.1", connects=False)
    evidence.apply_poll(job_set, [("1.1", Report(State.ENDED, exit_status=127))], 1)
    job_set.add_orphans(["1.1"], JobArray(), 2)
    evidence.apply_poll(job_set, [("1.1", Report(State.ENDED))], 3)
    assert history.jobs()["1.1"].exit_status == 127


@pytest.mark.parametrize("time_left", [112.4, 119.6, 500])
def test_later_jobs_are_expected_to_get_the_limit_and_not_one_jobs_time_left(time_left):
    job_set, _ = bare_job_set()
    job_set.resize(1)
    job = submit(job_set, "1.1")
    report = Report(State.RUNNING, walltime=120, time_left=time_left)
    evidence.apply_poll(job_set, [("1.1", report)], 0)
    job_set.review(0, no_load)
    assert (job_set.walltime, job.limit_at) == (120, time_left)
