"""Take tasks out of one scheduler as data, and put them into the next."""

import contextlib
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import distributed.protocol.pickle
from dask._task_spec import Task
from dask.typing import Key
from distributed.protocol import Serialize, Serialized, serialize
from distributed.scheduler import TaskState

from ..errors import BatchSystemError
from .scheduler import Scheduler
from .tasks import can_compute

_STIMULUS = "drmaa-resume"
#: The attributes of a task that carry over. Worker restrictions do not, as those workers are gone.
_ATTRIBUTES = ("priority", "annotations", "resource_restrictions", "host_restrictions",
               "loose_restrictions", "retries")  # fmt: skip
#: A running shuffle adds this annotation, which is wrong for its next run.
_SHUFFLE_ANNOTATION = "shuffle_original_restrictions"

#: A task's ``run_spec`` and attributes, by name.
Definition = dict[str, Any]


def definition(task: TaskState) -> Definition:
    values = {name: value for name in _ATTRIBUTES if (value := getattr(task, name))}
    if notes := task.annotations:
        values["annotations"] = {it: notes[it] for it in notes if it != _SHUFFLE_ANNOTATION}
    if can_compute(task):
        values["run_spec"] = task.run_spec
    return values


def pickled(definitions: Mapping[Key, Definition]) -> bytes:
    """Pickle tasks together, so that what they share is saved once."""
    return distributed.protocol.pickle.dumps(definitions)  # type: ignore[no-any-return]


def to_plain(value: Any) -> Any:
    """Return a value that the scheduler only passes on, such as an exception, as built-in types."""
    if isinstance(value, Serialize):
        value = Serialized(*serialize(value.data))
    if isinstance(value, Serialized):
        return value.header, [bytes(frame) for frame in value.frames]
    return value


def from_plain(value: Any) -> Any:
    return Serialized(*value) if isinstance(value, tuple) else value


def stand_in(key: Key, why: str) -> Definition:
    """Return the definition of a task that cannot be computed, and says why if it is tried."""
    return {"run_spec": Task(key, _raise_lost, why)}


def _raise_lost(why: str) -> NoReturn:
    raise BatchSystemError(why)


def add(
    scheduler: Scheduler,
    definitions: Mapping[Key, Definition],
    dependencies: Mapping[Key, Iterable[Key]],
) -> None:
    """Add tasks to a scheduler that has none of them. They stay released until ``start``."""
    annotations: dict[str, dict[Key, Any]] = {}
    for key, values in definitions.items():
        task = scheduler.new_task(key, None, "released")
        task.priority = (0, 0, 0)
        for name, value in values.items():
            setattr(task, name, value)
        for name, value in (task.annotations or {}).items():
            annotations.setdefault(name, {})[key] = value
        if task.resource_restrictions:
            annotations.setdefault("resources", {})[key] = task.resource_restrictions
        scheduler.generation = max(scheduler.generation, int(task.priority[1]) + 1)
    for key, inputs in dependencies.items():
        for source in inputs:
            scheduler.tasks[key].add_dependency(scheduler.tasks[source])
    # Dask fails a worker's heartbeat if it mentions a task that is in no span.
    if spans := scheduler.extensions.get("spans"):
        spans.observe_tasks(
            list(scheduler.tasks.values()), code=(), span_metadata={"collections": []}
        )
    plugin: Any = scheduler.plugins["drmaa-requirements"]
    plugin.update_graph(scheduler, annotations=annotations)


def start(scheduler: Scheduler) -> None:
    """Schedule the tasks that are wanted. Those that have a record in the store finish at once."""
    wanted = [task for task in scheduler.tasks.values() if task.who_wants]
    wanted.sort(key=lambda task: task.priority or (), reverse=True)  # Dask takes the last first
    scheduler.transitions({task.key: "waiting" for task in wanted}, _STIMULUS)


@contextlib.contextmanager
def pickled_meanwhile(scheduler: Scheduler) -> Iterator[None]:
    """Pickle all tasks and then unpickle them, so that they use any modules that are replaced.

    Otherwise cloudpickle would send the old functions to the workers, by value.
    """
    by_name: dict[str, list[TaskState]] = {}
    for task in scheduler.tasks.values():
        if task.run_spec:
            by_name.setdefault(task.prefix.name, []).append(task)
    dumps: Any = distributed.protocol.pickle.dumps
    pickles = [(tasks, dumps([task.run_spec for task in tasks])) for tasks in by_name.values()]
    yield
    for tasks, data in pickles:
        try:
            specs = pickle.loads(data)
        except Exception as error:
            why = f"The task cannot be unpickled with the edited code: {error!r}"
            specs = [stand_in(task.key, why)["run_spec"] for task in tasks]
        for task, spec in zip(tasks, specs, strict=True):
            task.run_spec = spec
