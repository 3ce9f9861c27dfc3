"""Let the scheduler tell which work is **owed**: published, or given to ``fire_and_forget``.

Dask keeps such work for pseudo-clients, which *want* its tasks as a real client wants the tasks
behind its futures. So the work may fail when no real client is there to raise the error.
"""

import asyncio
import contextlib
import inspect
import pickle
import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import distributed
from dask.typing import Key
from dask.utils import stringify
from distributed import SchedulerPlugin
from distributed.scheduler import ClientState, TaskState

from ..errors import BatchSystemError
from .removal import RemovingScheduler

#: The pseudo-client that wants the tasks of ``fire_and_forget`` until they end.
FIRE_AND_FORGET = "fire-and-forget"
#: The pseudo-client of each dataset has this prefix.
PUBLISHED = "published-"
#: Our clients' message for ``fire_and_forget``. Unlike Dask's, it says which client has sent it.
FIRE = "drmaa-fire"
#: The messages of a hand-over. A client says that it can follow one. The scheduler asks it to hold
#: its messages, and it answers that it does. It then tells the successor the keys of its futures.
FOLLOWS, HOLD, HOLDING, REJOIN = "drmaa-follows", "drmaa-hold", "drmaa-holding", "drmaa-rejoin"
UNFINISHED = frozenset({"waiting", "queued", "no-worker", "processing"})


class OwedPlugin(SchedulerPlugin):
    """A plug-in that also hears of owed work."""

    def work_owed(self, tasks: Collection[TaskState], client: str) -> None:
        """Note that this pseudo-client has come to want these tasks."""

    def datasets_changed(self, names: Iterable[Any]) -> None:
        """Note that these datasets were published or removed."""

    def before_restart(self) -> None:
        """Note that a client's ``restart()`` is about to drop all work."""

    async def confirm(self) -> None:
        """Return when the work that is owed so far is safe, or raise why it is not."""


