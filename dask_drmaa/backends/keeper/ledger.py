"""All that a keeper needs to clean up after its driver."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..requests import ClusterTag

#: How long the jobs of an unanswered submission are looked for, as listings may be that old.
LATE_ARRIVAL_SECONDS = 30


@dataclass
class Ledger:
    """A keeper's first message. The keeper then keeps its own copy up to date."""

    backend: str
    dialect: str | None
    tag: ClusterTag
    #: Other files that hold keys, with their contents. One that holds anything else is not ours.
    key_files: dict[Path, bytes] = field(default_factory=dict)
    live: set[str] = field(default_factory=set)
    #: Whether a submission has lately gone unanswered, so that its jobs may yet appear.
    expects_jobs: bool = False
    #: Whether the jobs and files are another process's, and must outlive this keeper's driver.
    only_looks: bool = False

    @property
    def has_jobs(self) -> bool:
        return bool(self.live or self.expects_jobs)

    def remove_files(self) -> None:
        shutil.rmtree(self.tag.private_directory, ignore_errors=True)
        for path, content in self.key_files.items():
            with suppress(OSError):
                if path.read_bytes() == content:
                    path.unlink()
