"""Where a cluster's files are: logs that stay, and secrets that go when it closes."""

import contextlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from ..batch.dialects import Dialect
from ..batch.requests import ClusterTag
from ..spec.options import ClusterOptions


class ClusterFiles:
    def __init__(self, options: ClusterOptions, for_scheduler: bool = False) -> None:
        """A scheduler's job shares the workers' log folder, and has its own secrets and tag."""
        log_directory, token = options.log_directory, options.token
        own = "scheduler-" if for_scheduler else ""
        self.log_name = "scheduler" if for_scheduler else "worker"
        slug = re.sub(r"[^A-Za-z0-9_.-]+", "-", options.name or "").strip("-.")[:40]
        #: In the names of the cluster's jobs and of its folder.
        self.label = f"{slug}-{token}" if slug else token
        self.logs = Path(log_directory, self.label).absolute()
        # The nodes must see the script. Logs are where they surely can, but libraries mangle all
        # but the plainest of paths.
        places = [self.logs / f"{own}private", Path.home() / f".cache/dask-drmaa/{own}{self.label}"]
        plain = [place for place in places if Dialect.takes_path(str(place))]
        if not plain:
            raise ValueError(
                f"Bad log_directory={log_directory!r}: it or your home folder must have a path "
                "of only letters, digits and / . + _ -, to hold the job script."
            )
        self.private = plain[0]
        self.tag = ClusterTag(f"dask-{own}{token}-", self.private)
        self._stored: dict[str, bytes] = {}
        self._removed = False
        self._lock = threading.Lock()
        self._in_default_folder = log_directory == "dask-logs"
        self._scripts: dict[str, bytes] = {}

    def create(self) -> None:
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            self.private.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"Bad log_directory: cannot create {error.filename} ({error.strerror}). Give a "
                "folder that you can write to and that the nodes can see."
            ) from None

    def read_script(self, path: str) -> bytes:
        """The user's script as it is now, or as it last was if it has gone."""
        try:
            self._scripts[path] = Path(path).read_bytes()
        except OSError as error:
            if path not in self._scripts:
                raise ValueError(f"Bad script: cannot read {path} ({error.strerror}).") from None
        return self._scripts[path]

    def store(self, files: Mapping[str, bytes]) -> None:
        """Put files in the private folder. If someone has deleted that, all are made again."""
        with self._lock:
            if self._removed:
                return
            self._stored.update(files)
            self.logs.mkdir(parents=True, exist_ok=True)
            self.private.mkdir(0o700, parents=True, exist_ok=True)
            for name in self._stored.keys() - os.listdir(self.private):
                # At no moment is one incomplete, or open to others.
                with tempfile.NamedTemporaryFile(dir=self.private, delete=False) as file:
                    file.write(self._stored[name])
                os.chmod(file.name, 0o700)
                os.replace(file.name, self.private / name)

    def remove(self) -> None:
        with self._lock:
            self._removed = True
            shutil.rmtree(self.private, ignore_errors=True)
        with contextlib.suppress(OSError):  # a folder stays if it holds a log
            self.logs.rmdir()
            if self._in_default_folder:
                self.logs.parent.rmdir()
