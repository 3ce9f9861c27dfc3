"""Write and read the JSON reports in a cluster's log directory. Each has a format version."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import atomic, permissions


def write(path: Path, version: int, content: Mapping[str, Any]) -> None:
    """Write a report that is as widely readable as its directory."""
    text = json.dumps({"format": version, **content}, indent=2) + "\n"
    atomic.write(path, text.encode(), permissions.mode_of_files_in(path.parent))


def read(path: Path, version: int) -> dict[str, Any] | None:
    """Return a report's content, or None if it is missing, damaged or of another version."""
    with contextlib.suppress(OSError, ValueError):
        content: dict[str, Any] = json.loads(path.read_bytes())
        if content.pop("format", None) == version:
            return content
    return None
