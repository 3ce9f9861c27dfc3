"""Move a scheduler to a new job when its own nears its time limit or is preempted.

1. The scheduler submits its **successor**. A keeper cancels that job if the scheduler is killed.
2. The successor starts, leaves a file that says so, and waits.
3. The scheduler drains its running jobs, and writes its journal and the jobs that stay queued.
4. It puts the successor's job id in the record, and exits. The successor goes on from the journal.

If time runs out before step 2, the scheduler goes on with step 3 all the same.
"""

import asyncio
import contextlib
import logging
import math
import os
import pickle
import secrets
import time
from dataclasses import replace
from typing import NamedTuple

from ..backends.jobs import Report, State
from ..backends.keeper.client import KeeperClient
from ..backends.keeper.ledger import LATE_ARRIVAL_SECONDS, Ledger
from ..control import backlog
from ..control.controller import Controller
from ..control.submitter import QueuedArray
from ..errors import BatchSystemError
from ..jobscript import logs
from ..jobscript.files import ClusterFiles
from ..state import walltime
from ..state.pool import PoolState
from ..utils import atomic, units
from ..utils.backoff import Backoff
from . import health, records, scheduler_job
from .plan import Plan, save_plan
from .records import Record

logger = logging.getLogger("dask_drmaa")

_HAND_OVER_FILE = "hand-over.pickle"
_ALIVE = Report(State.QUEUED)
#: After this many schedulers in a row under which no task has ended or saved its state, no
#: successor is submitted.
_MOST_FRUITLESS = 3


class HandOver(NamedTuple):
    """What a scheduler leaves for its successor, beside the journal."""

    arrays: list[QueuedArray]
    #: The tasks that have ended so far, and the schedulers in a row that have added none to those.
    ended_tasks: int = 0
    fruitless: int = 0


