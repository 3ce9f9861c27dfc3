"""End what tasks have started, whether or not the batch system tracks it.

A job's first Python process is its reaper. Linux makes it the parent of every orphan below it, so
no process escapes by starting a session of its own. Each worker also has a token that all its
subprocesses inherit, which tells whose orphan one is.
"""

import contextlib
import ctypes
import os
import resource
import secrets
import signal
import sys
from collections.abc import Callable, Iterable

import psutil

from .signals import SIGNALS

#: The variable in which a worker has its token.
TOKEN = "DRMAA_WORKER_TOKEN"
#: Linux has long ignored this limit, so it can hold the token. A task may clear the environment.
_RLIMIT_LOCKS = 10
_PR_SET_CHILD_SUBREAPER = 36
#: A process that may not be stopped could otherwise keep us looking for ever.
_LOOKS = 20
_TRACKER_SECONDS = 1


def start_reaper() -> None:
    """Fork, and return only in the child. The parent exits with its status, after all the rest."""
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
    _end(_descendants)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def end_descendants() -> None:
    _end(lambda: _without_trackers(_descendants()))


def new_token() -> str:
    return str(2**60 + secrets.randbits(60))


def pass_on_token(token: str) -> None:
    os.environ[TOKEN] = token
    with contextlib.suppress(ValueError, OSError):  # then its orphans last until the job ends
        resource.setrlimit(_RLIMIT_LOCKS, (int(token), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def end_subprocesses(token: str) -> None:
    def having_token() -> Iterable[psutil.Process]:
        others = (each for each in psutil.process_iter() if each.pid != os.getpid())
        return _without_trackers(each for each in others if _token_of(each) == token)

    _end(having_token)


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


def _token_of(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error, AttributeError):  # only Linux tells
        return str(process.rlimit(_RLIMIT_LOCKS)[0])
    return None


def _without_trackers(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Python's and joblib's resource trackers free shared memory when the rest have gone."""
    others = []
    for each in processes:
        with contextlib.suppress(psutil.Error):
            if ".resource_tracker import main" not in " ".join(each.cmdline()):
                others.append(each)
    return others
