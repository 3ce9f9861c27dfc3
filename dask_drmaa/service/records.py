"""What is kept on disk of each detached cluster. This imports no Dask, so that listing is quick.

A cluster has the folder ``<name>/<token>``. Its maker writes ``start.json`` there, and then its
service ``record.json``, so no file has two writers at a time. Only renames change who has a name,
since those are atomic over NFS too.
"""

import contextlib
import errno
import json
import os
import shutil
import socket
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from .. import __version__, checks
from ..errors import suggestion

FORMAT = 1
#: A service and its handles must agree in this. The number counts changes to what they exchange.
RELEASE = f"{__version__} (protocol 1)"
#: How often a service touches its record, and writes it again if it has been damaged.
BEAT_SECONDS = 2
_FILES = ("record.json", "start.json")


class NoRecordError(ValueError):
    """No cluster has that name."""


class DamagedRecordError(ValueError):
    """The name is taken, but what it stands for cannot be read."""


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
    #: The prefix and private folder of each tag. That of a scheduler's job is first.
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
    def folder(self) -> Path:
        return _root() / self.name / self.token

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


def _root() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else Path.home() / ".local/state", "dask-drmaa")


def checked(name: object) -> str:
    """A name is never a path."""
    return str(checks.one("name", "" if name is None else name, _name))


def _name(value: object) -> str:
    if len(name := checks.name(value)) > 100:
        raise ValueError("give at most 100 characters")
    return name


def names() -> list[str]:
    return sorted(folder.name for folder in _root().glob("[!.]*") if folder.is_dir())


# Reading


def read(name: str) -> Record:
    """The service mends a damaged record, so this gives it the time to."""
    try:
        return read_now(name)
    except (DamagedRecordError, OSError):  # NFS fails a read of a file that is being replaced
        time.sleep(1.5 * BEAT_SECONDS)
        return read_now(name)


def read_now(name: str) -> Record:
    folder = _root() / checked(name)
    for path in (path for file in _FILES for path in folder.glob(f"[!.]*/{file}")):
        with contextlib.suppress(FileNotFoundError):  # it has just been removed
            return _decoded(path)
    if any(folder.glob("*")):
        raise _damaged(folder.name, folder)
    others = [other for other in names() if other != name]
    hint = suggestion(name, others) if others else "None is running."
    raise NoRecordError(f"There is no detached cluster named {name!r}. {hint}")


def _decoded(path: Path) -> Record:
    name, token = path.parts[-3:-1]
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format")
        if version == FORMAT and _is_whole(record := Record(**fields), name, token):
            return record
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _damaged(name, path) from None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{path} has format {version}, which needs a newer dask_drmaa.")
    raise _damaged(name, path)


def _is_whole(record: Record, name: str, token: str) -> bool:
    usual = vars(Record())
    return (
        all(type(value) is type(usual[key]) for key, value in vars(record).items())
        and (record.name, record.token) == (name, token)
        # Cleaning up deletes these folders, and cancels whatever has these tags.
        and all(token in prefix and token in private for prefix, private in record.tags)
    )


def _damaged(name: str, path: Path) -> DamagedRecordError:
    return DamagedRecordError(
        f"The record of the cluster {name!r} is damaged ({path}). "
        f"To clear it, run: dask-drmaa stop {name}"
    )


def last_beat(record: Record) -> float:
    """When its record was last touched. Opening the file gets past the cache of an NFS client."""
    with contextlib.suppress(OSError), open(record.folder / _FILES[0]) as file:
        return os.fstat(file.fileno()).st_mtime
    return record.made_at


# Writing


def claim(record: Record) -> bool:
    """Take the name, unless it is taken."""
    _root().mkdir(parents=True, exist_ok=True)
    _root().chmod(0o700)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=_root()))
    try:
        (draft / record.token).mkdir(0o700)
        store(draft / record.token / _FILES[1], record.encoded())
        draft.rename(record.folder.parent)  # this replaces a folder only if that is empty
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
            raise
    # NFS may repeat a rename that has worked, and report the failure of the second try.
    return record.folder.exists()


def write(record: Record, as_maker: bool = False) -> None:
    store(record.folder / _FILES[as_maker], record.encoded())
    if record.swept:  # those files may hold keys
        for path in set(record.folder.glob("[!.]*")) - {record.folder / _FILES[0]}:
            path.unlink(missing_ok=True)


def refresh(record: Record) -> None:
    """For the service: show that it lives, and put right whatever has happened to its record."""
    path = record.folder / _FILES[0]
    if path.exists() and path.read_bytes() == record.encoded():
        os.utime(path)
    elif record.folder.exists() or (not record.ending and claim(record)):
        write(record)


def store(path: Path, content: bytes) -> None:
    """At no moment is the file incomplete, or open to others."""
    handle, draft = tempfile.mkstemp(prefix=".", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


def remove(record: Record) -> None:
    """This leaves alone a later cluster of that name."""
    _discard(record.folder)
    with contextlib.suppress(OSError):
        record.folder.parent.rmdir()


def clear(name: str) -> None:
    """Free the name, whatever has it."""
    _discard(_root() / checked(name))


def _discard(folder: Path) -> None:
    with (
        contextlib.suppress(FileNotFoundError),
        tempfile.TemporaryDirectory(prefix=".", dir=_root(), ignore_cleanup_errors=True) as bin,
    ):
        folder.rename(Path(bin, "record"))
