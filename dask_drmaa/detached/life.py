"""A service from its start to its end, and all the ways in which that comes."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import socket
from dataclasses import replace
from functools import partial
from time import monotonic

from ..control.controller import Controller
from ..control.interface import DEFAULT_POOL, Event, WarningEvent
from ..dask_ext import client
from ..dask_ext.log_filter import LogFilter
from ..display.jobs import Changes
from ..display.overview import add_jobs_page, overview
from ..errors import BatchSystemError
from ..utils import units
from ..utils.periodic import PeriodicTask
from .heartbeat import Heartbeat
from .host import Host
from .plan import Plan
from .record import SHUT_DOWN
from .time_limit import TimeLimit

logger = logging.getLogger("dask_drmaa")


def controller_for(plan: Plan) -> Controller:
    """Making it checks the plan, and starts nothing."""
    controller = Controller(plan.options, plan.job)
    if isinstance(plan.size, int):
        controller.resize(DEFAULT_POOL, plan.size, "workers", by_adaptive=False)
    elif plan.size:
        controller.check(DEFAULT_POOL, {}, workers=plan.size.minimum)
        controller.set_adaptive(DEFAULT_POOL, True, plan.size)
    return controller


class Life:
    def __init__(self, plan: Plan, job_started: float) -> None:
        self._job_started = job_started
        self._plan, self._record, self._options = plan, plan.record, plan.options
        self._record.run_by(os.getpid())
        if self._record.job_id:
            advice = (
                f"The scheduler runs in a job, on {socket.gethostname()}. If nodes may not submit "
                "jobs at this site, leave out scheduler_job=."
            )
            self._options = replace(self._options, submit_advice=advice)
        self._heartbeat = Heartbeat(self._record)
        self._over = asyncio.Event()
        self._used_at = monotonic()
        self._changes = Changes()
        self._events: list[Event] = []

    async def run(self) -> int:
        record = self._record
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
            what = "was cancelled or has run out of time" if record.job_id else "was told to end"
            ending = f"Its {record.place} {what} ({number.name})."
            asyncio.get_running_loop().add_signal_handler(number, self._end, ending)
        with self._heartbeat, contextlib.ExitStack() as stack:
            if record.job_id:
                stack.callback(shutil.rmtree, record.tags[0][1], ignore_errors=True)
            try:
                await self._serve(stack)
            except (BatchSystemError, OSError, TypeError, ValueError) as error:
                advice = self._options.submit_advice * isinstance(error, BatchSystemError)
                record.error = type(error).__name__
                self._end(f"{error}\n{advice}".strip())
        return int(bool(record.error))

    async def _serve(self, stack: contextlib.ExitStack) -> None:
        controller = controller_for(self._plan._replace(options=self._options))
        stack.callback(controller.release)
        controller.subscribe(self._events.append)
        log_filter = LogFilter(self._options.silence_logs)
        log_filter.install()
        log_filter.apply_to_thread()
        host = Host(controller)
        can_idle = self._options.scheduler_options.get("idle_timeout")
        why = "It was shut down, or reached Dask's idle_timeout." if can_idle else SHUT_DOWN
        local_address = await controller.start(partial(self._end, why))
        host.start()
        content = partial(overview, f"DRMAACluster {controller.name}", controller, host.history)
        add_jobs_page(controller.scheduler, content)
        self._publish(controller, local_address)
        tasks = [host.adapting.task, PeriodicTask(partial(self._look, controller, host), 0.5).task]
        if self._record.job_id:
            limit = TimeLimit(self._record, self._options, self._job_started)
            tasks.append(asyncio.ensure_future(limit.watch(controller.events, self._end)))
        await self._over.wait()
        for task in tasks:
            task.cancel()
        log_filter.begin_closing()
        await controller.close()
        self._log_events()
        self._record.swept = not host.history.live

    def _publish(self, controller: Controller, local_address: str) -> None:
        record, snapshot = self._record, controller.snapshot()
        record.backend, record.dialect = snapshot.site.backend, snapshot.site.dialect
        record.job_names = [*record.job_names, controller.template["jobName"]]
        if path := self._options.connection_file:
            content = client.connection_file_content(snapshot.address, controller.security)
            record.key_files = {path: content.decode()}
        record.local_address, record.address = local_address, snapshot.address
        self._heartbeat.wake()
        logger.info("The cluster %r runs in %s, at %s", record.name, record.place, record.address)

    async def _look(self, controller: Controller, host: Host) -> None:
        record, timeout = self._record, self._options.unused_timeout
        self._log_events()
        names = sorted(controller.tag.job_names.union(record.job_names))
        now = len(controller.scheduler.workers), len(host.history.live), names
        if now != (record.workers, record.jobs, record.job_names):
            record.workers, record.jobs, record.job_names = now
            self._heartbeat.wake()
        if host.handles or controller.scheduler.is_in_use():
            self._used_at = monotonic()
        elif monotonic() > max(self._used_at, host.left_at) + timeout:
            missed = host.last_missed()
            self._end(
                f"It had no handle, client, task or result for {units.clock(timeout)} "
                f"(unused_timeout=).{missed and f' Its last warning was: {missed}'}"
            )

    def _log_events(self) -> None:
        for line in self._changes.lines(self._events):
            logger.info("Job %s", line)
        for warning in (each for each in self._events if isinstance(each, WarningEvent)):
            logger.warning("%s", warning)
        self._events.clear()

    def _end(self, why: str) -> None:
        if not self._record.ending:
            logger.info("The cluster ends. %s", why)
            self._record.ending = why
            self._heartbeat.beat()  # before handles lose their connection, and look for the cause
            self._over.set()
