"""What passes between a driver and its keeper, over a socket that only they hold."""

from __future__ import annotations

import os
import pickle
import shutil
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .base import Submission

HEADER = struct.Struct("!Q")


@dataclass
class Orders:
    """A keeper's first message: all that it needs to clean up if no other follows."""

    backend: str
    dialect: str | None = None
    #: Files and folders that must not outlive the driver. The first is the private folder.
    secrets: tuple[Path, ...] = ()
    live: set[str] = field(default_factory=set)
    #: Submissions that may or may not have reached the batch system.
    in_doubt: list[Submission] = field(default_factory=list)


def encode(message: object) -> bytes:
    body = pickle.dumps(message)
    return HEADER.pack(len(body)) + body


def receive(descriptor: int) -> Any:
    """The next message. Raises EOFError when the other side is gone."""
    (size,) = HEADER.unpack(_read(descriptor, HEADER.size))
    return pickle.loads(_read(descriptor, size))


def _read(descriptor: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            part = os.read(descriptor, size - len(data))
        except ConnectionError:
            part = b""
        if not part:
            raise EOFError
        data += part
    return data


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()
