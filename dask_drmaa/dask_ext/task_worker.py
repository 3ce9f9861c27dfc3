"""How our worker accepts and runs tasks: alone if need be, in time, and only if they can finish."""

import asyncio
import contextlib
import functools
import traceback
from time import monotonic
from typing import Any

import distributed
from distributed import worker_state_machine
from distributed.worker_state_machine import (
    ExecuteFailureEvent,
    ExecuteSuccessEvent,
    RescheduleEvent,
)

from .. import causes
from ..utils import annotations, cuda, signals
from ..utils.annotations import must_run_alone
from . import internals
from .pickled_tasks import PickledTask
from .reports import RESCHEDULED, SIGNALLED, UNREADABLE, describe, die
from .runs import Interrupted, Run, Runs
from .store_worker import WorkerStore


class TaskWorker(distributed.Worker):
    """The overrides for running tasks. To *hand back* a task is to have it scheduled again."""

    # The user's own worker class shares these names, hence the prefix.
    drmaa_store: WorkerStore
    drmaa_programs: signals.ProgramWatch
    drmaa_runs: Runs

    def _drmaa_set_up(self) -> None:
        """Do what ``__init__`` would. These overrides are added to a worker that exists already."""
        internals.check(self.executors["default"])
        self.state.__class__ = _State
        self.drmaa_store, self.drmaa_runs = WorkerStore(self), Runs(self)
        self.drmaa_programs = signals.ProgramWatch()
        handlers = self.stream_handlers
        handlers["compute-task"] = functools.partial(_accept, self, handlers["compute-task"])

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
        if has_failed and await self._has_broken_gpu(key) and not must_run_alone(task):
            return hand_back()
        if isinstance(event, ExecuteSuccessEvent):
            self.drmaa_store.task_finished(key, event.stop - event.start)
            self._pass_on_duration(task, event.stop - event.start)
        elif isinstance(event, RescheduleEvent) and run.has_asked_time_left:
            report = {"by_walltime": runs.job_deadline < run.deadline}
            self.log_event(RESCHEDULED, {"key": key, "seconds": monotonic() - run.began, **report})
        return event

    async def _prepare(self, task: Any) -> bool:
        """Do what a task's annotations ask for, and return whether it may start.

        A worker's first task always may. Otherwise slow inputs could use up one job after another.
        """
        needed = task.annotations.get(annotations.START_WITH_SECONDS)
        time_left = self.drmaa_runs.job_deadline - monotonic()
        if needed and needed > time_left and self.state.executed_count:
            return False
        if must_run_alone(task):  # the scheduler notes the start, and has our results stored first
            with contextlib.suppress(OSError):
                await self.scheduler.drmaa_starts_alone(key=task.key, results=len(self.data))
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
            message = f"A task raised {describe(error)}, as sys.exit() does. {advice}"
            await die(self, causes.Cause(causes.Kind.EXITED, message))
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


def _has_inputs(worker: distributed.Worker, key: Any) -> bool:
    """Return whether a task can still run. Its inputs go if it is cancelled while it waits."""
    return all(source.state == "memory" for source in worker.state.tasks[key].dependencies)


class _State(worker_state_machine.WorkerState):
    """Dask's state machine, which runs no other task beside one that must run alone."""

    __slots__ = ()

    def _next_ready_task(self) -> worker_state_machine.TaskState | None:
        if len(self.executing) == 1 and any(map(must_run_alone, self.executing)):
            return None
        task = super()._next_ready_task()
        if task and self.executing and must_run_alone(task):
            (self.constrained if task.state == "constrained" else self.ready).add(task)
            return None
        return task


def _accept(worker: TaskWorker, compute: Any, **task: Any) -> None:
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
    report = {"error": describe(error), "lacks_module": isinstance(error, ModuleNotFoundError)}
    worker.log_event(UNREADABLE, {"key": key, **report})


def _provide_implicit_resources(worker: TaskWorker, needs: dict[str, float]) -> dict[str, float]:
    """Add the resources that a worker has implicitly, and return the needs within those.

    The scheduler goes by the memory that the job asked for, which may be more than it was granted.
    """
    limit, state, needs = worker.memory_manager.memory_limit or 0, worker.state, dict(needs)
    for name in {annotations.MEMORY, annotations.ANY_GPU}.intersection(needs):
        if name not in state.total_resources:
            state.available_resources.setdefault(name, limit)
            needs[name] = min(needs[name], limit)
    return needs
