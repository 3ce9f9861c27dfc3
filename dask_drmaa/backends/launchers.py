"""Start a command on a job's nodes with the batch system's own launcher, as lines of bash.

They are bash because Python may exist only after the prologue, or inside a container. The command
is in the array ``drmaa_command``, and gets the node's number as its last argument.
"""

from shlex import quote
from typing import ClassVar


class Launcher:
    """One that is called once for each node."""

    program: ClassVar[str]
    #: Where the program is, if the job's PATH lacks it.
    directory: ClassVar[str] = ""
    #: Prints the job's hosts, a line for each. The job script runs on the first.
    hosts: ClassVar[str]
    #: What stands before a command to run it on ``$drmaa_host``.
    prefix: ClassVar[str]
    #: Whether the command gets the caller's variables, or only those that the job began with.
    passes_environment: ClassVar[bool] = False

    def find_hosts(self) -> list[str]:
        path = [f"PATH=$PATH:{self.directory}"] if self.directory else []
        return [*path, f"mapfile -t drmaa_hosts < <({self.hosts})"]

    def on_every_node(self) -> list[str]:
        """In the background. In a session of its own, a launcher gets none of the job's signals."""
        return [
            'echo "Its nodes are ${drmaa_hosts[*]}" >&2',
            'for drmaa_node in "${!drmaa_hosts[@]}"; do (',
            "    trap : INT TERM USR1 USR2",
            "    drmaa_host=${drmaa_hosts[drmaa_node]}",
            f"    {self._run('setsid ')} $drmaa_node < /dev/null",
            '    drmaa_status=$?; echo "Node $drmaa_node has ended" >&2; exit $drmaa_status',
            ") & done",
        ]

    def on_one_node(self, host: str, gpus: int, job_id: str) -> list[str]:
        """In the background, on a node of the job that the caller is in."""
        return [
            *self.find_hosts(),
            f"drmaa_host={quote(host)}",
            f"(trap '' USR2; trap : TERM; {self._run()} 0 < /dev/null) &",
        ]

    def _run(self, before: str = "") -> str:
        return f'{before}{self.prefix} "${{drmaa_command[@]}}"'


class Srun(Launcher):
    """One call starts all nodes, which find their numbers in ``SLURM_NODEID``."""

    program = "srun"
    passes_environment = True
    hosts = 'scontrol show hostnames "$SLURM_JOB_NODELIST"'
    # A site's defaults could otherwise end all nodes when one ends, or bind each to one core.
    prefix = "srun --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL --cpu-bind=none --mpi=none"

    def on_every_node(self) -> list[str]:
        return [
            'echo "Its nodes are ${drmaa_hosts[*]}" >&2',
            "# srun refuses two of these variables, and not each release takes the job's cores.",
            '[ -z "$SLURM_MEM_PER_NODE" ] || unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU',
            "drmaa_cores=$(( ${SLURM_CPUS_PER_TASK:-0} * ${SLURM_NTASKS_PER_NODE:-1} ))",
            f"{self.prefix} \\",
            "    --nodes=${#drmaa_hosts[@]} --ntasks=${#drmaa_hosts[@]} --ntasks-per-node=1 \\",
            "    --cpus-per-task=$(( drmaa_cores ? drmaa_cores : SLURM_CPUS_ON_NODE )) \\",
            '    "${drmaa_command[@]}" < /dev/null &',
        ]

    def on_one_node(self, host: str, gpus: int, job_id: str) -> list[str]:
        """The step shares all of the node with others, such as the one that the driver is in."""
        # It would otherwise ask for the GPUs of the whole job, or for those of only one task.
        # With --gpus, Slurm 24.11 leaves the steps on some nodes pending.
        devices = f"--gpus-per-node={gpus}" if gpus else "--gres=none"
        return [
            f"{self.prefix} --overlap --mem=0 {devices} \\",
            f"    --jobid={quote(job_id)} --nodelist={quote(host)} --nodes=1 --ntasks=1 \\",
            '    --job-name=dask "${drmaa_command[@]}" 0 < /dev/null &',
        ]


class Pbsdsh(Launcher):
    """It goes by a host's line in the node file, where the host may stand many times."""

    program = "pbsdsh"
    directory = '$(sed -n "s/^PBS_EXEC=//p" "${PBS_CONF_FILE:-/etc/pbs.conf}" 2>/dev/null)/bin'
    hosts = """awk '!seen[$0]++' "$PBS_NODEFILE\""""
    prefix = 'pbsdsh -n $(( $(grep -nxFm1 "$drmaa_host" "$PBS_NODEFILE" | cut -d: -f1) - 1 )) --'


class Qrsh(Launcher):
    program = "qrsh"
    directory = "${SGE_BINARY_PATH:-/usr/bin}"
    hosts = """awk '!seen[$1]++ { print $1 }' "${PE_HOSTFILE:-/dev/stdin}" <<< "$HOSTNAME\""""
    # Grid Engine kills the whole job when one of its tasks is killed, so a shell stands between.
    prefix = (
        'qrsh -inherit -nostdin -noshell "$drmaa_host" '
        """/bin/sh -c 'trap : INT TERM USR1 USR2; "$@"; exit $(( $? > 0 ))' sh"""
    )

    def _run(self, before: str = "") -> str:
        """The first host needs no launcher, and the job script may hold its only slot."""
        remote = f'[ "$drmaa_host" = "$drmaa_hosts" ] || drmaa_prefix=({before}{self.prefix})'
        return f'{remote}; "${{drmaa_prefix[@]}}" "${{drmaa_command[@]}}"'


class Blaunch(Launcher):
    """Written from IBM's manuals, and not run."""

    program = "blaunch"
    passes_environment = True
    directory = "${LSF_BINDIR:-/usr/bin}"
    hosts = """printf '%s %s\\n' $LSB_MCPU_HOSTS | awk '!seen[$1]++ { print $1 }'"""
    prefix = 'blaunch -no-shell -z "$drmaa_host"'


class Here(Launcher):
    """For the local backend, where this machine stands for each node."""

    program = prefix = ""
    hosts = 'yes "$HOSTNAME" 2>/dev/null | head -n "$drmaa_nodes"'

    def _run(self, before: str = "") -> str:
        return '"${drmaa_command[@]}"'
