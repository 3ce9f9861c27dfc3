"""Dask's worker in a batch job: it outlives the job's signals, and reports why it fails."""

import asyncio
import contextlib
import functools
import logging
import os
import re
import socket
import traceback
from collections.abc import Collection
from time import monotonic
from typing import Any, NoReturn

import distributed
from distributed import worker_state_machine
from distributed.worker_state_machine import (
    ExecuteFailureEvent,
    ExecuteSuccessEvent,
    RescheduleEvent,
)

from .. import causes
from ..utils import annotations, cuda, processes, signals
from . import internals, transfers
from .pickled_tasks import PickledTask
from .runs import Interrupted, Run, Runs
from .store_worker import WorkerStore
from .worker_sources import WorkerSources

# Topics of the Dask events that workers and nannies send to the controller.
#: A death is reported with the worker's token, since a nanny may not know its address.
DIED = "drmaa-died"
PEAK = "drmaa-peak"
#: A task has read ``time_left()`` and raised ``Reschedule``.
RESCHEDULED = "drmaa-rescheduled"
SIGNALLED = "drmaa-signalled"
SPILL_FAILED = "drmaa-spill-failed"
UNMOVABLE = "drmaa-unmovable"
UNREADABLE = "drmaa-unreadable"
#: The scheduler's request to make room for a result.
SPILL = "drmaa-spill"


