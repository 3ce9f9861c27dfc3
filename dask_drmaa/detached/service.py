"""Run a detached cluster's controller, keep its record fresh, and end it when the time comes."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..control import usage
from ..control.controller import Controller
from ..control.interface import Event, WarningEvent
from ..dask_ext.log_filter import LogFilter
from ..dask_ext.scheduler import user_clients
from ..display import overview
from ..display.jobs import Changes
from ..display.jobs_page import add_jobs_page
from ..errors import BatchSystemError, printable
from ..utils import background, units
from ..utils.periodic import PeriodicTask
from . import records, restoring, saved
from .plan import Plan
from .protocol import HandleServer
from .recorder import Recorder
from .records import HEARTBEAT_SECONDS, SHUT_DOWN, START_ERRORS, Record
from .succession import HandOver, Succession
from .user_modules import UserModules

logger = logging.getLogger("dask_drmaa")

#: The jobs of a cluster whose work is done stay this long, for a script that comes right after.
_FINISHED_SECONDS = 10
#: After a hand-over, clients get this long to claim their futures.
_FOLLOW_SECONDS = 120


class Service:
    """Runs a cluster until it is shut down, signalled or unused for too long, or hands over."""

    def __init__(self, plan: Plan, job_started: float, hand_over: HandOver) -> None:
        self._job_started, self._hand_over = job_started, hand_over
        self._plan, self._record, self._options = plan, plan.record, plan.options
        self._record.set_process(os.getpid())
        if self._record.job_id:
            advice = (
                f"The scheduler runs in a job, on {socket.gethostname()}. If nodes may not submit "
                "jobs at this site, leave out scheduler_job=."
            )
            self._options = replace(self._options, submit_advice=advice)
        self._succession: Succession | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ended = asyncio.Event()
        self._used_at = self._had_client_or_task_at = time.monotonic()
        self._changes = Changes()
        self._unlogged_events: list[Event] = []

    async def run(self) -> int:
        """Run the cluster to its end, and return the exit status of the process."""
        record, loop = self._record, asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
            loop.add_signal_handler(number, self._on_signal, number)
        displaced = "Its record was deleted, and another cluster has taken its name."
        self._heartbeat = Heartbeat(
            record, partial(loop.call_soon_threadsafe, self._end, displaced)
        )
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
        record = self._record
        controller = self._plan._replace(options=self._options).make_controller()
        stack.callback(controller.release)
        controller.subscribe(self._unlogged_events.append)
        log_filter = LogFilter(self._options.silence_logs)
        log_filter.install()
        log_filter.apply_to_thread()
        server = HandleServer(controller)
        local_address, recorder = await self._start(controller, server)
        self._publish(controller, local_address)

        monitor = PeriodicTask(partial(self._monitor, controller, server, recorder), 0.5)
        self._tasks.update([server.adapting.task, monitor.task])
        if record.job_id:
            self._succession = Succession(
                self._plan, controller, self._job_started, self._hand_over
            )
            background.start(
                self._hand_over_or_end(self._succession, controller, recorder), self._tasks
            )
        await self._ended.wait()

        for task in list(self._tasks):
            task.cancel()
        log_filter.begin_closing()
        if record.ending != SHUT_DOWN:
            await recorder.store_results()
        await recorder.end()
        cancelling = [self._succession.cancel_successor()] if self._succession else []
        await asyncio.gather(controller.close(), *cancelling)
        self._log_events()
        if not server.history.live:
            saved.discard_unless_owed(record)
            record.cleaned_up = True

    async def _start(self, controller: Controller, server: HandleServer) -> tuple[str, Recorder]:
        """Start the controller with what the journal has. Return its local address and recorder."""
        record = self._record
        contents = saved.read(record)
        tables, damage = contents.tables, saved.describe_damage(record, contents)
        if saved.retry_request(record) == saved.NEW_CODE:
            tables["sources"].clear()
        ending = "Its scheduler has closed itself, as at Dask's idle_timeout."
        local_address = await controller.start(partial(self._end, ending))
        scheduler, runtime = controller.scheduler, controller.runtime
        runtime.code.on_pin = UserModules(scheduler).pin
        await restoring.restore(controller, tables)
        if self._hand_over.arrays:
            runtime.adopt(self._hand_over.arrays)
        server.restore_warnings(*tables["cluster"].get("warnings", ((), 0)))
        if damage:
            controller.events.warn(damage)
        recorder = Recorder(controller, record, server.saved_warnings)
        recorder.begin(tables)
        runtime.code.advice += (
            f" To keep the results of the old code, run: dask-drmaa retry {record.name} --new-code"
        )
        if saved.retry_request(record) is not None:
            runtime.code.warn_before_retry()
        saved.clear_retry(record)
        asyncio.get_running_loop().call_later(_FOLLOW_SECONDS, recorder.release_futures)

        server.start()
        # This is the request of shutdown() and of dask-drmaa stop.
        scheduler.handlers["terminate"] = lambda **_: self._end(SHUT_DOWN)
        controller.notifier.advice = f"With cluster = DRMAACluster.from_name({controller.name!r}):"
        sections = partial(
            overview.sections, "DRMAACluster", controller.name, controller, server.history
        )
        add_jobs_page(scheduler, sections)
        return local_address, recorder

    def _publish(self, controller: Controller, local_address: str) -> None:
        """Put the scheduler's address in the record, so that handles can attach."""
        record, snapshot = self._record, controller.snapshot()
        record.backend, record.dialect = snapshot.site.backend, snapshot.site.dialect
        record.job_names = [*record.job_names, controller.template["jobName"]]
        key_files = controller.runtime.key_files.items()
        record.key_files = {str(path): content.decode() for path, content in key_files}
        record.local_address, record.address = local_address, snapshot.address
        self._heartbeat.wake()
        logger.info(
            "The cluster %r runs in %s, at %s", record.name, record.location, record.address
        )

    # While it runs

    async def _monitor(
        self, controller: Controller, server: HandleServer, recorder: Recorder
    ) -> None:
        """Update the log and the record, and give up what a cluster without work does not need."""
        record, timeout, now = self._record, self._options.unused_timeout, time.monotonic()
        self._log_events()
        names = sorted(controller.tag.job_names.union(record.job_names))
        current = len(controller.scheduler.workers), len(server.history.live), names
        if current != (record.workers, record.jobs, record.job_names):
            record.workers, record.jobs, record.job_names = current
            self._heartbeat.wake()
        if user_clients(controller.scheduler) or controller.snapshot().tasks.unfinished:
            self._used_at = self._had_client_or_task_at = now
        elif server.handles:
            self._used_at = now
        elif now > self._had_client_or_task_at + _FINISHED_SECONDS and recorder.had_work_at:
            # Jobs that the user has asked for since the work was done are not given up.
            if recorder.had_work_at > server.last_scaling:
                for pool in controller.state.pools.values():
                    pool.has_finished = True
            recorder.had_work_at = None
        if now > max(self._used_at, server.last_detach) + timeout:
            self._used_at = now
            if recorder.is_all_on_disk():
                warning = server.last_missed_warning()
                self._end(
                    f"It had no handle, client or unfinished task for {units.hms(timeout)} "
                    "(unused_timeout=)." + (f" Its last warning was: {warning}" if warning else "")
                )

    def _log_events(self) -> None:
        for line in self._changes.lines(self._unlogged_events):
            logger.info("Job %s", line)
        for event in self._unlogged_events:
            if isinstance(event, WarningEvent):
                logger.warning("%s", printable(str(event)))
        self._unlogged_events.clear()

    # Ending

    async def _hand_over_or_end(
        self, succession: Succession, controller: Controller, recorder: Recorder
    ) -> None:
        """Hand over to a successor and exit, or else end the cluster before its job is killed."""
        if ending := await succession.wait_for_hand_over():
            return self._end(ending)
        runtime = controller.runtime
        try:
            await succession.drain()
            recorder.keep_futures()
            await recorder.store_results()
            arrays = await runtime.leave_to_successor(succession.seconds_for_tasks)
            await controller.scheduler.drmaa_hold_clients(1 + min(succession.seconds_for_tasks, 10))
            recorder.keep_futures()  # again, for what the clients have submitted meanwhile
            await recorder.end()
            if self._record.ending:  # its job has just been cancelled
                return None
            # Nothing is awaited from here on, so no client is told of work that the journal lacks.
            self._log_events()
            usage.save(runtime.builder.files.logs, controller.usage())
            successor = succession.pass_on(arrays)
            self._heartbeat.stop()
            runtime.release_jobs()
            for as_launcher in (True, False):
                records.write(successor, as_launcher)
        except OSError as error:
            return self._end(f"Its {self._record.location} could not hand over: {error}")
        succession.release_successor()
        os._exit(0)  # closing the scheduler would make its clients close too

    def _on_signal(self, number: signal.Signals) -> None:
        background.start(self._end_unless_preempted(number), self._tasks)

    async def _end_unless_preempted(self, number: signal.Signals) -> None:
        """End the cluster, unless the signal means preemption. Then ``Succession`` acts."""
        record = self._record
        if not (self._succession and await self._succession.was_preempted()):
            outcome = "was cancelled or has run out of time" if record.job_id else "was terminated"
            self._end(f"Its {record.location} {outcome} ({number.name}).")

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

    def __init__(self, record: Record, on_displaced: Callable[[], object]) -> None:
        """``on_displaced`` is called if another cluster has taken the name."""
        self._record, self._on_displaced = record, on_displaced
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

    def stop(self) -> None:
        """Write nothing more, since the record is another scheduler's from now on."""
        with self._writing:
            self._beating = False

    def beat(self, last: bool = False) -> None:
        """Refresh the record now. After the ``last`` beat, nothing more is written."""
        if not self._writing.acquire(timeout=HEARTBEAT_SECONDS):  # the file system hangs
            return
        try:
            if self._beating and not records.refresh(self._record) and not self._record.ending:
                self._on_displaced()
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Cannot write the cluster's record: %s", error)
            self._failing = True
        finally:
            self._beating = self._beating and not last
            self._writing.release()
