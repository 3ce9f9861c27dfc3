"""Slurm's options and launcher. sbatch and slurm-drmaa read our options alike."""

import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...utils import units
from ...utils.output import counted
from ..dialect import Dialect
from ..jobs import IdFormat
from ..launchers import Launcher
from ..options import Option, Options, by_key, read_clock, unquoted, value
from ..requests import DRMAA_INDEX, JobRequest, Submission
from ..system import JOB_SIZE

_SBATCH_BYTES = 4 * units.MiB
#: srun and mpirun take their default size from these variables, each with SLURM_ in front.
JOB_SIZE_NAMES = ("JOB_NODELIST", "NODELIST", "JOB_NUM_NODES", "NNODES", "NTASKS", "NPROCS",
                  "NTASKS_PER_NODE", "TASKS_PER_NODE", "JOB_CPUS_PER_NODE",
                  "CPUS_PER_TASK")  # fmt: skip


class Srun(Launcher):
    """Starts all nodes with one call."""

    program = "srun"
    passes_environment = True
    node_number_variable = "SLURM_NODEID"
    node_name_variable = "SLURMD_NODENAME"
    nodes_ended = r"(?m)^srun: error: \S+ tasks? ([\d,-]+):"
    hosts = 'scontrol show hostnames "$SLURM_JOB_NODELIST"'
    # A site's defaults could otherwise end all nodes when one ends, or bind each to one core.
    prefix = "srun --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL --cpu-bind=none --mpi=none"
    # The srun of a task would take those options from these variables.
    _inherited = (
        "SLURM_CPU_BIND SLURM_MPI_TYPE SLURM_DISTRIBUTION SLURM_OVERLAP SLURM_GPUS_PER_NODE"
    )
    _save = f'export DRMAA_RESTORE="$(declare -p {_inherited} 2>/dev/null)"'
    node_opening = (
        f'unset {_inherited} ${{!SLURM_CPU_BIND_*}}; eval "${{DRMAA_RESTORE-}}"',
        f'[ -z "${JOB_SIZE}" ] || unset {" ".join(f"SLURM_{name}" for name in JOB_SIZE_NAMES)}',
        f'eval "${JOB_SIZE}"',
        # On Slurm 24.11, an srun with no count of tasks waits until no node has a step.
        '[ -n "${SLURM_NTASKS-}${SLURM_NTASKS_PER_NODE-}" ] || export SLURM_NTASKS_PER_NODE=1',
        # In a heterogeneous job it runs in the first component, which may have less memory.
        '[ -z "${SLURM_HET_SIZE-}" ] || unset ${!SLURM_MEM_PER_*}',
    )

    def on_this_node(self, python: Sequence[str], is_launched: bool) -> str:
        if os.path.basename(python[0]) != "srun":
            return shlex.join(python)
        if is_launched and python[1:] and not python[1].startswith("-"):
            return shlex.join(python[1:])  # a step of its own would hide the other nodes from tasks
        here = '--overlap --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME"'
        return f"{shlex.quote(python[0])} {here} {shlex.join(python[1:])}"

    def on_every_node(self, log_ending: str) -> list[str]:
        return [
            "# srun refuses two of these variables, and not every release takes the job's cores.",
            '[ -z "$SLURM_MEM_PER_NODE" ] || unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU',
            "drmaa_cores=$(( ${SLURM_CPUS_PER_TASK:-0} * ${SLURM_NTASKS_PER_NODE:-1} ))",
            self._save,
            "# Leave room for the tasks' own steps. Before 20.11, srun would refuse --overlap.",
            f"SLURM_OVERLAP=1 {self.prefix} \\",
            "    --nodes=${#drmaa_hosts[@]} --ntasks=${#drmaa_hosts[@]} --ntasks-per-node=1 \\",
            "    --cpus-per-task=$(( drmaa_cores ? drmaa_cores : SLURM_CPUS_ON_NODE )) \\",
            '    "${drmaa_command[@]}" < /dev/null &',
        ]

    def on_one_node(self, host: str, gpus: int, job_id: str, component: int | None) -> list[str]:
        """Start a step that shares the whole node with other steps, such as the driver's."""
        # The step would otherwise ask for the GPUs of the whole job, or for those of only one task.
        # With --gpus, Slurm 24.11 leaves the steps on some nodes pending.
        devices = f"--gpus-per-node={gpus}" if gpus else "--gres=none"
        group = "" if component is None else f" --het-group={component}"
        return [
            self._save,
            f"{self.prefix} --overlap --mem=0 {devices}{group} \\",
            f"    --jobid={shlex.quote(job_id)} --nodelist={shlex.quote(host)} \\",
            '    --nodes=1 --ntasks=1 --job-name=dask "${drmaa_command[@]}" 0 < /dev/null &',
        ]


