"""Make sure that nobody waits in silence: warn of trouble, and fail tasks that can never run."""

import math
import os
import socket
from collections.abc import Hashable
from functools import partial
from time import monotonic

from ..backends.jobs import Reason
from ..config.job import Needs
from ..dask_ext import client
from ..dask_ext.client_overrides import warning_message
from ..dask_ext.connection_files import SCHEME
from ..dask_ext.scheduler import Scheduler, subscribers_of, user_clients
from ..errors import BatchSystemError, SubmissionError, WorkerStartError, printable
from ..jobscript.builder import JobBuilder
from ..state import large_jobs, misfits, walltime
from ..state.cluster import ClusterState
from ..state.events import (
    QUIET_SECONDS,
    Change,
    Condition,
    Event,
    EventStream,
    JobEvent,
    WarningEvent,
)
from ..state.job_set import JobSet
from ..state.pool import DEFAULT_POOL
from ..utils import units
from ..utils.output import counted
from . import backlog, failures
from .backlog import TaskCounter, fail_unrunnable
from .deaths import spill_failure
from .history import JobRecord

#: Tasks are often submitted a moment before the call that provides their workers.
_HINT_SECONDS = 3
#: A worker often pauses for a moment, while it spills to disk.
_PAUSE_SECONDS = 10
_LONG_WAIT_SECONDS = 60