class JobWorker(distributed.Worker):
    """The overrides that each worker in one of our jobs gets, whatever its class."""

    # The user's own worker class shares these names, hence the prefix.
    drmaa_store: WorkerStore
    drmaa_programs: signals.ProgramWatch
    drmaa_runs: Runs
    drmaa_sources: WorkerSources

    @classmethod
    def extend(cls, worker: Any) -> None:
        """Give a worker that is about to start these overrides, ahead of those of its own class.

        The class cannot be chosen earlier, because the user's own script runs ``dask worker``,
        where a preload is all that we can add.
        """
        worker.__class__ = internals.combine(cls, worker.__class__)
        internals.check(worker.executors["default"])
        worker.state.__class__ = _State
        vars(worker).update(
            drmaa_store=WorkerStore(worker),
            drmaa_programs=signals.ProgramWatch(),
            drmaa_runs=Runs(worker),
            drmaa_sources=WorkerSources(worker),
        )
        transfers.lift_message_limit(worker)
        handlers = worker.stream_handlers
        handlers[SPILL] = functools.partial(transfers.spill, worker)
        handlers["compute-task"] = functools.partial(_accept, worker, handlers["compute-task"])
        logging.getLogger("distributed.spill").addFilter(functools.partial(_report_spill, worker))

    async def plugin_add(self, plugin: Any, *arguments: Any, **keywords: Any) -> Any:
        """Pin the user's code before a pickled plug-in can import it."""
        if isinstance(plugin, bytes):
            await self.drmaa_sources.fetch()
        return await super().plugin_add(plugin, *arguments, **keywords)

    async def execute(self, key: Any, *, stimulus_id: str) -> Any:
        """Run a task, or hand it back if it cannot finish here or its outcome is in doubt."""
        task, runs = self.state.tasks[key], self.drmaa_runs
        hand_back = functools.partial(RescheduleEvent, key=key, stimulus_id=stimulus_id)
        if await self.drmaa_store.wait_for_delays() and not _has_inputs(self, key):
            return hand_back()
        if task.annotations and not await self._prepare(task):
            return hand_back()
        programs_before, run = self.drmaa_programs.count_ended(), runs.start(task)
        try:
            event = await self._execute_in_time(run, stimulus_id)
        finally:
            runs.finish(run)

        # A signal to the job also kills subprocesses, so the task may fail or return too little.
        has_failed = isinstance(event, ExecuteFailureEvent)
        may_be_cut_short = has_failed or self.drmaa_programs.may_be_hit(programs_before)
        if may_be_cut_short and not run.error and signals.was_signalled():
            self.log_event(SIGNALLED, {"key": key})
            return hand_back()
        # Any task that has used the GPU may have broken it. A run alone shows which one did.
        if has_failed and await self._has_broken_gpu(key) and not _must_run_alone(task):
            return hand_back()
        if isinstance(event, ExecuteSuccessEvent):
            self.drmaa_store.task_finished(key, event.stop - event.start)
            self._pass_on_duration(task, event.stop - event.start)
        elif isinstance(event, RescheduleEvent) and run.has_asked_time_left:
            self.log_event(
                RESCHEDULED, {"key": key, "by_walltime": runs.job_deadline < run.deadline}
            )
        return event

    async def _prepare(self, task: Any) -> bool:
        """Do what a task's annotations ask for, and return whether it may start.

        A worker's first task always may. Otherwise slow inputs could use up one job after another.
        """
        needed = task.annotations.get(annotations.START_WITH_SECONDS)
        time_left = self.drmaa_runs.job_deadline - monotonic()
        if needed and needed > time_left and self.state.executed_count:
            return False
        if _must_run_alone(task):  # without our nanny, nobody else could tell that it has started
            with contextlib.suppress(OSError):
                await self.scheduler.drmaa_starts_alone(key=task.key)
        return _has_inputs(self, task.key)

    def _pass_on_duration(self, finished: Any, seconds: float) -> None:
        """Have waiting tasks of the same name handed back if there is no time for one more.

        The scheduler may have sent them before it knew how long they take.
        """
        if seconds > self.drmaa_runs.job_deadline - monotonic():
            for task in (*self.state.ready, *self.state.constrained, *self.state.waiting):
                if task.prefix == finished.prefix:
                    needed = {annotations.START_WITH_SECONDS: seconds}
                    task.annotations = {**(task.annotations or {}), **needed}

    async def _execute_in_time(self, run: Run, stimulus_id: str) -> Any:
        """Return Dask's event for the end of a run, or a failure if the run was interrupted."""
        key, event = run.task.key, None
        try:
            event = await super().execute(key, stimulus_id=stimulus_id)
        except (SystemExit, KeyboardInterrupt) as error:
            advice = "Raise another error, or catch this one in the task."
            message = f"A task raised {_describe(error)}, as sys.exit() does. {advice}"
            await _die(self, causes.Cause(causes.Kind.EXITED, message))
        except (asyncio.CancelledError, Interrupted):
            if not run.error:
                raise
        run.has_returned = True
        if run.interruption:
            await run.interruption
        if not run.error:
            return event
        if isinstance(run.error, distributed.Reschedule):
            return RescheduleEvent(key=key, stimulus_id=stimulus_id)
        return ExecuteFailureEvent.from_exception(
            run.error, key=key, run_id=run.run_id, stimulus_id=stimulus_id
        )

    async def _has_broken_gpu(self, key: Any) -> bool:
        """Return whether CUDA has stopped working in this process. If so, ask for a restart."""
        driver = cuda.loaded_driver()
        if error := await asyncio.to_thread(cuda.context_error, driver) if driver else "":
            self.drmaa_runs.ask_for_restart(key=key, cuda_error=error)
        return bool(error)

    async def gather_dep(
        self, worker: str, to_gather: Collection[Any], total_nbytes: int, *, stimulus_id: str
    ) -> Any:
        """Read stored inputs from their files, and report a result that cannot come here.

        Dask asks again for any key that is left out of an answer.
        """
        is_stored = worker == self.scheduler.address  # see store_scheduler
        data = await self.drmaa_store.load(to_gather) if is_stored else {}
        if not data:
            event = await super().gather_dep(
                worker, to_gather, total_nbytes, stimulus_id=stimulus_id
            )
            if not isinstance(event, worker_state_machine.GatherDepFailureEvent):
                return event
            data = await transfers.fetch_singly(self, worker, to_gather)
            if not data:
                if self.status is distributed.Status.running:
                    report = {"keys": list(to_gather), "error": event.exception_text[:1000]}
                    self.log_event(UNMOVABLE, report)
                return event
        return worker_state_machine.GatherDepSuccessEvent(
            worker=worker, total_nbytes=total_nbytes, data=data, stimulus_id=stimulus_id
        )

    async def handle_stream(self, comm: Any, extra: Any = None) -> None:
        """Follow the scheduler's messages, also while its process is suspended."""
        watching = asyncio.ensure_future(_tolerate_suspended_driver(comm))
        try:
            await self.drmaa_sources.fetch()
            await super().handle_stream(comm, extra)
        except Exception as error:
            message = f"It could not follow the scheduler: {_describe(error)}"
            await _die(self, causes.Cause(causes.Kind.UNKNOWN, message))
        finally:
            watching.cancel()


def _has_inputs(worker: distributed.Worker, key: Any) -> bool:
    """Return whether a task can still run. Its inputs go if it is cancelled while it waits."""
    return all(source.state == "memory" for source in worker.state.tasks[key].dependencies)


