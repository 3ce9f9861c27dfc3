"""Dask's scheduler, for workers that come and go all the time.

These overrides make no decisions. For those they call the ``Hooks``, which the controller provides.
"""

import asyncio
import functools
import inspect
import pickle
import re
from collections.abc import Awaitable, Callable, Collection
from time import monotonic
from typing import Any

import distributed
from distributed.comm import Comm
from distributed.core import error_message, rpc
from distributed.scheduler import TaskState, WorkerState

from .. import __version__
from ..errors import BatchSystemError
from . import dashboard, internals, shuffles, tasks
from .owed import OwingScheduler
from .pickled_tasks import TaskEnvelope
from .placement import PlacingScheduler
from .removal import BackgroundTasks

#: What a call to a dying process can raise. ValueError is Tornado's, for a reset just before TLS.
NO_ANSWER = (OSError, RuntimeError, ValueError, asyncio.TimeoutError)
#: A worker may leave while scattered data is on its way there.
_SCATTER_TRIES = 3
#: The start of the text of Python's, NumPy's and Arrow's errors. Those for GPU memory differ.
_MEMORY_ERROR = re.compile(r"(_Array|Arrow)?MemoryError\(")


class Polling:
    """Notices Dask's own ``wait_for_workers``, which calls ``identity`` ten times a second."""

    #: Other callers pause for longer than this.
    _PAUSE_SECONDS = 0.5

    def __init__(self) -> None:
        #: By connection: the times of the first and the latest call without a pause.
        self._calls: dict[int, tuple[float, float]] = {}

    def note_call(self, comm: Comm | None) -> None:
        now = monotonic()
        first, latest = self._calls.get(id(comm), (now, now))
        self._calls[id(comm)] = first if now < latest + self._PAUSE_SECONDS else now, now

    def reset(self) -> None:
        self._calls.clear()

    def has_lasted(self, seconds: float) -> bool:
        """Return whether a client is polling, and has been for that long."""
        recent = monotonic() - self._PAUSE_SECONDS
        self._calls = {key: times for key, times in self._calls.items() if times[1] > recent}
        return any(latest > first + seconds for first, latest in self._calls.values())


