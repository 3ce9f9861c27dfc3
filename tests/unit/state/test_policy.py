"""The adaptive policy with a simulated queue and clock, and the planning of hand-overs."""

import functools
import heapq
import itertools
import math
from collections import deque

import pytest

from dask_drmaa.state import walltime
from dask_drmaa.state.jobs import Job, JobArray
from dask_drmaa.state.policy import JobLoad, Policy, PolicyInput, Work

QUEUE_WAITS = [2, 60, 3 * 3600]


@functools.cache  # building ten thousand of these at each step would take most of a test's time
def empty_job(job_id, busy):
    return JobLoad(job_id, busy, data=0, memory=1e9)


class Simulation:
    """A queue in which every job waits for ``wait`` seconds, and tasks that all take ``seconds``.

    Each job runs one task at a time.
    """

    def __init__(self, wait, seconds, minimum=0, maximum=math.inf, idle_timeout=None):
        self.wait, self.seconds, self.bounds = wait, seconds, (minimum, maximum)
        self.policy = Policy(target_duration=5, linger=1.5, idle_timeout=idle_timeout)
        self.now, self.tick = 0, max(0.5, min(wait, seconds) / 20)
        #: The submission time of each queued job.
        self.queue = deque()
        #: For each connected job: when it has finished its tasks.
        self.free_at = {}
        self.ids = map(str, itertools.count())
        #: The number of tasks that wait, and a heap with the end time of each task that runs.
        self.waiting, self.ends = 0, []
        #: Whether a task has finished, and how long the last job to connect was queued.
        self.seen, self.seen_wait = False, 0
        #: The time and the job count of each submission, and the queued jobs that were cancelled.
        self.submissions, self.cancelled = [], 0

    @property
    def jobs(self):
        return len(self.queue) + len(self.free_at)

    @property
    def submitted(self):
        return sum(count for _, count in self.submissions)

    def step(self):
        """Start and finish what is due, carry out the policy's decision, and advance the clock."""
        while self.queue and self.queue[0] + self.wait <= self.now:
            self.seen_wait = self.now - self.queue.popleft()
            self.free_at[next(self.ids)] = self.now
        for job_id, free_at in self.free_at.items():
            while self.waiting and free_at <= self.now:
                free_at = max(free_at, self.now - self.tick) + self.seconds
                self.free_at[job_id], self.waiting = free_at, self.waiting - 1
                heapq.heappush(self.ends, free_at)
        while self.ends and self.ends[0] <= self.now:
            heapq.heappop(self.ends)
            self.seen = True
        if decision := self.policy.decide(self.policy_input(), self.now):
            for job_id in decision.release:
                assert self.free_at.pop(job_id) <= self.now
            if (more := decision.wanted - self.jobs) > 0:
                self.queue.extend([self.now] * more)
                self.submissions.append((self.now, more))
            while self.jobs > decision.wanted:
                self.queue.pop()
                self.cancelled += 1
        assert self.jobs <= self.bounds[1]
        self.now += self.tick

    def policy_input(self):
        """Return what the controller would tell the policy."""
        so_far = self.now - (self.ends[0] - self.seconds) if self.ends else 0
        work = Work(self.waiting + len(self.ends), self.seconds if self.seen else so_far, self.seen)
        connected = [empty_job(job_id, end > self.now) for job_id, end in self.free_at.items()]
        wait = max(self.seen_wait, self.now - self.queue[0] if self.queue else 0)
        return PolicyInput([(work, 1)], 0, self.jobs, connected, 0, wait, *self.bounds)

    def compute(self, tasks):
        """Submit this many tasks, and return the seconds until all are done."""
        began, self.waiting = self.now, tasks
        while self.waiting or self.ends:
            self.step()
        return self.now - began

    def let_pass(self, seconds):
        """Let time pass without submitting more tasks."""
        until = self.now + seconds
        while self.now < until:
            self.step()


@pytest.mark.parametrize("wait", QUEUE_WAITS)
def test_tasks_of_unknown_duration_each_get_a_job_at_once(wait):
    run = Simulation(wait, seconds=20, maximum=8)
    assert run.compute(8) <= wait + 20 + 2 * run.tick
    assert run.submissions == [(0, 8)]


@pytest.mark.parametrize("wait", QUEUE_WAITS)
def test_one_task_gets_one_job(wait):
    run = Simulation(wait, seconds=600, maximum=100)
    run.compute(1)
    assert run.submitted == 1


@pytest.mark.parametrize(("maximum", "most"), [(1000, 64), (math.inf, 4)])
def test_tiny_tasks_do_not_flood_the_queue(maximum, most):
    run = Simulation(wait=2, seconds=0.001, maximum=maximum)
    run.compute(1000)
    run.let_pass(60)
    assert (run.submitted, run.jobs) == (most, 0)
    run.compute(1000)
    assert run.submitted == most + 1  # now their duration is known


