"""What is kept on disk of one detached cluster. A change to its fields needs a new ``FORMAT``."""

import contextlib
import json
import os
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from .. import __version__

FORMAT = 1
#: A service and its handles must agree in this. The number counts changes to what they exchange.
RELEASE = f"{__version__} (protocol 2)"
#: How often a service touches its record, and writes it again if it has been damaged.
BEAT_SECONDS = 2
SHUT_DOWN = "It was shut down."


@dataclass
class Record:
    name: str = ""
    token: str = ""
    release: str = RELEASE
    made_at: float = field(default_factory=time.time)
    #: Both as text: the keywords as they were given, and the settings that came of them.
    keywords: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    #: A client's TLS credentials.
    keys: dict[str, str | None] = field(default_factory=dict)
    log_folder: str = ""
    silence_logs: int = 0

    #: The service's process. Before that exists, its maker's, or none while its job waits.
    host: str = ""
    pid: int = 0
    process_began: float = 0.0
    #: The service's job, and what the batch system has last said of it.
    job_id: str = ""
    job_state: str = ""
    job_detail: str = ""
    start_timeout: float = 0.0
    login_shell: bool = False

    #: Blank until the scheduler is up.
    address: str = ""
    local_address: str = ""
    workers: int = 0
    jobs: int = 0

    #: All that it takes to find the cluster's jobs and secrets, and to remove them.
    backend: str = ""
    dialect: str = ""
    environ: dict[str, str] = field(default_factory=dict)
    #: The prefix and private directory of each tag. That of a scheduler's job is first.
    tags: list[list[str]] = field(default_factory=list)
    job_names: list[str] = field(default_factory=list)
    key_files: dict[str, str] = field(default_factory=dict)

    #: Why it has ended or is closing, and the class of the error if it has failed to start.
    ending: str = ""
    error: str = ""
    #: Whether its jobs are known to be gone, and whether a person has been told why.
    swept: bool = False
    told: bool = False

    @property
    def directory(self) -> Path:
        return root() / self.name / self.token

    @property
    def log(self) -> str:
        name = f"scheduler.{self.job_id}.err" if self.job_id else "scheduler.log"
        return os.path.join(self.log_folder, name)

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def nearest_address(self) -> str:
        return self.local_address if self.is_here else self.address

    @property
    def state(self) -> str:
        if self.ending:
            return "ended" if self.swept else "closing"
        if self.address:
            return "running"
        return self.job_state if self.job_state in ("queued", "held") else "starting"

    @property
    def place(self) -> str:
        if self.job_id:
            return f"job {self.job_id}" + (f" on {self.host}" if self.host else "")
        return f"process {self.pid} on {self.host}"

    def run_by(self, pid: int) -> None:
        self.host, self.pid = socket.gethostname(), pid
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process_began = psutil.Process(pid).create_time()

    def encoded(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()


def root() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else Path.home() / ".local/state", "dask-drmaa")
