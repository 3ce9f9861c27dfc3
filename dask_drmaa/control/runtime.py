"""All that runs for a controller: its start, the loop that reconciles, and its end."""

import asyncio
import logging
import shlex
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from distributed import Security
from distributed.scheduler import WorkerState

from .. import tls
from ..batch.dialects import DIALECTS
from ..batch.jobs import Reason, split_id
from ..batch.keeper.client import KeeperClient
from ..batch.keeper.ledger import Ledger
from ..errors import ClosedError
from ..scheduling import backlog, connection, credentials, network, open_files, removal, waits
from ..scheduling.census import Census
from ..scheduling.deaths import Deaths
from ..scheduling.drain import Drain
from ..scheduling.edits import Edits
from ..scheduling.frozen import FrozenJobs
from ..scheduling.log_filter import LevelFilter
from ..scheduling.news import News
from ..scheduling.overruns import Overruns
from ..scheduling.presence import Presence
from ..scheduling.retirement import Retirement
from ..scheduling.scatter import Scatters
from ..scheduling.stalls import Stalls
from ..scheduling.unreadable import UnreadableTasks
from ..spec.job import resolve
from ..spec.options import ClusterOptions
from ..state import workers
from ..state.cluster import ClusterState
from ..state.jobs import Job
from ..state.pool import DEFAULT_POOL
from ..submit.builder import JobBuilder
from ..submit.files import ClusterFiles
from . import failures, nodes, usage
from .allocation import AllocationWatch
from .calls import Calls
from .history import JobRecord
from .monitor import Monitor
from .scaler import Scaler
from .spending import Spending
from .submitter import Submitter
from .ticker import Ticker
from .watcher import Watcher

#: At close: for workers to exit by themselves, and for the whole of it.
_GRACE_SECONDS = 5
_CLOSE_SECONDS = 20
#: How long after a warning signal a job may wait for a successor, unless it is killed first.
_WARNING_SECONDS = 600
#: Kept from the time before a kill, for the job to remove its scratch folder.
_EXIT_SECONDS = 2


