"""Where a cluster's files are: logs that stay, and secrets that go when it closes."""

from __future__ import annotations

import os
import re
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .dialects import Dialect


class Folders:
    def __init__(self, log_directory: str, name: str | None) -> None:
        self.token = secrets.token_hex(4)
        slug = re.sub(r"[^A-Za-z0-9_.-]+", "-", name or "").strip("-.")[:40]
        #: In the names of the cluster's jobs and of its folder.
        self.label = f"{slug}-{self.token}" if slug else self.token
        self.logs = Path(log_directory, self.label).absolute()
        # The nodes must see the script. Logs are where they surely can, but libraries mangle all
        # but the plainest of paths.
        places = [self.logs / "private", Path.home() / ".cache/dask-drmaa" / self.label]
        plain = [place for place in places if re.fullmatch(Dialect.plain_path, str(place))]
        if not plain:
            raise ValueError(
                f"Bad log_directory={log_directory!r}: it or your home folder must have a path "
                "of only letters, digits and / . + _ -, to hold the job script."
            )
        self.private = plain[0]

    def create(self) -> None:
        try:
            self.logs.mkdir(parents=True)
            self.private.mkdir(0o700, parents=True)
        except OSError as error:
            raise ValueError(
                f"Bad log_directory: cannot create {error.filename} ({error.strerror}). Give a "
                "folder that you can write to and that the nodes can see."
            ) from None

    def store(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            if not (self.private / name).exists():
                write_owner_only(self.private / name, content, 0o700)


def write_owner_only(path: Path, content: bytes, mode: int = 0o600) -> None:
    """At no moment is the file incomplete, or open to others."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.chmod(file.name, mode)
    os.replace(file.name, path)
