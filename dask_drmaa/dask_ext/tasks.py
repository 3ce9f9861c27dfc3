"""Act on one task in any state: estimate its duration, describe, annotate, fail or restrict it."""

import pickle
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import distributed
from dask._task_spec import Alias, DataNode, Task, TaskRef
from distributed import Scheduler
from distributed.scheduler import TaskPrefix, TaskState, WorkerState

_STIMULUS = "drmaa-task"
_LONGEST_ARGUMENTS = 200


class KilledWorker(distributed.KilledWorker):
    """Dask's error, with the cause instead of its advice to look for one."""

    explanation = ""

    def __str__(self) -> str:
        return self.explanation


def seconds(prefix: TaskPrefix) -> float:
    """Return the average duration of such tasks, or until one ends, the longest run so far."""
    seen = prefix.duration_average >= 0
    return float(prefix.duration_average if seen else max(0, prefix.max_exec_time))


def run_seconds(steps: Iterable[Mapping[str, Any]]) -> float:
    """Return how long one run of a task has computed, from the ``startstops`` of its report."""
    return float(sum(step["stop"] - step["start"] for step in steps if step["action"] == "compute"))


def can_compute(task: TaskState) -> bool:
    """Return whether a task could run again. Scattered data cannot, and an actor has a state."""
    return bool(task.run_spec) and not (task.has_lost_dependencies or task.actor)


def describe_call(task: TaskState) -> tuple[str, str]:
    """Return the name of a task's function, and its arguments in short."""
    spec = task.run_spec
    # These stand for several tasks that Dask has fused, and for a task that is lost.
    stand_ins = "_execute_subgraph", "_raise_lost"
    if not isinstance(spec, Task) or getattr(spec.func, "__name__", "") in stand_ins:
        return task.prefix.name, "..."
    return _name_of(spec.func) or task.prefix.name, _ShortRepr().arguments(spec)


def _name_of(function: Any) -> str:
    """Return a function's name, or nothing for a partial or for one of Dask's wrappers."""
    is_wrapper = str(getattr(function, "__module__", "")).startswith(("dask.", "distributed."))
    return "" if is_wrapper else str(getattr(function, "__name__", ""))


class _ShortRepr(reprlib.Repr):
    """Shortens a task's arguments, and shows the key of each that is another task's result."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 80

    def arguments(self, spec: Task, level: int = 3) -> str:
        named = [f"{name}={self.repr1(it, level)}" for name, it in (spec.kwargs or {}).items()]
        text = ", ".join([*(self.repr1(it, level) for it in spec.args[:20]), *named])
        text = " ".join(line.strip() for line in text.splitlines())
        return text if len(text) <= _LONGEST_ARGUMENTS else f"{text[:_LONGEST_ARGUMENTS]}..."

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, DataNode):
            return self.repr1(x.value, level)
        if isinstance(x, Alias | TaskRef):
            return f"<result of {x.key}>"
        if isinstance(x, Task):  # Dask turns a list or a dict into a task that builds it
            items = list(x.args[:20])
            if getattr(x, "klass", None) is dict and all(isinstance(it, str) for it in items[::2]):
                return super().repr1(dict(zip(items[::2], items[1::2], strict=True)), level)
            return super().repr1(items, level)
        return super().repr1(x, level)


def annotation(task: TaskState, name: str) -> Any:
    """Return the value of one of a task's annotations, or None."""
    return task.annotations.get(name) if task.annotations else None


def annotate(task: TaskState, name: str, value: object) -> None:
    task.annotations = {**(task.annotations or {}), name: value}


def is_tied(task: TaskState) -> bool:
    """Return whether a task may run only on certain workers or hosts."""
    return bool(task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions


def killed_worker(task: TaskState, worker: WorkerState, tries: int, text: str) -> KilledWorker:
    """Return a ``KilledWorker`` error that shows ``text``."""
    error = KilledWorker(task.key, worker.clean(), tries - 1)
    error.explanation = text
    return error


def fail(scheduler: Scheduler, task: TaskState, error: Exception) -> None:
    """Raise ``error`` in whoever waits for this task."""
    fail_with(scheduler, task, pickle.dumps(error), f"{type(error).__name__}: {error}")


def fail_with(scheduler: Scheduler, task: TaskState, exception: Any, text: str) -> None:
    """Fail a task with an exception that is ready to be sent, and that ``text`` describes."""
    details: dict[str, Any] = {"exception": exception, "exception_text": text, "cause": task.key}
    following: Any = {}
    if task.state == "waiting":  # on the way from here, Dask drops the details
        task.exception, task.exception_text, task.exception_blame = exception, text, task
        following = {task.key: "erred"}
    elif task.state in ("processing", "queued", "no-worker"):
        if task.processing_on:
            details["worker"] = task.processing_on.address
        following = scheduler.transition(task.key, "erred", _STIMULUS, **details)
    scheduler.transitions(following, _STIMULUS)
    if "worker" in details:  # or the tasks in Dask's queue would wait for another task to end
        scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=_STIMULUS)


def restrict(task: TaskState, addresses: Collection[str]) -> Callable[[], None]:
    """Let the task run only on these workers, and return a function that undoes this."""
    before = task.worker_restrictions, task.host_restrictions, task.loose_restrictions
    task.worker_restrictions, task.host_restrictions = set(addresses), None
    task.loose_restrictions = False

    def restore() -> None:
        task.worker_restrictions, task.host_restrictions, task.loose_restrictions = before

    return restore
