"""Watch the tasks that a worker is running, and end those that overrun or block others.

A **run** is one execution of a task. To *interrupt* one is to kill its subprocesses and raise an
exception in its thread. A thread that is inside compiled code does not notice. It is then *stuck*:
the worker gets another thread, and the scheduler restarts the worker when that loses nothing.
"""

import asyncio
import ctypes
import math
import os
import sys
import threading
import traceback
from dataclasses import dataclass
from time import monotonic
from typing import Any

import dask.config
import distributed
from distributed import Status, worker_state_machine
from tornado.ioloop import PeriodicCallback

from ..errors import TaskTimeoutError
from ..utils import annotations, background, processes, units
from ..utils.crash_record import CrashRecordWriter
from ..utils.gil_alarm import GilAlarm
from .reports import CANCELLED_TASK_ENDED, NEEDS_RESTART

#: The scheduler's message with the seconds until the job's running tasks are interrupted.
DEADLINE = "drmaa-deadline"

#: A cancelled task is interrupted when other tasks have waited this long for its thread.
CANCELLED_SECONDS = 10
#: How long an interrupted thread gets to unwind.
_UNWIND_SECONDS = 1
_CHECK_MILLISECONDS = 250
#: In a stack, the frames up to the last one in these files are Dask's own. Functions are called
#: from the first, and coroutines are awaited in the second.
DASKS_LAST_FILE = "/dask/_task_spec.py"
_DASKS_FILES = DASKS_LAST_FILE, "/distributed/worker.py"


class Interrupted(BaseException):
    """Raised in a task's thread. Like ``KeyboardInterrupt``, it passes ``except Exception``."""


@dataclass(eq=False, slots=True)
class Run:
    task: worker_state_machine.TaskState
    run_id: int
    #: The asyncio task that waits for the thread.
    waiter: asyncio.Task[Any]
    began: float
    timeout: float
    #: Since when the task has been cancelled, with other tasks waiting.
    blocks_since: float = math.inf
    #: Once it is overdue or blocks others: the work of ending it.
    interruption: asyncio.Task[None] | None = None
    #: Its outcome, if it has been interrupted.
    error: Exception | None = None
    has_returned: bool = False
    has_asked_time_left: bool = False

    @property
    def deadline(self) -> float:
        return self.began + self.timeout


