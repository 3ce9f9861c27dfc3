"""Outlive the signals with which a batch system says that the job must go.

Such a signal may reach the job's shell, this process, or all processes. Whichever of the first two
gets it writes its name to a file, so that a wrapper between them need not pass it on.
"""

import asyncio
import contextlib
import os
import resource
import signal
import threading
from pathlib import Path
from typing import Any

from distributed import Status, Worker
from distributed.core import rpc
from distributed.worker_state_machine import ExecuteFailureEvent, RescheduleEvent

from . import reports
from .processes import SIGNALS

#: Time for the file to appear, after which a worker takes a signal to be meant for itself.
_FILE_SECONDS = 2
#: For the scheduler to answer, if the job has a worker and so something to lose.
_ANSWER_SECONDS = 30


def received() -> str:
    """The name of the job's last signal, if it has had one."""
    with contextlib.suppress(OSError):
        return Path(os.environ["DRMAA_SIGNAL_FILE"]).read_text().strip()
    return ""


def exit_status() -> int:
    return 128 + signal.Signals[name] if (name := received()) else 0


def record_signals() -> None:
    """In the job's main process."""

    def record(number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            Path(os.environ["DRMAA_SIGNAL_FILE"]).write_text(signal.Signals(number).name)

    for number in SIGNALS:
        signal.signal(number, record)


async def until_time_is_up(job_id: str, address: str, servers: list[Any]) -> None:
    """Tell the scheduler of each signal. It answers for how long the job may hand over."""
    loop, told, deadline = asyncio.get_running_loop(), "", float("inf")
    while loop.time() < deadline:
        await asyncio.sleep(0.1)
        if (name := received()) and name != told:
            told, seconds = name, 0
            working = any(server.status == Status.running for server in servers)
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                async with rpc(address, connection_args=servers[0].connection_args) as scheduler:
                    telling = scheduler.drmaa_signal(job_id=job_id, signal=name)
                    seconds = await asyncio.wait_for(telling, _ANSWER_SECONDS if working else 1)
            deadline = min(deadline, loop.time() + seconds)


def shield(worker: Worker) -> None:
    """In a worker's process."""
    signalled = threading.Event()

    def exit_unless_job_got_it(number: int, _: object) -> None:
        signalled.set()
        timer = threading.Timer(_FILE_SECONDS, lambda: received() or os._exit(128 + number))
        timer.daemon = True
        timer.start()

    for number in SIGNALS:
        if signal.getsignal(number) in (signal.SIG_IGN, signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, exit_unless_job_got_it)
    os.register_at_fork(after_in_child=_restore_defaults)

    async def execute(key: Any, *, stimulus_id: str, execute: Any = worker.execute) -> Any:
        """The signal also kills a task's subprocesses. It may then fail, or return too little."""
        event = await execute(key, stimulus_id=stimulus_id)
        has_run_programs = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        in_doubt = isinstance(event, ExecuteFailureEvent) or has_run_programs
        if in_doubt and (signalled.is_set() or received()):
            worker.log_event(reports.SIGNALLED, {"key": key})
            return RescheduleEvent(key=key, stimulus_id=stimulus_id)
        return event

    worker.execute = execute  # type: ignore[method-assign]


def _restore_defaults() -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
