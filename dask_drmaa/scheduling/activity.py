"""What the workers do: the time and memory of their tasks, and which pools are in use."""

from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState

from ..node import reports
from ..spec.job import Needs
from ..state.cluster import ClusterState
from .presence import job_of


class Activity(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler, state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, state
        #: Since the last look: the pools that have run a task, and the needs of new tasks.
        self._used: set[str] = set()
        self._needs: set[Needs] = set()
        #: Calls of ``client.run`` that are under way.
        self.runs = 0
        self._broadcast = scheduler.handlers["broadcast"]
        scheduler.handlers["broadcast"] = self._count_run

    async def _count_run(self, **request: Any) -> Any:
        self.runs += 1
        try:
            return await self._broadcast(**request)
        finally:
            self.runs -= 1

    def transition(self, key: Any, start: str, finish: str, *_: Any, **details: Any) -> None:
        if start == "waiting" and finish == "processing":
            self._needs.add(needs_of(self._scheduler.tasks[key]))
        if start != "processing":
            return
        # Of a task that was interrupted or cancelled, only its last heartbeat tells.
        (pool, seconds), at_a_time = self._state.meter.tasks.pop(key, ("", 0)), 0
        if worker := self._scheduler.workers.get(details.get("worker", "")):
            steps = [it for it in details.get("startstops", ()) if it["action"] == "compute"]
            pool = worker.extra.get("pool", "")
            seconds = steps[-1]["stop"] - steps[-1]["start"] if steps else seconds
            at_a_time = min(worker.nthreads, len(worker.processing) + 1)
        if pool:
            self._used.add(pool)
            self._state.meter.note_task(pool, seconds, at_a_time)

    def log_event(self, topic: str, msg: Any) -> None:
        worker = self._scheduler.workers.get(msg["worker"]) if topic == reports.PEAK else None
        if worker and (job := job_of(worker, self._state)):
            node = worker.extra.get("job_node", 0)
            self._state.meter.note_memory(job.job_id, node, worker.name, msg["bytes"])
            self._state.meter.note_task(job.array.pool, 0, msg["threads"])

    def look(self) -> tuple[set[str], set[Needs]]:
        """The pools that have run a task since the last look, and the needs of those that came."""
        for worker in self._scheduler.workers.values():
            if worker.processing and (pool := worker.extra.get("pool")):
                self._used.add(pool)
                at_a_time = min(worker.nthreads, len(worker.processing))
                self._state.meter.note_task(pool, 0, at_a_time)
                for task in worker.executing.keys() & worker.processing:
                    self._state.meter.tasks[task.key] = pool, worker.executing[task]
        found, self._used, self._needs = (self._used, self._needs), set(), set()
        return found


def needs_of(task: TaskState) -> Needs:
    return tuple(task.resource_restrictions.items()) if task.resource_restrictions else ()