class Scheduler(PlacingScheduler, OwingScheduler):
    """Our scheduler. To its base classes it adds answers that allow for queued jobs."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        prefix = (keywords.get("http_prefix") or "").strip("/")
        #: What the paths of the dashboard's pages begin with. Dask does not keep it.
        self.drmaa_http_prefix = prefix and f"/{prefix}"
        #: Calls to all workers, such as those of ``client.run``, that are under way.
        self.drmaa_broadcasts = 0
        self.drmaa_polling = Polling()
        super().__init__(*arguments, **keywords)
        try:
            internals.check(self)
        except ImportError:
            self.http_server.stop()
            raise
        self._ongoing_background_tasks = BackgroundTasks()
        shuffles.ShufflePlugin.extend(self.extensions["shuffle"])
        self.handlers.update(
            identity=self._answer_poll,
            scatter=_forwarding_errors(self.scatter),
            gather=_forwarding_errors(self.gather),
            who_has=self._who_has,
            shuffle_get_or_create=self._join_shuffle,
            ncores_running=_forwarding_errors(self._offer_workers),
            publish_put=_forwarding_errors(self.drmaa_publish),
            publish_delete=self.drmaa_unpublish,
            drmaa_confirm=_forwarding_errors(self.drmaa_confirm),
            drmaa_check_wait=_forwarding_errors(self._check_wait),
            drmaa_joblib_facts=lambda: self.drmaa_hooks.joblib_facts(),
            drmaa_signal=lambda job_id, signal: self.drmaa_hooks.job_signalled(job_id, signal),
        )

    def identity(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """Add our version, by which a client knows what it can call, and where the dashboard is."""
        ours = {"dask_drmaa": __version__, "drmaa_dashboard": dashboard.host_and_port(self)}
        return {**super().identity(*arguments, **keywords), **ours}

    def add_plugin(self, plugin: Any, *arguments: Any, **keywords: Any) -> None:
        """Add a plug-in. Dask calls each one at every transition, so make that cheap for ours."""
        super().add_plugin(plugin, *arguments, **keywords)
        is_ours = type(plugin).__module__.startswith("dask_drmaa.")
        if is_ours and type(plugin).transition is distributed.SchedulerPlugin.transition:
            plugin.transition = "".format  # ignores any arguments, in a third of the time

    async def handle_worker(self, comm: Comm, worker: str) -> None:
        """Follow a worker's messages, and send ours to it at each turn of the event loop.

        Dask would collect them for 5 ms. A worker has few tasks at a time, so if they are small
        it would mostly wait. On a busy scheduler a turn is long, and batches still form.
        """
        self.stream_comms[worker].interval = 0
        await super().handle_worker(comm, worker)

    def _answer_poll(self, comm: Comm | None = None, **request: Any) -> dict[str, Any]:
        self.drmaa_polling.note_call(comm)
        return self.identity(**request)

    async def scatter(self, comm: Any = None, timeout: float = 2, **request: Any) -> Any:  # type: ignore[override]
        """Wait for a queued job, where Dask would give up. Try again if a worker leaves."""
        if "comm" in inspect.signature(super().scatter).parameters:
            request["comm"] = comm
        for tries_left in reversed(range(_SCATTER_TRIES)):
            await self.drmaa_hooks.before_scatter(comm, timeout)
            targets = set(self.running)
            try:
                keys = await super().scatter(timeout=timeout, **request)
                await self.drmaa_store.wait_for_scattered(keys)
                # The worker may have died before it stored the data, which we still have.
                if (
                    all(key in self.tasks for key in keys)
                    or not tries_left
                    or request.get("workers")
                ):
                    return keys
            except (OSError, KeyError):
                await asyncio.sleep(1)  # until the worker's other connection shows that it has gone
                if not tries_left or request.get("workers") or targets <= self.running:
                    raise
        return None

    async def _offer_workers(self, workers: Any = None) -> Any:
        """Answer a client that scatters directly. It asks until there are workers."""
        await self.drmaa_hooks.before_direct_scatter()
        return self.get_ncores_running(workers)

    async def _who_has(self, keys: Collection[Any] | None = None) -> Any:
        await self.drmaa_hooks.before_who_has(keys or ())
        return self.get_who_has(keys)

    def _join_shuffle(self, shuffle_id: str, **request: Any) -> Any:
        """Keep a shuffle that begins now off the workers that are leaving. Dask would use all."""
        plugin, barrier = self.extensions["shuffle"], shuffles.barrier_of(self, shuffle_id)
        if shuffle_id in plugin.active_shuffles or not barrier or barrier.worker_restrictions:
            return plugin.get_or_create(shuffle_id=shuffle_id, **request)
        lift_restriction = tasks.restrict(barrier, self.drmaa_hooks.shuffle_workers(barrier))
        try:
            return plugin.get_or_create(shuffle_id=shuffle_id, **request)
        finally:
            lift_restriction()

    async def _check_wait(self, awaited: int, waited: float) -> object:
        self.drmaa_polling.reset()  # this client says itself what it waits for
        return await self.drmaa_hooks.check_wait(awaited, waited)

    async def broadcast(self, *, msg: dict[str, Any], **request: Any) -> Any:
        """Count the call, so that a pool is not taken for idle during ``client.run``."""
        if msg.get("op") == "get_logs":  # Dask would raise for a worker that has begun to close
            request["on_error"] = "ignore"
        self.drmaa_broadcasts += 1
        try:
            return await super().broadcast(msg=msg, **request)
        finally:
            self.drmaa_broadcasts -= 1

    def subscribe_worker_status(self, comm: Comm) -> Any:
        """Let several cluster objects follow the workers. Dask would tell only the latest."""
        kind = distributed.scheduler.WorkerStatusPlugin
        for name, plugin in list(self.plugins.items()):
            if isinstance(plugin, kind) and plugin.bcomm.closed():
                del self.plugins[name]
                plugin.bcomm.abort()
        identity = super().subscribe_worker_status(comm)
        added: Any = self.plugins.pop(kind.name)
        added.name = f"{kind.name}-{id(comm)}"
        self.plugins[added.name] = added
        return identity

    def handle_task_erred(self, key: Any, stimulus_id: str, **report: Any) -> None:
        """Offer a task that has raised MemoryError another try, as if it had killed its worker."""
        task = self.tasks.get(key)
        if task and task.processing_on and task.run_id == report["run_id"]:
            is_out_of_memory = _MEMORY_ERROR.match(report["exception_text"])
            if is_out_of_memory and self.drmaa_hooks.retry_with_more_memory(
                task, task.processing_on
            ):
                self.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)
                return
        super().handle_task_erred(key, stimulus_id, **report)

    def _task_to_msg(self, ts: TaskState, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        message = super()._task_to_msg(ts, *arguments, **keywords)
        if ts.processing_on and is_our_worker(ts.processing_on):
            message["run_spec"].data = TaskEnvelope(message["run_spec"].data)
        return message


def is_our_worker(worker: WorkerState) -> bool:
    """Return whether a worker runs this version of ``JobWorker``, and so knows our messages."""
    return bool(worker.extra.get("dask_drmaa") == __version__)


def _forwarding_errors(handler: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Send an error that is meant for the user to the client, and do not log it as a fault."""

    @functools.wraps(handler)
    async def handle(*arguments: Any, **request: Any) -> Any:
        try:
            return await handler(*arguments, **request)
        except (BatchSystemError, TimeoutError) as error:
            return error_message(error, status="uncaught-error")

    return handle


