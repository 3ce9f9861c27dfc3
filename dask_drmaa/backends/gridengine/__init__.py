"""Grid Engine: its variables, its libdrmaa, and how to read one of its allocations."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ...errors import UnreachableError
from ..commands import check_output, visible_gpus
from ..requests import ClusterTag, JobRequest
from ..system import Allocation, BatchSystem, Library, Node, Variables
from .dialect import GridEngine, Qrsh
from .session import GridEngineSession


class GridEngineDrmaa(Library):
    """The libdrmaa that comes with Grid Engine. It is our only way to submit there."""

    drms_info = r"(OGS/GE|[SUA]?GE|OCS|GCS)\b"
    directories = (
        "$SGE_ROOT/lib/*",
        "$SGE_ROOT/drmaa/lib/*",
        "/usr/lib/gridengine-drmaa/lib",  # Debian and Ubuntu
        "/usr/lib64/gridengine",  # Red Hat
        "/opt/sge/lib/*",
    )
    commands, command = GridEngineSession, "qstat"
    # A job that cannot start then waits in the queue, where qstat can tell why.
    environment = {"SGE_DRMAA_ALLOW_JOB_ERROR_STATE": "1"}

    def before_loading(self, path: str) -> None:
        if "gridengine-drmaa" in path:  # Debian's commands have this default, and its library not
            os.environ.setdefault("SGE_ROOT", "/var/lib/gridengine")


def read_allocation(env: Mapping[str, str]) -> Allocation:
    """Read the enclosing job from its host file, and its limits from qstat."""
    slots: Counter[str] = Counter()
    lines = Path(env["PE_HOSTFILE"]).read_text() if "PE_HOSTFILE" in env else ""
    for host, count in re.findall(r"(?m)^(\S+) (\d+)", lines or f"{env['HOSTNAME']} 1"):
        slots[host] += int(count)

    job_id, walltime = env["JOB_ID"], None
    memory: dict[int, int | None] = {}
    with contextlib.suppress(UnreachableError):  # only submit hosts may ask
        session = GridEngineSession()
        listed = re.findall(r"hard resource_list: *(\S+)", check_output("qstat", "-j", job_id))
        asked = [f"-l {resources}" for resources in listed]
        for count in set(slots.values()):
            request = JobRequest(job_extra_directives=(f"-pe any {count}", *asked))
            memory[count] = session.dialect.translate(request).memory
        reports = session.poll([job_id], ClusterTag("", Path())).reports
        own = reports.get(f"{job_id}.{env.get('SGE_TASK_ID')}") or reports.get(job_id)
        walltime = own.walltime if own else None
    nodes = [
        Node(host, count, memory.get(count), visible_gpus(), not number)
        for number, (host, count) in enumerate(slots.items())
    ]
    started = Path(env["SGE_JOB_SPOOL_DIR"], "config").stat().st_mtime
    return Allocation("Grid Engine", job_id, Qrsh(), nodes, walltime, started)


SYSTEM = BatchSystem(
    name="gridengine",
    title="Grid Engine",
    dialect=GridEngine,
    library=GridEngineDrmaa(),
    variables=Variables(
        in_job="SGE_JOB_SPOOL_DIR",
        in_allocation="SGE_JOB_SPOOL_DIR",
        site=("SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT", "SGE_EXECD_PORT"),
        not_for_nodes=r"(SGE|PE|JOB|QRSH)_.*|QUEUE|ARC",
    ),
    read_allocation=read_allocation,
)