class OwingScheduler(RemovingScheduler):
    """The overrides by which owed work is neither refused nor dropped in silence."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        #: By name: the scheduler plug-ins that clients have sent, as they were pickled.
        self.drmaa_sent_plugins: dict[str, bytes] = {}
        #: By client: the number of its last ``FIRE`` message, and any error about an unknown task.
        self._last_fired: Counter[str] = Counter()
        self._fire_errors: dict[str, Exception] = {}
        #: By key: the pickled error that Dask has sent about a graph which it could not read.
        self._graph_errors: dict[Key, bytes] = {}
        self._is_releasing_on_request = False
        #: The clients that can follow a hand-over, and do not yet hold their messages for one.
        self._followers: set[str] = set()
        super().__init__(*arguments, **keywords)
        self.stream_handlers.update({FIRE: self._on_fire, REJOIN: self._on_rejoin})
        self.stream_handlers[FOLLOWS] = lambda client: self._followers.add(client)
        self.stream_handlers[HOLDING] = lambda client: self._followers.discard(client)

    # Taking on work

    def client_desires_keys(self, keys: Collection[Key], client: str) -> None:
        if not stands_for_owed_work(client):
            super().client_desires_keys(keys, client)
            return
        if client != FIRE_AND_FORGET and (error := self._error_for_unknown(keys)):
            raise error
        tasks = [self.tasks[key] for key in keys if key in self.tasks]
        if client == FIRE_AND_FORGET:  # Dask would keep a result that is there already for ever
            tasks = [task for task in tasks if task.state != "memory"]
        super().client_desires_keys([task.key for task in tasks], client)
        for plugin in self._owed_plugins():
            plugin.work_owed(tasks, client)

    def _on_fire(self, keys: Collection[Key], number: int, client: str) -> None:
        self._last_fired[client] = number
        if error := self._error_for_unknown(keys):
            self._fire_errors.setdefault(client, error)
        self.client_desires_keys(keys, FIRE_AND_FORGET)

    def _error_for_unknown(self, keys: Collection[Key]) -> Exception | None:
        """Return why the scheduler lacks one of these tasks, or None if it has them all."""
        key = next((key for key in keys if key not in self.tasks), None)
        if key is None:
            return None
        why = "It was cancelled, or needs scattered data that is lost."
        if key in self._graph_errors:
            error = pickle.loads(self._graph_errors[key])
            advice = (
                "The scheduler searches the sys.path of the process that first started the cluster."
                if isinstance(error.__cause__, ModuleNotFoundError)
                else "If a module has been edited, see the warning about that."
            )
            why = f"Its graph could not be read: {error.__cause__ or error!r}. {advice}"
        return BatchSystemError(f"The scheduler does not have the task {key!r}. {why}")

    def report(self, msg: dict[str, Any], ts: Any = None, client: str | None = None) -> None:
        if msg["op"] == "task-erred" and msg["key"] not in self.tasks:
            self._graph_errors[msg["key"]] = msg["exception"].data
        super().report(msg, ts, client)

    async def drmaa_confirm(self, client: str, number: int) -> None:
        """Answer a client when the work of its ``FIRE`` messages up to ``number`` is safe."""
        while self._last_fired[client] < number:
            if client not in self.clients:
                raise BatchSystemError("The client has lost its connection to the scheduler.")
            await asyncio.sleep(0.005)
        await self._wait_until_safe()
        if error := self._fire_errors.pop(client, None):
            raise error

    def remove_client(self, client: str, stimulus_id: str | None = None) -> None:
        super().remove_client(client, stimulus_id)
        self._followers.discard(client)
        self._last_fired.pop(client, None)
        self._fire_errors.pop(client, None)
        if len(self.client_comms) <= 1:
            self._graph_errors.clear()

    # Datasets

    async def drmaa_publish(self, **request: Any) -> Any:
        """Publish datasets, and answer only when they are safe."""
        extension, names = self.extensions["publish"], _dataset_names(request)
        # With override=True, Dask releases the old dataset before we can refuse the new one. So a
        # temporary pseudo-client keeps the old results meanwhile.
        old = {name: datasets(self)[name] for name in names if name in datasets(self)}
        old_keys, temporary = [key for it in old.values() for key in it["keys"]], f"drmaa-{id(old)}"
        self.client_desires_keys(old_keys, temporary)
        try:
            reply = await _result_of(extension.put(**request))
        except BatchSystemError:
            for name in old.keys() - datasets(self).keys():
                add_dataset(self, name, old[name])
            raise
        finally:
            self.client_releases_keys(old_keys, temporary)
            del self.clients[temporary]
            self._datasets_changed(names)
        await self._wait_until_safe()
        return reply

    async def drmaa_unpublish(self, **request: Any) -> None:
        await _result_of(self.extensions["publish"].delete(**request))
        self._datasets_changed(_dataset_names(request))
        with contextlib.suppress(BatchSystemError):  # at worst, the dataset comes back
            await self._wait_until_safe()

    async def restart(self, **request: Any) -> None:
        for plugin in self._owed_plugins():
            plugin.before_restart()
        await super().restart(**request)

    def _clear_task_state(self) -> None:
        """Remove the datasets whose tasks go. After a restart, their futures would never end."""
        super()._clear_task_state()
        names = [name for name, dataset in datasets(self).items() if dataset["keys"]]
        for name in names:
            del datasets(self)[name]
        self._datasets_changed(names)

    def _datasets_changed(self, names: Collection[Any]) -> None:
        for plugin in self._owed_plugins():
            plugin.datasets_changed(names)

    # Failed tasks of fire_and_forget

    def client_releases_keys(self, *arguments: Any, **keywords: Any) -> None:
        self._is_releasing_on_request = True
        try:
            super().client_releases_keys(*arguments, **keywords)
        finally:
            self._is_releasing_on_request = False

    def _client_releases_keys(self, keys: Any, cs: ClientState, recommendations: Any) -> None:
        """Keep a task of ``fire_and_forget`` that fails, so that it can be listed and retried."""
        if cs.client_key == FIRE_AND_FORGET and not self._is_releasing_on_request:
            keys = [key for key in keys if self.tasks[key].state != "erred"]
        super()._client_releases_keys(keys, cs, recommendations)

    async def update_graph(self, client: str, keys: Any, **request: Any) -> None:  # type: ignore[override]
        """Let a failed task that only ``fire_and_forget`` has kept be submitted afresh."""
        if (fired := self.clients[FIRE_AND_FORGET]).wants_what:
            known = filter(None, map(self.tasks.get, keys))
            failed = [it.key for it in known if it.state == "erred" and it.who_wants == {fired}]
            if failed:
                self.client_releases_keys(failed, FIRE_AND_FORGET)
        await super().update_graph(client=client, keys=keys, **request)

    # For the next scheduler, and from the previous one

    async def register_scheduler_plugin(
        self, plugin: Any, name: str | None = None, **keywords: Any
    ) -> None:
        await super().register_scheduler_plugin(plugin, name, **keywords)
        if name and isinstance(plugin, bytes):
            self.drmaa_sent_plugins[name] = plugin

    async def drmaa_hold_clients(self, seconds: float) -> None:
        """Ask the clients to keep further messages for the successor, and wait until they do."""
        for client in self._followers:
            self.client_send(client, {"op": HOLD})
        deadline = time.monotonic() + seconds
        while self._followers and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def _on_rejoin(self, keys: Collection[Key], confirmed: int, client: str) -> None:
        self._last_fired[client] = max(self._last_fired[client], confirmed)
        self.client_desires_keys([key for key in keys if key in self.tasks], client)
        text = "The task was lost when the scheduler moved to another job. Submit it again."
        self._cancel_unknown(client, keys, "scheduler moved", text)

    async def _wait_until_safe(self) -> None:
        for plugin in self._owed_plugins():
            await plugin.confirm()

    def _owed_plugins(self) -> list[OwedPlugin]:
        return [plugin for plugin in self.plugins.values() if isinstance(plugin, OwedPlugin)]


def _dataset_names(request: dict[str, Any]) -> Collection[Any]:
    """Return the names in a client's request. Older Dask sends one at a time."""
    return request["names"] if "names" in request else [request["name"]]


