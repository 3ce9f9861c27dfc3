"""Read and write the records of detached clusters. No Dask is imported, so that listing is quick.

A cluster has the directory ``<name>/<token>``. The process that launches it writes ``start.json``
there. Its service then writes ``record.json``, which takes precedence. A name is claimed and freed
only by renaming a directory, since that is atomic over NFS too.

A cluster that is resumed gets a new token, and so new tags. Nothing that still cleans up after its
last scheduler can then harm the new one.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
import tempfile
import time
from dataclasses import asdict, dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

import psutil

from .. import __version__, errors
from ..backends.jobs import State
from ..utils import atomic, checks, permissions

FORMAT = 1
#: A service and its handles must have the same release. Raise the protocol number whenever the
#: messages between them change.
RELEASE = f"{__version__} (protocol 5)"
#: How often a service touches its record, and rewrites it if it has been damaged.
HEARTBEAT_SECONDS = 2
SHUT_DOWN = "It was shut down."
#: The values of ``Record.error``, each with the class that a handle raises. Subclasses come first.
START_ERRORS: dict[str, type[Exception]] = {
    "LibraryLoadError": errors.LibraryLoadError,
    "LibraryNotFoundError": errors.LibraryNotFoundError,
    "SubmissionError": errors.SubmissionError,
    "UnreachableError": errors.UnreachableError,
    "BatchSystemError": errors.BatchSystemError,
    "FileExistsError": FileExistsError,
    "FileNotFoundError": FileNotFoundError,
    "PermissionError": PermissionError,
    "OSError": OSError,
    "ImportError": ImportError,
    "TypeError": TypeError,
    "ValueError": ValueError,
}
#: The file from which a service that is starting learns what to run.
PLAN_FILE = "plan.pickle"
_SERVICE_FILE, _LAUNCHER_FILE = _FILES = "record.json", "start.json"
#: The fields that have another name in the file.
_JSON_NAMES = {"log_directory": "log_folder", "cleaned_up": "swept", "reported": "told"}


class NoRecordError(ValueError):
    """No cluster has the name."""


class DamagedRecordError(ValueError):
    """A cluster has the name, but its record cannot be read."""


class Phase(Enum):
    """How far a detached cluster has come. The values are what ``dask-drmaa list`` shows."""

    QUEUED = "queued"
    HELD = "held"
    STARTING = "starting"
    RUNNING = "running"
    CLOSING = "closing"
    ENDED = "ended"


@dataclass
class Record:
    """What is kept on disk of one detached cluster. A new field needs a new ``FORMAT``."""

    name: str = ""
    token: str = ""
    release: str = RELEASE
    made_at: float = field(default_factory=time.time)
    #: The keywords as they were given, and the settings that resulted. All values are text.
    keywords: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    #: A client's TLS credentials.
    keys: dict[str, str | None] = field(default_factory=dict)
    log_directory: str = ""
    silence_logs: int = 0

    #: The service's process. Until that exists, this is the process that launches it. There is none
    #: while the service's job waits.
    host: str = ""
    pid: int = 0
    process_began: float = 0.0
    #: The service's job, and what the batch system last said of it. The state is a ``State``.
    job_id: str = ""
    job_state: str = ""
    job_detail: str = ""
    start_timeout: float = 0.0
    login_shell: bool = False

    #: The addresses are empty until the scheduler is up.
    address: str = ""
    local_address: str = ""
    workers: int = 0
    jobs: int = 0

    #: These let another process find and remove the cluster's jobs and credentials.
    backend: str = ""
    dialect: str = ""
    environ: dict[str, str] = field(default_factory=dict)
    #: The prefix and private directory of each tag. The tag of the scheduler's job comes first.
    tags: list[list[str]] = field(default_factory=list)
    job_names: list[str] = field(default_factory=list)
    key_files: dict[str, str] = field(default_factory=dict)

    #: Why the cluster has ended or is closing, in words for the user.
    ending: str = ""
    #: A key of ``START_ERRORS``, if the service has failed to start.
    error: str = ""
    #: Whether the cluster's jobs are known to be gone, and whether the user has seen ``ending``.
    cleaned_up: bool = False
    reported: bool = False

    @property
    def directory(self) -> Path:
        return root() / self.name / self.token

    @property
    def log(self) -> str:
        """Return the path of the service's log."""
        name = f"scheduler.{self.job_id}.err" if self.job_id else "scheduler.log"
        return os.path.join(self.log_directory, name)

    @property
    def is_on_this_host(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def nearest_address(self) -> str:
        """Return the address at which this host reaches the scheduler."""
        return self.local_address if self.is_on_this_host else self.address

    @property
    def phase(self) -> Phase:
        if self.ending:
            return Phase.ENDED if self.cleaned_up else Phase.CLOSING
        if self.address:
            return Phase.RUNNING
        if self.job_state == State.QUEUED:
            return Phase.QUEUED
        return Phase.HELD if self.job_state == State.HELD else Phase.STARTING

    @property
    def location(self) -> str:
        """Return where the service runs, such as "job 41 on node12"."""
        if self.job_id:
            return f"job {self.job_id}" + (f" on {self.host}" if self.host else "")
        return f"process {self.pid} on {self.host}"

    def set_process(self, pid: int) -> None:
        """Name a process on this host as the one that the cluster depends on."""
        self.host, self.pid = socket.gethostname(), pid
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process_began = psutil.Process(pid).create_time()

    def summary(self) -> dict[str, Any]:
        """Return what ``dask-drmaa list --json`` prints of this cluster."""
        detail = f" ({' '.join(self.job_detail.split())})" if self.job_detail else ""
        return {
            "name": self.name,
            "state": self.phase.value,
            "workers": self.workers,
            "jobs": self.jobs,
            "started": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.made_at)),
            "scheduler": self.location + detail,
            "host": self.host or None,
            "pid": self.pid or None,
            "job_id": self.job_id or None,
            "address": self.address or None,
            "log": self.log,
        }

    def encoded(self) -> bytes:
        """Return the content of the record's file."""
        fields = {_JSON_NAMES.get(name, name): value for name, value in asdict(self).items()}
        return json.dumps({"format": FORMAT, **fields}, indent=1).encode()


