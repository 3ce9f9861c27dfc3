"""Where a cluster's files are: logs that stay, and secrets and results that go when it closes."""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..backends import registry
from ..backends.dialect import Dialect
from ..backends.keeper import ledger
from ..backends.requests import DRMAA_INDEX, ClusterTag
from ..config.options import ClusterOptions
from ..state.jobs import PLACEHOLDER
from ..store import journal
from ..utils import atomic, permissions

#: The file in the private directory that says that the cluster is closing.
CLOSING = "closing"
#: The file in the private directory with the address of a scheduler that may move to another job.
ADDRESS = "scheduler-address"


class ClusterFiles:
    """A cluster's log directory, and the private directory with its job scripts and keys.

    A scheduler's job shares the workers' log directory, and has its own private directory and tag.
    A detached cluster's store is not in the private directory, since it outlives the scheduler.
    """

    def __init__(self, options: ClusterOptions, for_scheduler: bool = False) -> None:
        log_directory, token = options.log_directory, options.token
        own = "scheduler-" if for_scheduler else ""
        self.log_name = "scheduler" if for_scheduler else "worker"
        slug = re.sub(r"[^A-Za-z0-9_.-]+", "-", options.name or "").strip("-.")[:40]
        #: Stands in the names of the cluster's jobs and of its directory.
        self.label = "-".join(filter(None, [slug, options.first_token or token]))
        self.logs = Path(log_directory, self.label).absolute()
        # The nodes must see the script. They surely see the log directory, but libraries mangle
        # all but the plainest of paths.
        resumed = f"{token}-" if token not in self.label else ""
        places = [
            self.logs / f"{resumed}{own}private",
            permissions.cache_directory() / f"{resumed}{own}{self.label}",
        ]
        plain = [place for place in places if Dialect.takes_path(str(place))]
        if not plain:
            raise ValueError(
                f"Bad log_directory={log_directory!r}: it or your home directory must have a path "
                "of only letters, digits and / . + _ -, to hold the job script."
            )
        self.private = plain[0]
        self.tag = ClusterTag(f"dask-{own}{token}-", self.private)
        self._is_detached = bool(options.first_token)
        self.has_moving_scheduler = options.scheduler_job is not None and not for_scheduler
        #: The store's directory, and its usual place, which is a link if the store is elsewhere.
        home = self.logs / journal.DIRECTORY if self._is_detached else self.private
        self.results = self._store_link = home / ledger.STORE
        if options.store_directory and options.max_store and not for_scheduler:
            self.results = Path(options.store_directory, f"dask-store-{self.label}")
        self.share_with = options.share_with
        #: Why the logs could not be shared, if ``create`` has found a reason.
        self.sharing_warning = ""
        #: The mode of a job's logs. Under an ACL, the group's bits hold for those whom it names.
        self.log_mode = "640" if self.share_with else "600"
        self._stored: dict[str, bytes] = {}
        self._removed = False
        self._lock = threading.Lock()
        self._in_default_directory = log_directory == "dask-logs"
        self._scripts: dict[str, bytes] = {}

    def create(self) -> None:
        """Create the directories."""
        try:
            self._create_directories()
        except OSError as error:
            raise ValueError(
                f"Bad log_directory: cannot create {error.filename} ({error.strerror}). Give a "
                "directory that you can write to and that the nodes can see."
            ) from None
        try:
            if self.results != self._store_link:
                self.create_store()
        except OSError as error:
            raise ValueError(
                f"Bad store_directory: cannot create {error.filename} ({error.strerror}). Give a "
                "directory that you can write to and that the nodes can see."
            ) from None

    def _create_directories(self) -> None:
        """Create the log directory and the private one if they are missing."""
        if (created := permissions.make_private_directory(self.logs)) and self.share_with:
            self._share_logs(created[:-1])
        permissions.make_private_directory(self.private)

    def _share_logs(self, new_parents: list[Path]) -> None:
        """Let the users and groups of ``share_with`` reach and read the logs."""
        parent = self.logs.parent
        # An earlier cluster may have made this directory. One with other contents stays as it is.
        holds_only_logs = parent.stat().st_uid == os.geteuid() and all(
            re.fullmatch(r"(.*-)?[0-9a-f]{8}", name) for name in os.listdir(parent)
        )
        try:
            permissions.share(self.logs, self.share_with, is_new=True)
            for directory in new_parents or ([parent] if holds_only_logs else []):
                permissions.share(directory, self.share_with)
        except OSError as error:
            self.sharing_warning = (
                f"share_with= has shared the dashboards but not the logs ({error}). That takes the "
                "command setfacl, and a log_directory on a file system with POSIX ACLs."
            )
            return
        if closed := permissions.closed_parent(self.logs):
            self.sharing_warning = (
                f"Those in share_with= cannot reach the logs, because only the owner can enter "
                f"{closed}. Choose a log_directory outside it, or let them through with setfacl."
            )

    def create_store(self) -> None:
        """Create the store's directory, also if someone has deleted it."""
        link = self._store_link
        if self._removed or link.exists():
            return
        self.store({})
        link.parent.mkdir(0o700, exist_ok=True)
        permissions.make_private_directory(self.results)
        if not os.path.lexists(link):
            link.symlink_to(self.results)

    def read_script(self, path: str) -> bytes:
        """Return the user's script, or its last known content if the file has gone."""
        try:
            self._scripts[path] = Path(path).read_bytes()
        except OSError as error:
            if path not in self._scripts:
                raise ValueError(f"Bad script: cannot read {path} ({error.strerror}).") from None
        return self._scripts[path]

    def store(self, files: Mapping[str, bytes]) -> None:
        """Write files to the private directory, and restore any that someone has deleted."""
        with self._lock:
            if self._removed:
                return
            self._stored.update(files)
            self._create_directories()
            for name in self._stored.keys() - os.listdir(self.private):
                atomic.write(self.private / name, self._stored[name], mode=0o700)

    def withdraw_address(self) -> None:
        """Make any job that starts from now on wait for the next scheduler's address."""
        with self._lock, contextlib.suppress(OSError):
            self._stored.pop(ADDRESS, None)
            (self.private / ADDRESS).unlink()

    def mark_closing(self) -> None:
        """Make any job that starts from now on exit at once."""
        with contextlib.suppress(OSError):  # such a job is cancelled too
            (self.private / CLOSING).touch()

    def remove(self) -> None:
        """Delete the private directory, a store that ends with it, and an empty log directory."""
        with self._lock:
            self._removed = True
            shutil.rmtree(self.private, ignore_errors=True)
        if self.results != self._store_link and not self._is_detached:
            ledger.delete_store(self.results)
        with contextlib.suppress(OSError):  # a directory stays if it holds a log
            self.logs.rmdir()
            if self._in_default_directory:
                self.logs.parent.rmdir()


