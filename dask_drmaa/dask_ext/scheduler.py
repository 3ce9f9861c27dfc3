"""Dask's scheduler, for workers that come and go all the time.

These overrides make no decisions. For those they call the ``Hooks``, which the controller provides.
"""

import asyncio
import contextlib
import functools
import inspect
import itertools
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import distributed
from distributed.comm import Comm
from distributed.core import error_message, rpc
from distributed.scheduler import TaskState, WorkerState

from .. import __version__
from ..errors import BatchSystemError
from . import internals, shuffles, tasks
from .store_scheduler import StoreScheduler
from .worker import GuardedTask

#: What a call to a dying process can raise. ValueError is Tornado's, for a reset just before TLS.
NO_ANSWER = (OSError, RuntimeError, ValueError, asyncio.TimeoutError)
#: Work on many workers is done in batches of this size, with this pause for the event loop.
WORKERS_PER_BATCH, BATCH_SECONDS = 20, 0.04

#: How long a retired worker gets to end its running tasks and close.
_CLOSE_SECONDS = 5
_EVENT_LOGS_KEPT = 500
#: A worker may leave while scattered data is on its way there.
_SCATTER_TRIES = 3

#: Returns where and why a worker died, as soon as that is known.
DeathReport = Callable[[], Awaitable[str]]


class Hooks(NamedTuple):
    """Calls into the controller, at points where Dask has no hook for a plug-in."""

    #: Called before Dask looks for workers that have missed their heartbeats.
    before_ttl_check: Callable[[], None]
    #: Called when a worker is about to be removed, for any reason.
    worker_leaves: Callable[[WorkerState], None]
    #: Called when a worker is lost. Returns None for a worker that is in none of our jobs.
    worker_lost: Callable[[WorkerState], DeathReport | None]
    #: Returns when a worker can take scattered data. Gets the client's comm and its timeout.
    before_scatter: Callable[[Comm, float], Awaitable[None]]
    #: Called each time that a client which scatters directly to workers asks for them.
    before_direct_scatter: Callable[[], Awaitable[None]]
    #: Returns when stored results that a client asks about are in workers, as far as they fit.
    before_who_has: Callable[[Collection[Any]], Awaitable[None]]
    #: Called with a shuffle's barrier. Returns the addresses of the workers that it should use.
    shuffle_workers: Callable[[TaskState], Collection[str]]
    #: Called with the workers that a client wants and the seconds waited. Raises if none can come.
    check_wait: Callable[[int, float], Awaitable[object]]
    #: Called with a job's id and the signal that it got. Returns its seconds for handing over.
    job_signalled: Callable[[str, str], float]


