"""A cluster's usage as plain data, and its copy in the log folder."""

import contextlib
import json
import secrets
from pathlib import Path
from time import monotonic
from typing import Any

from ..state import advice, meter
from ..state.cluster import ClusterState
from ..state.pool import DEFAULT_POOL

_FILE, _FORMAT = "usage.json", 1


def report(state: ClusterState) -> dict[str, Any]:
    sums = state.meter.sums(monotonic())
    pools = {
        name: {**meter.figures(sums[name]), "advice": advice.keywords(pool, sums[name])}
        for name, pool in state.pools.items()
    }
    whole = meter.figures(meter.total(sums.values()))
    return {**whole, "advice": pools[DEFAULT_POOL]["advice"], "pools": pools}


def save(folder: Path, usage: dict[str, Any]) -> None:
    """A cluster that has cost nothing leaves no file."""
    new = folder / f".{secrets.token_hex(4)}.{_FILE}"
    with contextlib.suppress(OSError):  # a folder that has gone or is full must stop no job
        if usage["core_hours"]:
            try:
                new.write_text(json.dumps({"format": _FORMAT, **usage}, indent=2) + "\n")
                new.replace(folder / _FILE)
            finally:
                new.unlink(missing_ok=True)


def read(folder: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError):
        saved: dict[str, Any] = json.loads(Path(folder, _FILE).read_bytes())
        if saved.pop("format", None) == _FORMAT:
            return saved
    return None