async def _result_of(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def stands_for_owed_work(client: str) -> bool:
    return client == FIRE_AND_FORGET or client.startswith(PUBLISHED)


def is_owed(task: TaskState) -> bool:
    return any(stands_for_owed_work(client.client_key) for client in task.who_wants or ())


def datasets(scheduler: distributed.Scheduler) -> dict[Any, Any]:
    """Return the published datasets by name. Each is a dict of its ``data`` and its ``keys``."""
    return scheduler.extensions["publish"].datasets  # type: ignore[no-any-return]


def add_dataset(scheduler: distributed.Scheduler, name: Any, dataset: dict[str, Any]) -> None:
    scheduler.client_desires_keys(dataset["keys"], f"{PUBLISHED}{stringify(name)}")
    datasets(scheduler)[name] = dataset


def wanted_by(scheduler: distributed.Scheduler, client: str) -> set[TaskState]:
    return scheduler.clients[client].wants_what if client in scheduler.clients else set()


def published_tasks(scheduler: distributed.Scheduler) -> set[TaskState]:
    keys = (key for dataset in datasets(scheduler).values() for key in dataset["keys"])
    return set(filter(None, map(scheduler.tasks.get, keys)))


def count_results(scheduler: distributed.Scheduler) -> int:
    """Return the number of published results. A dataset without futures counts as one."""
    plain = sum(not dataset["keys"] for dataset in datasets(scheduler).values())
    return plain + sum(task.state == "memory" for task in published_tasks(scheduler))


def count_unfinished(scheduler: distributed.Scheduler) -> int:
    """Return the number of tasks that must yet run before all owed work is done."""
    owed = published_tasks(scheduler) | wanted_by(scheduler, FIRE_AND_FORGET)
    found, stack = set(), list(owed)
    while stack:
        if (task := stack.pop()).state in UNFINISHED and task not in found:
            found.add(task)
            stack += task.dependencies
    return len(found)


def retry(scheduler: distributed.Scheduler, failed: Iterable[TaskState]) -> None:
    """Run failed tasks again, and what needs them. Their inputs come from the store if they can."""
    scheduler.transitions({task.key: "waiting" for task in failed}, f"drmaa-retry-{time.time()}")