class Runtime:
    """The controller uses one only after its ``start`` has returned."""

    def __init__(self, state: ClusterState, cleanup: ExitStack) -> None:
        """``cleanup`` gets what undoes each step of the start without an event loop."""
        self._state, self._cleanup = state, cleanup
        self._drains: dict[Job, asyncio.Task[None]] = {}

    async def start(self, options: ClusterOptions, files: ClusterFiles, security: Security) -> None:
        state, cleanup = self._state, self._cleanup
        tls.install()
        open_files.raise_limit()
        ledger = Ledger(options.backend, options.dialect, files.tag)
        self._keeper = KeeperClient(ledger, options.batch_timeout)
        cleanup.callback(files.remove)
        cleanup.callback(lambda: usage.save(files.logs, usage.report(state)))
        cleanup.callback(self._release_keeper)
        files.create()
        self.site = await self._keeper.open()
        if options.granted:
            self.site = replace(self.site, system=str(options.granted))
        for warning in filter(None, [*options.warnings, self.site.warning]):
            state.events.warn(warning)

        dialect = DIALECTS[self.site.dialect](self.site)
        self.builder = JobBuilder(dialect, files, credentials.for_workers(security))
        state.template.update({**self.builder.logs.attributes(), **state.template})
        spec = resolve(state.pools[DEFAULT_POOL].base.options, state.template)
        self.builder.build(spec)  # what this site cannot do raises here

        self._log_filter = LevelFilter(options.silence_logs)
        cleanup.callback(self._log_filter.remove)
        self.scheduler, self.local_address, self.builder.address = await network.start_scheduler(
            options.scheduler_class, options.scheduler_options, security, spec.interface
        )
        cleanup.callback(network.stop_listening, self.scheduler)
        addresses = self.local_address, self.builder.address, self.scheduler.address
        cleanup.enter_context(credentials.lent_to_clients(security, *addresses))
        if options.connection_file:
            await self._publish(Path(options.connection_file), security)

        calls = Calls(state, self._keeper, options.submit_advice)
        self.submitter = Submitter(state, calls, self.builder)
        self._watcher = Watcher(state, calls, self.submitter, self.site.searchable)
        census = Census(self.scheduler)
        self.monitor = Monitor(self.scheduler, state, self.builder, census)
        self._extend_scheduler()
        scatters = Scatters(self.scheduler, state, self.monitor.expects_worker)
        self.scaler = Scaler(self.scheduler, state, census, scatters)
        self._spending = Spending(self.scheduler, state, census)
        self.news = News(self.scheduler, state.events)
        self._reconciling = Ticker(self._reconcile, 0.25)
        self._submitting, self._watching = Ticker(self._submit, 1), Ticker(self._watch, 1)
        #: These look on, and stop as soon as the cluster begins to close.
        self._observers = [
            Ticker(self.monitor.run, 0.5),
            Ticker(self._spending.wake_for_waiting_tasks, 0.5),
            Ticker(self._spending.enforce_limit, 0.5),
            Ticker(lambda: asyncio.to_thread(usage.save, files.logs, usage.report(state)), 30),
            Ticker(self.news.deliver, 0.5),
            Ticker(FrozenJobs(self.scheduler, state, self._stalls).run, 3),
            Ticker(self._edits.run, 2),
            Ticker(removal.Announcements(self.scheduler).deliver, 0.25),
            Ticker(partial(nodes.watch, state), 1),
        ]
        if options.granted:
            self._observers.append(Ticker(AllocationWatch(state, options.granted).run, 0.5))
        cleanup.callback(self._cancel_tasks)
        self.wake()

    def _extend_scheduler(self) -> None:
        scheduler, state = self.scheduler, self._state
        self._presence = Presence(scheduler, state, on_loss=self._watcher.poll_soon)
        self._edits = Edits(scheduler, state.events)
        self._overruns = Overruns(scheduler, state.events)
        explainers = Deaths(scheduler, state, _log_of), UnreadableTasks(scheduler, state, _log_of)
        event_logs = removal.EventLogs(scheduler)
        for plugin in (self._presence, self._edits, self._overruns, event_logs, *explainers):
            scheduler.add_plugin(plugin, name=f"drmaa-{type(plugin).__name__.lower()}")
        removal.close_before_removing(scheduler)  # after Deaths, so that this wraps its removal
        removal.overlook_removed_workers(scheduler)
        scheduler.handlers["drmaa_signal"] = self._signalled
        waits.answer(scheduler, self.monitor.running_workers)
        self._stalls = Stalls(scheduler, state)
        self._retirement = Retirement(scheduler)
        self.open_files = open_files.OpenFiles(scheduler, state.events.warn)
        self._cleanup.callback(self.open_files.remove)

    async def _publish(self, path: Path, security: Security) -> None:
        content = connection.content(self.builder.address, security)
        try:
            await self._keeper.add_key_file(path, content)
            connection.create(path, content)
        except BaseException:
            await self.scheduler.close()
            raise

    def wake(self) -> None:
        self._reconciling.wake()

    async def _reconcile(self) -> None:
        """This never waits for the batch system, so jobs drain on time in an outage too."""
        self._stalls.make_up()
        state, now = self._state, monotonic()
        if now < self._presence.last_arrival + 1:
            backlog.share_out(self.scheduler)
        self._presence.attach_early()
        state.follow_template()
        longest_task = backlog.longest_task(self.scheduler)
        for job_set in state.sets:
            job_set.review(now, partial(backlog.load, self.scheduler), longest_task)
        self._spending.rest_idle_pools(now)
        for job_set in state.sets:
            for job in [] if state.closed or state.over_budget else job_set.to_drain():
                if job not in self._drains:
                    drain = Drain(job, self.scheduler, state, self._overruns, self._retirement)
                    self._drains[job] = asyncio.ensure_future(drain.run())
        self._submitting.wake()
        self._watching.wake()
        for job in [job for job, task in self._drains.items() if task.done() and not state.closed]:
            self._drains.pop(job).result()  # an error is logged, and the drain starts again

    async def _submit(self) -> None:
        before = self.submitter.submitted_at
        if await self.submitter.run():
            self.wake()
        if self.submitter.submitted_at > before:
            self._watcher.poll_soon()

    async def _watch(self) -> None:
        if await self._watcher.run():
            self.wake()

    def _signalled(self, job_id: str, signal: str) -> float:
        """A job has been told to go. Returns for how many seconds it should try to hand over."""
        now, found = monotonic(), self._state.find(job_id)
        if self._state.closed or not found or not found[1].addresses or found[1].is_due(now):
            return 0
        cancelled = signal in ("SIGINT", "SIGTERM", "SIGUSR2")
        detail = f"{'cancelled' if cancelled else 'warned'} with {signal}"
        workers.told_to_go(found[0], found[1], Reason.KILLED, detail, 0, now)
        self.wake()
        return _WARNING_SECONDS if signal.startswith("SIGUSR") else self.site.grace - _EXIT_SECONDS

    async def close(self) -> None:
        """Close the scheduler, and see every job out of the queue."""
        for task in (*(each.task for each in self._observers), *self._drains.values()):
            task.cancel()
        if self._log_filter.level:  # a closing scheduler logs each result as lost
            self._log_filter.level = logging.CRITICAL
        state, scheduler, began = self._state, self.scheduler, monotonic()
        state.stop_all(began + _GRACE_SECONDS, began)
        self.submitter.fail_waiters(ClosedError())
        self._watcher.begin_closing()
        try:
            if scheduler.workers:
                # A nanny that loses the scheduler while it registers hangs until it is killed.
                await self._wait_while(partial(backlog.nannies_are_registering, scheduler), 2.5)
            else:  # closing the scheduler first would only delay the cancellation
                await self._wait_while(lambda: any(s.to_terminate(began) for s in state.sets), 0.5)
            # Dask raises this at its last step, if a connection to a silent worker times out then.
            with suppress(RuntimeError):
                await scheduler.close()
            self._presence.forget_all()
            # A worker that connected meanwhile has put off its job's deadline.
            state.stop_all(began + _GRACE_SECONDS, monotonic())
            await self._wait_while(self._watcher.has_jobs, began + _CLOSE_SECONDS - monotonic())
        finally:
            await asyncio.wait(self._cancel_tasks())
            left, unanswered = self._keeper.ledger, self.submitter.busy
            swept = await self._keeper.close(began + _CLOSE_SECONDS - monotonic())
            # After a submission that was not found, the keeper only makes sure.
            if not swept and (left.live or unanswered or not left.expects_jobs):
                state.events.warn(_left_behind(left, self.builder.dialect.cancel_command))

    async def _wait_while(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = monotonic() + seconds
        while condition() and monotonic() < deadline:
            self._watching.wake()
            await asyncio.sleep(0.02)

    def _release_keeper(self) -> None:
        """If the cluster could not close by itself, the keeper cancels the jobs."""
        if self._keeper.release():
            self._state.end_all(monotonic())

    def _cancel_tasks(self) -> list[asyncio.Task[None]]:
        tickers = self._reconciling, self._submitting, self._watching, *self._observers
        tasks = [*(each.task for each in tickers), *self._drains.values()]
        with suppress(RuntimeError):  # the loop has closed, and they will never run
            for task in tasks:
                task.cancel()
        return tasks


async def _log_of(job: Job, worker: WorkerState) -> str:
    return await failures.log_of(JobRecord(job.job_id, job), worker.extra.get("job_node"))


def _left_behind(left: Ledger, cancel_command: str) -> str:
    lines = ["The batch system has not confirmed that all jobs are gone."]
    if arrays := sorted({shlex.quote(split_id(job_id)[0]) for job_id in left.live}):
        # PBS must be given one array at a time.
        ids = (f"; {cancel_command} " if "[]" in "".join(arrays) else " ").join(arrays)
        lines += [f"To cancel these {len(left.live)} job(s), run: {cancel_command} {ids}"]
    else:
        lines += [f"Look for jobs named {', '.join(sorted(left.tag.job_names))}."]
    return "\n".join([*lines, "A background process keeps trying to cancel them for an hour."])
