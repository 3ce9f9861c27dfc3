"""A pool against a simulated batch system, with events in any order."""

import itertools

from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from dask_drmaa.errors import ArraySizeError, LimitError, SubmissionError
from dask_drmaa.jobs import Batch, Reason, Report, State
from dask_drmaa.kinds import Kind
from dask_drmaa.options import JobOptions
from dask_drmaa.pool import Pool

picks = st.integers(0, 100)


@seed(1)
class PoolMachine(RuleBasedStateMachine):
    @initialize(walltime=st.sampled_from([None, 400, 86400]))
    def begin(self, walltime):
        self.now, self.batch = 0.0, Batch(walltime=walltime)
        self.history = []
        self.pool = Pool(Kind("default", JobOptions()), self.history.append)
        self.ids = (f"1.{number}" for number in itertools.count(1))
        self.truth = {}  # every job ever submitted, as the batch system would report it
        self.reachable, self.refusal = True, None

    def alive(self, *states):
        states = states or (State.QUEUED, State.RUNNING)
        return [job_id for job_id, report in self.truth.items() if report.state in states]

    def pick(self, job_ids, number):
        return job_ids[number % len(job_ids)]

    def disconnect(self, job_id):
        if (job := self.pool.jobs.get(job_id)) and job.addresses:
            self.pool.disconnected(job, job_id, self.now)

    def end(self, job_id, **how):
        self.truth[job_id] = Report(State.ENDED, **how)
        self.disconnect(job_id)

    # The user

    @rule(n=st.integers(0, 6))
    def scale(self, n):
        self.pool.wanted = n
        self.pool.retries.reset()

    @precondition(lambda self: self.pool.jobs)
    @rule(number=picks)
    def stop(self, number):
        self.pool.stop(self.pool.jobs[self.pick(list(self.pool.jobs), number)], self.now)

    # The batch system

    @precondition(lambda self: self.alive(State.QUEUED))
    @rule(number=picks)
    def start(self, number):
        self.truth[self.pick(self.alive(State.QUEUED), number)] = Report(State.RUNNING)

    @precondition(lambda self: self.alive(State.RUNNING))
    @rule(number=picks)
    def connect(self, number):
        job = self.pool.jobs[self.pick(self.alive(State.RUNNING), number)]
        if not job.addresses:
            self.pool.connected(job, job.job_id, 0, self.now)

    @precondition(lambda self: self.alive(State.RUNNING))
    @rule(number=picks, nanny_answers=st.booleans())
    def lose_worker(self, number, nanny_answers):
        job_id = self.pick(self.alive(State.RUNNING), number)
        self.disconnect(job_id)
        if not nanny_answers:
            self.pool.silent(self.pool.jobs[job_id], self.now)

    @precondition(lambda self: self.alive())
    @rule(number=picks, status=st.sampled_from([None, 0, 1, 137]), cancelled=st.booleans())
    def die(self, number, status, cancelled):
        reason = Reason.KILLED if cancelled else None
        self.end(self.pick(self.alive(), number), exit_status=status, reason=reason)

    @rule(refusal=st.sampled_from([None, ArraySizeError, LimitError, SubmissionError]))
    def refuse(self, refusal):
        self.refusal = refusal

    @rule(reachable=st.booleans())
    def outage(self, reachable):
        self.reachable = reachable

    # The reconciler

    @rule(seconds=st.sampled_from([0, 1, 10, 350]), drains=st.booleans())
    def step(self, seconds, drains):
        self.now += seconds
        pool = self.pool
        pool.review(self.now, lambda job: (0, 0))
        assert len(pool.counted()) <= pool.wanted
        for job in pool.to_drain() if drains else ():
            self.end(job.job_id, exit_status=0)
        if not self.reachable:
            return
        for job_id in pool.to_terminate(self.now):
            self.end(job_id, reason=Reason.KILLED)
            pool.terminated(pool.jobs[job_id], self.now)
        if count := pool.to_submit(self.now):
            assert len(pool.counted()) + count <= pool.wanted
            if self.refusal and (self.refusal is not ArraySizeError or count > 2):
                pool.retries.refused(self.refusal("no"), count, self.now)
            else:
                job_ids = list(itertools.islice(self.ids, count))
                self.truth.update(dict.fromkeys(job_ids, Report(State.QUEUED)))
                pool.submitted(job_ids, self.batch, self.now)
        for job_id in pool.to_poll():
            pool.reported(pool.jobs[job_id], self.truth[job_id], self.now)

    @invariant()
    def no_job_is_forgotten(self):
        assert set(self.alive()) <= set(self.pool.jobs)
        known = [*self.pool.jobs, *(job.job_id for job in self.history)]
        assert sorted(known) == sorted(self.truth)
        assert all(job.state is State.ENDED and job.reason for job in self.history)

    def teardown(self):
        """Once the trouble is over, the pool has what is wanted, or has stopped and can say why."""
        if not hasattr(self, "pool"):
            return
        self.reachable, self.refusal = True, None
        for _ in range(200):
            self.step(seconds=1, drains=True)
            for job_id in self.alive():
                self.truth[job_id] = Report(State.RUNNING)
                if not (job := self.pool.jobs[job_id]).addresses:
                    self.pool.connected(job, job_id, 0, self.now)
            self.no_job_is_forgotten()
            settled = all(job.counts and job.addresses for job in self.pool.jobs.values())
            if settled and (len(self.alive()) == self.pool.wanted or self.pool.stuck()):
                return
        raise AssertionError(f"{self.pool.wanted} wanted, but have {self.pool.jobs}")


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=300, stateful_step_count=60, deadline=None, database=None)
