"""Drain a job: take its workers out of the cluster without losing their tasks or results.

The workers first get no new tasks. They are retired when they have nothing left to run, and
``handover`` has got their results to safety.
"""

import asyncio
import math
from functools import partial
from time import monotonic

from distributed.scheduler import WorkerState

from ..backends.jobs import Reason, State
from ..dask_ext import retirement, shuffles
from ..dask_ext.nanny import end_worker
from ..dask_ext.scheduler import replica_lock, run_on
from ..state import walltime, workers
from ..state.cluster import ClusterState
from ..state.jobs import Job
from ..utils.output import counted
from . import backlog
from .handover import HandOver, Recipients
from .interruptions import Interruptions
from .liveness import workers_of
from .placement import Placement

#: How long an explicit stop waits for tasks and results that have nowhere to go.
PATIENCE_SECONDS = 30
#: How long other workers get to make room for results, by spilling to disk.
_ROOM_SECONDS = 5
#: A stop that is undone within this time, as by ``scale(0)`` and ``scale(1)``, brings no warning.
_UNDO_SECONDS = 3
#: How long an interrupted task waits for word that its old worker has exited.
_EXIT_SECONDS = 5
_STIMULUS = "drmaa-drain"


class Drain:
    """The drain of one job. It ends when the job has no workers left, or is wanted again."""

    def __init__(
        self,
        job: Job,
        state: ClusterState,
        recipients: Recipients,
        interruptions: Interruptions,
        rules: Placement,
    ) -> None:
        self._job, self._state, self._interruptions = job, state, interruptions
        self._recipients, self._hand_over = recipients, HandOver(recipients)
        self._scheduler, self._store = recipients.scheduler, recipients.store
        self._rules, self._began = rules, monotonic()
        self._tasks_counted = False

    @property
    def _workers(self) -> list[WorkerState]:
        return workers_of(self._job, self._scheduler)

    async def run(self) -> None:
        try:
            while self._job.reason and self._job.addresses:
                if self._waits_for_shuffle():
                    self._work_on()
                else:
                    await self._stop_work()
                    if self._job.reason and not (self._job.frozen and self._has_recipient()):
                        await self._step()
                await asyncio.sleep(self._pause())
        finally:
            self._hand_over.close()
        for worker in self._workers:  # the job is wanted again
            retirement.resume_assigning(self._scheduler, worker)

    def _pause(self) -> float:
        """Return the seconds until the next step. Steps come quickly at first, and in a hurry."""
        return 0.1 if self._may_be_killed() else min(1, 0.05 + (monotonic() - self._began) / 20)

    def _waits_for_shuffle(self) -> bool:
        """Return whether to let a shuffle finish first. It cannot while a worker drains."""
        in_shuffle = bool(shuffles.barriers_on(self._scheduler, self._job.addresses))
        return (
            in_shuffle and self._has_recipient() and not (self._out_of_time() or self._job.frozen)
        )

    def _work_on(self) -> None:
        """Let the workers take tasks for the sake of a shuffle, which may have begun only now."""
        for worker in self._workers:
            retirement.resume_assigning(self._scheduler, worker)
        if self._job.reason is not Reason.WALLTIME and self._has_waited_long():
            self._warn("stays until its shuffle ends", "If close() ends it first")

    async def _stop_work(self) -> None:
        """Give the workers no new tasks, and take back those that they have not started."""
        for worker in self._workers:
            retirement.stop_assigning(self._scheduler, worker)
        if not self._job.frozen and not self._must_interrupt():
            reschedule = partial(retirement.reschedule_unstarted, self._scheduler)
            await asyncio.gather(*map(reschedule, self._workers))

    async def _step(self) -> None:
        """Retire the workers if they are ready. Otherwise keep the job, warn, or give up."""
        busy = self._keeps_actors() or self._count_tasks() > 0
        if not self._tasks_counted and monotonic() >= walltime.evacuation_time(self._job):
            self._tasks_counted = True
            self._interruptions.interrupt_tasks(self._job)
        # Results are not moved early without need. Dask would drop the copies that no task uses.
        hands_over = not busy or self._may_be_killed() or not self._scheduler.running
        if hands_over:
            await self._hand_over.advance(self._workers)
        is_safe = not self._store.at_risk(self._workers)
        if is_safe and (not busy or self._must_interrupt()):
            await self._retire()
        elif self._may_stay():
            is_worth_waiting = self._is_handing_over() if not busy else self._tasks_can_move()
            if not is_worth_waiting or self._is_needed_again():
                self._take_back()
        elif is_safe or not hands_over or not self._is_handing_over():
            await self._warn_or_give_up(is_stuck=hands_over and not is_safe)

    async def _retire(self) -> None:
        """Remove the workers, if their results are still safe after a look at the store's files."""
        await self._store.check()
        await self._recipients.wait_for_turn(len(self._job.addresses))
        async with replica_lock(self._scheduler, retirement.STIMULUS):  # keeps out rebalance()
            if self._job.reason:
                # A late message may have set a worker running again, and its copies would count.
                for worker in self._workers:
                    retirement.stop_assigning(self._scheduler, worker)
                if not self._store.at_risk(self._workers):
                    workers.retiring(self._job)
                    await self._remove_workers()

    async def _remove_workers(self) -> None:
        """Remove the workers. Running tasks start again only once the workers have exited."""
        running = [task for worker in self._workers for task in worker.processing]
        nannies = [it.nanny for it in self._workers if it.nanny and it.processing]
        calls = (run_on(self._scheduler, nanny, end_worker, _EXIT_SECONDS) for nanny in nannies)
        self._rules.hold(running)
        exits = asyncio.gather(*calls, return_exceptions=True)  # no answer: the nanny has gone too
        exits.add_done_callback(lambda _: self._rules.release(running))
        await retirement.remove(self._scheduler, self._workers, retirement.STIMULUS)

    def _take_back(self) -> None:
        if self._job.reason and (found := self._state.find(self._job.job_id)):
            found[0].cancel_departure(self._job)

    async def _warn_or_give_up(self, is_stuck: bool) -> None:
        """Deal with a job that must go but is not ready. ``is_stuck`` if its results are why."""
        job, has_peer = self._job, bool(self._scheduler.running)
        is_expiring = job.reason is Reason.WALLTIME
        if not job.addresses:
            return
        if is_stuck and has_peer:
            situation = (
                "has results that neither the store nor another worker can take. Either they "
                "cannot be pickled or there is no room, so release them or add a job"
            )
            self._warn(situation, "If it ends first")
        elif not (is_expiring or has_peer or self._has_recipient()):
            if self._has_waited_long() or monotonic() > self._began + _UNDO_SECONDS:
                rescue = "you scale up" if is_stuck else "its tasks finish or you scale up"
                condition = f"Unless {rescue} within {PATIENCE_SECONDS} s of stopping it"
                self._warn("is stopping, and no worker can take over from it", condition)
            if self._has_waited_long():
                await retirement.remove(self._scheduler, self._workers, _STIMULUS)
        elif is_stuck and (self._may_be_killed() or (is_expiring and not self._worker_is_coming())):
            why = "is near its walltime" if is_expiring else f"must go ({job.detail})"
            self._warn(f"{why}, and no other worker is up", "Unless one starts")
        elif self._has_waited_long() and not (is_expiring or self._may_be_killed()):
            why = ", since other workers are paused or not yet up" if is_stuck else ""
            self._warn(f"is still draining{why}", "If close() ends it first")

    def _keeps_actors(self) -> bool:
        """Return whether the job stays for its actors, which cannot move, and warn of them.

        A job that the user has stopped by its id does not stay.
        """
        job, actors = self._job, len(backlog.actors(self._scheduler, self._job))
        if not (actors and job.departure) or self._may_stay():
            return bool(actors)
        text = f"Job {job.job_id} has {counted(actors, 'actor')}, which cannot move to another job"
        stays = job.reason is not Reason.STOPPED or (
            job.departure.surplus and self._has_recipient()
        )
        if job.reason is not Reason.WALLTIME:  # the monitor has warned of that
            shrinks = stays and job.reason is Reason.STOPPED
            next_step = "It stays until they are released." if shrinks else "They end with it."
            self._state.events.warn(f"{text}. {next_step}")
        return stays

    # The job's situation

    def _is_handing_over(self) -> bool:
        """Return whether the job's results are getting to safety."""
        hand_over = self._hand_over
        if hand_over.is_saving or not self._scheduler.running:
            return hand_over.is_saving
        patience = PATIENCE_SECONDS if hand_over.is_moving else _ROOM_SECONDS
        return monotonic() < hand_over.progress_at + patience

    def _tasks_can_move(self) -> bool:
        """Return whether the job is busy with tasks, and other workers can take the later ones."""
        return bool(self._count_tasks() and self._scheduler.running)

    def _has_recipient(self) -> bool:
        """Return whether another job stays or is coming, which could take over the work."""
        staying = any(job.reason is None for job in self._state.jobs())
        return staying or any(
            job_set.missing() and not job_set.retries.paused_by for job_set in self._state.sets
        )

    def _worker_is_coming(self) -> bool:
        """Return whether another job has started. A new worker takes a moment to be of use."""
        return any(job.state in (State.STARTING, State.RUNNING) for job in self._state.jobs())

    def _may_stay(self) -> bool:
        """Return whether the job may stay if its work cannot move, since no user has stopped it."""
        departure = self._job.departure
        return bool(departure and (departure.optional or departure.idle))

    def _is_needed_again(self) -> bool:
        """Return whether the job leaves because its pool was idle, and the pool has tasks again."""
        departure, found = self._job.departure, self._state.find(self._job.job_id)
        return bool(departure and departure.idle and found and found[0].cap == math.inf)

    def _may_be_killed(self) -> bool:
        return walltime.may_be_killed(self._job, monotonic())

    def _out_of_time(self) -> bool:
        """Return whether the running tasks have had their time to finish."""
        return monotonic() >= walltime.task_deadline(self._job)

    def _must_interrupt(self) -> bool:
        """Return whether to end the running tasks.

        Those of a preempted or cancelled job run on while no other worker could start them again.
        """
        is_expiring = monotonic() >= walltime.evacuation_time(self._job)
        return is_expiring or (self._out_of_time() and bool(self._scheduler.running))

    def _has_waited_long(self) -> bool:
        return monotonic() > self._began + PATIENCE_SECONDS

    def _count_tasks(self) -> int:
        return sum(len(worker.processing) for worker in self._workers)

    def _warn(self, situation: str, condition: str) -> None:
        """Warn of the job's ``situation``, and of what is lost under the ``condition``."""
        results, tasks = len(self._store.at_risk(self._workers)), self._count_tasks()
        counts = {"result": results, "running task": tasks}
        loss = " and ".join(counted(n, noun) for noun, n in counts.items() if n) or "nothing"
        self._state.events.warn(
            f"Job {self._job.job_id} {situation}. {condition}, {loss} will be lost.",
            topic=(self._job.job_id, situation),
        )
