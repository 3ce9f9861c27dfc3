"""A nanny that says why its worker died, and leaves none of that worker's processes."""

import asyncio
import sys
from typing import Any

import dask.config
from distributed import Nanny, Status

from .. import causes
from . import processes, reports, signals

#: Of a first worker, which a task that was waiting may kill before it has answered its nanny.
_TRIES = 5
_WATCHING = (Status.init, Status.starting, Status.running)


class JobNanny(Nanny):
    def __init__(self, address: str, **keywords: Any) -> None:
        super().__init__(address, **keywords)
        self.env[processes.MARK] = processes.new_mark()
        self._killing = False
        #: Of the last worker that died, as a shell gives it.
        self.exit_status = 0
        # Dask tries once to register, for as long as any other connection may take.
        self.rpc.timeout = self.death_timeout

    async def instantiate(self) -> Status:
        for _ in range(_TRIES):
            status = await super().instantiate()
            if status != Status.stopped or self.status != Status.init:
                break
        return status

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        """The worker is closing. Left alone, its process would linger for two seconds."""
        super().close_gracefully(reason)
        self.loop.add_callback(self.close, reason=reason)

    async def kill(self, *arguments: Any, **keywords: Any) -> None:
        self._killing = True
        try:
            await super().kill(*arguments, **keywords)
        finally:
            self._killing = False

    def _on_worker_exit_sync(self, exitcode: int) -> None:
        processes.end_marked(mark := self.env[processes.MARK])
        self.env[processes.MARK] = processes.new_mark()
        if self.status in _WATCHING and not self._is_on_purpose(exitcode):
            status = exitcode if exitcode >= 0 else 128 - exitcode
            self.exit_status = status or 1
            cause = causes.exited(status, self.memory_manager.memory_limit or 0)
            print(f"Worker {self.name} has ended with status {status}", file=sys.stderr)
            self.log_event(reports.DIED, {"mark": mark, "cause": cause})
        super()._on_worker_exit_sync(exitcode)  # type: ignore[no-untyped-call]

    async def _on_worker_exit(self, exitcode: int) -> None:
        """Dask restarts no worker that dies while its nanny is still finishing its own start."""
        while self.status == Status.init:
            await asyncio.sleep(0.05)
        if not self.is_alive():  # or it has been tried again already
            await super()._on_worker_exit(exitcode)

    def _is_on_purpose(self, exitcode: int) -> bool:
        configured = dask.config.get("distributed.worker.lifetime.duration")
        has_lived = exitcode == 0 and (self.worker_kwargs.get("lifetime") or configured)
        return bool(self._killing or has_lived or signals.received())
