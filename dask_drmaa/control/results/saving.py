"""Choose the results to store, and have the workers that hold them write them.

A result is written when it was costly to compute, when nothing could compute it again, when its
worker has been idle for a moment, or when someone calls ``Saver.save``, as a drain does.

The scheduler reserves the space and sends a batch of keys. The worker answers with the outcomes.
Each worker writes one batch at a time, and more results queue up meanwhile.
"""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import distributed
from distributed import SchedulerPlugin
from distributed.metrics import time
from distributed.scheduler import TaskState, WorkerState

from ...dask_ext import shuffles, store_worker
from ...dask_ext.scheduler import Scheduler, is_our_worker
from ...dask_ext.tasks import run_seconds
from ...store import watchdog
from ...store.records import Location, Outcome
from ...utils.backoff import Backoff
from ...utils.units import MiB
from ..liveness import host_of
from .catalog import Catalog

#: A costly result is written if that takes at most this fraction of the time that it has cost.
_WRITE_FRACTION = 0.1
#: A worker's other results are written when it has had no task for this long.
_IDLE_SECONDS = 2
#: Those fill at most this fraction of the store, so that they leave room for the costly ones.
_IDLE_FRACTION = 0.5
#: A batch has at most this many results, and this many bytes unless one result is larger.
_BATCH_RESULTS, _BATCH_BYTES = 1000, 64 * MiB
#: The rate of writing in bytes per second, until one has been measured on a batch of some size.
_FIRST_RATE, _MEASURABLE_BYTES = 500e6, 16 * MiB
#: Deferred requests are tried again at pauses that keep this to about 1% of the time.
_RETRY_SECONDS_PER_REQUEST = 5e-4


@dataclass(eq=False, slots=True)
class _Request:
    """The wish to store one result."""

    task: TaskState
    #: The seconds of writing that the result is worth.
    worth: float
    #: Whether it is wanted only because the worker is idle.
    is_optional: bool
    #: Who is to write it. None while it is deferred, for lack of space or of a worker that can.
    worker: WorkerState | None = None
    is_sent: bool = False


@dataclass
class _Writer:
    """What one worker is writing, and what it is to write next."""

    queue: deque[_Request] = field(default_factory=deque)
    #: The batch that it is writing, and the space for that.
    batch: tuple[list[_Request], Location] | None = None
    #: After a failure it gets no request until this time. During a stall, that is infinite.
    resume_at: float = -math.inf
    backoff: Backoff = field(default_factory=lambda: Backoff(2, longest=300, factor=2))
    #: The number and the bytes of the results that it had at the last look.
    contents: tuple[int, int] = (0, 0)
    #: When its results are to be written, unless it gets a task or a result first.
    idle_write_at: float = math.inf