def root() -> Path:
    """Return the directory that holds all of the user's records."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else Path.home() / ".local/state", "dask-drmaa")


def checked(name: object) -> str:
    """Return a cluster's name, or raise if it is invalid. A valid name is never a path."""
    return str(checks.apply_one("name", "" if name is None else name, _check_name))


def _check_name(value: object) -> str:
    if len(name := checks.name(value)) > 100:
        raise ValueError("give at most 100 characters")
    return name


def link_to_logs(token: str) -> Path:
    """Return the link by which a cluster's files are found if its record is damaged."""
    return permissions.cache_directory() / f"logs-{token}"


def names() -> list[str]:
    """Return the names that are taken, including those of clusters that have ended."""
    return sorted(directory.name for directory in root().glob("[!.]*") if directory.is_dir())


# Reading


def read(name: str) -> Record:
    """Return a cluster's record. If it is damaged, first give the service time to rewrite it."""
    try:
        return read_now(name)
    except (DamagedRecordError, OSError):  # NFS fails a read of a file that is being replaced
        time.sleep(1.5 * HEARTBEAT_SECONDS)
        return read_now(name)


def read_now(name: str) -> Record:
    """Return a cluster's record, with no second try."""
    directory = root() / checked(name)
    # A resumed cluster has two directories for a moment. The wildcard makes NFS list each anew.
    found: dict[Path, Record] = {}
    for path in sorted(directory.glob("[!.]*/*.json")):  # the service's file comes first
        with contextlib.suppress(FileNotFoundError):  # the file has just been removed
            if path.name in _FILES and path.parent not in found:
                found[path.parent] = _load(path)
    if found:
        return max(found.values(), key=lambda record: record.made_at)
    if any(directory.glob("*")):
        raise _damaged(directory.name, directory)
    raise NoRecordError(f"There is no detached cluster named {name!r}. {_hint(name)}")


def _hint(name: str) -> str:
    """Suggest the nearest other name, or list all, and say which of those are not running."""
    if not (others := [other for other in names() if other != name]):
        return "No cluster is running or saved."
    ended = []
    for other in others:
        for record in filter(None, intact_copies(other).values()):
            has_died = record.is_on_this_host and record.pid and not psutil.pid_exists(record.pid)
            ended += [other] if record.ending or has_died else []
    hint = errors.suggestion(name, others)
    ended = [other for other in ended if re.search(rf"[ ']{re.escape(other)}[',.]", hint)]
    return f"{hint} Not running: {', '.join(ended)}." if ended else hint


def reread(record: Record) -> Record:
    """Return the latest record of the same cluster. A removed record counts as a shutdown."""
    with contextlib.suppress(NoRecordError):
        latest = read(record.name)
        if latest.token == record.token or latest.log_directory == record.log_directory:
            if latest.job_id != record.job_id:
                return latest
            return replace(latest, job_state=record.job_state, job_detail=record.job_detail)
    return replace(record, ending=SHUT_DOWN, cleaned_up=True)


def intact_copies(name: str) -> dict[str, Record | None]:
    """Return for each token under a name its record, or None if both of its files are damaged."""
    found: dict[str, Record | None] = {}
    for directory in (root() / checked(name)).glob(8 * "[0-9a-f]"):
        found[directory.name] = None
        for file in reversed(_FILES):
            with contextlib.suppress(OSError, ValueError):
                found[directory.name] = _load(directory / file)
    return found


def deleted(name: str) -> dict[str, None]:
    """Return the token of the last cluster with this name whose record someone has deleted."""
    links = sorted(link_to_logs("").parent.glob("logs-*"), key=lambda link: link.lstat().st_mtime)
    tokens = [it.name[-8:] for it in links if it.readlink().name[:-9] == name[:40].strip("-.")]
    return dict.fromkeys(tokens[-1:])


