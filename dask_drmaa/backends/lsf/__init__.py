"""IBM Spectrum LSF: its variables, its libdrmaa, and how to read one of its allocations.

This package was written from IBM's manuals and source. No LSF has run it.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping

from ..commands import ask_with_path, visible_gpus
from ..options import read_clock
from ..system import Allocation, BatchSystem, Library, Node, Variables
from .dialect import LSF, Blaunch
from .session import LSFSession


class LSFDrmaa(Library):
    """IBM's lsf-drmaa."""

    drms_info = r".*\bLSF\b"
    commands, command = LSFSession, "bjobs"
    cancels_any_job = False


def read_allocation(env: Mapping[str, str]) -> Allocation:
    """Read the enclosing job from its variables, and its time limit from bjobs."""
    slots: Counter[str] = Counter()
    for host, count in re.findall(r"(\S+) (\d+)", env["LSB_MCPU_HOSTS"]):
        slots[host] += int(count)
    nodes = [Node(host, slots[host], None, visible_gpus(), not n) for n, host in enumerate(slots)]
    job_id, launcher = env["LSB_JOBID"], Blaunch()
    limit = ask_with_path(launcher.directory, 'bjobs -noheader -hms -o runtimelimit "$LSB_JOBID"')
    walltime = read_clock(limit.partition("\n")[0].partition("/")[0].strip())
    started = os.stat(env["LSB_DJOB_HOSTFILE"]).st_mtime
    return Allocation("LSF", job_id, launcher, nodes, walltime, started)


SYSTEM = BatchSystem(
    name="lsf",
    title="LSF",
    dialect=LSF,
    session=LSFSession,
    command="bjobs",
    library=LSFDrmaa(),
    variables=Variables(
        in_job="LSB_JOBID",
        in_allocation="LSB_MCPU_HOSTS",
        site=("LSF_ENVDIR", "LSF_BINDIR", "LSF_LIBDIR", "LSF_SERVERDIR"),
        # LSF's library would otherwise retry a refused submission for ever.
        defaults=lambda environ: {"LSB_NTRIES": "1"} if "LSF_ENVDIR" in environ else {},
    ),
    read_allocation=read_allocation,
)