def test_without_a_maximum_the_jobs_double_with_each_step():
    run = Simulation(wait=10, seconds=600)
    run.compute(64)
    assert [count for _, count in run.submissions] == [4, 4, 8, 16, 32]


@pytest.mark.parametrize("wait", QUEUE_WAITS)
def test_ten_thousand_long_tasks_get_their_jobs_and_release_them(wait):
    run = Simulation(wait, seconds=86400, maximum=10_000)
    run.tick = 1000
    assert run.compute(10_000) < 86400 + 2 * wait + 5000
    run.let_pass(4000)
    assert (run.submitted, run.jobs) == (10_000, 0)


def test_queued_jobs_are_cancelled_only_when_no_task_waits():
    run = Simulation(wait=3600, seconds=1, maximum=10)
    run.free_at["old"] = 0
    run.waiting = 500
    run.let_pass(400)
    assert (len(run.queue), run.cancelled) == (9, 0)
    run.let_pass(105)
    assert (len(run.queue), run.submitted) == (0, 9)


@pytest.mark.parametrize("wait", [60, 3 * 3600])
def test_nothing_is_submitted_for_work_that_ends_before_a_job_could_come(wait):
    run = Simulation(wait, seconds=10, maximum=100)
    run.compute(4)
    run.compute(16)
    assert run.submitted == 4


@pytest.mark.parametrize("wait", QUEUE_WAITS)
def test_nothing_is_submitted_for_the_last_tasks_of_a_computation(wait):
    run = Simulation(wait, seconds=300, maximum=8, idle_timeout=0)
    run.compute(27)
    assert run.submissions == [(0, 8)]


@pytest.mark.parametrize(
    ("wait", "given", "kept"), [(2, None, 20), (300, None, 300), (10800, None, 1800), (300, 7, 7)]
)
def test_idle_jobs_are_kept_about_as_long_as_they_took_to_get(wait, given, kept):
    run = Simulation(wait, seconds=1, minimum=1, maximum=3, idle_timeout=given)
    run.compute(3)
    run.let_pass(kept - 2)
    assert run.jobs == 3
    run.let_pass(4)
    assert run.jobs == 1


def test_jobs_are_kept_between_bursts_of_tasks():
    run = Simulation(wait=600, seconds=30, maximum=10)
    for _ in range(5):
        run.compute(10)
        run.let_pass(300)
    assert run.submitted == 10


def idle_jobs(*data):
    """Return the policy's input for idle jobs that hold these bytes, of 100 each."""
    connected = [JobLoad(str(number), False, size, 100) for number, size in enumerate(data)]
    return PolicyInput([], 0, len(data), connected, 0, 1)


def test_full_memory_adds_jobs():
    decision = Policy(5, 0, 0).decide(idle_jobs(80, 70), 0)
    assert (decision.wanted, decision.reason) == (3, "the workers' memory is filling up")


@pytest.mark.parametrize(
    ("data", "released"),
    [((1, 0, 0), ("1", "2")), ((40, 30, 10), ("2",)), ((40, 40), ()), ((1,), ())],
)
def test_jobs_are_released_only_if_the_rest_have_room_for_their_results(data, released):
    decision = Policy(5, 0, 0).decide(idle_jobs(*data), 0)
    assert (decision.release if decision else ()) == released


@pytest.mark.parametrize(("storable", "released"), [(90, ("0",)), (89, ())])
def test_the_last_job_is_released_only_if_the_store_can_take_all_its_results(storable, released):
    inputs = PolicyInput([], 0, 1, [JobLoad("0", False, 90, 100, storable=storable)], 0, 1)
    decision = Policy(5, 0, 0).decide(inputs, 0)
    assert (decision.release if decision and decision.wanted < 1 else ()) == released


@pytest.mark.parametrize("limit", [10, 40, 3600, 14 * 86400])
@pytest.mark.parametrize("wait", [0, *QUEUE_WAITS])
def test_handovers_fit_any_walltime_and_are_spread_out(limit, wait):
    jobs = [Job(JobArray(walltime=limit), started_at=0, job_id=f"7.{n}") for n in range(1, 9)]
    plans = [walltime.handover(job, wait, longest_task=0) for job in jobs]
    for job, plan in zip(jobs, plans, strict=True):
        assert limit / 4 <= plan.request_at < plan.drain_at < walltime.evacuation_time(job) < limit
        assert plan.drain_at >= max(0.6 * limit, limit - 3600)
        assert plan.drain_at - plan.request_at >= min(wait, limit / 4)
    assert len({plan.drain_at for plan in plans}) == len({plan.request_at for plan in plans}) == 8


def test_long_tasks_make_a_job_drain_earlier():
    job = Job(JobArray(walltime=7200), started_at=0, job_id="7.1")
    assert walltime.handover(job, 0, longest_task=1200).drain_at < 7200 - 1200
