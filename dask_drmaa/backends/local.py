"""This machine in the role of a batch system. A job is a process group, and its id is the pid."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Collection, Iterator, Sequence

from ..errors import SubmissionError
from .dialect import Dialect
from .jobs import PollResult, Report, State
from .launchers import Launcher
from .options import Option
from .requests import ClusterTag, Site, Submission
from .session import Session
from .system import BatchSystem

_GRACE_SECONDS = 2


class Here(Launcher):
    """Runs every node of a job on this machine."""

    hosts = 'yes "$HOSTNAME" 2>/dev/null | head -n "$drmaa_nodes"'

    def command(self, wrapper: str = "") -> str:
        return '"${drmaa_command[@]}"'


class Local(Dialect):
    """Ignores all native options, since they are meant for a batch system."""

    job_id = plain_job_id = "$$"
    opens_logs = False
    cancel_command = "kill"
    launcher = Here()
    granted_memory = "0"

    def parse(self, line: str) -> Iterator[Option]:
        return iter(())


class LocalSession(Session):
    """Runs each job at once, as a child of the keeper."""

    dialect_class = Local
    site = Site("local", "local", "local processes")
    #: The signals that ask a job to exit, sent in turn before it is killed.
    stop_signals: tuple[int, ...] = (signal.SIGTERM,)

    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def submit(self, submission: Submission) -> list[str]:
        job_ids = []
        try:
            for _ in range(submission.count):
                process = subprocess.Popen(
                    [submission.template["remoteCommand"], *submission.template["args"]],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                self._processes[str(process.pid)] = process
                job_ids.append(str(process.pid))
        except OSError as error:
            if not job_ids:
                refusal = SubmissionError(f"Could not start a process: {error}")
                refusal.retryable = True
                raise refusal from None
        return job_ids

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        return PollResult({job_id: self._report(job_id) for job_id in job_ids}, {})

    def _report(self, job_id: str) -> Report:
        if self._is_alive(job_id):
            return Report(State.RUNNING, socket.gethostname())
        if (process := self._processes.pop(job_id, None)) is None:
            return Report(State.ENDED)
        _signal_group(job_id, signal.SIGKILL)  # end leftover processes, as a batch system would
        status = process.returncode
        return Report(State.ENDED, socket.gethostname(), status if status >= 0 else 128 - status)

    def _is_alive(self, job_id: str) -> bool:
        if process := self._processes.get(job_id):
            return process.poll() is None
        try:  # an earlier keeper started it
            return os.getsid(int(job_id)) == int(job_id)
        except OSError:
            return False

    def terminate(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> None:
        ours = [job_id for job_id in job_ids if job_id in self._processes or self._is_alive(job_id)]
        for number in self.stop_signals:
            for job_id in ours:
                _signal_group(job_id, number)
            deadline = time.monotonic() + _GRACE_SECONDS
            while any(map(self._is_alive, ours)) and time.monotonic() < deadline:
                time.sleep(0.02)
        for job_id in ours:
            _signal_group(job_id, signal.SIGKILL)


class AllocationSession(LocalSession):
    """Runs each job as a launcher, which starts the workers on a node of the allocation."""

    site = Site("allocation", "local", "an allocation")
    # srun passes SIGUSR2 on, so that the node can clean up. At SIGTERM it kills the step.
    stop_signals = (signal.SIGUSR2, signal.SIGTERM)


def _signal_group(job_id: str, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(int(job_id), number)


SYSTEM = BatchSystem("local", "this machine", Local, LocalSession)
ALLOCATION = BatchSystem(
    "allocation", "an allocation", Local, AllocationSession, runs_in_allocation=True
)