class Runs:
    """The runs of one worker."""

    def __init__(self, worker: distributed.Worker) -> None:
        self._worker = worker
        self.by_key: dict[Any, Run] = {}
        #: When the end of the job interrupts its running tasks.
        self.job_deadline = math.inf
        self._default_timeout = dask.config.get("drmaa-job.task-timeout", None) or math.inf
        self.crash_record = CrashRecordWriter()
        self._alarm = GilAlarm(self.crash_record.stack_file)
        self._interruptions: set[asyncio.Task[None]] = set()
        worker.stream_handlers[DEADLINE] = self._set_job_deadline
        check = PeriodicCallback(self._check, _CHECK_MILLISECONDS)
        worker.periodic_callbacks["drmaa-runs"] = check

    def _set_job_deadline(self, seconds: float) -> None:
        self.job_deadline = monotonic() + seconds

    def start(self, task: worker_state_machine.TaskState) -> Run:
        timeout = (task.annotations or {}).get(annotations.TIMEOUT, self._default_timeout)
        waiter: Any = asyncio.current_task()
        run = self.by_key[task.key] = Run(task, task.run_id, waiter, monotonic(), timeout)
        self._record_running()
        if timeout < math.inf:
            self._alarm.add(run, run.deadline)
        return run

    def finish(self, run: Run) -> None:
        del self.by_key[run.task.key]
        self._record_running()
        if run.timeout < math.inf:
            self._alarm.remove(run)

    def _record_running(self) -> None:
        self.crash_record.set_running([run.run_id for run in self.by_key.values()])

    def ask_for_restart(self, **details: Any) -> None:
        """Start no more tasks, until the scheduler has restarted this worker or says to go on."""
        if self._worker.status in (Status.running, Status.paused):
            self._worker.status = Status.closing_gracefully
        self._worker.log_event(NEEDS_RESTART, details)

    def _check(self) -> None:
        now, state = monotonic(), self._worker.state
        others_wait = state.running and (state.ready or state.constrained)
        for run in self.by_key.values():
            # If it was submitted again, Dask waits for this run only to discard its result.
            is_resubmitted = run.task.run_id != run.run_id
            is_blocking = is_resubmitted or (others_wait and run.task.state == "cancelled")
            run.blocks_since = min(run.blocks_since, now) if is_blocking else math.inf
            is_due = now >= min(run.deadline, run.blocks_since + CANCELLED_SECONDS)
            if is_due and not run.interruption:
                run.interruption = background.start(self._interrupt(run), self._interruptions)

    async def _interrupt(self, run: Run) -> None:
        """End a run. ``TaskWorker.execute`` waits for this, and then reports ``run.error``."""
        if thread := self._thread_of(run):
            await self._interrupt_thread(run, thread)
            return
        # It is a coroutine, or in another executor. Or it has just ended, while the loop was busy.
        await _wait_for_return(run, _UNWIND_SECONDS)
        if not run.has_returned:
            self._set_error(run, _format(_awaited_frames(run.waiter.get_coro())))
            run.waiter.cancel()
            if not (run.task.run_spec and run.task.run_spec.is_coro):
                self.ask_for_restart(stuck=run.task.key)

    async def _interrupt_thread(self, run: Run, thread: threading.Thread) -> None:
        # These are found first, since the task may orphan some of them as it unwinds.
        children = processes.started_by_thread(thread.native_id or 0, run.began)
        with self._worker.active_threads_lock:  # the thread cannot go on to another task
            if self._worker.active_threads.get(thread.ident or 0) != run.task.key:
                return
            self._set_error(run, _format(_frames_of(thread)))
            identifier, exception = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Interrupted)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(identifier, exception)
        processes.end_with_descendants(children)
        await _wait_for_return(run, _UNWIND_SECONDS)
        if not run.has_returned:
            run.waiter.cancel()
            self._add_thread(run)
            self.ask_for_restart(stuck=run.task.key)
        elif await asyncio.to_thread(processes.has_unclaimed, run.began, self._task_threads()):
            self.ask_for_restart()  # there is no telling whose they are, and a restart ends all

    def _task_threads(self) -> list[int]:
        """Return the native ids of the threads that are running tasks."""
        active = self._worker.active_threads
        return [it.native_id or 0 for it in threading.enumerate() if it.ident in active]

    def _thread_of(self, run: Run) -> threading.Thread | None:
        with self._worker.active_threads_lock:
            keys = self._worker.active_threads.copy()
        threads = (it for it in threading.enumerate() if keys.get(it.ident or 0) == run.task.key)
        return next(threads, None)

    def _add_thread(self, run: Run) -> None:
        """Replace a stuck thread, and keep it from being taken for that of the task's retry."""
        with self._worker.active_threads_lock:
            active = self._worker.active_threads
            active.update({it: "stuck" for it in active if active[it] == run.task.key})
        executor: Any = self._worker.executors[
            (run.task.annotations or {}).get("executor", "default")
        ]
        executor._max_workers += 1

    def _set_error(self, run: Run, stack: str) -> None:
        key, where = run.task.key, f" It was here:\n{stack}" if stack else ""
        if monotonic() >= run.deadline:
            job_id, host = os.environ["DRMAA_JOB_ID"], processes.host_name()
            run.error = timeout_error(key, run.timeout, job_id, host, where)
        else:
            run.error = distributed.Reschedule()  # in case it has been submitted again
            self._worker.log_event(CANCELLED_TASK_ENDED, {"key": key, "where": where})


def timeout_error(key: Any, timeout: float, job_id: str, host: str, where: str) -> TaskTimeoutError:
    limit = f"{timeout:g} s" if timeout < 60 else units.hms(timeout)
    return TaskTimeoutError(
        f"The task {key!r} was ended in job {job_id} on {host}, because it ran past its "
        f"task_timeout of {limit}.{where}"
    )


async def _wait_for_return(run: Run, seconds: float) -> None:
    # Steps are counted, so that time in which the event loop is blocked does not count.
    for _ in range(round(seconds / 0.02)):
        if run.has_returned:
            return
        await asyncio.sleep(0.02)


def _frames_of(thread: threading.Thread) -> traceback.StackSummary:
    return traceback.extract_stack(sys._current_frames()[thread.ident or 0])


def _awaited_frames(coroutine: Any) -> traceback.StackSummary:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return traceback.StackSummary.extract(frames)


def _format(frames: traceback.StackSummary) -> str:
    """Return the frames that follow Dask's own. Of compiled code, only Dask's call can be seen."""
    dasks = [index for index, it in enumerate(frames) if it.filename.endswith(_DASKS_FILES)]
    own = frames[max(dasks, default=-1) + 1 :] or frames[-1:]
    return "".join(traceback.format_list(own[-30:])).rstrip().encode(errors="replace").decode()


def time_left() -> float:
    """Return the seconds until the calling task would be interrupted.

    That is shortly before its job's walltime ends, or at its ``task_timeout`` if that comes first.
    It drops when the job is preempted or cancelled. A task that is running out of time can save its
    state and raise ``distributed.Reschedule``, to start again in a job with more time.

    Returns
    -------
    float
        The seconds, or ``math.inf`` if there is no limit or the caller is no task of a cluster.
    """
    try:
        worker: Any = distributed.get_worker()
        runs: Runs = worker.drmaa_runs
    except (AttributeError, ValueError):
        return math.inf
    deadline = runs.job_deadline
    if run := runs.by_key.get(getattr(distributed.worker.thread_state, "key", None)):
        run.has_asked_time_left, deadline = True, min(deadline, run.deadline)
    return max(0.0, deadline - monotonic())