class Succession:
    """Watches the time limit of the scheduler's job, and gets a successor if work is unfinished."""

    def __init__(
        self, plan: Plan, controller: Controller, job_started: float, previous: HandOver
    ) -> None:
        self._plan, self._record, self._controller = plan, plan.record, controller
        self._job_started, self._previous = job_started, previous
        self._queue_wait = max(0, job_started - plan.record.made_at)
        self._walltime = scheduler_job.keywords(plan.options, plan.job).walltime or math.inf
        self._ends_at = job_started + self._walltime
        self._is_preempted = self._has_had_workers = False
        #: The successor's record and keeper, once it has been submitted.
        self._successor: Record | None = None
        self._keeper: KeeperClient | None = None
        self._submissions, self._submit_at = Backoff(shortest=5, longest=300, factor=2), 0.0

    async def wait_for_hand_over(self) -> str | None:
        """Return None when it is time to hand over, or else why the cluster must end."""
        polls, poll_at = Backoff(shortest=10, longest=60, factor=2), 0.0
        while True:
            if time.monotonic() > poll_at:
                poll_at = time.monotonic() + polls.next_pause()
                await self._poll()
                await self._check_successor()
            self._has_had_workers |= not all(job.waits for job in self._controller.state.jobs())
            left, obstacle = self._ends_at - time.time(), self._obstacle()
            if obstacle:
                await self.cancel_successor()
                self._warn_if_near(left, obstacle)
            elif not self._successor and (self._is_preempted or left < self._submit_seconds()):
                await self._submit_successor()
            if self._successor and (
                left < self._closing_seconds + self._drain_seconds() or self._is_ready()
            ):
                if left > self._closing_seconds:  # there is time to look, and to submit another
                    await self._check_successor()
                if self._successor:
                    return None
            if left <= self._closing_seconds:
                how = f"has reached its time limit, {units.hms(self._walltime)}"
                how = "was preempted" if self._is_preempted else how
                why = f" It got no successor, because {obstacle}." if obstacle else ""
                return f"Its {self._record.location} {how}.{why}"
            await asyncio.sleep(0.25)

    async def was_preempted(self) -> bool:
        """Return whether the signal that has just come means that the job is preempted."""
        await self._poll()
        if self._is_preempted:
            self._ends_at = time.time()  # the kill may follow within seconds
        return self._is_preempted

    # Times, in seconds before the job's end

    @property
    def _closing_seconds(self) -> float:
        """The time that is kept for closing, which takes up to 20 s."""
        return min(self._walltime / 4, 30)

    @property
    def seconds_for_tasks(self) -> float:
        return max(0, self._ends_at - self._closing_seconds - time.time())

    def _drain_seconds(self) -> float:
        """Return the time that running tasks get to finish, at the least."""
        longest = 1.5 * backlog.longest_task(self._controller.scheduler)
        return min(max(walltime.margin(self._walltime), longest), self._walltime / 8)

    def _submit_seconds(self) -> float:
        """Return when the successor is submitted: early enough to get through the queue."""
        wait = max(walltime.margin(self._walltime), 1.5 * self._queue_wait)
        return min(self._closing_seconds + self._drain_seconds() + wait, self._walltime / 2)

    async def _poll(self) -> None:
        """Read the limit that was granted, which may be the site's and not the requested one."""
        if report := await _poll_job(self._record):
            self._is_preempted |= report.detail == "PREEMPTED"
            if report.walltime:
                self._walltime = report.walltime
                # Slurm gives an end time even for a job that has no limit.
                has_end = report.walltime < math.inf or self._is_preempted
                ends_at = self._job_started + report.walltime
                left = report.time_left if has_end else None
                ends_at = ends_at if left is None else time.time() + left
                self._ends_at = min(ends_at, self._ends_at) if self._is_preempted else ends_at

    # Whether to go on

    def _obstacle(self) -> str:
        """Return why the scheduler is not to have a successor, or nothing if it is."""
        state, counts = self._controller.state, self._controller.snapshot().tasks
        if not counts.unfinished:
            return "no task is unfinished"
        if state.over_budget:
            return "max_core_hours is used up"
        if not (state.jobs() or any(map(_may_submit, state.pools.values()))):
            return "the unfinished tasks have no job"
        if self._fruitless() >= _MOST_FRUITLESS and not self._successor:
            return (
                f"no task has finished under the last {_MOST_FRUITLESS} schedulers. If tasks take "
                "longer than a scheduler's job lasts, raise walltime in scheduler_job="
            )
        return ""

    def _fruitless(self) -> int:
        """Return the schedulers in a row, with this one, under which the work has got no further.

        One does not count if its workers' jobs were only waiting in the queue.
        """
        has_checkpoint = self._controller.runtime.outcomes.checkpoints
        if has_checkpoint or self._ended_tasks() > self._previous.ended_tasks:
            return 0
        return self._previous.fruitless + self._has_had_workers

    def _ended_tasks(self) -> int:
        counts = self._controller.snapshot().tasks
        return counts.done + counts.failed

    def _warn_if_near(self, left: float, obstacle: str) -> None:
        """Warn once for each limit. A quarter of a long walltime is notice enough."""
        limit = self._walltime
        if left < max(limit / 4, min(limit / 2, 3600)) < math.inf:
            when = time.strftime(
                "%H:%M on %d %B", time.localtime(self._ends_at - self._closing_seconds)
            )
            self._controller.events.warn(
                f"The scheduler's {self._record.location} runs out of time at {when}. It gets no "
                f"successor, because {obstacle}. Published results are kept, and other futures "
                "are lost.",
                topic=("time limit", limit),
                condition=lambda: self._walltime == limit and not self._successor,
                quiet_seconds=math.inf,
            )

    # The successor

    async def _submit_successor(self) -> None:
        if time.monotonic() < self._submit_at:
            return
        self._submit_at = time.monotonic() + self._submissions.next_pause()
        # Its own tag and directory let its keeper cancel it, and spare the job that we run in.
        options, suffix = self._plan.options, f"{secrets.randbelow(10**9):09}"
        files, site = ClusterFiles(options, for_scheduler=True), self._controller.runtime.site
        files.private = files.tag.private_directory = files.private / suffix
        files.tag.prefix += suffix
        self._keeper = KeeperClient(
            Ledger(site.backend, site.dialect, files.tag), options.batch_timeout
        )
        successor = replace(self._record, made_at=time.time(), job_state="", job_detail="")
        plan = self._plan._replace(record=successor, size=None, is_successor=True)
        try:
            await asyncio.to_thread(save_plan, plan)
            job = await asyncio.to_thread(scheduler_job.SchedulerJob, plan, site, files)
            successor.job_id = await job.submit(self._keeper)
        except (BatchSystemError, OSError, ValueError) as error:
            await self._give_up_on_successor(f"cannot be submitted: {error}")
        else:
            self._successor = successor
            logger.info("The scheduler's successor is job %s", successor.job_id)

    async def _check_successor(self) -> None:
        """Give up on a successor that has ended or can never run, so that another is submitted."""
        if not (successor := self._successor):
            return
        report = await _poll_job(successor, unknown=_ALIVE)
        is_new = time.time() < successor.made_at + LATE_ARRIVAL_SECONDS
        has_exited = logs.exit_status(successor.log, successor.job_id) is not None
        if has_exited or ((not report.alive or report.reason) if report else not is_new):
            details = [report.detail if report else "", logs.excerpt(successor.log)]
            what = f"job {successor.job_id} has ended or cannot run."
            await self._give_up_on_successor(" ".join(filter(None, [what, *details])))

    async def _give_up_on_successor(self, what: str) -> None:
        self._controller.events.warn(
            f"The scheduler's successor {what}\nIt is submitted again. Without one, the cluster "
            "stops at the time limit of the scheduler's job, and can then be resumed.",
            topic="successor",
        )
        await self.cancel_successor()

    async def cancel_successor(self) -> None:
        keeper, self._keeper, self._successor = self._keeper, None, None
        if keeper:
            await keeper.close(20)

    def _is_ready(self) -> bool:
        # Listing the directory gets past the cache of an NFS client.
        with contextlib.suppress(OSError):
            ready = self._successor and _ready_file(self._successor)
            return ready in os.listdir(self._record.directory)
        return False

    # Handing over

    async def drain(self) -> None:
        """Let the running tasks finish, for as long as the scheduler's job can wait."""
        logger.info("The scheduler begins to hand over")
        while not self._controller.runtime.drain_for_successor(self.seconds_for_tasks):
            if not self.seconds_for_tasks:
                return
            await asyncio.sleep(0.05)

    def pass_on(self, arrays: list[QueuedArray]) -> Record:
        """Leave the queued jobs to the successor, and return the record that names it."""
        assert self._successor
        hand_over = HandOver(arrays, self._ended_tasks(), self._fruitless())
        atomic.write(self._record.directory / _HAND_OVER_FILE, pickle.dumps(hand_over))
        logger.info("The scheduler hands over to job %s", self._successor.job_id)
        record = replace(self._record, host="", pid=0, address="", local_address="", workers=0)
        record.job_id, record.made_at = self._successor.job_id, self._successor.made_at
        record.job_state = record.job_detail = ""
        record.jobs = sum(len(array.job_ids) for array in arrays)
        return record

    def release_successor(self) -> None:
        """End the successor's keeper, which would cancel it when this process exits."""
        if self._keeper:
            self._keeper.discard()


