"""PBS Pro, OpenPBS and Torque: their variables, their libdrmaa, and how to read an allocation."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ...utils import units
from ..commands import ask_with_path
from ..options import read_clock
from ..system import Allocation, BatchSystem, Library, Node, Variables
from .dialect import Pbsdsh, PBSPro, Torque
from .session import PBSSession, records


class PBSProDrmaa(Library):
    """pbs-drmaa, built for PBS Pro or OpenPBS."""

    drms_info = r"PBS Pro|OpenPBS"
    directories = ("/usr/lib/pbs-drmaa/lib",)
    commands, command = PBSSession, "pbsnodes"
    cancels_any_job = False


class TorqueDrmaa(Library):
    """pbs-drmaa built for Torque, or Torque's own library. Either works without commands."""

    drms_info = r"Torque"


def read_allocation(env: Mapping[str, str]) -> Allocation:
    """Read the enclosing job, of PBS or Torque, from its node file and from qstat."""
    job_id, node_file, launcher = env["PBS_JOBID"], Path(env["PBS_NODEFILE"]), Pbsdsh()
    [job] = records(ask_with_path(launcher.directory, 'qstat -f "$PBS_JOBID"'), "Job Id").values()
    lines = Counter(node_file.read_text().split())
    amounts: dict[str, Counter[str]] = {host.partition(".")[0]: Counter() for host in lines}
    # Each chunk, as in (n1:ncpus=4:mem=1024kb), has its host at the same place in exec_host.
    chunks = re.findall(r"\((.*?)\)", job.get("exec_vnode", ""))
    for place, chunk in zip(job["exec_host"].split("+"), chunks, strict=False):
        for name, amount in re.findall(r":(ncpus|mem|ngpus)=(\w+)", chunk):
            size = units.read_size(amount.rstrip("Bb")) if name == "mem" else int(amount)
            amounts[re.split("[./]", place)[0]][name] += size or 0
    nodes = [
        # Torque has no chunks, and a line for each core.
        Node(host, has["ncpus"] or lines[host], has["mem"] or None, has["ngpus"], not number)
        for number, (host, has) in enumerate(zip(lines, amounts.values(), strict=True))
    ]
    walltime = read_clock(job.get("Resource_List.walltime", ""))
    return Allocation("PBS", job_id, launcher, nodes, walltime, node_file.stat().st_mtime)


PBS_PRO = BatchSystem(
    name="pbspro",
    title="PBS",
    dialect=PBSPro,
    session=PBSSession,
    backend_name="pbs",
    command="pbsnodes",
    library=PBSProDrmaa(),
    variables=Variables(
        in_job="PBS_JOBID",
        in_allocation="PBS_NODEFILE",
        site=("PBS_CONF_FILE", "PBS_SERVER", "PBS_DEFAULT"),
        not_for_nodes=r"PBS_.*|NCPUS|OMP_NUM_THREADS",
    ),
    read_allocation=read_allocation,
)
TORQUE = BatchSystem("torque", "Torque", Torque, library=TorqueDrmaa(), variables=PBS_PRO.variables)
