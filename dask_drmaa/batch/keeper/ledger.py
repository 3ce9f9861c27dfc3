"""All that a keeper needs to clean up after its driver."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..requests import Submission


@dataclass
class Ledger:
    """A keeper's first message. The keeper then keeps its own copy up to date."""

    backend: str
    dialect: str | None
    private_folder: Path
    #: Other files that hold keys, with their contents. One that holds anything else is not ours.
    key_files: dict[Path, bytes] = field(default_factory=dict)
    live: set[str] = field(default_factory=set)
    #: A submission that may or may not have reached the batch system.
    unconfirmed: Submission | None = None

    @property
    def has_jobs(self) -> bool:
        return bool(self.live or self.unconfirmed)

    def remove_files(self) -> None:
        shutil.rmtree(self.private_folder, ignore_errors=True)
        for path, content in self.key_files.items():
            with suppress(OSError):
                if path.read_bytes() == content:
                    path.unlink()
