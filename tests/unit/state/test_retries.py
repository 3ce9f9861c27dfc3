"""How failures are counted, and for how long submission is retried."""

import itertools

import pytest
from helpers import bare_job_set, no_load

from dask_drmaa import SubmissionError
from dask_drmaa.backends.jobs import Report, State, unschedulable
from dask_drmaa.backends.registry import DIALECTS
from dask_drmaa.state import evidence, workers
from dask_drmaa.state.jobs import JobArray


class Site:
    """A job set and a simulated batch system, which takes one submission each second."""

    def __init__(self, wanted, arrays=True):
        self.job_set, self.history = bare_job_set()
        self.job_set.resize(wanted)
        self.arrays, self.now, self.tries, self.ids = arrays, 0, [], itertools.count(1)

    def run(self, seconds, bad=lambda _: False, refusal=None):
        """Let time pass. Jobs with ``bad`` ids fail to start, or submissions get ``refusal``."""
        job_set = self.job_set
        for _ in range(seconds - 1):
            self.now += 1
            job_set.review(self.now, no_load)
            ended = Report(State.ENDED, exit_status=1)
            evidence.apply_poll(
                job_set, [(job_id, ended) for job_id in job_set.jobs if bad(job_id)], self.now
            )
            if count := job_set.to_submit(self.now):
                self.tries.append(self.now)
                if refusal:
                    job_set.retries.refused(refusal, count, self.now)
                    continue
                job_ids = [str(next(self.ids)) for _ in range(count if self.arrays else 1)]
                job_set.submitted(job_ids, JobArray(len(self.tries), submitted_at=self.now))

    def work_and_lose_the_job(self):
        """Let the only job connect and end, so that its kind counts as one that has worked."""
        self.run(2)
        [job] = self.job_set.jobs.values()
        workers.connected(self.job_set, job, "tls://a", "node", 0, self.now)
        workers.disconnected(self.job_set, job, "tls://a", self.now)
        evidence.apply_poll(self.job_set, [(job.job_id, Report(State.ENDED))], self.now)
        self.tries.clear()


@pytest.mark.parametrize("arrays", [True, False])
def test_three_failed_starts_in_one_wave_count_as_one_failure(arrays):
    site = Site(100, arrays)
    site.run(200, bad={"2", "40", "80"}.__contains__)
    assert (len(site.job_set.jobs), site.job_set.retries.failed_starts.count) == (100, 1)


@pytest.mark.parametrize("arrays", [True, False])
def test_a_kind_that_has_never_worked_gets_three_tries(arrays):
    site = Site(5, arrays)
    site.run(100, bad=bool)
    assert site.job_set.is_paused()
    assert 11 <= len(site.history.jobs()) <= 15


@pytest.mark.parametrize("trouble", [{"bad": bool}, {"refusal": SubmissionError("no")}], ids=str)
def test_a_kind_that_has_worked_is_tried_for_half_an_hour(trouble):
    site = Site(1)
    site.work_and_lose_the_job()
    site.run(1795, **trouble)
    assert not site.job_set.is_paused()
    site.run(15, **trouble)
    assert site.job_set.is_paused()
    pauses = [later - earlier for earlier, later in itertools.pairwise(site.tries)]
    assert (pauses[0] <= 2, 200 < max(pauses) <= 241, len(pauses) < 30) == (True, True, True)


def test_a_refusal_long_after_the_last_starts_a_new_streak():
    site = Site(1)
    site.work_and_lose_the_job()
    site.run(10, refusal=SubmissionError("no"))
    site.now += 86400
    site.run(10, refusal=SubmissionError("no"))
    assert not site.job_set.is_paused()


def test_a_job_limit_is_waited_out_for_any_time_and_costs_few_requests():
    site, limit = Site(1000), SubmissionError("too many")
    limit.at_limit = limit.retryable = True
    site.run(7200, refusal=limit)
    assert not site.job_set.is_paused()
    assert sum(when > 3600 for when in site.tries) <= 32


def test_one_unschedulable_job_ends_all_queued_jobs_of_its_kind():
    site = Site(100, arrays=False)
    site.run(200)
    evidence.apply_poll(site.job_set, [("1", unschedulable("ncpus"))], site.now)
    assert (len(site.job_set.to_terminate(site.now)), site.job_set.is_paused()) == (100, True)


def test_jobs_that_never_start_pause_the_pool_also_under_a_job_limit():
    job_set, _ = bare_job_set()
    job_set.resize(100)
    limit = SubmissionError("too many")
    limit.at_limit = limit.retryable = True
    for now in range(600):
        failing = [
            job_id for job_id, job in job_set.jobs.items() if now > job.array.submitted_at + 60
        ]
        evidence.apply_poll(
            job_set, [(job_id, Report(State.ENDED, exit_status=1)) for job_id in failing], now
        )
        if (count := job_set.to_submit(now)) + len(job_set.jobs) > 2:
            job_set.retries.refused(limit, count, now)
        elif count:
            job_set.submitted([f"{now}.{n}" for n in range(count)], JobArray(submitted_at=now))
    assert job_set.is_paused()


def test_a_limit_that_counts_an_array_as_one_job_does_not_shrink_the_array():
    retries = bare_job_set()[0].retries
    retries.refused(DIALECTS["gridengine"].refusal("only 1 jobs are allowed per user"), 8, now=0)
    assert (retries.allowed(8, now=0), retries.allowed(8, now=5)) == (0, 8)