def _load(path: Path) -> Record:
    name, token = path.parts[-3:-1]
    attributes = {stored: attribute for attribute, stored in _JSON_NAMES.items()}
    try:
        content = json.loads(path.read_bytes())
        fields = {attributes.get(key, key): value for key, value in content.items()}
        version = fields.pop("format")
        if version == FORMAT and _is_intact(record := Record(**fields), name, token):
            return record
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _damaged(name, path) from None
    if isinstance(version, int) and version > FORMAT:
        raise errors.newer_format(path, version)
    raise _damaged(name, path)


def _is_intact(record: Record, name: str, token: str) -> bool:
    """Return whether each field has its type, and the record belongs to this name and token."""
    defaults = vars(Record())
    return (
        all(type(value) is type(defaults[key]) for key, value in vars(record).items())
        and (record.name, record.token) == (name, token)
        # Cleaning up deletes these directories, and cancels whatever has these tags.
        and all(token in prefix and token in private for prefix, private in record.tags)
    )


def _damaged(name: str, path: Path) -> DamagedRecordError:
    return DamagedRecordError(
        f"The record of the cluster {name!r} is damaged ({path}). "
        f"To go on with any saved work, run: dask-drmaa resume {name}. "
        f"To clear it, run: dask-drmaa stop {name}"
    )


def last_heartbeat(record: Record) -> float:
    """Return when the service last touched its record."""
    # Opening the file gets past the attribute cache of an NFS client.
    with contextlib.suppress(OSError), open(record.directory / _SERVICE_FILE) as file:
        return os.fstat(file.fileno()).st_mtime
    return record.made_at


# Writing


def claim(record: Record) -> bool:
    """Take the record's name, and return False if another cluster has it."""
    permissions.make_private_directory(root())
    root().chmod(0o700)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=root()))
    try:
        (draft / record.token).mkdir(0o700)
        atomic.write(draft / record.token / _LAUNCHER_FILE, record.encoded(), durable=True)
        draft.rename(record.directory.parent)  # this replaces a directory only if it is empty
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
            raise
    # NFS may repeat a rename that has worked, and report the failure of the second try.
    return record.directory.exists()


def next_token(ended: Record) -> str:
    """Return the token for resuming a cluster. All who try get the same, so only one can win."""
    return hashlib.sha256(ended.token.encode()).hexdigest()[:8]


def claim_after(ended: Record, record: Record) -> bool:
    """Replace a record by one with its ``next_token``. Return False if someone else has."""
    record.made_at = max(record.made_at, ended.made_at + 1)  # the hosts' clocks may differ
    with tempfile.TemporaryDirectory(prefix=".", dir=root(), ignore_cleanup_errors=True) as parent:
        (draft := Path(parent, record.token)).mkdir(0o700)
        atomic.write(draft / _LAUNCHER_FILE, record.encoded(), durable=True)
        try:
            draft.rename(record.directory)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                raise
        if draft.exists():  # NFS may report the failure of a repeated rename that has worked
            return False
    if not ended.directory.exists():  # it has been resumed, and resumed again or stopped, since
        remove(record)
        return False
    _delete(ended.directory)
    return True


def write(record: Record, as_launcher: bool = False) -> None:
    """Save a record. After the clean-up, delete the other files, which may hold keys."""
    file = _LAUNCHER_FILE if as_launcher else _SERVICE_FILE
    atomic.write(record.directory / file, record.encoded(), durable=True)
    if record.cleaned_up:
        for path in set(record.directory.glob("[!.]*")) - {record.directory / _SERVICE_FILE}:
            path.unlink(missing_ok=True)


def refresh(record: Record) -> bool:
    """Touch a live service's record, or rewrite it if it is outdated, damaged or deleted.

    Returns False if the record has gone, and its name is no longer the service's.
    """
    path = record.directory / _SERVICE_FILE
    if path.exists() and path.read_bytes() == record.encoded():
        os.utime(path)
    elif record.directory.exists() or (not record.ending and claim(record)):
        write(record)
        if record.address and not record.cleaned_up:  # a second copy, in case of damage
            write(record, as_launcher=True)
    else:
        return False
    return True


def remove(record: Record) -> None:
    """Delete a record and free its name, unless a later cluster has taken the name."""
    _delete(record.directory)
    with contextlib.suppress(OSError):
        record.directory.parent.rmdir()


def clear(name: str) -> None:
    """Free a name, whichever cluster has it."""
    _delete(root() / checked(name))


def _delete(directory: Path) -> None:
    """Delete the directory of a name or a token, so that no reader sees it half empty."""
    for path in [directory, *directory.glob("*")]:
        with contextlib.suppress(OSError):
            link_to_logs(path.name).unlink()
    # A new directory for the trash could not be made on a full disk.
    with contextlib.suppress(FileNotFoundError):
        trash = directory.rename(root() / f".{secrets.token_hex(8)}")
        shutil.rmtree(trash, ignore_errors=True)