class Slurm(Dialect):
    """Options of sbatch. Job 1 of array 34 has the id ``34_1``."""

    id_format = IdFormat(r"(?P<array>\d+)_(?P<task>\d+)")
    job_id = "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
    plain_job_id = "$SLURM_JOB_ID"
    log_id = f"%A_{DRMAA_INDEX}"
    plain_log_id = "%j"
    log_index = "%a"
    array_placeholders, index_placeholders = ("%A",), (log_index,)
    directive = "#SBATCH"
    submit_command, cancel_command = "sbatch", "scancel"
    launcher = Srun()
    granted_memory = (
        "${SLURM_MEM_PER_NODE:-$(( ${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-0}"
        " + ${SLURM_MEM_PER_GPU:-0} * ${SLURM_GPUS_ON_NODE:-0} ))}"
    )
    # These are Slurm's own sentences. What a site adds, such as "try again", says nothing.
    retryable = (
        r"Rate limit exceeded|(submissions|presently|temporarily) disabled|in standby mode"
        r"|not available \((inactive|down)|Partition in DOWN state|nodes are busy"
    )
    at_limit = (
        r"MaxSubmit|SubmitJobs?Limit|MaxJobCount|Unable to create job record|job queue full"
        r"|Resource temporarily unavailable|temporarily unable to accept"
    )
    too_large = r"Invalid job array specification"
    vague_refusal = r"Access/permission denied|Unspecified error"
    reserved = ("--array", "--clusters", "--wrap", "--wait", "--test-only")
    instead = {
        "--array": "Use scale(jobs=).",
        "--test-only": "To check a request, run dask-drmaa doctor.",
        "--clusters": "Name the cluster in the variable SLURM_CLUSTERS.",
    }
    aliases = {
        "-A": "--account",
        "-D": "--chdir",
        "-J": "--job-name",
        "-M": "--clusters",
        "-N": "--nodes",
        "-W": "--wait",
        "-a": "--array",
        "-c": "--cpus-per-task",
        "-e": "--error",
        "-k": "--no-kill",
        "-n": "--ntasks",
        "-o": "--output",
        "-p": "--partition",
        "-t": "--time",
        "--requeue": "--no-requeue",
        "--tasks-per-node": "--ntasks-per-node",
        # Slurm refuses a job that has two from one of these groups.
        "--cpus-per-gpu": "--cpus-per-task",
        **dict.fromkeys(["--mem-per-cpu", "--mem-per-gpu"], "--mem"),
        **dict.fromkeys(["-G", "--gpus", "--gpus-per-node"], "--gres gpu"),
        **dict.fromkeys(["--gpus-per-socket", "--gpus-per-task"], "--gres gpu"),
    }
    attributes = {
        "--job-name": "jobName",
        "--output": "outputPath",
        "--error": "errorPath",
        "--chdir": "workingDirectory",
    }
    lists = {"--gres": ","}
    single_lists = ("--gres",)
    repeatable = ("--mail-type",)
    extras = {"--no-requeue": "requeue", "--no-kill": "no.kill", "--comment": "comment"}
    tag_flag = "--comment"
    attached = r"(--[\w-]+)=(.*)|(-[AaBbCcDdeFGiJLMmNnopqStwx])(.+)"

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield "--no-requeue"
        if job.nodes > 1:
            yield f"--nodes={job.nodes}"
            yield "--ntasks-per-node=1"
            yield "--no-kill"  # keep the job when one of its nodes fails
        elif not given.keys() & {"--nodes", "--ntasks-per-node"}:
            yield "--ntasks=1"
        yield f"--cpus-per-task={job.cores}"
        if job.queue:
            yield f"--partition={job.queue}"
        if account := job.account_or_project:
            yield f"--account={account}"
        if job.walltime:
            yield f"--time={units.hms(math.ceil(job.walltime / 60) * 60)}"
        if job.memory:
            yield f"--mem={units.mebibytes(job.memory)}"
        if job.gpus:
            yield f"--gres=gpu:{job.gpus}"

    def complete(self, option: Option, job: JobRequest) -> Option:
        lacks_count = option.flag == "--gres" and re.fullmatch(
            r"gpu(:(?!\d+$)[^:]+)?", option.value
        )
        if lacks_count and job.gpus:
            return replace(option, values=(f"{option.value}:{job.gpus}",))
        return option

    def template_options(self, submission: Submission) -> Iterator[tuple[str, ...]]:
        if submission.is_array:
            yield (f"--array=1-{submission.count}",)
        yield (f"--job-name={submission.template['jobName']}",)
        yield (f"--chdir={submission.template['workingDirectory']}",)
        yield (f"--output={submission.log_path('outputPath', self.log_index)}",)
        yield (f"--error={submission.log_path('errorPath', self.log_index)}",)
        if submission.held:
            yield ("--hold",)

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        text = value(options, "--time")
        # With one colon, slurm-drmaa reads H:M where sbatch reads M:S.
        if self.site.backend == "drmaa" and re.fullmatch(r"\d+:\d+", text):
            return read_clock(text, last_unit=60)
        return read_time(text)

    def memory(self, given: Options, job: JobRequest) -> int | None:
        if not (size := units.read_size(value(given, "--mem"), bare=units.MiB)):
            return None
        times = {"--mem-per-cpu": self._cpus(given, job) or 1, "--mem-per-gpu": job.gpus or 1}
        return size * times.get(self._in_full(given["--mem"].flag), 1)

    def _cpus(self, given: Options, job: JobRequest) -> int | None:
        """Return the CPUs that the request has on each node, or None if that is up to the site."""

        def number(key: str) -> int:
            return int(text) if (text := value(given, key)).isdigit() else 0

        tasks = number("--ntasks-per-node") or math.ceil(number("--ntasks") / job.nodes) or 1
        if "--cpus-per-task" not in given:
            return tasks * (1 if job.skips(f"--cpus-per-task={job.cores}") else job.cores)
        is_per_gpu = self._in_full(given["--cpus-per-task"].flag) == "--cpus-per-gpu"
        return number("--cpus-per-task") * (job.gpus if is_per_gpu else tasks) or None

    def warnings(self, given: Options, job: JobRequest) -> Iterator[str]:
        keys = given.keys() & {"--ntasks", "--ntasks-per-node", "--cpus-per-task"}
        cpus = self._cpus(given, job)
        if (
            keys
            and cpus not in (None, job.cores)
            and not (job.nodes == 1 and self.spans_nodes(given))
        ):
            options = " ".join(self.spell(given[key]) for key in sorted(keys))
            yield (
                f"With {options}, each job books {counted(cpus or 0, 'CPU')} on a node, but "
                f"you gave cores={job.cores}. Leave that option out, or make the two agree."
            )

    def spans_nodes(self, options: Options) -> bool:
        return value(options, "--nodes") not in ("", "1", "1-1")

    def check_script(self, script: bytes) -> None:
        if self.site.backend != "drmaa" and len(script) >= _SBATCH_BYTES:
            raise ValueError(
                f"The job script has {len(script):,} bytes, and sbatch takes less than 4 MiB. Put "
                "the prologue in a file that the nodes can read, and source that."
            )

    def granted_gpus(self, job: JobRequest) -> list[str]:
        return ["drmaa_gpus=${SLURM_JOB_GPUS:+${CUDA_VISIBLE_DEVICES-}}"]

    def can_find(self, native: str) -> bool:
        # The user's own comment replaces our tag, and only sbatch's jobs also show their script.
        return self.site.searchable and (self.site.backend != "drmaa" or "--comment" not in native)

    def read(self, lines: Sequence[str]) -> list[Option]:
        # sbatch would keep only the last --gres. Here a later one replaces only the same resource.
        options: list[Option] = []
        for line in lines:
            later = super().read([line])
            replaced = by_key(option for option in later if option.flag == "--gres")
            options = [
                it for it in options if it.flag != "--gres" or it.key not in replaced
            ] + later
        return options

    def key(self, flag: str, text: str) -> str:
        return super().key(self._in_full(flag), text)

    def _in_full(self, flag: str) -> str:
        """Expand a flag that abbreviates one that we know, since sbatch takes those too."""
        known = {*self.aliases, *self.aliases.values()}
        longer = [it for it in known if it.startswith(flag) and " " not in it]
        return longer[0] if flag.startswith("--") and len(longer) == 1 else flag

    def items(self, flag: str, text: str) -> Iterator[tuple[str, str]]:
        return super().items(flag, re.sub(r"\bgres[:/]", "", text))

    def arguments(self, option: Option) -> tuple[str, ...]:
        if _is_long_with_value(option):
            return (f"{option.flag}={option.value}",)
        return super().arguments(option)

    def spell(self, option: Option) -> str:
        if option.flag == "--gres":
            items = [self._gres_prefix() + item for item in option.value.split(",")]
            option = replace(option, values=(",".join(items),))
        if _is_long_with_value(option):
            return f"{option.flag}={self.quote(option.value)}"
        return super().spell(option)

    def _gres_prefix(self) -> str:
        """Return the prefix that sbatch adds to each item of --gres, where slurm-drmaa does not."""
        release = re.search(r"\d\d\.\d\d", self.site.system)
        if self.site.backend != "drmaa" or not release or release[0] < "21.08":
            return ""
        return "gres:" if release[0] < "23.11" else "gres/"

    def quote(self, word: str) -> str:
        return unquoted(word) if self.site.backend == "drmaa" else shlex.quote(word)


def _is_long_with_value(option: Option) -> bool:
    return option.flag.startswith("--") and bool(option.values)


def read_time(text: str) -> float | None:
    """Return the seconds in ``M``, ``[H:]M:S`` or ``D-H[:M[:S]]``, or None for no limit."""
    days, _, rest = text.rpartition("-")
    colons = rest.count(":")
    if days.isdigit():
        return int(days) * 86400 + (read_clock(rest + ":00" * (2 - colons)) or 0) or None
    return read_clock(rest, last_unit=1 if colons else 60)
