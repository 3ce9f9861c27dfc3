"""Run a detached cluster's controller, keep its record fresh, and end it when the time comes."""

import asyncio
import contextlib
import logging
import math
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..config.options import ClusterOptions, JobOptions
from ..control.controller import Controller
from ..control.interface import DEFAULT_POOL, AdaptiveSettings, Event, WarningEvent
from ..control.task_warnings import UnattendedFailures
from ..dask_ext import client
from ..dask_ext.log_filter import LogFilter
from ..dask_ext.scheduler import is_in_use
from ..display.jobs import Changes
from ..display.overview import add_jobs_page, overview
from ..errors import BatchSystemError
from ..state.events import EventStream
from ..utils import units
from ..utils.backoff import Backoff
from ..utils.periodic import PeriodicTask
from . import health, records
from .protocol import HandleServer
from .records import HEARTBEAT_SECONDS, SHUT_DOWN, START_ERRORS, Record

logger = logging.getLogger("dask_drmaa")


class Plan(NamedTuple):
    """What a service is to run."""

    record: Record
    options: ClusterOptions
    job: JobOptions
    #: The first size, which overrides ``n_workers``: a number of workers, or how to adapt.
    size: int | AdaptiveSettings | None

    def make_controller(self) -> Controller:
        """Return a controller that has not started. Raise if the plan is invalid."""
        controller = Controller(self.options, self.job)
        if isinstance(self.size, int):
            controller.resize(DEFAULT_POOL, self.size, "workers", by_adaptive=False)
        elif self.size:
            controller.check(DEFAULT_POOL, {}, workers=self.size.minimum)
            controller.set_adaptive(DEFAULT_POOL, True, self.size)
        return controller


class Service:
    """Runs one cluster until it is shut down, signalled, unused for too long, or out of time."""

    def __init__(self, plan: Plan, job_started: float) -> None:
        self._job_started = job_started
        self._plan, self._record, self._options = plan, plan.record, plan.options
        self._record.set_process(os.getpid())
        if self._record.job_id:
            advice = (
                f"The scheduler runs in a job, on {socket.gethostname()}. If nodes may not submit "
                "jobs at this site, leave out scheduler_job=."
            )
            self._options = replace(self._options, submit_advice=advice)
        self._heartbeat = Heartbeat(self._record)
        self._ended = asyncio.Event()
        self._used_at = time.monotonic()
        self._changes = Changes()
        self._unlogged_events: list[Event] = []

    async def run(self) -> int:
        """Run the cluster to its end, and return the exit status of the process."""
        record = self._record
        outcome = "was cancelled or has run out of time" if record.job_id else "was terminated"
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
            ending = f"Its {record.location} {outcome} ({number.name})."
            asyncio.get_running_loop().add_signal_handler(number, self._end, ending)
        with self._heartbeat, contextlib.ExitStack() as stack:
            if record.job_id:  # delete the private directory of this job
                stack.callback(shutil.rmtree, record.tags[0][1], ignore_errors=True)
            try:
                await self._serve(stack)
            except tuple(START_ERRORS.values()) as error:
                advice = self._options.submit_advice if isinstance(error, BatchSystemError) else ""
                record.error = next(
                    key for key, kind in START_ERRORS.items() if isinstance(error, kind)
                )
                self._end(f"{error}\n{advice}".strip())
        return 1 if record.error else 0

    async def _serve(self, stack: contextlib.ExitStack) -> None:
        """Start the controller, wait for a reason to end, and close the controller."""
        controller = self._plan._replace(options=self._options).make_controller()
        stack.callback(controller.release)
        controller.subscribe(self._unlogged_events.append)
        log_filter = LogFilter(self._options.silence_logs)
        log_filter.install()
        log_filter.apply_to_thread()
        server = HandleServer(controller)
        ending = SHUT_DOWN
        if self._options.scheduler_options.get("idle_timeout"):
            ending = "It was shut down, or reached Dask's idle_timeout."
        local_address = await controller.start(partial(self._end, ending))

        server.start()
        failures = UnattendedFailures(controller.scheduler, controller.events)
        controller.scheduler.add_plugin(failures, name="drmaa-unattended")
        controller.notifier.advice = f"Use DRMAACluster.from_name({controller.name!r})."
        content = partial(overview, f"DRMAACluster {controller.name}", controller, server.history)
        add_jobs_page(controller.scheduler, content)
        self._publish(controller, local_address)

        monitor = PeriodicTask(partial(self._monitor, controller, server), 0.5)
        tasks = [server.adapting.task, monitor.task]
        if self._record.job_id:
            limit = TimeLimit(self._record, self._options, self._job_started)
            tasks.append(asyncio.ensure_future(limit.watch(controller.events, self._end)))
        await self._ended.wait()

        for task in tasks:
            task.cancel()
        log_filter.begin_closing()
        await controller.close()
        self._log_events()
        self._record.cleaned_up = not server.history.live

    def _publish(self, controller: Controller, local_address: str) -> None:
        """Put the scheduler's address in the record, so that handles can attach."""
        record, snapshot = self._record, controller.snapshot()
        record.backend, record.dialect = snapshot.site.backend, snapshot.site.dialect
        record.job_names = [*record.job_names, controller.template["jobName"]]
        if path := self._options.connection_file:
            content = client.connection_file_content(snapshot.address, controller.security)
            record.key_files = {path: content.decode()}
        record.local_address, record.address = local_address, snapshot.address
        self._heartbeat.wake()
        logger.info(
            "The cluster %r runs in %s, at %s", record.name, record.location, record.address
        )

    async def _monitor(self, controller: Controller, server: HandleServer) -> None:
        """Update the log and the record, and end the cluster if it has gone unused for too long."""
        record, timeout = self._record, self._options.unused_timeout
        self._log_events()
        names = sorted(controller.tag.job_names.union(record.job_names))
        current = len(controller.scheduler.workers), len(server.history.live), names
        if current != (record.workers, record.jobs, record.job_names):
            record.workers, record.jobs, record.job_names = current
            self._heartbeat.wake()
        if server.handles or is_in_use(controller.scheduler):
            self._used_at = time.monotonic()
        elif time.monotonic() > max(self._used_at, server.last_detach) + timeout:
            warning = server.last_missed_warning()
            self._end(
                f"It had no handle, client, task or result for {units.hms(timeout)} "
                "(unused_timeout=)." + (f" Its last warning was: {warning}" if warning else "")
            )

    def _log_events(self) -> None:
        for line in self._changes.lines(self._unlogged_events):
            logger.info("Job %s", line)
        for event in self._unlogged_events:
            if isinstance(event, WarningEvent):
                logger.warning("%s", event)
        self._unlogged_events.clear()

    def _end(self, reason: str) -> None:
        """Begin to end the cluster. Only the first reason counts."""
        if not self._record.ending:
            logger.info("The cluster ends. %s", reason)
            self._record.ending = reason
            self._heartbeat.beat()  # handles look for the reason as soon as they are disconnected
            self._ended.set()


