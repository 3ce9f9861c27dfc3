"""End what tasks have started, whether or not the batch system tracks it.

A job's first Python process is its reaper. Linux makes it the parent of every orphan below it, so
no process escapes by starting a session of its own. Each worker also marks the environment of its
subprocesses, which tells whose orphan one is.
"""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable, Collection, Iterable

import psutil

#: With these, batch systems say that a job must go.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
MARK = "DRMAA_WORKER_MARK"
_PR_SET_CHILD_SUBREAPER = 36
#: A process that may not be stopped could otherwise keep us looking for ever.
_LOOKS = 20
_TRACKER_SECONDS = 1

_reaper: psutil.Process | None = None


def start_reaper() -> None:
    """Fork, and return only in the child. The parent exits with its status, after all the rest."""
    global _reaper
    if sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _reaper = psutil.Process()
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
    _end(_descendants)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def end_descendants() -> None:
    _end(lambda: _without_trackers(_descendants()))


def end_own_subprocesses() -> None:
    """In a worker. Its orphans are found by their mark, since a user's script has no reaper."""

    def subprocesses() -> list[psutil.Process]:
        others = (each for each in psutil.process_iter() if each.pid != os.getpid())
        return [*_descendants(), *(each for each in others if _mark(each) == os.environ[MARK])]

    _end(lambda: _without_trackers(subprocesses()))


def end_orphans(spared_marks: Collection[str]) -> None:
    """In the nannies' process, when one of the workers has died."""

    def orphans() -> list[psutil.Process]:
        found = []
        for each in _reaper.children() if _reaper else ():
            with contextlib.suppress(psutil.Error):
                if each.pid != os.getpid() and _mark(each) not in spared_marks:
                    found += [each, *each.children(recursive=True)]
        return found

    _end(lambda: _without_trackers(orphans()))


def _end(find: Callable[[], Iterable[psutil.Process]]) -> None:
    """All are stopped before any is killed, so that none reacts to the death of another."""
    stopped: set[psutil.Process] = set()
    for _ in range(_LOOKS):
        if not (new := set(find()) - stopped):
            break
        _send(new, signal.SIGSTOP)
        stopped |= new
    _send(stopped, signal.SIGKILL)


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for each in processes:
        with contextlib.suppress(psutil.Error):
            each.send_signal(number)


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _mark(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error):
        return process.environ().get(MARK)
    return None


def _without_trackers(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Python's and joblib's resource trackers free shared memory when the rest have gone."""
    others = []
    for each in processes:
        with contextlib.suppress(psutil.Error):
            if ".resource_tracker import main" not in " ".join(each.cmdline()):
                others.append(each)
    return others