class Saver(SchedulerPlugin):
    """Gets results into the store."""

    def __init__(self, scheduler: Scheduler, catalog: Catalog) -> None:
        self._scheduler, self._catalog, self._index = scheduler, catalog, catalog.index
        #: By address. Workers that are not ours, or have another version, cannot write.
        self._writers: dict[str, _Writer] = {}
        #: The current request of each result. Any other request for it is out of date.
        self._requests: dict[TaskState, _Request] = {}
        self._retry_deferred_at = -math.inf
        #: The true sizes of results that have proved larger than Dask had estimated.
        self.sizes: dict[TaskState, int] = {}
        self._rate = _FIRST_RATE
        #: A result is costly from this many seconds of computing on.
        self.costly_seconds: float = store_worker.COSTLY_SECONDS
        self._written = asyncio.Event()
        scheduler.stream_handlers[store_worker.WRITTEN] = self._on_written
        scheduler.stream_handlers[store_worker.STALLED] = self._on_stalled
        scheduler.handlers["drmaa_await_record"] = self._await_record

    # For other parts of the controller

    def save(
        self, tasks: Iterable[TaskState], worth: float = math.inf, is_optional: bool = False
    ) -> None:
        """Have these results written, each if that should take at most ``worth`` seconds.

        They go ahead of all that were requested before, unless they are optional.
        """
        if not self._catalog.max_store:
            return
        unstored = filter(self._lacks_record, tasks)
        for task in sorted(unstored, key=self.size, reverse=not is_optional):  # the smallest first
            request = self._requests.setdefault(task, _Request(task, worth, is_optional))
            is_upgraded = request.is_optional and not is_optional
            request.worth = max(request.worth, worth)
            request.is_optional &= is_optional
            if not self.is_saving(task) or (is_upgraded and not request.is_sent):
                self._enqueue(request)

    def is_saving(self, task: TaskState) -> bool:
        """Return whether a result is on its way into the store, with nothing to hold it up."""
        request = self._requests.get(task)
        return bool(request and request.worker and self.can_write(request.worker))

    def can_write(self, worker: WorkerState) -> bool:
        writer = self._writers.get(worker.address)
        is_silent = time() > worker.last_seen + watchdog.STALL_SECONDS
        is_well = bool(writer and monotonic() >= writer.resume_at and not is_silent)
        return is_well and self._catalog.is_readable

    def size(self, task: TaskState) -> int:
        """Return about how many bytes a result's record takes."""
        return self.sizes.get(task) or task.get_nbytes()

    async def wait(self, tasks: Collection[TaskState], seconds: float = math.inf) -> None:
        """Return when none of these results is being saved any more, or after ``seconds``."""
        deadline = monotonic() + seconds
        while any(map(self.is_saving, tasks)) and (left := deadline - monotonic()) > 0:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._written.wait(), min(left, 0.1))

    def scattered(self, who_has: dict[Any, list[str]]) -> None:
        """Store scattered data. Its key may have had another value before."""
        tasks = [self._scheduler.tasks[key] for key in who_has]
        for task in tasks:
            self._end_request(task)
            self._catalog.drop(task)
            self._catalog.unstorable.discard(task)
        self.save(tasks)

    async def review(self) -> None:
        """Request the results of idle workers, and try the deferred requests again."""
        now = monotonic()
        for address, writer in self._writers.items():
            worker = self._scheduler.workers[address]
            contents = len(worker.has_what), worker.nbytes
            if contents != writer.contents or worker.processing:
                writer.contents, writer.idle_write_at = contents, now + _IDLE_SECONDS
            elif now > writer.idle_write_at and self.can_write(worker):
                writer.idle_write_at = math.inf
                self.save(worker.has_what, is_optional=True)
            self._send(worker)
        if now >= self._retry_deferred_at:
            self._retry([request for request in self._requests.values() if not request.worker])
            self._retry_deferred_at = now + len(self._requests) * _RETRY_SECONDS_PER_REQUEST
        self.save(self._catalog.review_retained())

    # Following the scheduler

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        if is_our_worker(scheduler.workers[worker]):
            self._writers[worker] = _Writer()

    def remove_worker(self, scheduler: distributed.Scheduler, worker: str, **_: Any) -> None:
        if writer := self._writers.pop(worker, None):
            requests, space = writer.batch or ([], None)
            if space:
                self._index.finish(space, None)
            self._retry([*requests, *writer.queue])

    def transition(self, key: Any, start: str, finish: str, *_: Any, **details: Any) -> None:
        if start == "processing" and finish == "memory":
            self._finished(self._scheduler.tasks[key], details["startstops"])
        elif start == "memory":
            self._end_request(self._scheduler.tasks[key])
        if finish == "forgotten" and (dependents := self._scheduler.tasks[key].dependents):
            self.save(dependents)  # without this input, nothing could compute them again

    def _finished(self, task: TaskState, steps: Sequence[dict[str, Any]]) -> None:
        """Work out what losing a new result would cost, and store it if that is much.

        The cost is the task's own time, and its share of the cost of each input that is not stored.
        """
        costs = self._catalog.costs
        cost = run_seconds(steps)
        for source in task.dependencies:
            if not self._catalog.has_record(source):
                cost += costs.get(source, 0) / len(source.dependents)
        costs[task] = cost
        if cost >= self.costly_seconds and (task.who_wants or task.waiters):
            self.save([task], cost * _WRITE_FRACTION)

    def _end_request(self, task: TaskState) -> None:
        self._requests.pop(task, None)
        self.sizes.pop(task, None)

    async def _await_record(self, key: Any, seconds: float) -> None:
        """Answer a worker that has just finished a task, once the result is safe from a crash.

        It does not wait for a write that takes a noticeable part of the ``seconds`` that it offers.
        """
        task, deadline = self._scheduler.tasks.get(key), monotonic() + seconds
        if task and self._catalog.max_store:
            while task.state == "processing" and monotonic() < deadline:  # its report comes later
                await asyncio.sleep(0.002)
            if self.size(task) / self._rate < seconds / 5:
                await self.wait([task], deadline - monotonic())
            if self._catalog.flush_journal:
                with contextlib.suppress(OSError):  # a warning has said why
                    await self._catalog.flush_journal()

    # Sending requests

    def _lacks_record(self, task: TaskState) -> bool:
        catalog = self._catalog
        is_excluded = task.actor or task in catalog.unstorable or shuffles.is_bookkeeping(task)
        return task.state == "memory" and not (is_excluded or catalog.has_record(task))

    def _enqueue(self, request: _Request) -> None:
        """Give a request to a worker that has the result. If none can write, defer it."""
        worker = next(filter(self.can_write, request.task.who_has or ()), None)
        if worker is None:
            if not request.is_sent:
                self._defer(request)
            return
        if request.is_sent:  # to a worker that has stalled, and whose answer no longer counts
            request = _Request(request.task, request.worth, request.is_optional)
            self._requests[request.task] = request
        request.worker, queue = worker, self._writers[worker.address].queue
        if not queue:  # wait for the other results of this moment
            asyncio.get_running_loop().call_soon(self._send, worker)
        (queue.append if request.is_optional else queue.appendleft)(request)

    def _defer(self, request: _Request) -> None:
        request.worker = None
        if request.is_optional:
            del self._requests[request.task]

    def _retry(self, requests: Iterable[_Request]) -> None:
        for request in requests:
            if self._requests.get(request.task) is request:
                request.is_sent = False
                self._enqueue(request)

    def _send(self, worker: WorkerState) -> None:
        """Send a worker its next batch, unless it is writing one."""
        writer = self._writers.get(worker.address)
        if not writer or writer.batch or not self.can_write(worker):
            return
        requests, size = self._take_batch(worker, writer.queue)
        if requests:
            # Dask only estimates sizes. With some slack, few results have to be pickled twice.
            slack = min((self._index.free - size) // 128, _BATCH_BYTES)
            space = self._index.reserve(min(size + slack + 1024, self._index.free))
            writer.batch = requests, space
            keys = [request.task.key for request in requests]
            message = {"op": store_worker.WRITE, "space": tuple(space), "keys": keys}
            self._scheduler.worker_send(worker.address, message)

    def _take_batch(
        self, worker: WorkerState, queue: deque[_Request]
    ) -> tuple[list[_Request], int]:
        """Take the next requests that are worth their time and fit. Return them with their size."""
        requests: list[_Request] = []
        total, most = 0, min(_BATCH_BYTES, self._index.max_file_size // 2)
        while queue and len(requests) < _BATCH_RESULTS:
            if requests and total + self.size(queue[0].task) > most:
                break
            request = queue.popleft()
            task, size = request.task, self.size(request.task)
            is_current = self._requests.get(task) is request and request.worker is worker
            if request.is_sent or not is_current:
                continue
            if size / self._rate > request.worth or (request.is_optional and worker.processing):
                del self._requests[task]
            elif self._fits(request, total + size):
                request.is_sent, total = True, total + size
                requests.append(request)
            else:
                self._defer(request)
        return requests, total

    def _fits(self, request: _Request, size: int) -> bool:
        """Return whether there is space for ``size`` more bytes. If not, have some made."""
        index = self._index
        if request.is_optional:
            return size <= index.free - (1 - _IDLE_FRACTION) * index.capacity
        if index.live + size > index.capacity >= size:
            self._catalog.drop_retained()
        if index.live + size > index.capacity:
            self._catalog.warn_full()
        elif size > index.free:
            self._catalog.space_needed = max(self._catalog.space_needed, size)
        return size <= index.free

    # Workers' answers

    def _on_written(
        self, worker: str, seconds: float, outcomes: Sequence[Any] = (), error: str = ""
    ) -> None:
        if not ((writer := self._writers.get(worker)) and writer.batch):
            return
        (requests, space), writer.batch = writer.batch, None
        if error:
            self._index.finish(space, None)
            self._fail(worker, error, writer.backoff.next_pause())
        else:
            writer.backoff.reset()
            writer.resume_at = min(writer.resume_at, monotonic())
            used = self._note_outcomes(requests, [Outcome(*outcome) for outcome in outcomes], space)
            self._index.finish(space, used)
            if used >= _MEASURABLE_BYTES:
                self._rate = (self._rate + used / seconds) / 2
        self._retry(requests)
        self._send(self._scheduler.workers[worker])
        self._written.set()
        self._written.clear()

    def _note_outcomes(
        self, requests: list[_Request], outcomes: list[Outcome], space: Location
    ) -> int:
        """Note the outcomes of a batch, and return the bytes that it has taken."""
        for request, (offset, size, is_storable) in zip(requests, outcomes, strict=True):
            task = request.task
            if self._requests.get(task) is not request:  # it has been released meanwhile
                continue
            if offset is not None:
                self._index.add(task, Location(space.path, offset, size))
                self._end_request(task)
            elif not is_storable:
                self._catalog.unstorable.add(task)
                self._end_request(task)
            elif size:
                self.sizes[task] = size
        return sum(outcome.size for outcome in outcomes if outcome.offset is not None)

    def _on_stalled(self, worker: str) -> None:
        if worker in self._writers:
            self._fail(worker, f"no answer in {watchdog.STALL_SECONDS} s", math.inf)

    def _fail(self, address: str, error: str, pause: float) -> None:
        """Warn that a worker cannot write, and pass its queue on to others with the results."""
        writer, worker = self._writers[address], self._scheduler.workers[address]
        self._catalog.warn(f"cannot be written on {host_of(worker)} ({error})")
        writer.resume_at = monotonic() + pause
        queued, writer.queue = writer.queue, deque()
        self._retry(request for request in queued if not request.is_sent)
