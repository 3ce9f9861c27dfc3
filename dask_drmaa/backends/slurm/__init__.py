"""Slurm: its variables, its libdrmaa, and how to read one of its allocations."""

import re
import socket
from collections.abc import Mapping

from ...errors import LibraryLoadError
from ...utils import units
from ..commands import check_output
from ..jobs import indices
from ..system import Allocation, AllocationEndedError, BatchSystem, Library, Node, Variables
from .dialect import JOB_SIZE_NAMES, Slurm, Srun, read_time
from .session import SlurmSession, chosen_cluster


class SlurmDrmaa(Library):
    """slurm-drmaa, which is built apart from Slurm."""

    drms_info = r"(?i)slurm"
    directories = ("/usr/lib/slurm-drmaa/lib",)
    commands, command = SlurmSession, "squeue"
    already_ended = SlurmSession.already_ended
    # From Slurm 24.11, the library loses the controller's own words.
    ambiguous_error = "Unspecified error"

    def check(self) -> None:
        if cluster := chosen_cluster():
            raise LibraryLoadError(
                f"slurm-drmaa would not submit to {cluster!r}, which SLURM_CLUSTERS or "
                'SBATCH_CLUSTERS names. Unset that, or pass backend="slurm".'
            )


def read_allocation(env: Mapping[str, str]) -> Allocation:
    """Read the enclosing job. A heterogeneous one has the nodes of all its components."""
    components = range(int(env.get("SLURM_HET_SIZE", 0))) or [None]
    first, *others = (_read_component(env, component) for component in components)
    return first._replace(nodes=[node for it in (first, *others) for node in it.nodes])


def _read_component(env: Mapping[str, str], component: int | None) -> Allocation:
    """Read a job, or one component of a heterogeneous job, from ``scontrol show job``."""
    suffix = "" if component is None else f"_HET_GROUP_{component}"
    job_id = env[f"SLURM_JOB_ID{suffix}"]
    # An array's last task has the array's own id, and is then shown with all the others.
    shown = check_output("scontrol", "--details", "show", "job", job_id, SLURM_TIME_FORMAT="%s")
    # The first line has the job's name, which may look like anything.
    [text] = re.findall(rf"(?ms)^JobId={job_id} [^\n]*(.*?)(?=^JobId=|\Z)", shown)
    job = dict(reversed(re.findall(r"(\w+)=(\S*)", text)))
    if job["JobState"] not in ("RUNNING", "CONFIGURING", "SUSPENDED"):
        raise AllocationEndedError(f"The allocation, Slurm job {job_id}, has ended.")

    per_node = env.get(f"SLURM_JOB_CPUS_PER_NODE{suffix}", "")  # as in 4(x2),8
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", per_node)
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    cores = dict(zip(_hosts(env.get(f"SLURM_JOB_NODELIST{suffix}", "")), counts, strict=False))
    here = env.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    nodes = []
    for hosts, ids, memory, gres in re.findall(r" Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+)(.*)", text):
        gpus = sum(map(int, re.findall(r"[=,]gpu(?::[^:(,]+)??(?::|\(CNT:)(\d+)(?![\w:.-])", gres)))
        for name in _hosts(hosts):
            count = cores.get(name) or len(indices(ids))
            size = int(memory) * units.MiB or None
            nodes.append(Node(name, count, size, gpus, name == here, component))
    started = int(job["StartTime"])
    # EndTime also follows suspensions and preemption.
    walltime = read_time(job["TimeLimit"]) and int(job["EndTime"]) - started
    return Allocation("Slurm", job_id, Srun(), nodes, walltime, started)


def _hosts(compressed: str) -> list[str]:
    """Expand a host list such as ``n[1-3]``."""
    return check_output("scontrol", "show", "hostnames", compressed).split() if compressed else []


#: Options of sbatch that take a value and have no keyword.
_WITH_VALUE = ("qos", "constraint", "reservation", "nodelist", "exclude", "licenses", "comment",
               "dependency", "nice", "hint", "mail_type", "mail_user", "tmp")  # fmt: skip

SYSTEM = BatchSystem(
    name="slurm",
    title="Slurm",
    dialect=Slurm,
    session=SlurmSession,
    command="scontrol",
    library=SlurmDrmaa(),
    variables=Variables(
        in_job="SLURM_JOB_ID",
        in_allocation="SLURM_JOB_ID",
        site=("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SBATCH_CLUSTERS"),
        not_for_jobs=r"SLURMD_.*|SRUN_.*|SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT)$).*",
        for_allocation=("SLURM_HET_SIZE", "SLURM_MPI_TYPE"),  # for the srun of a task
        job_size=f"SLURM_({'|'.join(JOB_SIZE_NAMES)})",
    ),
    read_allocation=read_allocation,
    keyword_hints={
        "partition": "queue",
        "time": "walltime",
        "cpus_per_task": "cores",
        "ntasks": "processes",
        "ntasks_per_node": "processes",
        "mem": "memory",
        "mem_per_cpu": "memory",
        "gres": "gpus",
        "gpus_per_node": "gpus",
        "output": "log_directory",
        "error": "log_directory",
        "export": "env",
    },
    directive_hints={
        **{name: f"--{name.replace('_', '-')}=VALUE" for name in _WITH_VALUE},
        "exclusive": "--exclusive",
    },
)
