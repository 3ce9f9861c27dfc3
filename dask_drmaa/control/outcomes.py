"""Count the tasks by their outcome, and list the failures that no client is there to collect."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypedDict

import distributed
from distributed.scheduler import TaskPrefix, TaskState

from ..dask_ext import owed, tasks
from ..dask_ext.owed import UNFINISHED, OwedPlugin
from ..dask_ext.reports import RESCHEDULED
from ..dask_ext.scheduler import Scheduler
from ..state.cluster import ClusterState
from ..utils import annotations
from ..utils.output import counted
from .liveness import job_of

#: What Dask itself spends on a task, which counts for the estimate if tasks are tiny.
_OVERHEAD_SECONDS = 0.001


class TaskCounts(NamedTuple):
    """A cluster's tasks so far. Those that Dask has forgotten still count as done or failed."""

    done: int = 0
    #: This includes the tasks that could not run because an input has failed.
    failed: int = 0
    running: int = 0
    pending: int = 0
    #: An estimate for the present workers. None without one, or until a task has finished.
    seconds_left: float | None = None

    @property
    def unfinished(self) -> int:
        return self.running + self.pending


class Failure(TypedDict):
    """A task that has failed, and is owed or is needed by a task that is."""

    key: str
    function: str
    arguments: str
    cause: str
    traceback: str
    #: The error log of the job in which the task last ran. Empty if it never reached one.
    log: str
    time: str


class Outcomes(OwedPlugin):
    """Follows each task to its end, and warns of each kind of failure in owed work."""

    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, state
        self._unfinished: Counter[TaskPrefix] = Counter()
        self._done: set[TaskState] = set()
        #: For each failed task: when it failed, and its job's log.
        self._failed: dict[TaskState, tuple[float, str]] = {}
        #: How many of the tasks that Dask has forgotten were done, and how many had failed.
        self.forgotten_done = self.forgotten_failed = 0
        #: How often a task has saved its state and raised ``Reschedule``.
        self.checkpoints = 0
        #: The failed tasks that are owed, or are why an owed task has failed.
        self._failed_and_owed: set[TaskState] = set()
        #: Those of them that have failed by themselves, and not through an input.
        self.failures: dict[TaskState, Failure] = {}
        #: Called with a task that has been added to ``failures``, or removed.
        self.on_change: Callable[[TaskState], object] = lambda _: None
        #: Whether the failures that come now are an earlier scheduler's, which has warned of them.
        self.is_restoring = False

    def counts(self) -> TaskCounts:
        """Return the counts. Any thread may call this."""
        workers = list(self._scheduler.workers.values())
        unfinished = dict(self._unfinished)
        running = sum(min(len(it.processing), it.nthreads + len(it.long_running)) for it in workers)
        return TaskCounts(
            done=len(self._done) + self.forgotten_done,
            failed=len(self._failed) + self.forgotten_failed,
            running=running,
            pending=max(0, sum(unfinished.values()) - running),
            seconds_left=self._estimate(unfinished, sum(worker.nthreads for worker in workers)),
        )

    def _estimate(self, unfinished: dict[TaskPrefix, int], threads: int) -> float | None:
        """Return the seconds left. A kind of task that is yet to finish counts as the average."""
        if not unfinished:
            return 0
        prefixes = list(self._scheduler.task_prefixes.values())
        seen = {it: it.duration_average for it in prefixes if it.duration_average >= 0}
        if not (seen and threads):
            return None
        average = sum(seen.values()) / len(seen)
        work = sum(n * (seen.get(it, average) + _OVERHEAD_SECONDS) for it, n in unfinished.items())
        return work / min(threads, sum(unfinished.values()))

    def count_as_done(self, finished: Collection[TaskState]) -> None:
        """Count tasks that an earlier scheduler has finished."""
        self._done.update(finished)

    # Following the scheduler

    def transition(self, key: Any, start: str, finish: str, *_: Any, **details: Any) -> None:
        if start in UNFINISHED and finish in UNFINISHED:
            return
        task = self._scheduler.tasks[key]
        if start in UNFINISHED:
            self._unfinished[task.prefix] -= 1
            if not self._unfinished[task.prefix]:
                del self._unfinished[task.prefix]
        if finish in UNFINISHED:
            self._unfinished[task.prefix] += 1
            self._done.discard(task)
            self._clear_failure(task)
        elif finish == "memory" and start == "processing":
            self._done.add(task)
        elif finish == "erred":
            self._note_failure(task, details.get("worker"))
        elif finish == "forgotten":
            self.forgotten_done += task in self._done
            self.forgotten_failed += task in self._failed and task not in self._failed_and_owed
            self._done.discard(task)
            self._clear_failure(task)

    def work_owed(self, tasks: Collection[TaskState], client: str) -> None:
        for task in tasks:
            if task.state == "erred":
                self._list_causes_of(task)

    def log_event(self, topic: str, msg: Any) -> None:
        self.checkpoints += topic == RESCHEDULED

    def restart(self, scheduler: distributed.Scheduler) -> None:
        self.forgotten_done = self.forgotten_failed = 0

    # Failures

    def _note_failure(self, task: TaskState, address: str | None) -> None:
        worker = self._scheduler.workers.get(address or "")
        job = worker and job_of(worker, self._state)
        log = job.error_log if job else tasks.annotation(task, annotations.LOG) or ""
        self._done.discard(task)
        self._failed[task] = time.time(), log
        if owed.is_owed(task) or not self._failed_and_owed.isdisjoint(task.dependents):
            self._list_causes_of(task)

    def _list_causes_of(self, task: TaskState) -> None:
        """List a failed task that is owed, or the failed inputs that have kept it from running."""
        stack = [task]
        while stack:
            if (task := stack.pop()) in self._failed and task not in self._failed_and_owed:
                self._failed_and_owed.add(task)
                stack += task.dependencies
                if task.exception_blame is task:
                    self._add_to_failures(task)

    def _add_to_failures(self, task: TaskState) -> None:
        (failed_at, log), (function, arguments) = self._failed[task], tasks.describe_call(task)
        failure = self.failures[task] = Failure(
            key=str(task.key),
            function=function,
            arguments=arguments,
            cause=task.exception_text or "Its worker has died.",
            traceback=task.traceback_text or "",
            log=log,
            time=time.strftime("%F %X", time.localtime(failed_at)),
        )
        if not self.is_restoring:
            self._state.events.warn(
                f"The task {function}({arguments}) has failed: {failure['cause']:.500}",
                topic=("failed", function, failure["cause"].partition("(")[0][:40]),
                remedy="\ncluster.failures() lists all such tasks.",
            )
        self.on_change(task)

    def _clear_failure(self, task: TaskState) -> None:
        if task in self._failed:
            del self._failed[task]
            self._failed_and_owed.discard(task)
            if self.failures.pop(task, None):
                self.on_change(task)

    def before_restart(self) -> None:
        self.warn_of_dropped_work("Restarting")

    def warn_of_dropped_work(self, action: str, remedy: str = "") -> None:
        """Say what owed work is lost through this action, if any is."""
        results = owed.count_results(self._scheduler)
        unfinished = owed.count_unfinished(self._scheduler)
        if results or unfinished:
            self._state.events.warn(
                f"{action} the cluster drops {counted(results, 'published result')} and "
                f"{counted(unfinished, 'unfinished task')}.",
                remedy=remedy,
                quiet_seconds=0,
            )