def _may_submit(pool: PoolState) -> bool:
    status = pool.status()
    return bool(status.adapts or status.wanted) and not status.paused


async def _poll_job(record: Record, unknown: Report | None = None) -> Report | None:
    """Return the report on a scheduler's job, or ``unknown`` if no answer comes."""
    with contextlib.suppress(BatchSystemError, asyncio.TimeoutError):
        return await asyncio.wait_for(asyncio.to_thread(health.poll_scheduler_job, record), 10)
    return unknown


def _ready_file(successor: Record) -> str:
    return f"ready-{successor.job_id}"


def wait_for_turn(successor: Record) -> tuple[Record, HandOver] | None:
    """Wait in a successor's job until the scheduler has handed over, and return what it has left.

    Returns None if the cluster has ended instead. If the scheduler has died, this cancels its jobs.
    """
    ready = successor.directory / _ready_file(successor)
    ready.touch(0o600)
    checks, check_at, old = Backoff(shortest=10, longest=60, factor=2), time.monotonic() + 10, None
    while (record := records.reread(successor)).job_id != successor.job_id or record.ending:
        if record.ending or record.token != successor.token:
            return None
        if time.monotonic() > check_at:
            check_at = time.monotonic() + checks.next_pause()
            cause = health.cause_of_death(record)
            if cause and records.reread(record).job_id == record.job_id:
                health.clean_up(record, cause, spare_schedulers=True)
        old = record
        time.sleep(0.1)
    while old and health.is_running_here(old):  # it may have the port that we are to use
        time.sleep(0.05)
    ready.unlink()
    path = record.directory / _HAND_OVER_FILE
    hand_over: HandOver = pickle.loads(path.read_bytes())
    path.unlink()
    return record, hand_over
