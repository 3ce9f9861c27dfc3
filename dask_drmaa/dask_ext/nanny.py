"""A nanny that reports why its worker died, and ends the processes that the worker has left."""

import asyncio
import sys
from typing import Any

import dask.config
import distributed
import psutil
from distributed import Status

from .. import causes
from ..utils import crash_record, processes, signals
from .reports import DIED, OUT_OF_MEMORY

#: Starts of a first worker. A task that was waiting may kill it before it has answered its nanny.
_TRIES = 5
_EXIT_CHECKS = 100
_WATCHING = (Status.init, Status.starting, Status.running)


class JobNanny(distributed.Nanny):
    """The nanny of each worker in our own job script."""

    def __init__(self, address: str, **keywords: Any) -> None:
        super().__init__(address, **keywords)
        self.env[processes.TOKEN] = processes.new_token()
        self.crash_record = crash_record.CrashRecord()
        self.env[crash_record.PATH] = self.crash_record.path
        self._killing = self._is_out_of_memory = False
        #: The exit status of the last worker that died, as a shell gives it.
        self.exit_status = 0
        # Dask tries only once to register, and would give up after its usual timeout.
        self.rpc.timeout = self.death_timeout

    async def instantiate(self) -> Status:
        """Start the worker, and try again if the first one dies before it has answered."""
        for _ in range(_TRIES):
            status = await super().instantiate()
            if status != Status.stopped or self.status != Status.init:
                break
        return status

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        """Close as soon as the worker does. Its process would otherwise linger for two seconds."""
        super().close_gracefully(reason)
        self.loop.add_callback(self.close, reason=reason)

    async def kill(self, *arguments: Any, **keywords: Any) -> None:
        """Kill the worker, without reporting that as a death."""
        self._killing = True
        try:
            await super().kill(*arguments, **keywords)
        finally:
            self._killing = False

    def log_event(self, topic: str, msg: Any) -> None:
        """Send an event, and note one about memory for the report of the worker's death.

        Dask's event may arrive after that report, or have the address of the previous worker.
        """
        self._is_out_of_memory |= topic == OUT_OF_MEMORY
        super().log_event(topic, msg)  # type: ignore[no-untyped-call]

    def _on_worker_exit_sync(self, exitcode: int) -> None:
        """End the worker's subprocesses. Report what it ran, and any unintended death's cause."""
        processes.end_subprocesses(token := self.env[processes.TOKEN])
        self.env[processes.TOKEN] = processes.new_token()
        record, cause = self.crash_record.read(), None
        self.crash_record.clear()
        if self.status in _WATCHING and not self._is_intended(exitcode):
            status = exitcode if exitcode >= 0 else 128 - exitcode
            self.exit_status = status or 1
            cause = causes.from_exit_status(status, self.memory_manager.memory_limit or 0)
            stacks = record.stacks if record else ""
            print(f"{stacks}Worker {self.name} has ended with status {status}", file=sys.stderr)
        if self.status in _WATCHING:
            report = {"cause": cause and cause.to_event(), "record": record and tuple(record)}
            self.log_event(
                DIED, {"token": token, "out_of_memory": self._is_out_of_memory, **report}
            )
        self._is_out_of_memory = False
        super()._on_worker_exit_sync(exitcode)  # type: ignore[no-untyped-call]

    async def _on_worker_exit(self, exitcode: int) -> None:
        """Restart the worker. Dask would not, if it dies while this nanny is still starting."""
        while self.status == Status.init:
            await asyncio.sleep(0.05)
        if not self.is_alive():  # otherwise instantiate() has tried again already
            await super()._on_worker_exit(exitcode)

    def _is_intended(self, exitcode: int) -> bool:
        configured = dask.config.get("distributed.worker.lifetime.duration")
        lifetime_is_over = exitcode == 0 and (self.worker_kwargs.get("lifetime") or configured)
        return bool(self._killing or lifetime_is_over or signals.received())


def worker_is_stopped(dask_worker: distributed.Nanny) -> bool:
    """Return whether a signal such as SIGSTOP has stopped this nanny's worker."""
    return psutil.Process(dask_worker.pid).status() == psutil.STATUS_STOPPED


async def end_worker(dask_worker: distributed.Nanny) -> None:
    """Return once this nanny's worker, which is being retired, has exited or been killed."""
    for _ in range(_EXIT_CHECKS):
        if not dask_worker.is_alive():
            return
        await asyncio.sleep(0.02)
    await dask_worker.close(timeout=0.1)  # a task holds the GIL


def running_in_worker(dask_worker: JobNanny) -> list[int]:
    """Return the ids of the runs in this nanny's worker, which may be unable to answer itself."""
    record = dask_worker.crash_record.read()
    return record.running if record else []


def skip_forkserver_preload() -> None:
    """Tell nannies that the fork server runs already. They would import pandas to configure it."""
    distributed.utils._forkserver_preload_set = True