class Monitor:
    """Looks for reasons why tasks or callers wait, and warns or raises."""

    def __init__(
        self, scheduler: Scheduler, state: ClusterState, builder: JobBuilder, counter: TaskCounter
    ) -> None:
        self._scheduler, self._state, self._builder = scheduler, state, builder
        self._counter = counter
        self._warn = state.events.warn
        self._unrunnable_since: dict[Needs, float] = {}
        self._awaited: set[frozenset[str]] = set()
        self._unpaused_at = self._full_at = monotonic()
        self._reported: dict[JobSet, object] = {}
        #: By the topic of its warning: a job that has failed, what is done about that, and
        #: whether that is still being done.
        self._failed: dict[Hashable, tuple[JobRecord, str, Condition | None]] = {}
        #: The topics of the trouble that this round has found so far, and that the last one found.
        self._found: set[Hashable] = set()
        self._found_before: set[Hashable] = set()
        state.events.subscribe(self._note_failed_job)

    async def running_workers(self, awaited: int, waited: float) -> int:
        """Return how many workers are up, and wake idle pools for a caller that waits for more."""
        self._state.wake(self._state.pools)
        return await self._running_workers(awaited, waited)

    async def _running_workers(self, awaited: int, waited: float) -> int:
        """Return how many workers are up. Raise or warn if ``awaited`` cannot come."""
        if (running := len(self._scheduler.running)) >= awaited:
            return running
        self._state.require_budget()
        widest, places = (
            max(job_set.spec.workers for job_set in self._state.sets),
            self._state.places,
        )
        if places is not None and awaited > widest * len(places):
            raise WorkerStartError(f"{awaited} workers cannot come. {self._state.describe_room()}")
        paused = [job_set for job_set in self._state.sets if job_set.is_paused()]
        wanted = sum(pool.wanted("workers") for pool in self._state.pools.values())
        lacking = sum(job_set.missing() * job_set.spec.workers for job_set in paused)
        if paused and wanted - lacking < awaited:
            raise (await failures.why_paused(paused[0].retries, self._builder)).error()
        if wanted < awaited and waited > _HINT_SECONDS:
            self._warn(
                f"Waiting for {counted(awaited, 'worker')}, but the cluster is scaled to {wanted}.",
                remedy=f" Call scale({awaited}) or adapt(minimum={awaited}) first.",
                quiet_seconds=_HINT_SECONDS - 1,  # so that the next wait has its own warning
            )
        return running

    async def expects_worker(self, waited: float) -> bool:
        """Return whether a worker is coming, for a scatter. Raises if the jobs cannot start."""
        await self._running_workers(1, waited=0)
        sets = self._state.sets
        if waited > _LONG_WAIT_SECONDS:
            self._hint((), sets, waited)
        return any(
            job_set.missing() or not all(job.addresses for job in job_set.active_jobs())
            for job_set in sets
        )

    async def run(self) -> None:
        """Run one round of all checks."""
        self._found_before, self._found = self._found, set()
        await self._report_failed_jobs()
        await self._report_paused_sets()
        unrunnable, awaited = await self._counter.unrunnable()
        await self._check_unrunnable_tasks(set() if self._state.over_budget else unrunnable)
        self._report_missing_workers(awaited)
        self._report_polling_clients()
        self._report_paused_workers()
        self._report_expiring_actors()
        if backlog.joblib_runs_locally(self._scheduler):
            self._warn_while_found(
                "The cluster has one thread, so joblib runs its calls in your own process. Wait "
                "for a second one before you start joblib: client.wait_for_workers(2)."
            )

    def _warn_while_found(self, text: str, topic: Hashable = None, remedy: str = "") -> None:
        """Warn of trouble that each round looks for. The warning clears when a round finds none."""
        self._found.add(topic := topic or text)
        self._warn(text, topic, remedy, lambda: topic in self._found or topic in self._found_before)

    def _note_failed_job(self, event: Event) -> None:
        """Queue a warning for a failed job. The next round finds its log and emits it."""
        if isinstance(event, JobEvent) and event.change is Change.NODE_FAILED:
            job = JobRecord(event.job_ids[0], event.status)
            self._failed.setdefault(job.job_id, (job, "\nA replacement job is submitted.", None))
        elif isinstance(event, JobEvent) and event.change is Change.ENDED and event.status.failed:
            job, array = JobRecord(event.job_ids[0], event.status), event.status.array
            # Warn once for each array whose jobs had connected, and once for all failed starts,
            # or for each streak of them if such jobs have worked.
            streak, next_step = event.status.connected_at and array.number, ""
            condition: Condition | None = None
            for job_set in self._state.pools[job.pool].sets:
                starts = job_set.retries.failed_starts
                if streak or job_set.spec.kind != array.kind:
                    continue
                if isinstance(job_set.retries.paused_by, SubmissionError):
                    return  # it could never have started, as the warning of the pause says
                if starts.retry_seconds:
                    streak, next_step = starts.since, f"\n{failures.trying_again(starts)}"
                    condition = partial(job_set.is_retrying, starts)
            topic = job.pool, job.reason, job.exit_status, streak
            self._failed.setdefault(topic, (job, next_step, condition))

    async def _report_failed_jobs(self) -> None:
        failed, self._failed = self._failed, {}
        for topic, (job, next_step, condition) in failed.items():
            ran = job.status.started_at is not None or job.exit_status is not None
            log = f"\nIts log is {await failures.log_of(job)}" if ran else ""
            self._warn(
                f"{failures.summary(job)}{log}{next_step}",
                topic,
                condition=condition,
                quiet_seconds=QUIET_SECONDS,
            )

    async def _report_paused_sets(self) -> None:
        """Warn once of each pause in submission, with its cause."""
        paused = {
            job_set: job_set.retries.paused_by
            for job_set in self._state.sets
            if job_set.is_paused()
        }
        for job_set, paused_by in paused.items():
            if self._reported.get(job_set) is not paused_by and job_set.is_paused():
                pause = await failures.why_paused(job_set.retries, self._builder)
                self._warn(
                    f"In pool {job_set.pool!r}: {pause.text}",
                    paused_by,
                    pause.remedy,
                    condition=partial(_is_paused_by, job_set, paused_by),
                    quiet_seconds=math.inf,  # each pause has a topic of its own
                    is_pause=True,
                )
        self._reported = dict(paused)

    async def _check_unrunnable_tasks(self, unrunnable: set[Needs]) -> None:
        """Fail the tasks for which no job can come, and say why the others wait."""
        now = monotonic()
        if not self._state.room:
            self._full_at = now
        self._unrunnable_since = {
            needs: self._unrunnable_since.get(needs, now) for needs in unrunnable
        }
        large_jobs.add_sets(self._state, unrunnable)
        for needs, capable in self._state.capable_sets(unrunnable).items():
            since = self._unrunnable_since[needs]
            paused = [job_set for job_set in capable if job_set.is_paused()]
            if self._state.places == [] and not self._state.jobs():
                error: Exception = WorkerStartError(self._state.describe_room())
                await fail_unrunnable(self._scheduler, error, needs)
            elif not capable and (misfit := misfits.explain(self._state, needs)):
                self._warn_while_found(misfit.text)
                if now >= since + misfit.patience:
                    await fail_unrunnable(self._scheduler, BatchSystemError(misfit.text), needs)
            elif paused and not any(self._may_deliver(job_set, needs) for job_set in capable):
                error = (await failures.why_paused(paused[0].retries, self._builder)).error()
                await fail_unrunnable(self._scheduler, error, needs)
            elif now > since + _HINT_SECONDS:
                self._hint(needs, capable, now - since)

    def _report_missing_workers(self, awaited: set[frozenset[str]]) -> None:
        """Warn of tasks that are restricted to workers which are neither here nor coming."""
        # Look twice, since Dask lifts a shuffle's worker restrictions a moment after a loss.
        for places in awaited & self._awaited:
            if not any(map(self._state.find, places)):  # or it is the name of one that is coming
                self._warn_while_found(
                    f"Tasks may run only on {', '.join(sorted(places))}, and no such worker is "
                    "connected. Submit them again, with allow_other_workers=True."
                )
        self._awaited = awaited

    def _report_polling_clients(self) -> None:
        """Warn if a client without our overrides waits for workers that are not coming.

        All that the scheduler sees of such a wait is polling. A script that merely watches the
        cluster looks the same, so this wakes no pool.
        """
        if not self._scheduler.drmaa_polling.has_lasted(_HINT_SECONDS):
            return
        if self._builder.address.startswith(SCHEME):  # our comm backend brings the overrides
            return
        if any(job_set.is_capped for job_set in self._state.sets):
            self._warn_while_found(
                "A client seems to wait for workers, but the cluster was idle and has given up "
                "its jobs. Any task brings them back: call client.submit(abs, 0).result() first."
            )
        elif not any(job_set.missing() for job_set in self._state.sets) and all(
            job.addresses for job in self._state.jobs()
        ):
            self._warn_while_found(
                "A client seems to wait for more workers, but no more have been asked for.",
                remedy=" Call scale(n) or adapt(minimum=n) on the cluster.",
            )

    def _report_paused_workers(self) -> None:
        """Warn if tasks wait while all workers have paused for lack of memory."""
        if not backlog.all_paused(self._scheduler):
            self._unpaused_at = monotonic()
        elif monotonic() > self._unpaused_at + _PAUSE_SECONDS:
            text = "Tasks are waiting, but every worker has paused because its memory is nearly"
            causes = map(spill_failure, self._scheduler.workers.values())
            if cause := next(filter(None, causes), None):
                self._warn_while_found(f"{text} full. {cause}")
            else:
                self._warn_while_found(
                    f"{text} full.", remedy=" If that lasts, ask for more memory=."
                )

    def _report_expiring_actors(self) -> None:
        """Warn of actors that a job's walltime is about to end."""
        for job in [job for job in self._state.jobs() if job.addresses]:
            expiring = job.departure and job.departure.reason is Reason.WALLTIME
            if expiring and (actors := backlog.actors(self._scheduler, job)):
                left = units.hms(max(0, walltime.evacuation_time(job) - monotonic()))
                self._warn_while_found(
                    f"The walltime of job {job.job_id} will end {counted(len(actors), 'actor')}, "
                    f"such as {actors[0]!r}, in {left}. An actor cannot move: save its state, and "
                    "make a new one.",
                    topic=(job.job_id, "actors"),
                )

    def _may_deliver(self, job_set: JobSet, needs: Needs) -> bool:
        """Return whether the set has a job that stays, or would submit one for such tasks."""
        stays = any(job.reason is None for job in job_set.jobs.values())
        return stays or self._state.pools[job_set.pool].would_submit(job_set, needs)

    def _hint(self, needs: Needs, capable: list[JobSet], waited: float) -> None:
        """Say why tasks with these needs wait. ``capable`` are the sets that could run them."""
        asked = ", ".join(map(misfits.describe, needs))
        tasks = f"Tasks that need {asked}" if needs else "Tasks"
        waiting = [job for job_set in capable for job in job_set.jobs.values() if job.waits]
        asked_for = any(job_set.wanted or job_set.jobs for job_set in capable)
        if not capable:
            self._warn_while_found(
                f"{tasks} cannot run, because no pool has such workers.",
                topic=("unserved", *sorted(name for name, _ in needs)),
                remedy=" Declare the resource with resources=, for the cluster or in add_pool().",
            )
        elif not (asked_for or self._state.room):
            self._warn_while_found(
                f"{tasks} are waiting, but the cluster has room for only "
                f"{counted(self._state.job_limit, 'job')}, and other kinds of job take all of it.",
                remedy=" Scale those down first, or have their pool adapt().",
            )
        elif not asked_for and monotonic() > self._full_at + _HINT_SECONDS:  # adapting takes time
            is_default = capable[0].pool == DEFAULT_POOL and not capable[0].spec.specialised
            owner = f"the pool {capable[0].pool!r}" if needs and not is_default else "the cluster"
            self._warn_while_found(
                f"{tasks} are waiting, but no job that could run them has been asked for.",
                remedy=f" Call scale(n) or adapt() on {owner}.",
            )
        elif waited > _LONG_WAIT_SECONDS and waiting:
            why = f" ({waiting[0].detail})" if waiting[0].detail else ""
            text = f"{tasks} are waiting for job {waiting[0].job_id}, which is {waiting[0].state}"
            self._warn_while_found(f"{text}{why}.", topic=("queued", needs))
        elif waiting and backlog.joblib_waits(self._scheduler):
            self._warn_while_found(
                "joblib waits for a worker, by default for only 10 s, and the job is still in the "
                'queue. Give parallel_config("dask", wait_for_workers_timeout=3600).'
            )