class Scheduler(StoreScheduler):
    """A scheduler that explains lost workers, waits for queued ones, and removes them cheaply."""

    # The user's own scheduler class shares these names, hence the prefix.
    drmaa_hooks: Hooks

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        prefix = (keywords.get("http_prefix") or "").strip("/")
        #: What the paths of the dashboard's pages begin with. Dask does not keep it.
        self.drmaa_http_prefix = prefix and f"/{prefix}"
        #: Calls to all workers, such as those of ``client.run``, that are under way.
        self.drmaa_broadcasts = 0
        #: By address: retired workers that have been told to close, and whether they have.
        self._closing_workers: dict[str, asyncio.Event] = {}
        #: By address: the messages about removed workers that the others have yet to get.
        self._removal_notices: dict[str, dict[str, Any]] = {}
        self._removed_workers: deque[str] = deque()
        self._stimulus_numbers = itertools.count()
        #: Maps each asyncio task that is giving up lost data to {client: cancelled keys}.
        self._held_cancellations: dict[object, dict[str, list[Any]]] = {}
        super().__init__(*arguments, **keywords)
        try:
            internals.check(self)
        except ImportError:
            self.http_server.stop()
            raise
        self._ongoing_background_tasks = _BackgroundTasks()
        shuffles.ShufflePlugin.extend(self.extensions["shuffle"])
        self.handlers.update(
            scatter=_forwarding_errors(self.scatter),
            gather=_forwarding_errors(self.gather),
            who_has=self._who_has,
            shuffle_get_or_create=self._join_shuffle,
            ncores_running=_forwarding_errors(self._offer_workers),
            drmaa_check_wait=_forwarding_errors(self._check_wait),
            drmaa_signal=lambda job_id, signal: self.drmaa_hooks.job_signalled(job_id, signal),
        )

    def identity(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """Add our version, by which a client knows that it can call ``drmaa_check_wait``."""
        return {**super().identity(*arguments, **keywords), "dask_drmaa": __version__}

    # Removing workers

    async def remove_worker(self, address: str, *, expected: bool = False, **keywords: Any) -> Any:
        """Close a retired worker before its tasks start again, and explain a lost one."""
        if address in self._closing_workers:  # its connection has ended, as it was asked to
            self._closing_workers[address].set()
            return "OK"
        # Dask would restart each shuffle that any removal with this stimulus has interrupted.
        stimulus_id = f"{keywords['stimulus_id']}-{next(self._stimulus_numbers)}"
        keywords["stimulus_id"] = stimulus_id
        if worker := self.workers.get(address):
            self.drmaa_hooks.worker_leaves(worker)
        if worker and expected and worker.processing:
            self._closing_workers[address] = asyncio.Event()
            shuffles.restart_without(self, address, f"{stimulus_id}-closing")
            self.close_worker(address)
            # If the caller were cancelled, nobody else would remove the worker.
            return await asyncio.shield(self._remove_when_closed(address, **keywords))
        if worker and not expected and (report := self.drmaa_hooks.worker_lost(worker)):
            return await self._remove_lost(worker, report, **keywords)
        return await self._remove_now(address, expected=expected, **keywords)

    async def _remove_when_closed(self, address: str, **keywords: Any) -> Any:
        """Wait first, or its tasks would start again while their old copies still run."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._closing_workers[address].wait(), _CLOSE_SECONDS)
        del self._closing_workers[address]
        return await self._remove_now(address, expected=True, **keywords)

    async def _remove_lost(self, worker: WorkerState, report: DeathReport, **keywords: Any) -> Any:
        """Hold back the errors that the loss causes, until they can say why the worker died.

        Dask would at once fail the tasks that have had their last try, and cancel as "already
        forgotten" all that needs the worker's scattered data.
        """
        for task in worker.processing:
            if task.suspicious >= self.allowed_failures:
                lift_restriction = tasks.restrict(task, [tasks.NOWHERE])
                run_soon(
                    self,
                    self._fail_killed,
                    task,
                    task.suspicious + 1,
                    worker,
                    report,
                    lift_restriction,
                )
                task.suspicious = self.allowed_failures - 1

        async def cause() -> str:
            return f"The only worker that had the data has died. It {await report()}"

        with self._explaining_cancellations(cause):
            return await self._remove_now(worker.address, **keywords)

    async def _fail_killed(
        self,
        task: TaskState,
        tries: int,
        worker: WorkerState,
        report: DeathReport,
        lift_restriction: Callable[[], None],
    ) -> None:
        deaths = f"{tries} worker(s) died while running the task {task.key!r}."
        error = tasks.killed_worker(task, worker, tries, f"{deaths}\nThe last {await report()}")
        lift_restriction()
        tasks.fail(self, task, error)

    @contextlib.contextmanager
    def _explaining_cancellations(self, explain: Callable[[], Awaitable[str]]) -> Iterator[None]:
        """Hold back the cancellations that this asyncio task causes, and send them with a cause."""
        cancelled = self._held_cancellations[asyncio.current_task()] = {}
        try:
            yield
        finally:
            del self._held_cancellations[asyncio.current_task()]
            if cancelled:
                run_soon(self, self._cancel_with_cause, cancelled, explain)

    async def _cancel_with_cause(
        self, cancelled: dict[str, list[Any]], explain: Callable[[], Awaitable[str]]
    ) -> None:
        message = await explain()
        cause = {"reason": "lost scattered data", "msg": message} if clients_accept_cause() else {}
        for client, keys in cancelled.items():
            lost = [key for key in keys if key not in self.tasks]  # others were scattered again
            self.client_send(client, {"op": "cancelled-keys", "keys": lost, **cause})

    def send_all(self, client_msgs: dict[str, Any], worker_msgs: dict[str, Any]) -> None:
        """Hold back cancellations for ``_explaining_cancellations``."""
        held = self._held_cancellations
        if held and (cancelled := held.get(asyncio.current_task())) is not None:
            for client, messages in client_msgs.items():
                cancellations = [msg for msg in messages if msg["op"] == "cancelled-keys"]
                if keys := [key for msg in cancellations for key in msg["keys"]]:
                    cancelled.setdefault(client, []).extend(keys)
                    client_msgs[client] = [msg for msg in messages if msg["op"] != "cancelled-keys"]
        super().send_all(client_msgs, worker_msgs)

    async def _remove_now(self, address: str, **keywords: Any) -> Any:
        """Remove a worker, and keep the event logs of only the latest removed workers."""
        if address in self.workers:
            self._removed_workers.append(address)
        if len(self._removed_workers) > _EVENT_LOGS_KEPT:
            oldest = self._removed_workers.popleft()
            if oldest not in self.workers:  # a new worker may have taken its port
                self._broker._topics.pop(oldest, None)
        return await super().remove_worker(address, **keywords)

    def worker_send(self, worker: str, msg: dict[str, Any]) -> None:
        """Collect the notices of removals, which Dask sends singly to every worker."""
        if msg["op"] == "remove-worker" and msg["worker"] not in self.workers:
            self._removal_notices[msg["worker"]] = msg
        else:
            super().worker_send(worker, msg)

    def handle_request_refresh_who_has(self, keys: Any, worker: str, stimulus_id: str) -> None:
        """Ignore the request of a worker that has just been removed, where Dask would raise."""
        if worker in self.workers:
            super().handle_request_refresh_who_has(keys, worker, stimulus_id)

    async def check_worker_ttl(self) -> None:
        self.drmaa_hooks.before_ttl_check()
        await super().check_worker_ttl()

    # Requests of clients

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

    def _task_to_msg(self, ts: TaskState, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """Send a task so that one of our workers survives if it cannot unpickle it."""
        message = super()._task_to_msg(ts, *arguments, **keywords)
        if ts.processing_on and is_our_worker(ts.processing_on):
            message["run_spec"].data = GuardedTask(message["run_spec"].data)
        return message


class _BackgroundTasks(distributed.core.AsyncTaskGroup):
    def call_later(self, delay: float, function: Any, /, *arguments: Any, **keywords: Any) -> None:
        """Drop the task that Dask keeps for an hour for each removed worker, to empty its log."""
        if getattr(function, "__name__", None) != "remove_worker_from_events":
            super().call_later(delay, function, *arguments, **keywords)


def give_up_results(scheduler: Scheduler, lost: Iterable[TaskState], cause: str) -> None:
    """Recompute lost results. Cancel, with ``cause``, the futures that need scattered data."""

    async def explain() -> str:
        return cause

    # Scattered data must be forgotten, or Dask would try to run it for the tasks that wait for it.
    states: Any = {task.key: "released" if task.run_spec else "forgotten" for task in lost}
    with scheduler._explaining_cancellations(explain):
        scheduler.transitions(states, f"drmaa-lost-{next(scheduler._stimulus_numbers)}")


def is_our_worker(worker: WorkerState) -> bool:
    """Return whether a worker runs this version of ``JobWorker``, and so knows our messages."""
    return bool(worker.extra.get("dask_drmaa") == __version__)


def clients_accept_cause() -> bool:
    """Return whether clients take a reason for cancelled futures. Older ones refuse the message."""
    return "msg" in inspect.signature(distributed.Client._handle_cancelled_keys).parameters


def _forwarding_errors(handler: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Send the reason why no worker comes to the client, without logging it as our own fault."""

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


def nannies_are_registering(scheduler: Scheduler) -> bool:
    return bool(scheduler._starting_nannies)


def user_clients(scheduler: Scheduler) -> list[str]:
    """Return the ids of the connected clients, other than those that tasks have started."""
    return [client for client in scheduler.client_comms if not client.startswith("Client-worker-")]


def subscribers_of(scheduler: Scheduler, topic: str) -> Collection[str]:
    return scheduler._broker._topics[topic].subscribers


def is_in_use(scheduler: Scheduler) -> bool:
    """Return whether there is any client, task or result."""
    return bool(
        scheduler.tasks or scheduler.extensions["publish"].datasets or user_clients(scheduler)
    )


async def announce_removals(scheduler: Scheduler) -> None:
    """Tell each worker, in one write, of all that have been removed since the last call."""
    notices, scheduler._removal_notices = scheduler._removal_notices, {}
    waiting = list(scheduler.workers) if notices else []
    while waiting:
        batch, waiting = waiting[:WORKERS_PER_BATCH], waiting[WORKERS_PER_BATCH:]
        # A new worker may have taken the port of an old one.
        messages = [notices[address] for address in notices if address not in scheduler.workers]
        scheduler.send_all({}, dict.fromkeys(batch, messages))
        await asyncio.sleep(BATCH_SECONDS)
