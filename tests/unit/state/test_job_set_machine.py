"""A job set against a simulated batch system, with events in any order.

Hypothesis calls the rules in random sequences, and checks the invariants after each call.
"""

import itertools
from operator import attrgetter

from helpers import bare_job_set, no_load
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from dask_drmaa import SubmissionError
from dask_drmaa.backends.jobs import Reason, Report, State
from dask_drmaa.state import evidence, workers
from dask_drmaa.state.jobs import JobArray

indices = st.integers(0, 100)


@seed(1)
class JobSetMachine(RuleBasedStateMachine):
    """A user, a batch system and the controller's loop, all acting on one job set."""

    @initialize(walltime=st.sampled_from([None, 400, 86400]))
    def begin(self, walltime):
        self.now, self.walltime = 0.0, walltime
        self.job_set, self.history = bare_job_set()
        #: The record of every job ever submitted, as a user would hold it.
        self.records = {}
        #: The jobs whose cancellation has arrived. The batch system takes its time to end them.
        self.being_cancelled = set()
        self.ids = (f"1.{number}" for number in itertools.count(1))
        #: Every job ever submitted, as the batch system would report it.
        self.truth = {}
        self.reachable, self.refusal = True, None
        #: An old listing of the queue that the site's cache returns instead of a new one.
        self.stale_listing = None
        #: Whether cancellations reach the batch system.
        self.cancels = True
        self.asked_to_cancel = set()

    def alive(self, *states):
        """Return the ids of the jobs that really are in these states, by default all live ones."""
        states = states or (State.QUEUED, State.RUNNING)
        return [job_id for job_id, report in self.truth.items() if report.state in states]

    def pick(self, job_ids, number):
        return job_ids[number % len(job_ids)]

    def connect_job(self, job_id):
        if (job := self.job_set.jobs.get(job_id)) and not job.addresses:
            workers.connected(self.job_set, job, job_id, "node", 0, self.now)

    def disconnect(self, job_id):
        if (job := self.job_set.jobs.get(job_id)) and job.addresses:
            workers.disconnected(self.job_set, job, job_id, self.now)

    def end(self, job_id, **how):
        """End a job in the batch system. Its worker disconnects."""
        self.truth[job_id] = Report(State.ENDED, **how)
        self.disconnect(job_id)

    # The user

    @rule(n=st.integers(0, 6))
    def scale(self, n):
        self.job_set.resize(n, by_adaptive=False)
        self.job_set.retries.reset()

    @precondition(lambda self: self.job_set.jobs)
    @rule(numbers=st.lists(indices, min_size=1, max_size=3))
    def stop(self, numbers):
        jobs = list(self.job_set.jobs.values())
        self.job_set.stop([*dict.fromkeys(self.pick(jobs, n) for n in numbers)], self.now)

    # The batch system

    @precondition(lambda self: self.alive(State.QUEUED))
    @rule(number=indices)
    def start(self, number):
        self.truth[self.pick(self.alive(State.QUEUED), number)] = Report(State.RUNNING)

    @precondition(lambda self: self.alive(State.RUNNING))
    @rule(number=indices)
    def connect(self, number):
        self.connect_job(self.pick(self.alive(State.RUNNING), number))

    @precondition(lambda self: self.alive(State.RUNNING))
    @rule(number=indices, nanny_answers=st.booleans())
    def lose_worker(self, number, nanny_answers):
        job_id = self.pick(self.alive(State.RUNNING), number)
        self.disconnect(job_id)
        if not nanny_answers and job_id in self.job_set.jobs:
            workers.nanny_unreachable(self.job_set, self.job_set.jobs[job_id], self.now)

    @precondition(lambda self: self.alive())
    @rule(number=indices, status=st.sampled_from([None, 0, 1, 137]), cancelled=st.booleans())
    def die(self, number, status, cancelled):
        reason = Reason.KILLED if cancelled else None
        self.end(self.pick(self.alive(), number), exit_status=status, reason=reason)

    @precondition(lambda self: self.being_cancelled.intersection(self.alive()))
    @rule()
    def carry_out_cancellations(self):
        for job_id in sorted(self.being_cancelled.intersection(self.alive())):
            self.end(job_id, reason=Reason.KILLED)

    @rule(refusal=st.sampled_from([None, "too large", "at limit", "retryable", "final"]))
    def refuse(self, refusal):
        self.refusal = refusal

    @rule(reachable=st.booleans())
    def outage(self, reachable):
        self.reachable = reachable

    @rule(listing=st.sampled_from(["fresh", "stale", "empty"]))
    def set_cache(self, listing):
        self.stale_listing = {"fresh": None, "stale": dict(self.truth), "empty": {}}[listing]

    @rule(cancels=st.booleans())
    def lose_cancellations(self, cancels):
        self.cancels = cancels

    @precondition(lambda self: any(job.addresses for job in self.job_set.jobs.values()))
    @rule(number=indices, freezes=st.booleans())
    def freeze_or_preempt(self, number, freezes):
        job = self.pick([job for job in self.job_set.jobs.values() if job.addresses], number)
        if freezes:
            workers.suspended_or_frozen(self.job_set, job, self.now)
        else:
            workers.preempted_or_cancelled(
                self.job_set, job, Reason.KILLED, "preempted", 25, self.now
            )
        assert job not in self.job_set.active_jobs()

    # The reconciler

    @rule(seconds=st.sampled_from([0, 1, 10, 350]), drains=st.booleans())
    def step(self, seconds, drains):
        """Let time pass, and do one round of the controller's work."""
        self.now += seconds
        job_set = self.job_set
        job_set.review(self.now, no_load)
        assert len(job_set.active_jobs()) <= job_set.wanted
        for job in job_set.to_drain() if drains else ():
            self.end(job.job_id, exit_status=0)
        if not self.reachable:
            return
        self.asked_to_cancel.update(job_ids := job_set.to_terminate(self.now))
        self.being_cancelled.update(job_ids if self.cancels else ())
        job_set.terminated(job_ids, self.now)
        if count := job_set.to_submit(self.now):
            assert len(job_set.active_jobs()) + count <= job_set.wanted
            self.submit(count)
        self.poll(self.truth if self.stale_listing is None else self.stale_listing)

    def poll(self, listing):
        """Report a listing to the set, and check that no job is given up on its first absence."""
        job_set = self.job_set
        alive = [job_id for job_id, report in listing.items() if report.state is not State.ENDED]
        orphans = [job_id for job_id in alive if job_id not in job_set.jobs]
        # These jobs are absent for the first time.
        safe = {
            job_id
            for job_id, job in job_set.jobs.items()
            if job_id not in listing and not job.absence
        }
        counted = safe.intersection(job.job_id for job in job_set.active_jobs())
        reports = [(job_id, listing.get(job_id)) for job_id in job_set.jobs]
        evidence.apply_poll(job_set, reports, self.now, newest=len(listing))
        assert safe <= job_set.jobs.keys()
        assert counted <= {job.job_id for job in job_set.active_jobs()}
        if orphans:
            job_set.add_orphans(orphans, JobArray(), self.now)
            self.records.update(self.history.live)

    def submit(self, count):
        """Submit an array, unless the batch system is set to refuse it."""
        if self.refusal and (self.refusal != "too large" or count > 2):
            error = SubmissionError("no")
            error.too_large = self.refusal == "too large"
            error.at_limit = self.refusal == "at limit"
            error.retryable = self.refusal in ("retryable", "at limit")
            self.job_set.retries.refused(error, count, self.now)
            return
        job_ids = list(itertools.islice(self.ids, count))
        self.truth.update(dict.fromkeys(job_ids, Report(State.QUEUED)))
        array = JobArray(len(self.truth), walltime=self.walltime, submitted_at=self.now)
        self.job_set.submitted(job_ids, array)
        self.records.update(self.history.live)

    @invariant()
    def no_job_is_forgotten(self):
        assert set(self.alive()) - self.asked_to_cancel <= set(self.job_set.jobs)
        assert sorted(self.records) == sorted(self.truth)
        ended = [job for job_id, job in self.records.items() if job_id not in self.job_set.jobs]
        assert all(job.state is State.ENDED and job.reason for job in ended)

    @invariant()
    def no_terminated_job_counts(self):
        assert not self.asked_to_cancel.intersection(
            job.job_id for job in self.job_set.active_jobs()
        )

    @invariant()
    def events_keep_the_records_up_to_date(self):
        shown = attrgetter("state", "host", "reason", "detail", "exit_status", "addresses")
        assert list(self.history.live) == list(self.job_set.jobs)
        for job_id, job in self.job_set.jobs.items():
            status = self.history.live[job_id].status
            assert status is not job
            assert (shown(status), bool(status.departure)) == (shown(job), bool(job.departure))

    def teardown(self):
        """Check that once the trouble is over, the set reaches its wanted size or is paused."""
        if not hasattr(self, "job_set"):
            return
        self.reachable, self.refusal, self.stale_listing, self.cancels = True, None, None, True
        for _ in range(300):
            self.step(seconds=1, drains=True)
            self.carry_out_cancellations()
            for job_id in self.alive():
                self.truth[job_id] = Report(State.RUNNING)
                self.connect_job(job_id)
            self.no_job_is_forgotten()
            settled = all(not job.departure and job.addresses for job in self.job_set.jobs.values())
            settled &= set(self.alive()) == set(self.job_set.jobs)
            if settled and (len(self.alive()) == self.job_set.wanted or self.job_set.is_paused()):
                return
        raise AssertionError(f"{self.job_set.wanted} wanted, but have {self.job_set.jobs}")


TestJobSet = JobSetMachine.TestCase
TestJobSet.settings = settings(
    max_examples=300, stateful_step_count=60, deadline=None, database=None
)
