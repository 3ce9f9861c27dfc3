"""Read what a job has written to its log."""

import os
import re
import textwrap
from typing import NamedTuple

from ..backends.jobs import indices
from ..causes import Cause, Kind

#: In a job's log, this comes before its exit status, for batch systems that forget an ended job.
ENDING = "exits with status "
#: What a shell says that has not read the profile in which these commands are defined.
_NO_PROFILE = r"\b(module|ml|conda|mamba|micromamba|spack): command not found|conda init"


def tail(path: str, lines: int, size: int = 2**16) -> str | None:
    """The end of a log, or None if it cannot be read."""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - size))
            return "\n".join(log.read(size).decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return None


def excerpt(path: str) -> str:
    """The end of a log as part of a message. Blank if there is nothing to show."""
    text = tail(path, 15)
    return f"End of {path}:\n{textwrap.indent(text, '    ')}" if text else ""


def exit_status(path: str, job_id: str) -> int | None:
    ending = re.escape(f"Job {job_id} {ENDING}")
    match = re.search(rf"{ending}(\d+)", tail(path, 50) or "")
    return int(match[1]) if match else None


def start_host(path: str, job_id: str) -> str | None:
    """Return the host on which the log says that the job's script started, if it did."""
    match = re.search(rf"Job {re.escape(job_id)} started on (\S+)", tail(path, 10_000) or "")
    return match[1] if match else None


def cause(path: str, login_shell: bool) -> Cause | None:
    """Return the last cause that the job has reported in its log, if any."""
    log, kinds = tail(path, 50) or "", "|".join(kind.value for kind in Kind)
    lines = re.findall(rf"(?m)^dask_drmaa: \[({kinds})\] (.*)", log)
    found = Cause(Kind(lines[-1][0]), lines[-1][1][:1000]) if lines else None
    if re.search(_NO_PROFILE, log) and not login_shell:
        advice = "Commands such as module and conda come from a profile: pass login_shell=True."
        kind, said = found or (Kind.START_FAILED, "")
        return Cause(kind, f"{said.rstrip('.')}. {advice}" if said else advice)
    return found


class Nodes(NamedTuple):
    """What a job's log tells of its nodes."""

    hosts: list[str]
    ended: set[int]


def read_log(text: str) -> Nodes:
    hosts = re.findall(r"(?m)^Its nodes are (.*)", text) or [""]
    text = text.rpartition("Its nodes are ")[2]  # PBS may run a job again, with the same log
    ended = re.findall(r"(?m)^(?:Node|srun: error: \S+ tasks?) ([\d,-]+)(?: has ended|:)", text)
    return Nodes(hosts[-1].split(), set(indices(",".join(ended))))
