"""The record from which a keeper cleans up after its driver."""

import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..requests import ClusterTag

#: How long to look for the jobs of an unanswered submission, since a poll may show old data.
LATE_ARRIVAL_SECONDS = 30
#: The store's name in the private directory. It is a link if the user has chosen another place.
STORE = "store"
_DELETE_SECONDS = 5


@dataclass
class Ledger:
    """A cluster's backend, jobs and secret files.

    The driver sends this to each new keeper, which then keeps its own copy up to date.
    """

    backend: str
    dialect: str | None
    tag: ClusterTag
    #: Key files outside the private directory, with their contents. A file that has changed stays.
    key_files: dict[Path, bytes] = field(default_factory=dict)
    #: The ids of the jobs that must be cancelled if the driver goes.
    live: set[str] = field(default_factory=set)
    #: Whether a submission has lately gone unanswered, so that its jobs may yet appear.
    expects_jobs: bool = False
    #: Whether the jobs and files are another process's, and must outlive this keeper's driver.
    only_looks: bool = False
    #: Whether the first session could list the queue. Later ones must be able to as well.
    is_searchable: bool = False
    #: The user's own cancel command, if there is one.
    cancel_command: tuple[str, ...] = ()

    @property
    def has_jobs(self) -> bool:
        return bool(self.live or self.expects_jobs)

    def remove_files(self) -> None:
        """Delete the private directory, the store and the key files."""
        with suppress(OSError):
            delete_store((self.tag.private_directory / STORE).readlink())
        shutil.rmtree(self.tag.private_directory, ignore_errors=True)
        for path, content in self.key_files.items():
            with suppress(OSError):
                if path.read_bytes() == content:
                    path.unlink()


def delete_store(directory: Path) -> None:
    """Delete a store in a process of its own, which goes on alone if the file system is slow."""
    nowhere = subprocess.DEVNULL
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["/bin/rm", "-rf", "--", str(directory)]
        subprocess.Popen(
            command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True
        ).wait(_DELETE_SECONDS)
