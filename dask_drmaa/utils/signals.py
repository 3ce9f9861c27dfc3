"""Survive the signals with which a batch system preempts or cancels a job.

Such a signal may reach the job's shell, its main process, or all of its processes. The shell and
the main process write its name to a file, so a wrapper between them need not pass it on.
"""

import contextlib
import os
import signal
import threading
from pathlib import Path

#: The signals with which batch systems announce that they will end a job.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
#: The environment variable with the file's path. It is not set under the user's own job script.
FILE = "DRMAA_SIGNAL_FILE"
#: If no signal is in the file this long after a worker got one, it was meant for that worker alone.
_FILE_SECONDS = 2
_worker_signalled = threading.Event()


def received() -> str:
    """Return the name of the job's last signal, or an empty string."""
    with contextlib.suppress(KeyError, OSError):
        return Path(os.environ[FILE]).read_text().strip()
    return ""


def was_signalled() -> bool:
    """Return whether this worker or its job has had a signal."""
    return _worker_signalled.is_set() or bool(received())


def exit_status() -> int:
    """Return the status with which the job should exit: 128 + n after signal n."""
    return 128 + signal.Signals[name] if (name := received()) else 0


def record_in_main_process() -> None:
    """Write each signal's name to the file, instead of exiting."""

    def record(number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            Path(os.environ[FILE]).write_text(signal.Signals(number).name)

    for number in SIGNALS:
        signal.signal(number, record)


def survive_in_worker() -> None:
    """Ignore a signal that the whole job got, so that the worker can hand over its data."""

    def exit_unless_job_got_it(number: int, _: object) -> None:
        _worker_signalled.set()
        timer = threading.Timer(_FILE_SECONDS, lambda: received() or os._exit(128 + number))
        timer.daemon = True
        timer.start()

    for number in SIGNALS:
        if signal.getsignal(number) in (signal.SIG_IGN, signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, exit_unless_job_got_it)
    os.register_at_fork(after_in_child=_restore_defaults)


def _restore_defaults() -> None:
    """Let signals end a process that a task has forked, as they normally would."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
