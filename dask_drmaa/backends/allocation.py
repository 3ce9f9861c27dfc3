"""The batch job that this process runs in: its nodes, what it has on each, and when it ends."""

import contextlib
import math
import os
import re
import socket
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import BatchSystemError, UnreachableError
from ..utils import units
from . import launchers
from .dialect import read_clock
from .gridengine.session import GridEngineSession
from .jobs import indices
from .pbs.session import records
from .requests import ClusterTag, JobRequest
from .session import ask
from .slurm.dialect import read_time


class AllocationEndedError(BatchSystemError):
    """Under salloc, this process can outlive its job."""


class Node(NamedTuple):
    name: str
    cores: int
    #: None if the batch system does not tell.
    memory: int | None
    gpus: int
    has_driver: bool


class Allocation(NamedTuple):
    system: str
    job_id: str
    launcher: launchers.Launcher
    nodes: list[Node]
    walltime: float | None
    #: In seconds since the epoch.
    started: float

    def __str__(self) -> str:
        return f"{self.system} job {self.job_id}"

    @property
    def ends(self) -> float:
        return self.started + (self.walltime or math.inf)


def read() -> Allocation:
    """This may wait for the batch system."""
    readers = {
        "SLURM_JOB_CPUS_PER_NODE": _of_slurm,
        "PBS_NODEFILE": _of_pbs,
        "LSB_MCPU_HOSTS": _of_lsf,
        "SGE_JOB_SPOOL_DIR": _of_grid_engine,
    }
    for mark in filter(os.environ.get, readers):
        try:
            return readers[mark](os.environ)
        except (KeyError, OSError, ValueError, UnreachableError) as error:
            what = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UnreachableError(
                f"Cannot find out what the job that has set ${mark} was granted: {what}"
            ) from None
    raise BatchSystemError(
        'backend="allocation" uses the nodes of the job that it runs in, and this process is not '
        "in a job of Slurm, PBS, LSF or Grid Engine. Run it in a batch script or under salloc. "
        'To submit jobs, leave out backend=; to use only this machine, pass backend="local".'
    )


def _of_slurm(env: Mapping[str, str]) -> Allocation:
    job_id = env["SLURM_JOB_ID"]
    # An array's last task has the array's own id, and is then shown with all the others.
    shown = ask("scontrol", "--details", "show", "job", job_id, SLURM_TIME_FORMAT="%s")
    # The first line has the job's name, which may look like anything.
    [text] = re.findall(rf"(?ms)^JobId={job_id} [^\n]*(.*?)(?=^JobId=|\Z)", shown)
    job = dict(reversed(re.findall(r"(\w+)=(\S*)", text)))
    if job["JobState"] not in ("RUNNING", "CONFIGURING", "SUSPENDED"):
        raise AllocationEndedError(f"The allocation, Slurm job {job_id}, has ended.")

    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_JOB_CPUS_PER_NODE"])  # as in 4(x2),8
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    cores = dict(zip(_hosts(env["SLURM_JOB_NODELIST"]), counts, strict=False))
    here = env.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    nodes = []
    for hosts, ids, memory, gres in re.findall(r" Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+)(.*)", text):
        gpus = sum(map(int, re.findall(r"[=,]gpu(?::[^:(,]+)??(?::|\(CNT:)(\d+)(?![\w:.-])", gres)))
        for name in _hosts(hosts):
            count = cores.get(name) or len(indices(ids))
            nodes.append(Node(name, count, int(memory) * units.MiB or None, gpus, name == here))
    started = int(job["StartTime"])
    # EndTime also follows suspensions and preemption.
    walltime = read_time(job["TimeLimit"]) and int(job["EndTime"]) - started
    return Allocation("Slurm", job_id, launchers.Srun(), nodes, walltime, started)


def _hosts(compressed: str) -> list[str]:
    return ask("scontrol", "show", "hostnames", compressed).split()


def _of_pbs(env: Mapping[str, str]) -> Allocation:
    job_id, node_file, launcher = env["PBS_JOBID"], Path(env["PBS_NODEFILE"]), launchers.Pbsdsh()
    [job] = records(_ask_beside(launcher, 'qstat -f "$PBS_JOBID"'), "Job Id").values()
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


def _of_lsf(env: Mapping[str, str]) -> Allocation:
    """Written from IBM's manuals, and not run."""
    slots: Counter[str] = Counter()
    for host, count in re.findall(r"(\S+) (\d+)", env["LSB_MCPU_HOSTS"]):
        slots[host] += int(count)
    nodes = [Node(host, slots[host], None, _gpus_here(), not n) for n, host in enumerate(slots)]
    job_id, launcher = env["LSB_JOBID"], launchers.Blaunch()
    limit = _ask_beside(launcher, 'bjobs -noheader -hms -o runtimelimit "$LSB_JOBID"')
    walltime = read_clock(limit.partition("\n")[0].partition("/")[0].strip())
    started = os.stat(env["LSB_DJOB_HOSTFILE"]).st_mtime
    return Allocation("LSF", job_id, launcher, nodes, walltime, started)


def _of_grid_engine(env: Mapping[str, str]) -> Allocation:
    slots: Counter[str] = Counter()
    lines = Path(env["PE_HOSTFILE"]).read_text() if "PE_HOSTFILE" in env else ""
    for host, count in re.findall(r"(?m)^(\S+) (\d+)", lines or f"{env['HOSTNAME']} 1"):
        slots[host] += int(count)

    job_id, walltime = env["JOB_ID"], None
    memory: dict[int, int | None] = {}
    with contextlib.suppress(UnreachableError):  # only submit hosts may ask
        session = GridEngineSession()
        listed = re.findall(r"hard resource_list: *(\S+)", ask("qstat", "-j", job_id))
        asked = [f"-l {each}" for each in listed]
        for count in set(slots.values()):
            request = JobRequest(job_extra_directives=(f"-pe any {count}", *asked))
            memory[count] = session.dialect.translate(request).memory
        reports = session.poll([job_id], ClusterTag("", Path())).reports
        own = reports.get(f"{job_id}.{env.get('SGE_TASK_ID')}") or reports.get(job_id)
        walltime = own.walltime if own else None
    nodes = [
        Node(host, count, memory.get(count), _gpus_here(), not number)
        for number, (host, count) in enumerate(slots.items())
    ]
    started = Path(env["SGE_JOB_SPOOL_DIR"], "config").stat().st_mtime
    return Allocation("Grid Engine", job_id, launchers.Qrsh(), nodes, walltime, started)


def _gpus_here() -> int:
    """Where the batch system does not tell, the other nodes are taken to have as many."""
    return len(re.findall(r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")))


def _ask_beside(launcher: launchers.Launcher, command: str) -> str:
    """A job's PATH may lack the batch system's commands."""
    return ask("/bin/bash", "-c", f"PATH={launcher.directory}:$PATH; {command}")
