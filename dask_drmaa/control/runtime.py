"""Start a controller's parts, reconcile wanted and actual jobs, and close everything."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from distributed import Security

from ..backends import registry
from ..backends.jobs import Reason
from ..backends.keeper.client import KeeperClient
from ..backends.keeper.ledger import Ledger
from ..config.job import resolve
from ..config.options import ClusterOptions
from ..dask_ext import connection_files, credentials, dashboard, network
from ..dask_ext.hooks import Hooks
from ..dask_ext.removal import announce_removals
from ..dask_ext.scheduler import nannies_are_registering
from ..dask_ext.store_scheduler import set_holder_address
from ..errors import BatchSystemError, ClosedError
from ..jobscript.builder import JobBuilder
from ..jobscript.files import ADDRESS, ClusterFiles
from ..state import workers
from ..state.cluster import ClusterState
from ..state.events import WarningEvent
from ..state.jobs import Departure, Job
from ..state.pool import DEFAULT_POOL
from ..utils.periodic import PeriodicTask
from . import backlog, failures, leftovers, usage
from .allocation import AllocationMonitor
from .backlog import TaskCounter
from .blame import Blame
from .checkpoints import Checkpoints
from .code_version import CodeVersion
from .deaths import Deaths, UnreadableTasks
from .drain import Drain
from .frozen import FrozenJobs
from .handover import Recipients
from .interruptions import Interruptions
from .limits import Limits
from .liveness import StallDetector, WorkerTracker
from .monitor import Monitor, Notifier
from .outcomes import Outcomes
from .placement import Placement
from .poller import Poller
from .renewal import renew_old_jobs
from .requirements import Requirements
from .restarts import Restarts
from .results import ResultStore
from .scaler import Scaler, WaitingScatters
from .submitter import KeeperCalls, QueuedArray, Submitter
from .unmovable import UnmovableResults

#: At close: how long workers get to exit by themselves, and how long the whole close may take.
_GRACE_SECONDS = 5
_CLOSE_SECONDS = 20
#: How long after a warning signal a job may wait for a successor, unless it is killed first.
_WARNING_SECONDS = 600
#: The last seconds before a kill are left to the job, to remove its scratch directory.
_EXIT_SECONDS = 2


class Runtime:
    """The running parts of a controller. Use it only after ``start`` has returned."""

    def __init__(self, state: ClusterState, cleanup: ExitStack) -> None:
        """``cleanup`` collects what undoes each step of the start without an event loop."""
        self._state, self._cleanup = state, cleanup
        self._drains: dict[Job, asyncio.Task[None]] = {}

    async def start(self, options: ClusterOptions, files: ClusterFiles, security: Security) -> None:
        """Open the session with the batch system, and start the scheduler and the loops."""
        state, cleanup = self._state, self._cleanup
        network.raise_open_files_limit()
        ledger = Ledger(options.backend, options.dialect, files.tag)
        self._keeper = KeeperClient(ledger, options.batch_timeout)
        cleanup.callback(files.remove)
        cleanup.callback(lambda: usage.save(files.logs, usage.report(state)))
        cleanup.callback(state.meter.note_store, 0, 0)
        cleanup.callback(self._release_keeper)
        files.create()
        self.site = await self._keeper.open()
        if options.granted:
            self.site = replace(self.site, system=str(options.granted))
        for warning in filter(None, [*options.warnings, self.site.warning, files.sharing_warning]):
            state.events.warn(warning)

        dialect = registry.dialect_for(self.site)
        self.builder = JobBuilder(dialect, files, credentials.for_workers(security))
        state.template.update({**self.builder.logs.attributes(), **state.template})
        spec = resolve(state.pools[DEFAULT_POOL].base.options, state.template)
        self.builder.build(spec)  # what this site cannot do raises here

        self.scheduler = network.make_scheduler(
            options.scheduler_class, options.scheduler_options, security
        )
        cleanup.callback(network.stop_listening, self.scheduler)
        dashboard.guard(self.scheduler.http_server, options.share_with)
        # Where jobs are sent their files, no directory is known to be shared.
        has_store = options.max_store and (options.store_directory or not dialect.transfers_files)
        self.store = ResultStore(
            self.scheduler,
            state,
            str(files.results),
            options.max_store if has_store else 0,
            files.create_store,
        )
        self._make_parts(options)
        self.local_address, self.builder.address = await network.listen(
            self.scheduler, options.scheduler_options, spec.interface
        )
        set_holder_address(self.scheduler, self.builder.address)
        if self.builder.jobs_follow_scheduler:
            files.store({ADDRESS: self.builder.address.encode()})
        warn = partial(state.events.warn, quiet_seconds=network.SHORTAGE_SECONDS)
        self.open_files = network.OpenFiles(self.scheduler, warn)
        cleanup.callback(self.open_files.remove)
        try:
            await self._publish_key(options, security)
        except BaseException:
            await self.scheduler.close()
            raise
        self._start_loops(options, files)
        cleanup.callback(self._cancel_tasks)
        self.wake()

    def _make_parts(self, options: ClusterOptions) -> None:
        """Make the controller's parts, and connect them to the scheduler before that listens."""
        scheduler, state, store = self.scheduler, self._state, self.store
        calls = KeeperCalls(state, self._keeper, options.submit_advice)
        counter = TaskCounter(scheduler)
        self.submitter = Submitter(state, calls, self.builder)
        self._poller = Poller(state, calls, self.submitter, self.site.searchable)
        self.monitor = Monitor(scheduler, state, self.builder, counter)
        scatters = WaitingScatters(scheduler, state, self.monitor.expects_worker)
        self.scaler = Scaler(scheduler, state, counter, scatters, store)
        self.notifier = Notifier(scheduler, state.events)
        self._stalls, self._recipients = (
            StallDetector(scheduler, state),
            Recipients(scheduler, store),
        )
        self._tracker = WorkerTracker(scheduler, state, on_loss=self._poller.poll_soon)
        self._rules = rules = Placement(scheduler, state)
        self._requirements = requirements = Requirements(scheduler, state, rules)
        self.code = CodeVersion(scheduler, state.events)
        self._interruptions = Interruptions(scheduler, state)
        self._restarts = Restarts(scheduler, state, self._recipients, rules)
        deaths, self.outcomes = Deaths(scheduler, state), Outcomes(scheduler, state)
        blame = Blame(scheduler, state, deaths, rules, requirements, store)
        for plugin in (
            self._tracker,  # the others need to know a new worker's job
            rules,
            requirements,
            self.code,
            self._interruptions,
            self._restarts,
            deaths,
            self.outcomes,
            Checkpoints(scheduler, state.events, rules),
            UnreadableTasks(scheduler, state),
            UnmovableResults(scheduler, store, requirements),
        ):
            scheduler.add_plugin(plugin, name=f"drmaa-{type(plugin).__name__.lower()}")
        self._limits = Limits(scheduler, state, counter, store, rules)
        scheduler.drmaa_store, scheduler.drmaa_rules = store, rules
        scheduler.drmaa_hooks = Hooks(
            before_ttl_check=self._stalls.discount_stall,
            worker_leaves=self._interruptions.interrupt_shuffles,
            worker_lost=blame.worker_lost,
            before_scatter=scatters.before_scatter,
            before_direct_scatter=scatters.before_direct_scatter,
            before_who_has=self._recipients.bring_back,
            shuffle_workers=self._interruptions.workers_for_shuffle,
            check_wait=self.monitor.running_workers,
            job_signalled=self._signalled,
            retry_with_more_memory=blame.retry_with_more_memory,
            joblib_facts=self._joblib_facts,
            before_placing=requirements.before_placing,
        )

    def _start_loops(self, options: ClusterOptions, files: ClusterFiles) -> None:
        """Start each loop, with the longest pause in seconds between its rounds."""
        state = self._state
        self._reconciling = PeriodicTask(self._reconcile, 0.25)
        self._submitting, self._polling = PeriodicTask(self._submit, 1), PeriodicTask(self._poll, 1)
        self._cancelling = PeriodicTask(self._cancel, 1)
        notifying = PeriodicTask(self.notifier.run, 0.5)
        # A client may exit as soon as it has the result that a warning is about.
        state.events.subscribe(
            lambda it: notifying.wake() if isinstance(it, WarningEvent) else None
        )
        #: These only observe, and stop as soon as the cluster begins to close.
        self._observers = [
            PeriodicTask(self.monitor.run, 0.5),
            PeriodicTask(self._limits.wake_for_waiting_tasks, 0.5),
            PeriodicTask(self._limits.enforce_limit, 0.5),
            PeriodicTask(
                lambda: asyncio.to_thread(usage.save, files.logs, usage.report(state)), 30
            ),
            notifying,
            PeriodicTask(
                FrozenJobs(
                    self.scheduler, state, self._stalls, self.store.is_safe, self._rules
                ).run,
                3,
            ),
            PeriodicTask(self.code.run, 0.5),
            PeriodicTask(partial(renew_old_jobs, self.scheduler, state, self._rules), 0.5),
            PeriodicTask(self.scaler.adapt_large_jobs, 0.5),
            PeriodicTask(self._restarts.check_silent_workers, 3),
            PeriodicTask(partial(announce_removals, self.scheduler), 0.25),
            PeriodicTask(partial(failures.find_failed_nodes, state), 1),
            *self.store.start_loops(),
        ]
        if options.granted:
            self._observers.append(PeriodicTask(AllocationMonitor(state, options.granted).run, 0.5))

    async def _publish_key(self, options: ClusterOptions, security: Security) -> None:
        """Write the connection files. The keeper learns of each first, so it is always deleted."""
        address = self.builder.address
        content = connection_files.content(address, security)
        if options.connection_file:
            await self._keeper.add_key_file(path := Path(options.connection_file), content)
            connection_files.create(path, content)
        if not address.startswith(connection_files.SCHEME):
            return
        self._cleanup.enter_context(
            connection_files.published_in_process(self.local_address, security)
        )
        name = connection_files.published_name(self.local_address, options.token)
        path = options.key_directory / name
        await self._keeper.add_key_file(path, content)
        try:
            connection_files.publish(path, content)
        except OSError as error:
            self._state.events.warn(
                f"Other processes cannot connect by the scheduler's address alone: the key cannot "
                f"be written to {path.parent} ({error.strerror}). Use connection_file= for them."
            )

    @property
    def key_files(self) -> dict[Path, bytes]:
        """The connection files that this cluster has written, with their contents."""
        return self._keeper.ledger.key_files

    def wake(self) -> None:
        """Reconcile now, because something has changed."""
        self._reconciling.wake()

    async def _reconcile(self) -> None:
        """Decide which jobs leave, start their drains, and wake the submitter and the poller.

        It never waits for the batch system, so jobs drain on time during an outage too.
        """
        self._stalls.discount_stall()
        state, now = self._state, monotonic()
        if now < self._tracker.last_arrival + 1:
            backlog.steal_now(self.scheduler)
        self._tracker.attach_early()
        state.follow_template()
        longest_task = backlog.longest_task(self.scheduler)
        for job_set in state.sets:
            job_set.review(now, partial(backlog.load, self.scheduler), longest_task)
        self._limits.shrink_idle_pools(now)
        self._rules.refresh()
        self._requirements.refresh()
        for job_set in state.sets:
            for job in [] if state.closed or state.over_budget else job_set.to_drain():
                if job not in self._drains:
                    drain = Drain(job, state, self._recipients, self._interruptions, self._rules)
                    self._drains[job] = asyncio.ensure_future(drain.run())
        for loop in (self._submitting, self._cancelling, self._polling):
            loop.wake()
        for job in [job for job, task in self._drains.items() if task.done() and not state.closed]:
            self._drains.pop(job).result()  # an error is logged, and the drain starts again

    async def _submit(self) -> None:
        before = self.submitter.submitted_at
        if await self.submitter.run():
            self.wake()
        if self.submitter.submitted_at > before:
            self._poller.poll_soon()

    async def _poll(self) -> None:
        if await self._poller.run():
            self.wake()

    async def _cancel(self) -> None:
        if await self._poller.cancel():
            self.wake()

    def _joblib_facts(self) -> tuple[int, bool]:
        threads = max(self.scheduler.total_nthreads, self._state.expected_threads())
        return threads, any(it.spec.task_timeout not in (None, math.inf) for it in self._state.sets)

    def _signalled(self, job_id: str, signal: str) -> float:
        """Drain a job that is preempted or cancelled. Return its seconds for handing over."""
        now, found = monotonic(), self._state.find(job_id)
        if (
            self._state.closed
            or not found
            or not found[1].addresses
            or found[1].is_terminating(now)
        ):
            return 0
        cancelled = signal in ("SIGINT", "SIGTERM", "SIGUSR2")
        detail = f"{'cancelled' if cancelled else 'warned'} with {signal}"
        workers.preempted_or_cancelled(found[0], found[1], Reason.KILLED, detail, 0, now)
        self.wake()
        return _WARNING_SECONDS if signal.startswith("SIGUSR") else self.site.grace - _EXIT_SECONDS

    # From one scheduler to the next

    def drain_for_successor(self, seconds: float) -> bool:
        """Have the running jobs store their results and end. Queued jobs keep their place.

        Tasks get ``seconds`` to finish. Call this until it returns that all workers have gone.
        """
        state, now = self._state, monotonic()
        if not state.is_moving:
            state.is_moving = True
            self.builder.files.withdraw_address()
        keeps_queued = self.builder.jobs_follow_scheduler and self.site.searchable
        for job_set in state.sets:
            is_large = job_set in state.pools[job_set.pool].large_sets
            workers.scheduler_moves(job_set, keeps_queued and not is_large, now + seconds, now)
        return not (self.submitter.busy or any(job.addresses for job in state.jobs()))

    async def leave_to_successor(self, seconds: float) -> list[QueuedArray]:
        """Cancel the jobs that have run, stop all loops, and return the jobs that stay.

        Jobs get up to ``seconds`` to end by themselves.
        """
        self.drain_for_successor(0)
        state, deadline = self._state, monotonic() + min(seconds, _EXIT_SECONDS)
        for job in [job for job in state.jobs() if job.departure and not job.terminated]:
            job.departure = Departure(job.reason or Reason.STOPPED, deadline=deadline)
        await self._wait_while(
            lambda: any(job.departure and not job.terminated for job in state.jobs()),
            _EXIT_SECONDS + _GRACE_SECONDS,
        )
        await self._end_tasks()
        return self.submitter.queued_arrays()

    def release_jobs(self) -> None:
        """End the keeper without its clean-up, since a successor goes on with the cluster."""
        self._keeper.discard()
        for path in self.key_files:
            with suppress(OSError):
                path.unlink()  # the successor writes its own

    def adopt(self, arrays: Sequence[QueuedArray]) -> None:
        """Take over the jobs that the previous scheduler has left in the queue."""
        self.submitter.adopt(arrays)
        self._keeper.discard()  # the next one is told of those jobs
        self._poller.poll_soon()

    # Closing

    async def close(self) -> None:
        """Close the scheduler, and wait until every job has left the queue."""
        for task in (*(loop.task for loop in self._observers), *self._drains.values()):
            task.cancel()
        state, scheduler, began = self._state, self.scheduler, monotonic()
        self.builder.files.mark_closing()
        state.stop_all(began + _GRACE_SECONDS, began)
        self.submitter.fail_waiters(ClosedError())
        self._poller.begin_closing()
        try:
            if scheduler.workers:
                # A nanny that loses the scheduler while it registers hangs until it is killed.
                await self._wait_while(partial(nannies_are_registering, scheduler), 2.5)
            else:  # closing the scheduler first would only delay the cancellation
                await self._wait_while(
                    lambda: any(job_set.to_terminate(began) for job_set in state.sets), 0.5
                )
            # Dask raises this at its last step, if a connection to a silent worker times out then.
            with suppress(RuntimeError):
                await scheduler.close()
            self._tracker.forget_all()
            # A worker that connected meanwhile has put off its job's deadline.
            state.stop_all(began + _GRACE_SECONDS, monotonic())
            await self._wait_while(self._poller.has_jobs, began + _CLOSE_SECONDS - monotonic())
        finally:
            await self._end_tasks()
            left, unanswered = self._keeper.ledger, self.submitter.busy
            listed = await self._still_listed() if left.tag.job_names and not left.live else []
            swept = await self._keeper.close(began + _CLOSE_SECONDS - monotonic())
            # After a submission that was not found, the keeper only makes sure.
            if not swept and (left.live or unanswered or not left.expects_jobs):
                state.events.warn(leftovers.not_cancelled(left, self.builder.dialect))
            elif listed:
                state.events.warn(leftovers.still_ending(listed))

    async def _still_listed(self) -> list[str]:
        """Return the jobs that the queue shows although the batch system is ending them."""
        with suppress(BatchSystemError, asyncio.TimeoutError):
            return list(await asyncio.wait_for(self._keeper.call("still_listed"), _GRACE_SECONDS))
        return [job.job_id for job in self._state.jobs()]

    async def _wait_while(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = monotonic() + seconds
        while condition() and monotonic() < deadline:
            self._cancelling.wake()
            self._polling.wake()
            await asyncio.sleep(0.02)

    def _release_keeper(self) -> None:
        """Let the keeper go. It cancels any jobs that the close has not ended."""
        if self._keeper.release():
            self._state.end_all(monotonic())

    async def _end_tasks(self) -> None:
        """Cancel the loops and the drains, again and again until all have ended.

        Before Python 3.12, ``asyncio.wait_for`` swallows a cancellation that meets its result.
        """
        while (await asyncio.wait(self._cancel_tasks(), timeout=0.1))[1]:
            pass

    def _cancel_tasks(self) -> list[asyncio.Task[None]]:
        loops = (
            self._reconciling,
            self._submitting,
            self._cancelling,
            self._polling,
            *self._observers,
        )
        tasks = [*(loop.task for loop in loops), *self._drains.values()]
        with suppress(RuntimeError):  # the loop has closed, and they will never run
            for task in tasks:
                task.cancel()
        return tasks