# What the controller does with a scheduler. These are functions, so that they hide no method of the
# user's own scheduler class.


def run_soon(
    scheduler: Scheduler, function: Callable[..., Any], *arguments: Any, **keywords: Any
) -> None:
    """Run a coroutine function in the background, until the scheduler closes."""
    scheduler._ongoing_background_tasks.call_soon(function, *arguments, **keywords)


async def run_on(
    scheduler: Scheduler, address: str, function: Callable[..., Any], seconds: float
) -> Any:
    """Call ``function`` in the worker or nanny at ``address``, as ``client.run`` would.

    Returns None if the function fails, and raises one of ``NO_ANSWER`` if no answer comes.
    """
    async with rpc(address, connection_args=scheduler.connection_args) as server:
        reply = await asyncio.wait_for(server.run(function=pickle.dumps(function)), seconds)
    return reply.get("result")


def reschedule(scheduler: Scheduler, key: Any, worker: str, stimulus_id: str) -> None:
    """Take a task from ``worker``, if it is still there, and schedule it again."""
    scheduler._reschedule(key, worker, stimulus_id=stimulus_id)


def replica_lock(scheduler: Scheduler, holder: str) -> Any:
    """Return the lock that keeps ``rebalance()`` out while results are being moved."""
    return scheduler._replica_lock(holder)


def is_working(scheduler: Scheduler) -> bool:
    """Return whether any worker has a task."""
    return any(worker.processing for worker in scheduler.workers.values())


def nannies_are_registering(scheduler: Scheduler) -> bool:
    return bool(scheduler._starting_nannies)


def user_clients(scheduler: Scheduler) -> list[str]:
    """Return the ids of the connected clients, other than those that tasks have started."""
    return [client for client in scheduler.client_comms if not client.startswith("Client-worker-")]


def subscribers_of(scheduler: Scheduler, topic: str) -> Collection[str]:
    return scheduler._broker._topics[topic].subscribers
