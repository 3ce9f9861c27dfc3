"""End the processes that tasks have started, whether or not the batch system tracks them.

A job's first Python process is its reaper. Linux makes it the parent of every orphaned process
below it, so no process escapes by starting a session of its own. Each worker also has a token, a
random number that all its subprocesses inherit. The token tells which worker an orphan came from.
"""

import contextlib
import ctypes
import os
import re
import resource
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import psutil

from .signals import SIGNALS

#: The environment variable that holds a worker's token.
TOKEN = "DRMAA_WORKER_TOKEN"
#: Subprocesses inherit the token as this resource limit, which Linux has long ignored. A variable
#: would not do, since a task may clear the environment.
_RLIMIT_LOCKS = 10
_PR_SET_CHILD_SUBREAPER = 36
#: The most searches for new processes. One that we are not allowed to stop could fork for ever.
_MOST_SEARCHES = 20
#: How long resource trackers get to free shared memory before they are killed too.
_TRACKER_SECONDS = 1
#: These programs start processes that are not their descendants. They end those at SIGTERM.
_LAUNCHERS = re.compile(r"srun|qrsh|pbsdsh|blaunch|mpi(run|exec).*|[op]rterun")
_LAUNCHER_SECONDS = 3
#: Linux rounds the start time of a process down to a multiple of this.
_TICK_SECONDS = 0.01


def start_reaper() -> None:
    """Fork, and return only in the child. The parent stays behind as the reaper.

    The reaper passes signals on to the child. When the child has ended, the reaper kills all
    processes that are left, and exits with the child's status. This works only on Linux, and
    elsewhere it does nothing.
    """
    if sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if not (child := os.fork()):
        return
    with contextlib.suppress(PermissionError):  # a wrapper has made us the leader of a session
        os.setpgid(0, 0)  # Grid Engine kills the job's process group, and nothing else
    main = psutil.Process(child)
    for number in SIGNALS:
        signal.signal(number, lambda number, _: _send([main], number))
    while (ended := os.wait())[0] != child:
        pass
    end_descendants()
    psutil.wait_procs(_descendants(), _TRACKER_SECONDS)
    _kill_all(_descendants)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def end_descendants() -> None:
    """Kill all processes below this one, except resource trackers."""
    _kill_all(lambda: _without_trackers(_descendants()))


def host_name() -> str:
    """Return the batch system's name for the node on which this job's process runs."""
    return os.environ.get("DRMAA_HOST") or socket.gethostname()


def new_token() -> str:
    """Return a random token that fits in a resource limit."""
    return str(2**60 + secrets.randbits(60))


def pass_on_token(token: str) -> None:
    """Give this process a token, which its subprocesses will inherit."""
    os.environ[TOKEN] = token
    # If the limit cannot be set, this worker's orphans live until the job ends.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(_RLIMIT_LOCKS, (int(token), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def end_subprocesses(token: str) -> None:
    """Kill all other processes that have this token, except resource trackers."""

    def having_token() -> Iterable[psutil.Process]:
        others = (process for process in psutil.process_iter() if process.pid != os.getpid())
        return _without_trackers(process for process in others if _token_of(process) == token)

    _kill_all(having_token)


def started_by_thread(native_id: int, since: float) -> list[psutil.Process]:
    """Return the processes that a thread has started since that time, and their descendants."""
    found = []
    with contextlib.suppress(OSError):  # only Linux tells
        for pid in Path(f"/proc/self/task/{native_id}/children").read_text().split():
            with contextlib.suppress(psutil.Error):
                if _start_time(child := psutil.Process(int(pid))) >= since:
                    found += [child, *child.children(recursive=True)]
    return _without_trackers(found)


def end_with_descendants(processes: Collection[psutil.Process]) -> None:
    def with_descendants() -> Iterator[psutil.Process]:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                yield from [process, *process.children(recursive=True)]

    _kill_all(lambda: _without_trackers(with_descendants()))


def has_unclaimed(since: float, native_ids: Iterable[int]) -> bool:
    """Return whether this worker has a process from since that time, other than these threads'."""
    claimed = {it for native_id in native_ids for it in started_by_thread(native_id, since)}
    ours = [it for it in psutil.process_iter() if _token_of(it) == os.environ[TOKEN]]
    for process in set(_without_trackers(ours)) - claimed:
        with contextlib.suppress(psutil.Error):
            if _start_time(process) >= since and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _start_time(process: psutil.Process) -> float:
    """Return when a process started, on the monotonic clock and rounded up."""
    since_boot = process.create_time() - psutil.boot_time() + _TICK_SECONDS
    return since_boot - time.clock_gettime(time.CLOCK_BOOTTIME) + time.monotonic()


def _kill_all(find: Callable[[], Iterable[psutil.Process]]) -> None:
    """Kill the processes that ``find`` returns, and any that they start meanwhile.

    All are stopped before any is killed, so that none can react to the death of another. Launchers
    such as srun then get a moment in which to end what they have started elsewhere.
    """
    stopped: set[psutil.Process] = set()
    for _ in range(_MOST_SEARCHES):
        if not (new := set(find()) - stopped):
            break
        _send(new, signal.SIGSTOP)
        stopped |= new
    launchers = set(filter(_is_live_launcher, stopped))
    _send(stopped - launchers, signal.SIGKILL)
    for number in (signal.SIGTERM, signal.SIGCONT):
        _send(launchers, number)
    deadline = time.monotonic() + _LAUNCHER_SECONDS
    # psutil.wait_procs would take the exit status away from the task that waits for it.
    while any(map(_is_live_launcher, launchers)) and time.monotonic() < deadline:
        time.sleep(0.01)
    _send(launchers, signal.SIGKILL)


def _is_live_launcher(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        is_launcher = _LAUNCHERS.fullmatch(process.name()) is not None
        return is_launcher and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _token_of(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error, AttributeError):  # rlimit() is not on every system
        return str(process.rlimit(_RLIMIT_LOCKS)[0])
    return None


def _without_trackers(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Leave out Python's and joblib's resource trackers.

    They must outlive the other processes, to free the shared memory that those leave behind.
    """
    others = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if ".resource_tracker import main" not in " ".join(process.cmdline()):
                others.append(process)
    return others
