"""Why a worker died, and what to change. Nodes and the driver say it in the same words."""

import signal
from collections.abc import Mapping
from typing import Any

from . import units

#: In a job's log, this comes before the cause of its failure.
LOG_PREFIX = "dask_drmaa: "
#: And this before its exit status, for batch systems that forget a job as it ends.
LOG_ENDING = "exits with status "
#: What must be alike in the driver and on the nodes, for one to read the other's messages.
_PACKAGES = ("python", "dask", "distributed")
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_MORE_MEMORY = "Raise memory=, or give each task less data."


def out_of_memory(limit: int) -> str:
    return f"It ran out of memory, at its limit of {units.mebibytes(limit)} MiB. {_MORE_MEMORY}"


def is_lack_of_memory(cause: str) -> bool:
    """In our words, Slurm's or PBS's."""
    return any(it in cause for it in ("It ran out of memory", "OUT_OF_MEMORY", "its memory limit"))


def full_scratch(folder: str, error: str) -> str:
    return (
        f"It cannot write to the scratch folder {folder} ({error}). Make room there, or name "
        "another in local_directory=."
    )


def exited(status: int, memory_limit: int) -> str:
    """``status`` is as a shell gives it: 128 + n after signal n."""
    if (number := status - 128) not in list(signal.Signals):
        return (
            f"It exited with status {status}. If a task calls compiled code that ends the "
            "program, run that code in a subprocess."
        )
    killed = f"It was killed by {signal.Signals(number).name}"
    if number == signal.SIGKILL:
        limit = f" (its limit was {units.mebibytes(memory_limit)} MiB)" if memory_limit else ""
        return f"{killed}, often a sign that it ran out of memory{limit}. If so: {_MORE_MEMORY}"
    if number in CRASHES:
        return f"{killed}, a crash in compiled code. The log shows which Python line called it."
    return f"{killed}, which a task, a person or a limit of the site's has sent."


def versions(packages: Mapping[str, Any]) -> dict[str, str]:
    """Those that matter, from Dask's list of them. Of Python, the first two numbers do."""
    found = {name: str(packages.get(name)) for name in _PACKAGES}
    return {**found, "python": ".".join(found["python"].split(".")[:2])}


def other_versions(node: Mapping[str, str], driver: Mapping[str, str]) -> str:
    """Blank if they are the same."""
    names = [name for name in _PACKAGES if node[name] != driver[name]]
    if not names:
        return ""
    there, here = (", ".join(f"{name} {it[name]}" for name in names) for it in (node, driver))
    return (
        f"The node has {there}, and the driver {here}. Install the same versions, or name "
        "another Python in python=."
    )