class Heartbeat:
    """Keeps the record fresh on disk, from a thread that a busy scheduler does not hold up.

    As a context manager, it starts the thread, and finally saves the record without its keys.
    """

    def __init__(self, record: Record) -> None:
        self._record = record
        self._woken, self._writing = threading.Event(), threading.Lock()
        self.wake = self._woken.set
        self._beating, self._failing = True, False

    def __enter__(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._record.keys, self._record.key_files = {}, {}
        self.beat(last=True)

    def _run(self) -> None:
        while self._beating:
            self.beat()
            self._woken.wait(HEARTBEAT_SECONDS)
            self._woken.clear()

    def beat(self, last: bool = False) -> None:
        """Refresh the record now. After the ``last`` beat, nothing more is written."""
        if not self._writing.acquire(timeout=HEARTBEAT_SECONDS):  # the file system hangs
            return
        try:
            if self._beating:
                records.refresh(self._record)
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Cannot write the cluster's record: %s", error)
            self._failing = True
        finally:
            self._beating = self._beating and not last
            self._writing.release()


class TimeLimit:
    """Warns before the scheduler's job runs out of time, and ends the cluster in time."""

    def __init__(self, record: Record, options: ClusterOptions, job_started: float) -> None:
        self._record, self._job_started = record, job_started
        requested = (options.scheduler_job or {}).get("walltime")
        self._walltime = units.duration(requested) if requested else math.inf
        self._ends_at = job_started + self._walltime

    async def watch(self, events: EventStream, end: Callable[[str], None]) -> None:
        """Poll the job's limit, which may be changed, and call ``end`` shortly before it."""
        backoff = Backoff(shortest=10, longest=600, factor=2)
        while True:
            await self._poll()
            walltime, left = self._walltime, self._ends_at - time.time()
            # A quarter of a long walltime is notice enough, and closing takes up to 20 s.
            notice, reserve = max(walltime / 4, min(walltime / 2, 3600)), min(walltime / 4, 30)
            if left <= reserve:
                limit = units.hms(walltime)
                return end(f"Its {self._record.location} has reached its time limit, {limit}.")
            if left < notice:
                self._warn(events, left - reserve)
            due = [left - threshold for threshold in (notice, reserve) if left > threshold]
            await asyncio.sleep(min(backoff.next_pause(), *due))

    def _warn(self, events: EventStream, seconds: float) -> None:
        """Warn that the cluster ends in ``seconds``. Each new limit gets one warning."""
        walltime = self._walltime
        when = time.strftime("%H:%M on %d %B", time.localtime(time.time() + seconds))
        events.warn(
            f"The scheduler's {self._record.location} runs out of time at {when}. Then the cluster "
            "ends, with all its results. Save them, and start one with a longer walltime in "
            "scheduler_job=.",
            topic=("time limit", walltime),
            condition=lambda: self._walltime == walltime,
        )

    async def _poll(self) -> None:
        """Read the limit that was granted, which may be the site's and not the requested one."""
        with contextlib.suppress(BatchSystemError, asyncio.TimeoutError):
            polling = asyncio.to_thread(health.poll_scheduler_job, self._record)
            if (report := await asyncio.wait_for(polling, 5)) and report.walltime:
                self._walltime = report.walltime
                # Slurm gives an end time even for a job that has no limit.
                left = report.time_left if report.walltime < math.inf else None
                self._ends_at = time.time() + left if left else self._job_started + report.walltime
