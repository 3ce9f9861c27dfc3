"""Dask's worker in a batch job: it outlives the job's signals, and reports why it fails."""

import asyncio
import contextlib
import functools
import logging
import re
import socket
from collections.abc import Collection
from typing import Any

import distributed
from distributed import worker_state_machine

from .. import causes
from . import internals, transfers
from .reports import SPILL_FAILED, UNMOVABLE, describe, die
from .task_worker import TaskWorker
from .worker_sources import WorkerSources

#: The scheduler's request to make room for a result.
SPILL = "drmaa-spill"


class JobWorker(TaskWorker):
    """The overrides that each worker in one of our jobs gets, whatever its class."""

    drmaa_sources: WorkerSources

    @classmethod
    def extend(cls, worker: Any) -> None:
        """Give a worker that is about to start these overrides, ahead of those of its own class.

        The class cannot be chosen earlier, because the user's own script runs ``dask worker``,
        where a preload is all that we can add.
        """
        worker.__class__ = internals.combine(cls, worker.__class__)
        worker._drmaa_set_up()
        worker.drmaa_sources = WorkerSources(worker)
        transfers.lift_message_limit(worker)
        worker.stream_handlers[SPILL] = functools.partial(transfers.spill, worker)
        logging.getLogger("distributed.spill").addFilter(functools.partial(_report_spill, worker))

    async def plugin_add(self, plugin: Any, *arguments: Any, **keywords: Any) -> Any:
        """Pin the user's code before a pickled plug-in can import it."""
        if isinstance(plugin, bytes):
            await self.drmaa_sources.fetch()
        return await super().plugin_add(plugin, *arguments, **keywords)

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
            message = f"It could not follow the scheduler: {describe(error)}"
            await die(self, causes.Cause(causes.Kind.UNKNOWN, message))
        finally:
            watching.cancel()


def unstarted_tasks(dask_worker: distributed.Worker) -> list[Any]:
    """Return the keys of the tasks that a draining worker has accepted and will never start."""
    if dask_worker.status is not distributed.Status.closing_gracefully:
        return []
    tasks = dask_worker.state.tasks.values()
    return [task.key for task in tasks if task.state in ("waiting", "ready", "constrained")]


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