def _is_paused_by(job_set: JobSet, cause: object) -> bool:
    return job_set.is_paused() and job_set.retries.paused_by is cause


class Notifier:
    """Sends each current warning once to each client in another process, however late it comes."""

    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        #: By client: the numbers of the warnings that it has had.
        self._sent: dict[str, set[int]] = {}
        #: The id suffixes of clients whose process gets the warnings through a handle.
        self.skipped_suffixes: list[str] = []
        #: Comes before a remedy that needs the cluster object, which such a client lacks.
        self.advice = f"The cluster runs in process {os.getpid()} on {socket.gethostname()}. There:"

    async def run(self) -> None:
        """Clear the warnings that are over, and send the current ones."""
        scheduler, warnings = self._scheduler, self._events.review(monotonic())
        skipped = tuple(self.skipped_suffixes)
        # A client subscribes once it has connected. An earlier message would make that fail.
        ready = set(user_clients(scheduler)).intersection(subscribers_of(scheduler, "warn"))
        remote = {id for id in ready if not id.endswith(skipped)}
        self._sent = {id: self._sent.get(id, set()) for id in remote - client.local_ids()}
        for client_id, sent in self._sent.items():
            for number in sorted(warnings.keys() - sent):
                scheduler.client_send(client_id, warning_message(self._text(warnings[number])))
                sent.add(number)

    def _text(self, warning: WarningEvent) -> str:
        if not warning.remedy:
            return printable(warning.text)
        return printable(f"{warning.text}\n{self.advice} {warning.remedy.strip()}")