class _State(worker_state_machine.WorkerState):
    """Dask's state machine, which runs no other task beside one that must run alone."""

    __slots__ = ()

    def _next_ready_task(self) -> worker_state_machine.TaskState | None:
        if len(self.executing) == 1 and any(map(_must_run_alone, self.executing)):
            return None
        task = super()._next_ready_task()
        if task and self.executing and _must_run_alone(task):
            (self.constrained if task.state == "constrained" else self.ready).add(task)
            return None
        return task


def _must_run_alone(task: worker_state_machine.TaskState) -> bool:
    return annotations.ALONE in (task.annotations or ())


def _accept(worker: JobWorker, compute: Any, **task: Any) -> None:
    """Pass a task on to Dask's handler, or tell the scheduler why it cannot be read."""
    try:
        if isinstance(task["run_spec"], PickledTask):
            worker.drmaa_runs.crash_record.set_unpickling(task["run_id"])
            task["run_spec"] = task["run_spec"].load()
    except (Exception, SystemExit) as error:  # a module may parse arguments as it is imported
        _report_unreadable(worker, task["key"], error)
        return
    finally:
        worker.drmaa_runs.crash_record.set_unpickling()
    if needs := task.get("resource_restrictions"):
        task["resource_restrictions"] = _provide_implicit_resources(worker, needs)
    try:
        compute(**task)
    except TypeError as error:  # another version of Dask sends other fields
        _report_unreadable(worker, task["key"], error)


def _report_unreadable(worker: distributed.Worker, key: Any, error: BaseException) -> None:
    traceback.print_exception(error)
    report = {"error": _describe(error), "lacks_module": isinstance(error, ModuleNotFoundError)}
    worker.log_event(UNREADABLE, {"key": key, **report})


def _provide_implicit_resources(worker: JobWorker, needs: dict[str, float]) -> dict[str, float]:
    """Add the resources that a worker has implicitly, and return the needs within those.

    The scheduler goes by the memory that the job asked for, which may be more than it was granted.
    """
    limit, state, needs = worker.memory_manager.memory_limit or 0, worker.state, dict(needs)
    for name in {annotations.MEMORY, annotations.ANY_GPU}.intersection(needs):
        if name not in state.total_resources:
            state.available_resources.setdefault(name, limit)
            needs[name] = min(needs[name], limit)
    return needs


async def _die(worker: distributed.Worker, cause: causes.Cause) -> NoReturn:
    """Report the cause, and exit so that the nanny restarts us. Closing would end the job."""
    traceback.print_exc()
    with contextlib.suppress(OSError):
        message = {"token": os.environ[processes.TOKEN], "cause": cause.to_event()}
        await worker.scheduler.log_event(topic=DIED, msg=message)
    os._exit(1)


def unstarted_tasks(dask_worker: distributed.Worker) -> list[Any]:
    """Return the keys of the tasks that a draining worker has accepted and will never start."""
    if dask_worker.status is not distributed.Status.closing_gracefully:
        return []
    tasks = dask_worker.state.tasks.values()
    return [task.key for task in tasks if task.state in ("waiting", "ready", "constrained")]


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode()


def _report_spill(worker: distributed.Worker, record: logging.LogRecord) -> bool:
    """Report a full disk. Dask only logs that, and then behaves as if memory were short."""
    if record.exc_info and isinstance(error := record.exc_info[1], OSError):
        # Without the parts that the job and Dask have added, the path is the same for all workers.
        directory = re.sub(r"(/dask-\w{6})?/dask-scratch-space.*", "", worker.local_directory)
        cause = causes.scratch_full(directory, error.strerror or str(error))
        worker.log_event(SPILL_FAILED, {"cause": cause.to_event()})
    return True


async def _tolerate_suspended_driver(comm: Any) -> None:
    """Apply Dask's TCP timeout only while the driver's host leaves our packets unanswered.

    A suspended driver reads nothing, and the timeout would hang up once the buffers are full.
    """
    with contextlib.suppress(AttributeError, OSError):  # it has closed, or is not TCP on Linux
        connection, option = comm.stream.socket, (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
        usual = connection.getsockopt(*option)
        while True:
            *_, retransmits, probes = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
            connection.setsockopt(*option, usual if retransmits or probes > 1 else 0)
            await asyncio.sleep(2)
