"""Job logs: the records that a job script writes there for the driver, and how to read them."""

import os
import re
import textwrap
from typing import NamedTuple

from ..backends.jobs import indices
from ..causes import Cause, Kind

#: What a shell says when it has not read the profile that defines these commands.
_NO_PROFILE = r"\b(module|ml|conda|mamba|micromamba|spack): command not found|conda init"


class Record(NamedTuple):
    """A line that a job script writes to its error log, for people and for the driver to read.

    The line is a sentence with ``{fields}``. Both its writer and its reader are made from that.
    """

    sentence: str

    def echo(self, **fields: str) -> str:
        """Return the bash command that writes the record. Variables in the fields expand."""
        return f'echo "{self.sentence.format(**fields)}" >&2'

    def sed(self) -> str:
        """Return a bash command that filters a log down to each record's last field."""
        start = re.sub(r"\{\w+\}", ".*", self.sentence.rpartition("{")[0])
        return f"sed -n 's/^{start}//p'"

    def pattern(self, **fields: str) -> str:
        """Return a regular expression for the record, given one for each field."""
        return re.escape(self.sentence).replace(r"\{", "{").replace(r"\}", "}").format(**fields)


STARTED = Record("Job {job} started on {host}")
#: Some batch systems forget the exit status of an ended job, and some launchers that of a node.
EXITED = Record("Job {job} exits with status {status}")
NODES = Record("Its nodes are {hosts}")
NODE_ENDED = Record("Node {number} has ended")


def echo_cause(cause: Cause) -> str:
    """Return the bash command that writes a cause to the log. Only variables in it expand."""
    escaped = re.sub(r'["`\\]|\$(?=\()', r"\\\g<0>", cause.log_line())
    return f'echo "{escaped}" >&2'


def tail(path: str, lines: int, size: int = 2**16) -> str | None:
    """Return a log's last lines, within its last ``size`` bytes, or None if it cannot be read."""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - size))
            return "\n".join(log.read(size).decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return None


def excerpt(path: str) -> str:
    """Return the end of a log as part of a message, or "" if there is nothing to show."""
    text = tail(path, 15)
    return f"End of {path}:\n{textwrap.indent(text, '    ')}" if text else ""


def exit_status(path: str, job_id: str) -> int | None:
    """Return the exit status that the job's script has logged, if it has."""
    match = re.search(EXITED.pattern(job=re.escape(job_id), status=r"(\d+)"), tail(path, 50) or "")
    return int(match[1]) if match else None


def start_host(path: str, job_id: str) -> str | None:
    """Return the host on which the log says that the job's script started, if it did."""
    started = STARTED.pattern(job=re.escape(job_id), host=r"(\S+)")
    match = re.search(started, tail(path, 10_000) or "")
    return match[1] if match else None


def cause(path: str, login_shell: bool) -> Cause | None:
    """Return the last cause that the job has reported in its log, if any."""
    # Long tracebacks may follow the cause, as when a nanny reports its worker's failure.
    log, kinds = tail(path, 1000) or "", "|".join(kind.value for kind in Kind)
    lines = re.findall(rf"(?m)^dask_drmaa: \[({kinds})\] (.*)", log)
    found = Cause(Kind(lines[-1][0]), lines[-1][1][:1000]) if lines else None
    if re.search(_NO_PROFILE, "\n".join(log.splitlines()[-50:])) and not login_shell:
        advice = "Commands such as module and conda come from a profile: pass login_shell=True."
        kind, said = found or (Kind.START_FAILED, "")
        return Cause(kind, f"{said.rstrip('.')}. {advice}" if said else advice)
    return found


class Nodes(NamedTuple):
    """The hosts of a job of several nodes, and the numbers of the nodes that have ended."""

    hosts: list[str]
    ended: set[int]


def read_log(text: str) -> Nodes:
    """Read a job's nodes from its log. Only the last run counts, since PBS may rerun a job."""
    from ..backends import registry  # only now, to keep `dask-drmaa list` quick

    *earlier, last_run = re.split(NODES.pattern(hosts="(.*)"), text)
    patterns = {system.dialect.launcher.nodes_ended for system in registry.loaded_systems()}
    patterns.add("(?m)^" + NODE_ENDED.pattern(number=r"(\d+)"))
    ended = [numbers for pattern in patterns for numbers in re.findall(pattern, last_run)]
    return Nodes(earlier[-1].split() if earlier else [], set(indices(",".join(ended))))