#: By file descriptor: the template attribute, and the end of the file's name.
_LOGS = {1: ("outputPath", "out"), 2: ("errorPath", "err")}


class JobLogs:
    """Decides where a job's logs go, and whether the batch system or the script opens them."""

    def __init__(self, dialect: Dialect, files: ClusterFiles) -> None:
        self._dialect, self._stem = dialect, files.logs / files.log_name
        #: By file descriptor: the default path of a job's log, and of each node's log.
        self.of_job = {fd: f"{self._stem}.{PLACEHOLDER}job.{end}" for fd, (_, end) in _LOGS.items()}
        self.of_node = {
            fd: f"{self._stem}.{PLACEHOLDER}job.node{PLACEHOLDER}node.{end}"
            for fd, (_, end) in _LOGS.items()
        }
        self._script_opens = not (dialect.log_id and dialect.takes_path(str(files.logs)))

    def attributes(self, is_array: bool = True) -> dict[str, str]:
        """Return the default log paths, as attributes of a DRMAA template."""
        dialect = self._dialect
        job_id = (dialect.log_id if is_array else dialect.plain_log_id) or "$DRMAA_JOB_ID"
        return {name: f":{self._stem}.{job_id}.{end}" for name, end in _LOGS.values()}

    def place(
        self, attributes: dict[str, Any], is_array: bool
    ) -> tuple[dict[int, str], dict[int, str]]:
        """Return the logs' paths, and those that the script must open. Adjust ``attributes``.

        The batch system opens logs where it can: only then does a log also catch what goes wrong
        before the script starts, and why the job was killed.
        """
        paths, redirects = {}, {}
        joined, usual = attributes.get("joinFiles"), self.attributes(is_array)
        if not is_array:
            plain = dict(zip(self.attributes().values(), usual.values(), strict=True))
            lacking = [dialect for dialect in _dialects() if not dialect.plain_jobs_have_index]
            index = _index_pattern(lacking)
            for name in usual:
                given = attributes[name]
                attributes[name] = plain.get(given) or re.sub(index, "1", given)
        for fd, (name, _) in _LOGS.items():
            given = attributes["outputPath" if joined else name]
            if given in usual.values():
                paths[fd] = self.of_job[1 if joined else fd]
                if self._script_opens:
                    redirects[fd] = paths[fd]
            else:
                paths[fd] = _expanded(given, attributes["workingDirectory"])
                if not self._dialect.opens_logs:
                    redirects[fd] = paths[fd] = re.sub(
                        f"{PLACEHOLDER}(array|index)", f"{PLACEHOLDER}job", paths[fd]
                    )
        for fd, (name, _) in _LOGS.items():
            path = "/dev/null" if fd in redirects else attributes[name]
            attributes[name] = path if re.match(r"[\w.-]*:", path) else f":{path}"
        return paths, redirects


def _dialects() -> list[type[Dialect]]:
    """Return all dialects, since a log path may have been written with any system in mind."""
    return [system.dialect for system in registry.loaded_systems()]


def _index_pattern(dialects: Iterable[type[Dialect]]) -> str:
    """Return a regular expression for the ways in which a log path can name a job's index."""
    placeholders = [text for dialect in dialects for text in dialect.index_placeholders]
    return "|".join(map(re.escape, [DRMAA_INDEX, *placeholders]))


def _expanded(drmaa_path: str, directory: str) -> str:
    """Turn a log path of the user's into an absolute one, with our own placeholders for ids."""
    path = re.sub(r"^[\w.-]*:", "", drmaa_path).replace("$drmaa_hd_ph$", f"{Path.home()}/")
    path = path.replace("$drmaa_wd_ph$", f"{directory}/")
    for dialect in _dialects():
        for placeholder in dialect.array_placeholders:
            path = path.replace(placeholder, f"{PLACEHOLDER}array")
    return os.path.join(directory, re.sub(_index_pattern(_dialects()), f"{PLACEHOLDER}index", path))
