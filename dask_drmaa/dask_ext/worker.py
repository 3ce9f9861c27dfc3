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
from typing import Any, NamedTuple, NoReturn

import distributed
from distributed import worker_state_machine
from distributed.protocol import pickle

from .. import causes
from ..utils import processes, signals
from . import internals, transfers
from .store_worker import WorkerStore

# Topics of the Dask events that workers and nannies send to the controller.
#: A death is reported with the worker's token, since a nanny may not know its address.
DIED = "drmaa-died"
IMPORTED = "drmaa-imported"
PEAK = "drmaa-peak"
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

    @classmethod
    def extend(cls, worker: distributed.Worker) -> None:
        """Give a worker that is about to start these overrides, ahead of those of its own class.

        The class cannot be chosen earlier, because the user's own script runs ``dask worker``,
        where a preload is all that we can add.
        """
        worker.__class__ = internals.combine(cls, type(worker))
        vars(worker).update(drmaa_store=WorkerStore(worker), drmaa_programs=signals.ProgramWatch())
        transfers.lift_message_limit(worker)
        handlers = worker.stream_handlers
        handlers[SPILL] = functools.partial(transfers.spill, worker)
        handlers["compute-task"] = functools.partial(_accept, worker, handlers["compute-task"])
        logging.getLogger("distributed.spill").addFilter(functools.partial(_report_spill, worker))

    async def execute(self, key: Any, *, stimulus_id: str) -> Any:
        """Run a task. Run it again if the job was signalled meanwhile, and its result is in doubt.

        The signal also kills a task's subprocesses, so the task may fail or return too little.
        """
        if await self.drmaa_store.wait_for_delays() and not _has_inputs(self, key):
            return worker_state_machine.RescheduleEvent(key=key, stimulus_id=stimulus_id)
        programs_before = self.drmaa_programs.count_ended()
        try:
            event = await super().execute(key, stimulus_id=stimulus_id)
        except (SystemExit, KeyboardInterrupt) as error:
            advice = "Raise another error, or catch this one in the task."
            message = f"A task raised {_describe(error)}, as sys.exit() does. {advice}"
            await _die(self, causes.Cause(causes.Kind.EXITED, message))
        has_failed = isinstance(event, worker_state_machine.ExecuteFailureEvent)
        may_be_cut_short = has_failed or self.drmaa_programs.may_be_hit(programs_before)
        if may_be_cut_short and signals.was_signalled():
            self.log_event(SIGNALLED, {"key": key})
            return worker_state_machine.RescheduleEvent(key=key, stimulus_id=stimulus_id)
        if isinstance(event, worker_state_machine.ExecuteSuccessEvent):
            self.drmaa_store.task_finished(key, event.stop - event.start)
        return event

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
            await super().handle_stream(comm, extra)
        except Exception as error:
            message = f"It could not follow the scheduler: {_describe(error)}"
            await _die(self, causes.Cause(causes.Kind.UNKNOWN, message))
        finally:
            watching.cancel()


def _has_inputs(worker: distributed.Worker, key: Any) -> bool:
    """Return whether a task can still run. Its inputs go if it is cancelled while it waits."""
    return all(source.state == "memory" for source in worker.state.tasks[key].dependencies)


class GuardedTask:
    """Pickles a task so that unpickling never raises, but gives the error as a value.

    Dask unpickles tasks as it reads the scheduler's stream. At the first error, the worker would
    close as if the scheduler had gone.
    """

    def __init__(self, run_spec: object) -> None:
        self._run_spec = run_spec
        #: Kept, since Dask pickles a second time what mentions ``__main__``.
        self._pickled: tuple[bytes, list[Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._pickled is None:
            buffers: list[Any] = []
            self._pickled = pickle.dumps(self._run_spec, buffer_callback=buffers.append), buffers
        return _load_task, self._pickled


class _Unreadable(NamedTuple):
    error: BaseException


def _load_task(pickled: bytes, buffers: list[Any]) -> object:
    try:
        return pickle.loads(pickled, buffers=buffers)
    except (Exception, SystemExit) as error:  # a module may parse arguments as it is imported
        return _Unreadable(error)


def _accept(worker: distributed.Worker, compute: Any, **task: Any) -> None:
    """Pass a task on to Dask's handler, or tell the scheduler why it cannot be read."""
    error: BaseException
    if isinstance(task["run_spec"], _Unreadable):
        error = task["run_spec"].error
    else:
        try:
            compute(**task)
            return
        except TypeError as raised:  # another version of Dask sends other fields
            error = raised
    traceback.print_exception(error)
    report = {"error": _describe(error), "lacks_module": isinstance(error, ModuleNotFoundError)}
    worker.log_event(UNREADABLE, {"key": task["key"], **report})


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
