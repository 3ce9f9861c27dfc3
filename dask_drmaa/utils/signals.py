"""Survive the signals with which a batch system preempts or cancels a job.

Such a signal may reach the job's shell, its main process, or all of its processes. The shell and
the main process write its name to a file, so a wrapper between them need not pass it on.
"""

import contextlib
import fcntl
import os
import resource
import signal
import threading
import time
from collections import deque
from pathlib import Path

#: The signals with which batch systems announce that they will end a job.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
#: The environment variable with the file's path. It is not set under the user's own job script.
FILE = "DRMAA_SIGNAL_FILE"
#: The job script waits for the lock on a file that has the same path, with this suffix.
LOCK_SUFFIX = ".lock"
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


def ignore() -> None:
    """Ignore the signals, in this process and in all that it forks, such as the fork server.

    The job script has done that already, but a wrapper around Python may have undone it.
    """
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def keep_job_waiting() -> None:
    """Keep the job script from ending before this process does, even if a wrapper has gone."""
    with contextlib.suppress(OSError):  # not every file system has locks
        fcntl.flock(
            os.open(os.environ[FILE] + LOCK_SUFFIX, os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX
        )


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


class ProgramWatch:
    """Tells whether a signal to the job may have ended a program that one of its tasks has run."""

    def __init__(self) -> None:
        #: The last two values of ``count_ended`` from before any signal. The worker may learn of a
        #: signal a moment after its subprocesses, so only the older one is sure to be earlier.
        self._counts = deque([self.count_ended()], maxlen=2)
        threading.Thread(target=self._watch, name="drmaa-programs", daemon=True).start()

    def _watch(self) -> None:
        while not was_signalled():
            self._counts.append(self.count_ended())
            time.sleep(0.5)

    @staticmethod
    def count_ended() -> int:
        """Return a number that grows whenever a subprocess has ended and been waited for."""
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt

    def may_be_hit(self, count_at_start: int) -> bool:
        """Return whether a subprocess is there now, or has ended during a task and only lately."""
        return self.count_ended() > max(count_at_start, self._counts[0]) or has_child()


def has_child() -> bool:
    """Return whether this process has a subprocess, without a search through all processes."""
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def _restore_defaults() -> None:
    """Let signals end a process that a task has forked, as they normally would."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
